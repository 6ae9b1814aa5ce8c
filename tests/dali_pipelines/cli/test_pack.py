import io
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
import webdataset

from dali_pipelines import VideoTextLoader
from tests.support.cli import command
from tests.support.compare import epoch
from tests.support.kinds import KINDS, write_tar
from tests.support.lidar import small_clip
from tests.support.video import LABELS, clips, numbers, row, write_manifest, write_video

VIDEO, LIDAR = KINDS["video"], KINDS["lidar"]
PLAIN = {"train": False, "device": "cpu", "worker_type": "thread"}


def test_packed_video_is_read_by_the_loader_and_by_webdataset(tmp_path):
    paths = [write_video(tmp_path / f"{n}" / "a.b.mp4", first=100 * n) for n in range(3)]
    (tmp_path / "said.txt").write_text("from a file\n")
    rows = [row(paths[0], 1, text="a"), row(paths[0], 0.5, 1, text="b"), row(paths[1], 2, text="c")]
    manifest = write_manifest(
        tmp_path / "m.jsonl", [*rows, row(paths[2], 1, text_filepath="said.txt")]
    )
    made = command("pack", "video", manifest, tmp_path / "out", "--shard-mb", 0.001, "--json")
    assert (made["videos"], made["shards"]) == (3, 3)
    expected = epoch(VIDEO.open(manifest, batch_size=3))
    for rows_from in made["manifest"], None:
        assert (
            epoch(VIDEO.open(rows_from, tar_filepaths=made["tar_filepaths"], batch_size=3))
            == expected
        )
    samples = list(webdataset.WebDataset(made["tar_filepaths"], shardshuffle=False))
    assert [sample["mp4"] for sample in samples] == [path.read_bytes() for path in paths]
    assert samples[2]["txt"] == b"from a file"
    assert "not empty" in command("pack", "video", manifest, tmp_path / "out", status=1)


def test_version_1_shards_load(tmp_path):
    notes = {
        "manifest_rows": [{"duration": 1, "text": "a"}, {"duration": 0.4, "offset": 1, "text": "b"}]
    }
    members = {
        "000000000.json": json.dumps({**notes, "pack_version": 1}).encode(),
        "000000000.mp4": write_video(tmp_path / "a.mp4").read_bytes(),
    }
    shard = write_tar(tmp_path / "shard-000000.tar", members)
    (batch,) = VIDEO.open(None, tar_filepaths=shard, train=False, batch_size=2)
    assert batch["video_lens"].tolist() == [25, 10]
    assert [LABELS[n] for n in VIDEO.ids(batch)] == ["a", "b"]


def test_a_failed_pack_leaves_nothing(tmp_path):
    manifest = VIDEO.write(tmp_path / "in", 3)
    (tmp_path / "in" / VIDEO.file(2)).unlink()
    assert VIDEO.file(2) in command("pack", "video", manifest, tmp_path / "out", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def first_frames(made):
    loader = VideoTextLoader(
        made["manifest"], tar_filepaths=made["tar_filepaths"], labels=LABELS, **PLAIN
    )
    return [numbers(clip)[0] for clip in clips(loader)]


@pytest.mark.parametrize("options", [(), ("--gop", 8)], ids=["copied", "encoded"])
def test_audio_files_and_other_fields_go_into_the_shards(tmp_path, options):
    source = tmp_path / "in"
    for name in "ab":
        write_video(source / f"{name}.mp4", 10)
    for name, level in ("one.wav", 0.25), ("two.flac", 0.5), ("three.webm", -0.25):
        soundfile.write(source / name, np.full(6400, level), 16000, format="FLAC")
    lines = ["a.mp4,one.wav,x", "b.mp4,three.webm,y", "a.mp4,two.flac,z", "a.mp4,one.wav,w"]
    (source / "m.csv").write_text("\n".join(["video_filepath,audio_filepath,caption", *lines]))
    made = command("pack", "video", source / "m.csv", tmp_path / "out", *options, "--json")
    source.rename(tmp_path / "gone")
    levels = {"x": 0.25, "y": -0.25, "z": 0.5, "w": 0.25}
    for rows, order in (made["manifest"], "xyzw"), (None, "xzwy"):
        settings = {"audio": True, "return_dict": True, "text_field": "caption", **PLAIN}
        with VideoTextLoader(rows, tar_filepaths=made["tar_filepaths"], **settings) as loader:
            got = [(b["text"][0], b["audio"][0].tolist(), int(b["video_lens"])) for b in loader]
        assert got == [(text, [levels[text]] * 6400, 10) for text in order]
    samples = list(webdataset.WebDataset(made["tar_filepaths"], shardshuffle=False))
    assert samples[0]["wav"] == (tmp_path / "gone" / "one.wav").read_bytes() and len(samples) == 2


def test_bad_rows_are_named_and_left_for_a_second_pack(tmp_path):
    source, names = tmp_path / "in", ["a.mp4", "cut.mp4", "missing.mp4", "noisy.mp4", "e.mp4"]
    content = [
        write_video(source / name, 10, first=10 * n).read_bytes() for n, name in enumerate(names)
    ]
    (source / "cut.mp4").write_bytes(content[1][:-400])
    (source / "missing.mp4").unlink()
    noise = np.random.default_rng(0).integers(256, size=(30, 64, 64, 3), dtype=np.uint8)
    noisy = write_video(source / "noisy.mp4", images=list(noise)).read_bytes()
    (source / "noisy.mp4").write_bytes(noisy[:-12000] + bytes(4000) + noisy[-8000:])
    rows = [*(row(name, 0.2) for name in names), row("e.mp4", 0.2, 0.2, audio_filepath="no.wav")]
    manifest = write_manifest(source / "m.jsonl", [*rows, {"duration": 1}])
    made = command("pack", "video", manifest, tmp_path / "out", "--gop", 8, "--json", status=1)
    assert first_frames(made) == [0, 40] and len(made["problems"]) == 5
    for name in *names[1:4], "no.wav", "line 7":
        assert sum(name in problem for problem in made["problems"]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]

    again = "pack", "video", made["left_out"], tmp_path / "more", "--gop", 8
    assert "has no row that can be packed" in command(*again, status=1)
    assert not (tmp_path / "more").exists()
    for name, whole in zip(names, content, strict=True):
        (source / name).write_bytes(whole)
    soundfile.write(source / "no.wav", np.zeros(6400), 16000)
    assert first_frames(command(*again, "--json")) == [10, 20, 30, 45]


@pytest.mark.parametrize(
    ("stop", "gop", "reused"),
    [(signal.SIGKILL, 8, 1), (signal.SIGINT, 9, 0)],
)
def test_an_interrupted_pack_carries_on(tmp_path, long_video, stop, gop, reused):
    paths = [write_video(tmp_path / "in" / f"{n}.mp4", 5, first=10 * n) for n in (1, 2)]
    manifest = write_manifest(
        tmp_path / "in" / "m.jsonl", [row(p, 0.2) for p in [*paths, long_video]]
    )
    arguments, work = ["pack", "video", manifest, tmp_path / "out"], tmp_path / ".out.packing"
    with subprocess.Popen(
        [sys.executable, "-m", "dali_pipelines", *arguments, "--gop=8", "--workers=1"],
        stderr=subprocess.PIPE,
        # Where the tests run in the background, Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while len(list(work.glob("*/*.mp4"))) < 2 or not list(work.glob("*/.*.partial")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            refusal = command(*arguments, "--gop", 8, status=1)
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert b"Traceback" not in process.stderr.read() and process.wait()
    assert "another run" in refusal
    assert not (tmp_path / "out").exists() and len(list(work.glob("*/*.mp4"))) == 2

    write_video(paths[1], 5, first=70)
    write_manifest(manifest, [row(path, 0.2) for path in paths])
    made = command(*arguments, "--gop", gop, "--json")
    assert (made["reused"], first_frames(made)) == (reused, [10, 70])
    assert not work.exists()


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    part = write_video(folder / "part.ts", 50, size=(256, 256)).read_bytes()
    (folder / "long.ts").write_bytes(part * 100)
    return folder / "long.ts"


def test_what_pack_video_cannot_do_is_refused(tmp_path):
    refusal = command("pack", "video", "m.jsonl", tmp_path / "out", "--workers", 2, status=1)
    assert "--workers is for re-encoding" in refusal
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    assert "has no rows" in command("pack", "video", shard, tmp_path / "out", status=1)


def test_webdataset_shards_are_encoded_again(tmp_path):
    members = {"c.mp4": b"no video", "c.txt": b"gone"}
    for key, first, duration in ("a", 0, "PT00H00M02S"), ("b", 100, "PT00H00M01S"):
        members[f"{key}.mkv"] = write_video(tmp_path / "a.mkv", 27, first=first).read_bytes()
        members[f"{key}.json"] = json.dumps({"duration": duration}).encode()
        members[f"{key}.txt"] = key.encode()
    shard = write_tar(tmp_path / "in.tar", members)
    made = command("pack", "video", shard, tmp_path / "out", "--short-side", 32, "--json", status=1)
    assert len(made["problems"]) == 1 and "c.mp4" in made["problems"][0]
    (batch,) = VIDEO.open(made["tar_filepaths"], train=False, batch_size=2, transform=None)
    assert (batch["video"].shape, batch["text"]) == ((2, 27, 32, 32, 3), ["a", "b"])
    got = [numbers(clip[:n]) for clip, n in zip(batch["video"], batch["video_lens"], strict=True)]
    assert got == [list(range(27)), list(range(100, 127))]


def test_packed_clips_keep_every_member_and_give_the_same_batches(tmp_path):
    source, packed = tmp_path / "in", tmp_path / "out"
    LIDAR.write(source, 2)
    (source / "sub").mkdir()
    np.savez_compressed(source / "sub" / "sample0002.npz", **small_clip(), extra=np.arange(5))
    before = {path: path.read_bytes() for path in source.rglob("*.npz")}
    cost = command("pack", "lidar", source, packed, "--dry-run", "--json")["bytes"]
    assert not packed.exists()
    assert command("pack", "lidar", source, packed).startswith("Packing 3 clips takes")
    assert abs(sum(path.stat().st_size for path in packed.rglob("*.npz")) - cost) < 5000
    for path, content in before.items():
        old, new = np.load(io.BytesIO(content)), np.load(packed / path.relative_to(source))
        assert path.read_bytes() == content and old.files == new.files
        assert all(old[name].tobytes() == new[name].tobytes() for name in old.files)
        assert {member.compress_type for member in new.zip.infolist()} == {0}
    assert epoch(LIDAR.open(packed)) == epoch(LIDAR.open(source))
    assert command("pack", "lidar", source, packed, "--json")["written"] == 0
    assert "never written to" in command("pack", "lidar", source, source / "packed", status=1)


def test_a_damaged_clip_is_named_and_the_others_are_packed(tmp_path):
    path = LIDAR.write(tmp_path / "in", 2) / LIDAR.file(0)
    path.write_bytes(path.read_bytes()[:9000] + bytes(9) + path.read_bytes()[9009:])
    assert LIDAR.file(0) in command("pack", "lidar", tmp_path / "in", tmp_path / "out", status=1)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [LIDAR.file(1)]
