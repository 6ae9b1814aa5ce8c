"""Video in tar shards."""

import io
import json
import resource
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest
import soundfile

from dali_pipelines import DataError, VideoTextLoader
from dali_pipelines.cli.pack.shard_writer import source_names
from python_ops.storage.tar.reading import FileRef
from tests.support.cli import command
from tests.support.compare import epoch
from tests.support.kinds import KINDS, write_tar
from tests.support.video import LABELS, clips, loader_of, numbers, row, write_manifest, write_video


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Video n starts with frame 100 n."""
    folder = tmp_path_factory.mktemp("videos")
    return [write_video(folder / f"{n}.mp4", 75, first=100 * n).read_bytes() for n in range(6)]


def firsts(loader):
    return [numbers(clip)[0] for clip in clips(loader)]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_tarred_and_loose_video_give_equal_batches(tmp_path, videos, format, suffix):
    names = ["a.b.c.mp4", "with space.mp4", "./dot/x.mp4", f"{'d' * 90}/{'n' * 60}.mp4", "é.mp4"]
    members = {
        "._a.b.c.mp4": b"macOS",
        "no row.mp4": b"junk",
        **dict(zip(names, videos, strict=False)),
    }
    shard = write_tar(tmp_path / f"v.{suffix}", members, format)
    for name, content in members.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    rows = [row(name, 0.5, offset, text="hi") for offset in (2.3, 0) for name in names[::-1]]
    options = {"batch_size": 3, "train": True}
    tarred = loader_of(tmp_path, rows, tar_filepaths=shard, **options)
    assert epoch(tarred) == epoch(loader_of(tmp_path, rows, **options))


@pytest.mark.parametrize("pattern", ["{0..1}", "_OP_0..1_CL_", "(0..1)", "[0..1]", "<0..1>"])
def test_patterns_and_the_ways_a_row_matches(tmp_path, videos, pattern):
    write_tar(tmp_path / "[v]0.tar", {"x/a.mp4": videos[0], "y/a.mp4": videos[1]})
    write_tar(tmp_path / "[v]1.tar", {"b.mp4": videos[2], "c.mkv": videos[3]})
    rows = [row(name, 1) for name in ("y/a.mp4", "/old/b.mp4", "c.mp4", "x/a.mp4")]
    rows.append(row("b-sub1.mp4", 1, 1))
    loader = loader_of(tmp_path, rows, tar_filepaths=f"{tmp_path}/[v]{pattern}.tar")
    assert firsts(loader) == [100, 200, 300, 0, 225]


def test_an_ambiguous_or_missing_member_is_a_bad_sample(tmp_path, videos):
    shards = [write_tar(tmp_path / f"{n}.tar", {"a.mp4": videos[n]}) for n in range(2)]
    rows = [row("a.mp4", 1), row("gone.mp4", 1), row("a.mp4", 1, shard_id=1)]
    loader = loader_of(tmp_path, rows, tar_filepaths=shards, on_error="skip")
    assert firsts(loader) == [100]
    ambiguous, missing = map(str, loader.stats.skipped)
    assert all(part in ambiguous for part in ("ambiguous", "0.tar", "1.tar", "line 1"))
    assert "gone.mp4" in missing and "none of the tar shards" in missing


@pytest.mark.parametrize(("root", "top"), [("", ""), ("/data/", ""), ("", "top/")])
def test_a_row_does_not_get_its_namesakes_files(tmp_path, videos, root, top):
    members = {"two/1.mp4": videos[2], "three/3.mp4": videos[3], "two/1.txt": b"b"}
    (tmp_path / "three").mkdir()
    (tmp_path / "three/1.txt").write_text("c")
    texts = {"one/1": "one/1", "two/1": "two/1", "three/3": "three/1"}
    rows = [
        {"video_filepath": f"{root}{video}.mp4", "duration": 1, "text_filepath": f"{text}.txt"}
        for video, text in texts.items()
    ]
    shard = write_tar(tmp_path / "v.tar", {top + name: data for name, data in members.items()})
    loader = loader_of(tmp_path, rows, tar_filepaths=shard, on_error="skip")
    assert firsts(loader) == [200, 300]
    assert "none of the tar shards" in loader.stats.skipped[0].cause
    assert [LABELS[n] for batch in loader for n in batch[2][:, 0]] == ["b", "c"]


@pytest.mark.parametrize("folder", ["videos", "texts", "new/videos"])
def test_a_rows_files_may_have_moved_into_one_folder(tmp_path, videos, folder):
    members = {f"{folder}/1.mp4": videos[1], f"{folder}/1.txt": b"b"}
    rows = [{"video_filepath": "old/videos/1.mp4", "duration": 1, "text_filepath": "texts/1.txt"}]
    (batch,) = loader_of(tmp_path, rows, tar_filepaths=write_tar(tmp_path / "v.tar", members))
    assert (numbers(batch[0][0])[0], LABELS[batch[2].item()]) == (100, "b")


@pytest.mark.parametrize("second", ["0.mp4", "0.mov"])
def test_joined_shards_may_repeat_a_name(tmp_path, videos, second):
    with tarfile.open(shard := tmp_path / "joined.tar", "w") as archive:
        for name, content in zip(
            ["0.mp4", "0.txt", second, "0.txt", "1.mp4", "1.txt", "1.mp4"],
            [videos[0], b"a", videos[1], b"b", videos[2], b"c", videos[3]],
            strict=True,
        ):
            (tmp_path / name).write_bytes(content)
            archive.add(tmp_path / name, name)
    options = {"labels": LABELS, "train": False, "cache_decoded": True, "on_error": "skip"}
    loader = VideoTextLoader(None, tar_filepaths=shard, device="cpu", **options)
    assert firsts(loader) == firsts(loader) == [0, 100]
    assert [LABELS[batch[2].item()] for batch in loader] == ["a", "b"]
    assert ["ambiguous" in error.cause for error in loader.stats.skipped] == [True, True]


def test_webdataset_samples_are_rows(tmp_path, videos):
    fields = json.dumps({"text": "bb", "offset": 1, "duration": 0.4}).encode()
    members = {"a.mp4": videos[0], "a.txt": b"a\n", "b.v1.json": fields, "b.v1.mp4": videos[1]}
    options = {"tar_filepaths": write_tar(tmp_path / "v.tar", members), "labels": LABELS}
    ((video, lengths, tokens, _),) = VideoTextLoader(None, batch_size=2, train=False, **options)
    assert (lengths.tolist(), tokens.tolist()) == ([75, 10], [[0, 0], [1, 1]])
    assert numbers(video[1, :10].cpu()) == list(range(125, 135))
    assert firsts(VideoTextLoader(None, min_duration=2, **options)) == [0]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_a_cut_off_shard_is_a_data_error(tmp_path, videos, suffix):
    shard = write_tar(tmp_path / f"v.{suffix}", {f"{n}.mp4": videos[n] for n in range(6)})
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(DataError, match=f"v.{suffix}.*cut.off"):
        clips(loader_of(tmp_path, [row(f"{n}.mp4", 1) for n in range(6)], tar_filepaths=shard))
    with pytest.raises(DataError, match=f"v.{suffix}.*cut.off"):
        clips(VideoTextLoader(None, tar_filepaths=shard))


def test_a_rewritten_shard_is_indexed_anew(tmp_path, videos):
    shard = write_tar(tmp_path / "v.tar", {"a.mp4": videos[0], "b.mp4": videos[1]})
    rows = [row("a.mp4", 1), row("b.mp4", 1)]
    running = loader_of(tmp_path, rows, tar_filepaths=shard)
    assert firsts(running) == [0, 100]
    write_tar(shard, {"b.mp4": videos[1], "x.mp4": videos[5], "a.mp4": videos[0]})
    assert firsts(running) == firsts(loader_of(tmp_path, rows, tar_filepaths=shard)) == [0, 100]


def test_open_files_are_bounded_however_many_shards(tmp_path):
    loader = KINDS["video"].open(**KINDS["video"].shards(tmp_path, [1] * 150), num_workers=2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        assert sum(1 for _ in loader) == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def webvid(videos, number, duration, **more):
    """The members of a sample as video2dataset writes them."""
    key, caption = f"{number:08}", f"clip {number}"
    fields = {
        "videoid": 9429470, "page_dir": "002601_002650", "duration": duration, "caption": caption,
        "url": "https://example.com/a.mp4", "key": key, "status": "success", "error_message": None,
        "yt_meta_dict": {}, **more,
    }  # fmt: skip
    return {
        f"{key}.json": json.dumps(fields, indent=4).encode(),
        f"{key}.mp4": videos[number],
        f"{key}.txt": caption.encode(),
    }


def test_webvid_shards_load_as_a_bare_tar_or_a_pattern(tmp_path, videos):
    write_tar(tmp_path / "00001.tar", webvid(videos, 1, "PT00H01M05S", clips=[[7.0, 10.0]]))
    first = write_tar(tmp_path / "00000.tar", webvid(videos, 0, "PT00H00M03S", title="zero"))
    options = {"return_dict": True, "train": False, "device": "cpu"}
    for data in f"{tmp_path}/*.tar", f"{tmp_path}/{{00000..00001}}.tar":
        found = [(b["text"][0], numbers(b["video"][0])) for b in VideoTextLoader(data, **options)]
        assert found == [("clip 0", list(range(75))), ("clip 1", list(range(100, 175)))]
    titled = VideoTextLoader(first, text_field="title", min_duration=3, max_duration=3, **options)
    assert [batch["text"] for batch in titled] == [["zero"]]
    with pytest.raises(DataError, match="00000.tar: no row has text_field='titel'.*'title'"):
        VideoTextLoader(first, text_field="titel", **options)
    with pytest.raises(ValueError, match="tar_filepaths.*None when the data is shards"):
        VideoTextLoader(first, tar_filepaths=first)
    with pytest.raises(ValueError, match="dali_reader.*tar shards"):
        VideoTextLoader(first, decoder="dali_reader")


@pytest.mark.filterwarnings("error")
def test_a_sidecars_duration_cuts_the_video_only_beside_an_offset(tmp_path, videos):
    notes = [{"duration": 1}, {"duration": "PT00H00M09S"}, {"duration": 1, "offset": 0}]
    notes += [{"duration": 1, "pack_version": 1}, {"manifest_rows": [{"duration": 1}]}]
    members = {f"{n}.mp4": videos[0] for n in range(5)}
    members |= {f"{n}.json": json.dumps(fields).encode() for n, fields in enumerate(notes)}
    shard = write_tar(tmp_path / "v.tar", members)
    made = command("pack", "video", shard, tmp_path / "out", "--json")
    for data, tars in (shard, None), (made["manifest"], made["tar_filepaths"]):
        loader = VideoTextLoader(
            data, tar_filepaths=tars, train=False, max_duration=9, device="cpu"
        )
        assert [len(clip) for clip in clips(loader)] == [75, 75, 25, 25, 25]


@pytest.mark.parametrize(
    ("member", "paths", "owners"),
    [
        ("1.mp4", ["cat/1.mp4", "dog/1.mp4"], []),
        ("top/1.mp4", ["/a/cat/1.mp4", "/b/cat/1.mp4"], []),
        ("1.mkv", ["1.mp4", "1.avi"], []),
        ("1.mp4", ["cat/1.mp4", "1.mp4", "1.avi"], [1]),
        ("a/cat/1.mp4", ["/a/cat/1.mp4", "/b/cat/1.mp4", "1.mp4"], [0]),
        ("1.mp4", ["a/1.mp4", "./a/1.mp4", "a/1-sub1.mp4", "b/../a/1.mp4", "a\\1.mp4"], range(5)),
    ],
)
def test_two_paths_never_share_a_member(tmp_path, videos, member, paths, owners):
    shard = write_tar(tmp_path / "v.tar", {member: videos[0], "other.mp4": videos[1]})
    rows = [row(path, 0.04) for path in [*paths, "other.mp4"]]
    options = {"tar_filepaths": shard, "on_error": "skip", "return_sample_id": True}
    with loader_of(tmp_path, rows, **options) as loader:
        assert [batch[4].item() for batch in loader] == [*owners, len(paths)]
    assert all(f"{member} in {shard}" in error.cause for error in loader.stats.skipped)


def test_a_missing_file_does_not_get_its_namesake_from_another_class(tmp_path, videos):
    members = {"cat/1.mp4": videos[0], "dog/2.mp4": videos[1], "cat/3.mp4": videos[1]}
    rows = [row(path, 0.04) for path in ["/set/dog/1.mp4", "/set/dog/2.mp4", "/moved/3.mp4"]]
    options = {"on_error": "skip", "return_sample_id": True}
    shard = write_tar(tmp_path / "v.tar", members)
    with loader_of(tmp_path, rows, tar_filepaths=shard, **options) as loader:
        assert [batch[4].item() for batch in loader] == [1, 2]
    assert "none of the tar shards" in loader.stats.skipped[0].cause


@pytest.mark.parametrize("order", [1, -1])
def test_a_class_that_the_shards_lack_gets_no_clip_of_another(tmp_path, videos, order):
    shard = write_tar(tmp_path / "v.tar", {"cat/1.mp4": videos[0], "cat/2.mp4": videos[1]})
    paths = ["/set/dog/1.mp4", "/set/cat/2.mp4"][::order]
    options = {"tar_filepaths": shard, "on_error": "skip", "return_sample_id": True}
    with loader_of(tmp_path, [row(path, 0.04) for path in paths], **options) as loader:
        assert [paths[batch[4].item()] for batch in loader] == ["/set/cat/2.mp4"]
    assert f"cat/1.mp4 in {shard} is of another folder" in loader.stats.skipped[0].cause


def test_packed_rows_keep_the_folders_of_their_sources(tmp_path, videos):
    def names(data):
        made = command("pack", "video", data, tempfile.mkdtemp(dir=tmp_path), "--json")
        lines = Path(made["manifest"]).read_text().splitlines()
        return [json.loads(line)["source_filename"] for line in lines], made["tar_filepaths"]

    labelled = ["archery/a.mp4", "bowling/a.mp4"]
    for name in labelled:
        (tmp_path / "set" / name).parent.mkdir(parents=True)
        (tmp_path / "set" / name).write_bytes(videos[0])
    (tmp_path / "lists").mkdir()
    beside = write_manifest(tmp_path / "m.jsonl", [row(f"set/{name}", 1) for name in labelled])
    apart = write_manifest(tmp_path / "lists/m.jsonl", [row(f"../set/{labelled[0]}", 1)])
    found, shards = names(f"{tmp_path}/set/*/*.mp4")
    assert found == names(shards)[0] == labelled
    assert names(f"{tmp_path}/**/archery/*.mp4")[0] == ["set/archery/a.mp4"]
    assert names(beside)[0] == [f"set/{name}" for name in labelled]
    assert names(apart)[0] == labelled[:1]
    assert names(write_tar(tmp_path / "v.tar", dict.fromkeys(labelled, videos[0])))[0] == labelled
    signed = FileRef("https://me:secret@host/set/table%20tennis/a.mp4?token=secret")
    assert source_names([signed], []) == {signed: "table tennis/a.mp4"}


def test_a_stem_finds_the_video_and_not_its_sound(tmp_path, videos):
    shard = write_tar(tmp_path / "v.tar", {"a.mkv": videos[1], "a.wav": b"sound"})
    assert firsts(loader_of(tmp_path, [row("a.mp4", 1)], tar_filepaths=shard)) == [100]


def test_sound_is_a_member_or_else_a_loose_file(tmp_path, videos):
    def steady(level):
        soundfile.write(file := io.BytesIO(), [level] * 48000, 16000, format="WAV")
        return file.getvalue()

    def levels(data, **options):
        options |= {"audio": True, "return_dict": True, "train": False, "device": "cpu"}
        return [round(b["audio"].median().item(), 2) for b in VideoTextLoader(data, **options)]

    members = {"a.mp4": videos[0], "a.wav": steady(0.1), "b.mp4": videos[1], "x/c.wav": steady(0.2)}
    members["b.json"] = b'{"audio_filepath": "x/c.wav"}'
    shard = write_tar(tmp_path / "v.tar", members)
    assert levels(shard) == [0.1, 0.2]
    (loose := tmp_path / "a.mp4").write_bytes(steady(0.3))  # It has the name of the video's member.
    rows = [row("a.mp4", 1, audio_filepath=path) for path in ("/old/a.wav", "c.wav", loose)]
    assert levels(rows, tar_filepaths=shard) == [0.1, 0.2, 0.3]
    with pytest.raises(DataError, match="gone.wav is no loose file, and is in none of the tar"):
        levels([row("a.mp4", 1, audio_filepath="gone.wav")], tar_filepaths=shard)
