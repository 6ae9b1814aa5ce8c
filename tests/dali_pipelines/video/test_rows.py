"""Rows in other forms than JSON lines: dicts, CSV, TSV, and the videos themselves."""

import csv
import gzip
import io
import json
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest

from dali_pipelines import DataError, Source, VideoTextLoader
from tests.support.kinds import write_tar
from tests.support.video import numbers, row, write_manifest, write_video

TEXTS = ["007", 'she said "no,\tnot él"', "one\n\ntwo", ""]
ROWS = [row("a, b.mp4", 0.08, n / 25, text=text) for n, text in enumerate(TEXTS)]
EXPECTED = [(text, [n, n + 1]) for n, text in enumerate(TEXTS)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_video(tmp_path / "a, b.mp4", 6)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(data, **options):
    options = {"return_dict": True, "train": False, "device": "cpu", "batch_size": 8, **options}
    return VideoTextLoader(data, **options)


def samples(loader):
    with loader:
        return [
            (text, numbers(video[:length]))
            for batch in loader
            for text, video, length in zip(
                batch["text"], batch["video"], batch["video_lens"], strict=True
            )
        ]


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


TABLES = {
    "excel.csv": table(ROWS).encode("utf-8-sig"),
    "quoted.CSV": table(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\n").strip().encode(),
    "unicode.tsv": table(ROWS, delimiter="\t").encode("utf-16"),
    "packed.tsv.gz": gzip.compress(table(ROWS, delimiter="\t").encode()),
    "german.csv": ("Clips;;\n" + table(ROWS, delimiter=";").replace(";0.", ";0,")).encode(),
    "excel.txt": table(ROWS, delimiter="\t").replace("\t0.", "\t0,").encode("utf-16"),
    "index.csv": table([{"": n, **fields} for n, fields in enumerate(ROWS)]).encode(),
    "typed.csv": ("\n" + table(ROWS).replace(",text", ", Text ") + ",,,\r\n").encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_rows(folder, name):
    (folder / name).write_bytes(TABLES[name])
    loader = load(name)
    assert loader.get_manifest_sample(0) == ROWS[0]
    assert samples(loader) == EXPECTED


def test_the_header_tells_whether_spaces_belong_to_the_cells(folder):
    (folder / "spaced.csv").write_text('text, video_filepath, note\nx, "a, b.mp4", 007\n')
    (folder / "tight.csv").write_text('text,video_filepath,note\nx,"a, b.mp4", 007\n')
    notes = [load(name).get_manifest_sample(0)["note"] for name in ("spaced.csv", "tight.csv")]
    assert notes == ["007", " 007"]


def test_a_table_may_be_longer_than_one_read(folder):
    rows = [row("a, b.mp4", 1, text=f"{n}\r\n" + "é" * 50) for n in range(12_000)]
    (folder / "m.csv").write_bytes(table(rows).encode())
    assert load("m.csv").state_dict() == load(write_manifest(folder / "m.jsonl", rows)).state_dict()


def test_bad_rows_of_a_table_are_named_by_their_line_and_can_be_skipped(folder):
    faults = {
        b"a.mp4,1,one, two": "has 4 cells, but the header has 3",
        b"a.mp4,1": "has 2 cells",
        b'a.mp4,"1,5 s",x': "duration is '1,5 s'",
        b"a.mp4,1,x\0": "holds NUL" if sys.version_info >= (3, 11) else "cannot be split",
        b",1,x": "video_filepath is None",
        b"a.mp4,1,\xe9": "is not UTF-8",
        b'a.mp4,1,"No," she said': "cannot be split into cells",
    }
    good = b'"a, b.mp4",,"two\nlines"'
    (folder / "m.csv").write_bytes(b"\n".join([b"video_filepath,duration,text", good, *faults]))
    loader = load("m.csv", on_error="skip")
    assert samples(loader) == [("two\nlines", list(range(6)))]
    for line, (error, cause) in enumerate(zip(loader.stats.skipped, faults.values(), strict=True)):
        assert f"m.csv (line {line + 4}): {cause}" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "clip,name\na.mp4,x\n", "no column video_filepath.*'clip', 'name'"),
        ("m.tsv", "video_filepath\tduration\na.mp4\t1,125\n", "may be 1.125 or 1125 seconds"),
        ("m.csv", "v\0i\0d\0e\0o\0", "NUL.*encoding="),
        ("m.csv", "video_filepath,text,text\n", "several columns named 'text'"),
        ("m.csv", "video_filepath,text\n", "has no samples"),
        ("m.csv", 'video_filepath,text\na,"x\nb,y\n', "from line 2 to line 3"),
        ("m.tsv", 'video_filepath\ttext\na\t"x\nb\nc\ty"\n', "from line 2 to line 4"),
    ],
)
def test_a_table_that_cannot_be_read_is_one_error(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        load(name, on_error="skip")


def test_dicts_as_numpy_and_pandas_give_them_load_in_worker_processes(folder):
    rows = [
        {
            "video_filepath": Path("a, b.mp4"),
            "duration": np.float32(0.08),
            "offset": np.float64(n / 25) if n else float("nan"),
            "text": np.str_(text) if text else float("nan"),
            "lang": None,
            "label": np.int64(n),
            "note": "x" * 100_000,  # So that the index is too large to be held in memory.
        }
        for n, text in enumerate(TEXTS)
    ]
    loader = load(rows, worker_type="process", num_workers=1, fields=["label"])
    rows.clear()
    assert next(iter(loader))["label"].tolist() == [0, 1, 2, 3]
    assert samples(loader) == EXPECTED


def test_dicts_in_sources_and_in_shards(folder):
    assert samples(load([Source(ROWS[:1]), Source(iter(ROWS[1:]))])) == EXPECTED
    shard = write_tar(folder / "v.tar", {"a, b.mp4": (folder / "a, b.mp4").read_bytes()})
    (folder / "a, b.mp4").unlink()
    assert samples(load(ROWS, tar_filepaths=shard)) == EXPECTED
    assert samples(load([row("x.mp4", 1), ROWS[0]], tar_filepaths=shard, on_error="skip")) == [
        EXPECTED[0]
    ]


def test_bad_dicts_are_named_by_their_index(folder):
    faults = [row("a.mp4", -1), "a.mp4", row("a.mp4", 1, x=object()), row("gone.mp4", 1)]
    loader = load([ROWS[0], *faults], on_error="skip")
    assert samples(loader) == EXPECTED[:1]
    assert [error.location for error in loader.stats.skipped] == [f"row {n}" for n in range(1, 5)]
    with pytest.raises(ValueError, match="a list of dicts"):
        load({"video_filepath": ["a.mp4"]})


def test_videos_are_rows_in_sorted_order_with_the_text_beside_them(tmp_path):
    folder = tmp_path / "take [1], é"
    for first, name in (2, "x/c.mp4"), (0, "a.v1.mp4"), (1, "b[0].mp4"), (9, "._a.mp4"):
        write_video(folder / name, 2, first=first)
    (folder / "a.v1.txt").write_text("first\n")
    expected = [("first", [0, 1]), ("", [1, 2]), ("", [2, 3])]
    assert samples(load(f"{folder}/**/*.mp4")) == expected
    write_video(folder / "b0.mp4", 1)
    assert samples(load(folder / "b[0].mp4")) == expected[1:2]
    with pytest.raises(DataError, match=r"\*.avi: .*matches no files"):
        load(folder / "*.avi")
    with pytest.raises(DataError, match="a.v1.txt: counts among manifests.*narrow the pattern"):
        load(folder / "a*")
    with pytest.raises(DataError, match="c.mp4 .row 0.: has no duration"):
        samples(load(folder / "x/*", max_batch_duration=5))


def test_a_pattern_lists_a_remote_folder(folder):
    store = fsspec.filesystem("memory")
    for name, fields in zip(["0.jsonl", "1.jsonl", "2.json", "x/3.jsonl"], ROWS, strict=True):
        line = json.dumps({**fields, "video_filepath": str(folder / "a, b.mp4")})
        store.pipe(f"/{folder.name}/{name}", line.encode())
    assert samples(load(f"memory://{folder.name}/*.jsonl")) == EXPECTED[:2]


def test_text_field_names_the_transcript(folder):
    rows = [{**fields, "caption": fields["text"][::-1]} for fields in ROWS[:2]]
    manifest = write_manifest(folder / "m.jsonl", rows)
    plain, captioned = load(manifest), load(manifest, text_field="caption")
    assert samples(captioned) == [(text[::-1], frames) for text, frames in EXPECTED[:2]]
    with pytest.raises(ValueError, match="digest"):
        plain.load_state_dict(captioned.state_dict())
    with pytest.raises(ValueError, match="m.jsonl: no row has text_field='captoin'.*'caption'"):
        load(manifest, text_field="captoin")
    with pytest.warns(UserWarning, match="the list of rows: no row has text_field='caption'"):
        load([Source(manifest), Source(ROWS)], text_field="caption")


def test_a_state_tells_apart_rows_that_have_no_duration():
    state = load([{"video_filepath": "a.mp4"}]).state_dict()
    load([{"video_filepath": "moved/a.mp4"}]).load_state_dict(state)
    with pytest.raises(ValueError, match="digest"):
        load([{"video_filepath": "b.mp4"}]).load_state_dict(state)


def test_rows_keep_the_digests_of_release_0_1_0(tmp_path):
    """The digests were written by commit bcce352."""
    rows = [row("a.mp4", 1, audio_filepath=7, caption="x"), {"video_filepath": "b.mp4"}]
    assert "1d8d987a5436988dcc429e80" in str(
        load(write_manifest(tmp_path / "m.jsonl", rows)).state_dict()
    )
    members = {"a.mp4": b"", "a.wav": b"", "a.txt": b"x", "a.json": b'{"caption": "y"}'}
    assert "7a93e774750f176ad778b853" in str(
        load(write_tar(tmp_path / "v.tar", members)).state_dict()
    )


def test_a_bad_audio_filepath_matters_only_with_audio(folder):
    rows = [{**ROWS[0], "audio_filepath": 7}]
    assert samples(load(rows)) == EXPECTED[:1]
    with pytest.raises(DataError, match="row 0.: audio_filepath is 7"):
        samples(load(rows, audio=True))
