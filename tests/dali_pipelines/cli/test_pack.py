import io
import json

import numpy as np
import webdataset

from tests.support.cli import command
from tests.support.compare import epoch
from tests.support.kinds import KINDS, write_tar
from tests.support.lidar import small_clip
from tests.support.video import LABELS, row, write_manifest, write_video

VIDEO, LIDAR = KINDS["video"], KINDS["lidar"]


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
