"""A stored index changes no batch. It spares listing the shards, and is checked as it is used."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

from dali_pipelines import DataError, LidarLoader, SpeechLoader
from dali_pipelines.cli.common import indexing
from python_ops.rows import shards as row_shards
from python_ops.storage.tar import reading
from tests.support.cli import command
from tests.support.compare import epoch
from tests.support.kinds import BUILT_IN, KINDS, flat, through_json, write_tar
from tests.support.servers import relocated
from tests.support.video import LABELS, write_manifest

VIDEO, SPEECH, LIDAR = KINDS["video"], KINDS["speech"], KINDS["lidar"]
WDS2IDX = Path(sys.executable).with_name("wds2idx")


@pytest.fixture
def no_scans(monkeypatch):
    """Call it, and from then on listing a shard by its headers fails."""
    return lambda: monkeypatch.setattr(reading, "scan", None)


def members_of(kind, folder, numbers, name="{:04}"):
    """WebDataset samples. Every other one has no duration."""
    content, members = kind.content(folder), {}
    for number in numbers:
        fields = {"token_labels": [number], "caption": "ab"[number % 2], "seconds": 0.5}
        fields |= {"duration": 0.25 + number % 3 / 4} if number % 2 else {}
        members[name.format(number) + kind.suffix] = content
        members[name.format(number) + ".json"] = json.dumps(fields).encode()
    return members


def webdataset(kind, folder, count=4, size=3):
    folder.mkdir(exist_ok=True)
    return [
        write_tar(folder / f"s{n}.tar", members_of(kind, folder, range(n * size, (n + 1) * size)))
        for n in range(count)
    ]


def tars_asked(server):
    return {path.rpartition("/")[2] for _, path in server.asked if path.endswith(".tar")}


@pytest.mark.parametrize(
    ("name", "store"),
    [*((name, "http") for name in BUILT_IN), ("video", "s3"), ("duplex", "gs"), ("lidar", "hf")],
    indirect=["store"],
)
def test_indexed_shards_give_the_same_batches_with_no_scan(name, tmp_path, no_scans, store):
    kind = KINDS[name]
    data = kind.shards(tmp_path, [3, 2, 3])
    expected = epoch(kind.open(**data))
    assert command("index", tmp_path, "--json") == {"shards": 3, "reused": 0, "problems": []}
    no_scans()
    assert epoch(kind.open(**data)) == expected
    root = f"{store.root}/" if name == "duplex" else store.root
    assert epoch(kind.open(**relocated(data, tmp_path, root))) == expected


@pytest.mark.parametrize("kind", [VIDEO, SPEECH], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle_n": 2},
        {"max_batch_duration": 2, "min_duration": 0.5},
        {"text_field": "caption", "fields": ["seconds"]},
        {"columns": {"duration": "seconds"}, "max_batch_duration": 1},
        {"worker_type": "process", "num_workers": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_webdataset_samples_and_states_are_the_same_with_an_index(
    kind, options, tmp_path, no_scans
):
    shards = webdataset(kind, tmp_path)[:0:-1]  # some of them, in another order
    next(batches := iter(plain := kind.open(shards, **options)))
    before, rest = through_json(plain.state_dict()), epoch(batches)
    command("index", tmp_path)
    no_scans()
    indexed = kind.open(shards, **options)
    next(batches := iter(indexed))
    after = through_json(indexed.state_dict())
    assert epoch(batches) == rest
    for loader, state in (kind.open(shards, **options), before), (plain, after):
        loader.load_state_dict(state)
        assert epoch(loader) == rest
    for state in before, after:
        with pytest.raises(ValueError, match="rows was"):
            kind.open(shards[::-1], **options).load_state_dict(state)


@pytest.mark.parametrize("kind", [VIDEO, SPEECH, LIDAR], ids=str)
def test_no_indexed_shard_is_touched_before_it_is_needed(kind, tmp_path, server):
    is_lidar = kind is LIDAR
    shards = kind.shards(tmp_path, [3] * 4)["data"] if is_lidar else webdataset(kind, tmp_path)
    options = {"hop": 1} if is_lidar else {"max_batch_duration": 2}
    expected = epoch(kind.open(shards, **options))
    command("index", tmp_path)
    loader = kind.open(relocated(shards, tmp_path, server.url), **options)
    assert server.asked == [("GET", "/.dali-index/summary")]
    assert epoch(loader) == expected


def test_lhotse_still_reads_an_indexed_shar(tmp_path):
    (folder := tmp_path / "shar").mkdir()
    (wav := tmp_path / "a.wav").write_bytes(SPEECH.content(tmp_path))
    cut = lhotse.Recording.from_file(wav).to_cut()
    lhotse.CutSet([cut]).to_shar(folder, fields={"recording": "wav"})
    command("index", folder)
    assert [each.id for each in lhotse.CutSet.from_shar(in_dir=folder)] == [cut.id]


def test_index_dir_keeps_folders_of_namesakes_apart(tmp_path, server, no_scans):
    first, second = webdataset(SPEECH, tmp_path / "a", 2), webdataset(SPEECH, tmp_path / "b", 2, 2)
    expected, urls = (
        epoch(SPEECH.open(first + second)),
        relocated(first + second, tmp_path, server.url),
    )
    assert "--index-dir" in command("index", urls[0], status=1)
    command("index", ",".join(urls), "--index-dir", kept := tmp_path / "kept")
    no_scans()
    server.asked.clear()
    loader = SPEECH.open(urls, index_dir=kept)
    assert not server.asked and epoch(loader) == expected
    with pytest.raises(ValueError, match="index_dir"):
        SPEECH.open(urls, index_dir=tmp_path / "mistyped")


def test_an_index_is_written_into_a_bucket(tmp_path, s3, no_scans):
    shards = webdataset(SPEECH, tmp_path, 2)
    for shard in shards:
        s3.put(str(shard), f"bucket/indexed/{shard.name}")
    expected = epoch(SPEECH.open(shards))
    command("index", "s3://bucket/indexed/")
    no_scans()
    assert epoch(SPEECH.open("s3://bucket/indexed/*")) == expected


def test_indexing_carries_on_after_an_interruption(tmp_path, monkeypatch):
    shards, made = webdataset(SPEECH, tmp_path), indexing._made

    def interrupted(storage, shard):
        if shard == str(shards[2]):
            raise OSError("the machine is going down")
        return made(storage, shard)

    with monkeypatch.context() as patch:
        patch.setattr(indexing, "_made", interrupted)
        command("index", tmp_path, status=1)
    write_tar(shards[0], members_of(SPEECH, tmp_path, [40]))
    assert command("index", tmp_path, "--json")["reused"] == 1
    assert flat(SPEECH.epoch_ids(SPEECH.open(shards, train=False))) == [40, *range(3, 12)]


def test_shards_that_are_added_later_are_loaded_and_join_the_index(tmp_path, server):
    shards = webdataset(SPEECH, tmp_path)
    urls = relocated(shards, tmp_path, server.url)
    command("index", tmp_path / "s{0..2}.tar")
    with pytest.warns(UserWarning, match="s3.tar is not indexed"):
        assert len(SPEECH.open(urls)) == 12
    command("index", shards[3])
    server.asked.clear()
    assert len(SPEECH.open(urls)) == 12 and not tars_asked(server)


def test_damaged_and_missing_shards_are_named(tmp_path):
    shards = webdataset(SPEECH, tmp_path, 2)
    shards[1].write_bytes(shards[1].read_bytes()[:50_000])
    options = {"train": False, "on_error": "skip"}
    expected = epoch(plain := SPEECH.open(shards, **options))
    cut_off, missing = command("index", tmp_path / "s{0..2}.tar", "--json", status=1)["problems"]
    assert "s1.tar: the shard is cut off" in cut_off and "s2.tar: cannot be read" in missing
    assert epoch(indexed := SPEECH.open(shards, **options)) == expected
    assert list(map(str, indexed.stats.skipped)) == list(map(str, plain.stats.skipped)) != []


@pytest.mark.parametrize("file", ["summary", "s1.tar.index"])
@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda content: content[:-9], "is damaged"),
        (lambda content: content.replace(b"index 1\n", b"index 2\n"), "has version 2"),
    ],
)
def test_an_index_that_cannot_be_read_is_passed_over(tmp_path, file, spoil, why):
    expected = epoch(SPEECH.open(shards := webdataset(SPEECH, tmp_path)))
    command("index", tmp_path)
    path = tmp_path / ".dali-index" / file
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.warns(UserWarning, match=why):
        assert epoch(SPEECH.open(shards)) == expected


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("change", ["label", "more samples", "a file within the padding"])
def test_a_changed_shard_never_gives_what_its_index_remembers(tmp_path, server, remote, change):
    members = members_of(SPEECH, tmp_path, [1, 3])
    shard = write_tar(tmp_path / "s.tar", members)
    command("index", shard)
    size, labels = shard.stat().st_size, [1, 3, 5]
    if change == "label":  # Every header stays the same.
        members["0003.json"], labels = members["0003.json"].replace(b"[3]", b"[7]"), [1, 7]
    elif change == "more samples":
        members |= members_of(SPEECH, tmp_path, [5])
    else:
        members |= {"0003.txt": b"new"}
    assert (write_tar(shard, members).stat().st_size == size) == (change != "more samples")
    data = relocated(shard, tmp_path, server.url) if remote else shard
    if change == "more samples" and not remote:
        with pytest.warns(UserWarning, match="have changed since"):
            assert flat(SPEECH.epoch_ids(SPEECH.open(data, train=False))) == labels
    else:
        with pytest.raises(DataError, match="s.tar.*dali-pipelines index"):
            epoch(SPEECH.open(data, train=False))
    command("index", shard)
    found = flat(SPEECH.epoch_ids(SPEECH.open(data, train=False)))
    assert found == labels[: 2 + (change == "more samples")]


def test_the_same_samples_in_another_order_are_found_by_name(tmp_path):
    members = members_of(SPEECH, tmp_path, [1, 3])
    expected = epoch(SPEECH.open(shard := write_tar(tmp_path / "s.tar", members)))
    command("index", shard)
    write_tar(shard, dict(reversed(members.items())))
    with pytest.warns(UserWarning, match="have changed since"):
        assert epoch(SPEECH.open(shard)) == expected


def test_a_copy_is_checked_within_the_request_for_its_sample(tmp_path, server):
    shards = webdataset(SPEECH, tmp_path / "made", 1, 20)
    command("index", tmp_path / "made")
    shutil.copytree(tmp_path / "made", tmp_path / "copy")
    assert epoch(SPEECH.open(f"{server.url}/copy/s0.tar", train=False)) == epoch(
        SPEECH.open(shards, train=False)
    )
    assert sum(2 < size < 30_000 for name, size in server.sent if name == "s0.tar") == 1  # its end


def test_the_index_may_be_deleted_while_a_loader_runs(tmp_path):
    expected = epoch(SPEECH.open(shards := webdataset(SPEECH, tmp_path)))
    command("index", tmp_path)
    loader = SPEECH.open(shards)
    shutil.rmtree(tmp_path / ".dali-index")
    assert epoch(loader) == expected


def test_pack_writes_an_index(tmp_path, no_scans):
    command("pack", "video", VIDEO.write(tmp_path / "loose", 4), tmp_path / "packed")
    no_scans()
    loader = VIDEO.open(tmp_path / "packed/*.tar", train=False, cache_dir=tmp_path / "cache")
    assert flat(VIDEO.epoch_ids(loader)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("place", "name", "format"),
    [
        ("s.idx", "{:04}", tarfile.GNU_FORMAT),
        ("s.tar.idx", "a b/take 1 {:04}", tarfile.USTAR_FORMAT),
        ("dali_index/s.index", "x" * 120 + "{:04}", tarfile.PAX_FORMAT),
    ],
)
def test_the_files_of_wds2idx_serve(tmp_path, server, no_scans, place, name, format):
    shard = write_tar(tmp_path / "s.tar", members_of(SPEECH, tmp_path, range(4), name), format)
    expected = epoch(SPEECH.open(shard))
    (tmp_path / "dali_index").mkdir()
    subprocess.run([WDS2IDX, shard, tmp_path / place], check=True, capture_output=True)
    no_scans()
    assert epoch(SPEECH.open(f"{server.url}/s.tar")) == expected


@pytest.mark.parametrize("numbers", [[3, 1], [1, 3, 5]])
def test_a_wds2idx_file_of_an_older_shard_gives_no_wrong_sample(tmp_path, numbers):
    shard = write_tar(tmp_path / "s.tar", members_of(SPEECH, tmp_path, [1, 3]))
    subprocess.run([WDS2IDX, shard], check=True, capture_output=True)
    write_tar(shard, members_of(SPEECH, tmp_path, numbers))
    with pytest.warns(UserWarning, match="have changed since"):
        loader = SPEECH.open(shard, train=False)
        assert flat(SPEECH.epoch_ids(loader)) == sorted(numbers)
    names = [loader.get_manifest_sample(n)["audio_filepath"] for n in range(len(numbers))]
    assert names == [f"{number:04}.wav" for number in sorted(numbers)]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_hard_links_that_wds2idx_leaves_out_are_still_samples(tmp_path, format):
    (folder := tmp_path / "files").mkdir()
    for name, content in members_of(SPEECH, tmp_path, [1, 3]).items():
        (folder / name).write_bytes(content)
    for suffix in ".wav", ".json":
        (folder / f"0002{suffix}").hardlink_to(folder / f"0001{suffix}")
    with tarfile.open(shard := tmp_path / "s.tar", "w", format=format) as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
    subprocess.run([WDS2IDX, shard], check=True, capture_output=True)
    assert flat(SPEECH.epoch_ids(SPEECH.open(shard, train=False))) == [1, 1, 3]


def tarred(folder, count=12, shard_id=lambda n: n):
    """A shard for each row, as audio_0.tar and on. Every row is as long as its number."""

    rows = []
    for n in range(count):
        soundfile.write(wav := folder / "a.wav", np.zeros(160 * (n + 1)), 16000)
        write_tar(
            folder / f"audio_{n}.tar", {f"{n}.wav": wav.read_bytes(), "same.wav": wav.read_bytes()}
        )
        rows.append({"audio_filepath": f"{n}.wav", "text": "a", "shard_id": shard_id(n)})
    wav.unlink()
    return rows


def lengths(rows, folder, tars, **options):
    manifest = write_manifest(folder / "rows.jsonl", rows)
    loader = SpeechLoader(
        manifest, tar_filepaths=tars, labels=LABELS, device="cpu", train=False, **options
    )
    return loader, lambda: [int(batch[1]) // 160 - 1 for batch in loader]


def test_a_shard_that_rows_name_is_listed_when_it_is_needed(tmp_path, server):
    _, found = lengths(tarred(tmp_path), tmp_path, f"{server.url}/audio_{{0..11}}.tar")
    assert tars_asked(server) == {"audio_0.tar", "audio_11.tar"}
    assert found() == list(range(12))


@pytest.mark.parametrize("some_lack_ids", [False, True])
def test_shard_id_goes_by_the_number_in_a_shards_name(tmp_path, some_lack_ids):
    rows = [row | {"audio_filepath": "same.wav"} for row in tarred(tmp_path)]
    rows[5] = {"audio_filepath": "5.wav", "text": "a"} if some_lack_ids else rows[5]
    assert lengths(rows, tmp_path, tmp_path / "audio_*.tar")[1]() == list(range(12))


@pytest.mark.parametrize("wrong", [[4], [0, 4]])
def test_a_wrong_shard_id_costs_only_time(tmp_path, wrong):
    rows = tarred(tmp_path, shard_id=lambda n: n + (n in wrong))
    assert lengths(rows, tmp_path, tmp_path / "audio_*.tar")[1]() == list(range(12))


def test_one_bad_row_does_not_have_a_large_bucket_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(row_shards, "_MOST_SEARCHED", 11)
    rows = tarred(tmp_path, shard_id=lambda n: n + (n == 4))
    loader, found = lengths(rows, tmp_path, tmp_path / "audio_*.tar", on_error="skip")
    assert found() == [n for n in range(12) if n != 4]
    assert "4.wav" in (error := str(loader.stats.skipped[0])) and "audio_5.tar" in error


def test_a_missing_shard_is_named_at_the_start(tmp_path):
    with pytest.raises(DataError, match="none.tar"):
        LidarLoader(tmp_path / "none.tar", device="cpu")
