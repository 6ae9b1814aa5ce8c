"""Inputs that would take all memory are refused before they do."""

import gzip
import json
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_pipelines import DataError, DuplexLoader, Loader, Source, VideoTextLoader
from python_ops.errors import BadData
from python_ops.storage.lines import json_lines, text_lines
from python_ops.storage.paths import expand
from tests.support.kinds import KINDS, flat, write_tar
from tests.support.users import Words

MIB = 2**20
VIDEO = KINDS["video"]


@contextmanager
def memory_below(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def write_gzip(path, before, repeated, times, after):
    """Gzip files may be joined, so the long part is compressed only once."""
    before, repeated, after = (gzip.compress(part, 1) for part in (before, repeated, after))
    path.write_bytes(before + repeated * times + after)
    return path


@pytest.mark.parametrize("name", ["video", "duplex"])
def test_a_huge_line_is_a_bad_sample(tmp_path, name):
    kind = KINDS[name]
    first, second = kind.write(tmp_path, 2).read_bytes().splitlines()
    before, after = first + b'\n{"text": "', b'"}\n' + second
    manifest = write_gzip(tmp_path / "m.jsonl.gz", before, b"a" * MIB, 200, after)
    with memory_below(100 * MIB):
        loader = kind.open(manifest, train=False, on_error="skip")
    assert flat(kind.epoch_ids(loader)) == [0, 1]
    (error,) = loader.stats.skipped
    assert (error.path, error.location) == (str(manifest), "line 2") and "64 MiB" in error.cause


def test_an_array_with_a_huge_item_is_refused(tmp_path):
    path = write_gzip(tmp_path / "m.json.gz", b'[{}, {"text": "', b"a" * MIB, 200, b'"}]')
    with memory_below(100 * MIB), pytest.raises(DataError, match="item 2.*64 MiB"):
        VIDEO.open(path)


def test_a_huge_line_of_plain_text_is_a_bad_sample(tmp_path):
    path = write_gzip(tmp_path / "texts.txt.gz", b"", b"a" * MIB, 200, b"")
    with memory_below(100 * MIB), pytest.raises(DataError, match="line 1.*64 MiB"):
        list(DuplexLoader(path, tokenizer=Words(), device="cpu"))


def test_a_huge_text_file_is_a_bad_sample(tmp_path):
    members = {"a.mp4": VIDEO.content(tmp_path), "a.json": bytes(65 * MIB)}
    shard = write_tar(tmp_path / "v.tar", members)
    with memory_below(20 * MIB), pytest.raises(DataError, match="a.mp4.*64 MiB"):
        list(VideoTextLoader(None, tar_filepaths=shard, device="cpu"))


def test_an_array_on_one_line_may_be_larger_than_the_limit(tmp_path):
    line = VIDEO.write(tmp_path, 1).read_bytes().strip()
    wide = line[:-1] + b', "notes": "' + b"a" * MIB + b'"},'
    with memory_below(40 * MIB):
        loader = VIDEO.open(write_gzip(tmp_path / "m.json.gz", b"[", wide, 80, line + b"]"))
    assert len(loader) == 81 and VIDEO.ids(next(iter(loader))) == [0]


def in_chunks(content, size, first=8):
    return [content[:first], *(content[n : n + size] for n in range(first, len(content), size))]


texts = st.text('"\\[]{},: aé\n', max_size=6)
values = st.recursive(
    texts | st.integers(), lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=6
)


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(texts, values, max_size=3), max_size=4),
    st.integers(1, 9),
    st.booleans(),
)
def test_an_arrays_items_are_those_that_json_finds(items, size, indent):
    content = json.dumps(items, indent=indent or None, ensure_ascii=False).encode()
    runs = list(json_lines(in_chunks(content, size)))
    assert [json.loads(line) for _, lines in runs for line in lines] == items
    assert flat(numbers for numbers, _ in runs) == list(range(1, len(items) + 1))


@pytest.mark.parametrize(
    "content", [b'[{"a": 1}, {"a"', b"[{}, {}", b"[{},]", b"[{},,{}]", b"[{}] [{}]"]
)
def test_a_broken_array_is_refused(content):
    with pytest.raises(BadData, match="not valid JSON"):
        list(json_lines([content]))


@given(st.text("ab \r\n", max_size=30), st.integers(1, 5))
def test_lines_do_not_depend_on_where_chunks_end(text, size):
    expected = [(n, line) for n, line in enumerate(text.encode().splitlines(), 1) if line.strip()]
    runs = text_lines(in_chunks(text.encode(), size, size))
    assert flat(zip(*run, strict=True) for run in runs) == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..9999}/{0..9999}/{0..9999}.tar",
        "_OP_0..1999_CL_-[0..1999].tar",
        "{a,b}" * 40,
        "{0..99999999999999999999999}.tar",
        ["{0..599999}.tar"] * 2,
        "a{0..599999}.tar,b{0..599999}.tar",
    ],
)
def test_braces_for_too_many_files_are_refused(pattern):
    with memory_below(MIB), pytest.raises(ValueError, match="tar_filepaths.*1,000,000 files"):
        VideoTextLoader(None, tar_filepaths=pattern)


def test_ranges_multiply_within_a_path_and_add_up_across_commas():
    assert expand("data", "/{a,b}/{08..10}") == [f"/{x}/{n:02}" for x in "ab" for n in (8, 9, 10)]
    paths = expand("data", "/a{0..1999},/b{0..1999}")
    assert paths == [f"/{x}{n}" for x in "ab" for n in range(2000)]


@pytest.mark.parametrize("option", ["samples_per_epoch", "prefetch", "num_workers"])
def test_huge_counts_are_refused(option):
    with memory_below(MIB), pytest.raises(ValueError, match=f"{option}=1000000000000 .* at most"):
        Loader([{"x": 0}], **{option: 10**12})


def test_a_data_set_of_endless_length_is_refused():
    with pytest.raises(ValueError, match="1,000,000,000,000 samples"):
        Loader(range(10**12), samples_per_epoch=10)


@pytest.mark.parametrize(
    ("weights", "expected"), [((1e308, 1e308), [0, 0, 1, 1]), ((1e-300, 10**12), [1, 1, 1, 1])]
)
def test_weights_are_shares_however_large(weights, expected):
    sources = [Source([{"x": n}] * 2, weight) for n, weight in enumerate(weights)]
    (batch,) = Loader(sources, batch_size=10**12, device="cpu")
    assert sorted(batch["x"].tolist()) == expected
