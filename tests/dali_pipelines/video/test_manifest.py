"""Manifests as people save them, and the text in them."""

import gzip
import json
import unicodedata

import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from dali_pipelines import DataError, Source, VideoTextLoader
from tests.support.video import LABELS, clips, loader_of, numbers, row, write_manifest, write_video

NAME = "dir, één/a b.mp4"
ROWS = [row(NAME, 0.4, n, text=f"row {'abc'[n]}") for n in range(3)]
CLEAN = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in ROWS)
VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \t\n")).encode(),
    "no final newline": CLEAN.strip().encode(),
    "numbers as strings": CLEAN.replace("0.4", '"0.4"').replace(": 1,", ': " 1",').encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "video_filename": CLEAN.replace("video_filepath", "video_filename").encode(),
    "joined with boms": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(True)),
    "from macos": unicodedata.normalize("NFD", CLEAN).encode(),
    "null offset": CLEAN.replace('"offset": 0', '"offset": null').encode(),
}


@pytest.fixture
def folder(tmp_path):
    write_video(tmp_path / NAME, 75)
    return tmp_path


def load(manifest, **options):
    return VideoTextLoader(manifest, labels=LABELS, train=False, device="cpu", **options)


def tokens(folder, rows, **options):
    loader = loader_of(folder, [row(NAME, 0.04, **fields) for fields in rows], **options)
    return [ids[:n].tolist() for batch in loader for ids, n in zip(*batch[2:], strict=True)]


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_load_as_the_clean_file(folder, name):
    (folder / "clean.jsonl").write_text(CLEAN)
    (folder / "a, b {0..1}.json").write_bytes(VARIANTS[name])
    clean, variant = load(folder / "clean.jsonl"), load(str(folder / "a, b {0..1}.json"))
    assert variant.state_dict() == clean.state_dict()
    for ours, theirs in zip(variant, clean, strict=True):
        assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"video_filepath": "a.mp4", "dura', "not valid JSON"),
        (b'{"video_filepath": "a.mp4", "duration": "PT1X"}', "duration is 'PT1X'"),
        (b'{"video_filepath": "a.mp4", "duration": -1}', "duration is -1"),
        (b'{"video_filepath": "a.mp4", "duration": NaN}', "duration is nan"),
        (b'{"video_filepath": "a.mp4", "duration": "long"}', "duration is 'long'"),
        (b'{"video_filepath": "a.mp4", "duration": 1, "offset": -2}', "offset is -2"),
        (b'{"video_filepath": "a.mp4", "duration": 1, "token_labels": "ab"}', "token_labels"),
        (b'{"duration": 1}', "video_filepath"),
        (b'{"video_filepath": "\xe9.mp4", "duration": 1}', "not UTF-8"),
        (b"17", "an object is needed"),
    ],
)
def test_a_broken_line_is_named_and_can_be_skipped(folder, line, cause):
    first, *rest = CLEAN.encode().splitlines()
    (manifest := folder / "m.jsonl").write_bytes(b"\n".join([first, b"", line, *rest]))
    batches = iter(load(manifest))
    next(batches)
    with pytest.raises(DataError, match=f"m.jsonl .line 3.: .*{cause}"):
        next(batches)
    loader = load(manifest, on_error="skip", max_batch_duration=9, min_duration=0.1)
    assert (len(clips(loader)), len(loader.stats.skipped)) == (3, 1)


@pytest.mark.parametrize("needs", ["max_batch_duration", "min_duration", "max_duration"])
def test_no_duration_is_the_whole_file_unless_an_option_needs_it(folder, needs):
    rows = [row(NAME, 1), {"video_filepath": NAME}, row(NAME, None, 2)]
    frames = [numbers(clip) for clip in clips(loader_of(folder, rows))]
    assert frames == [list(range(25)), list(range(75)), list(range(50, 75))]
    with pytest.raises(DataError, match=f"rows.jsonl .line [23].: has no duration.*{needs}"):
        clips(loader_of(folder, rows, **{needs: 1}))
    loader = loader_of(folder, rows, on_error="skip", **{needs: 1})
    assert (len(clips(loader)), len(loader.stats.skipped)) == (1, 2)


def test_several_manifests(folder):
    paths = [write_manifest(folder / f"m{n:02}.jsonl", [ROWS[n]]) for n in range(3)]
    for given in (
        paths,
        ", ".join(map(str, paths)),
        f"{folder}/m{{00..02}}.jsonl",
        f"{folder}/m{{00,01,02}}.jsonl",
        f"{folder}/m0[0..2].jsonl",
        f"{folder}/m*.jsonl",
        f"{folder}/m0[10].jsonl,{folder}/**/m?2.jsonl",
        [Source(paths[0]), Source(paths[1:])],
    ):
        assert [numbers(clip)[0] for clip in clips(load(given))] == [0, 25, 50]
    with pytest.raises(DataError, match="m03.jsonl.*No such file"):
        load(f"{folder}/m{{00..03}}.jsonl")


def test_paths_are_relative_to_the_manifest_then_the_working_directory(tmp_path, monkeypatch):
    for first, name in enumerate(["m/a.mp4", "a.mp4", "b.mp4", "home/c.mp4"]):
        write_video(tmp_path / name, 1, first=first)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_manifest(tmp_path / "m/m.jsonl", [row(n, 0.04) for n in ("a.mp4", "b.mp4", "~/c.mp4")])
    loader = load("m/m.jsonl")
    monkeypatch.chdir("/")
    assert [numbers(clip) for clip in clips(loader)] == [[0], [2], [3]]


def test_filters_and_sample_ids(folder):
    rows = [row(NAME, seconds, note=seconds) for seconds in (0.1, 0.2, 3, 0.4, 0.3, 0.25)]
    limits = {"min_duration": 0.2, "max_duration": 0.4, "max_utts": 3}
    loader = loader_of(folder, rows, return_sample_id=True, batch_size=9, **limits)
    (batch,) = loader
    assert [t.dtype for t in batch] == [torch.uint8, *[torch.int64] * 3, torch.int32]
    assert (type(batch), batch[2].shape, len(loader.dataset)) == (tuple, (3, 0), 3)
    assert [loader.get_manifest_sample(n)["note"] for n in batch[4]] == [0.2, 0.4, 0.3]
    with pytest.raises(ValueError, match="rows.jsonl.*no samples"):
        loader_of(folder, rows, min_duration=5)


def test_a_rewritten_manifest_is_indexed_anew_but_a_running_loader_keeps_its_rows(folder):
    running = loader_of(folder, ROWS)
    assert [numbers(clip)[0] for clip in clips(loader_of(folder, ROWS[::-1]))] == [50, 25, 0]
    assert [numbers(clip)[0] for clip in clips(running)] == [0, 25, 50]


def test_where_text_comes_from(folder):
    (folder / "t.txt").write_bytes("b\r\nc\r\n".encode("utf-8-sig"))
    rest = {"text_filepath": "t.txt", "normalized_text": "d"}
    rows = [{"text": "a", **rest}, rest, {"normalized_text": "d"}, {"text": "", **rest}, {}]
    rows.append({"text": "a", "token_labels": [7, 8]})
    assert tokens(folder, rows, batch_size=6) == [[0], [1, 26, 2], [3], [], [], [7, 8]]
    with pytest.raises(DataError, match="gone.txt.*line 1"):
        tokens(folder, [{"text_filepath": "gone.txt"}])


def test_sentencepiece(folder, bpe):
    model = sentencepiece.SentencePieceProcessor(model_file=str(bpe))
    rows, ids = [{"text": "red up"}, {}], model.encode("red up")
    for tokenizer in bpe, str(bpe), model:
        assert tokens(folder, rows, tokenizer=tokenizer) == [[1, *ids, 2], [1, 2]]
    assert tokens(folder, rows, tokenizer=bpe, use_start_end_token=False) == [ids, []]
    (batch,) = loader_of(folder, [row(NAME, 1, **r) for r in rows], tokenizer=bpe, batch_size=2)
    assert batch[2][1].tolist() == [1, 2] + [model.pad_id()] * len(ids)


def test_hugging_face_and_nemo_tokenizers(folder):
    core = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "hi": 2, "?": 3}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    assert tokens(folder, [{"text": "hi hi"}], tokenizer=wrapped) == [[0, 2, 2, 1]]

    class Nemo:
        bos_id, eos_id, pad_id = -1, 0, None

        def text_to_ids(self, text):
            return [len(word) for word in text.split()]

    assert tokens(folder, [{"text": "a bcd"}], tokenizer=Nemo()) == [[1, 3, 0]]


def test_aggregate_tokenizer(folder, bpe):
    model = sentencepiece.SentencePieceProcessor(model_file=str(bpe))
    red, tokenizer = model.encode("red"), {"en": bpe, "es": model}
    shifted = [token + model.vocab_size() for token in red]
    spans = [{"str": "red", "lang": "es"}, {"str": "red", "lang": "en"}]
    rows = [{"text": "red", "lang": "en"}, {"text": "red", "lang": "es"}, {"text": spans}]
    assert tokens(folder, rows, tokenizer=tokenizer) == [red, shifted, shifted + red]
    with pytest.raises(DataError, match="lang is 'fr'"):
        tokens(folder, [{"text": "red", "lang": "fr"}], tokenizer=tokenizer)
    tagged = Source(
        write_manifest(folder / "m.jsonl", [row(NAME, 1, text="red")]), tags={"lang": "es"}
    )
    assert next(iter(VideoTextLoader([tagged], tokenizer=tokenizer)))[2].tolist() == [shifted]


ENGLISH = {
    "Dr. Smith & Mr. O'Neil": "doctor smith and mister o'neil",
    "1,234 cats": "one thousand two hundred and thirty four cats",
    "at 10:05pm, the 21st": "at ten five pm the twenty first",
    "50% of 3.14.": "fifty percent of three point one four",
    "$5.50 café": "five dollars and fifty cents cafe",
    "take 5 100 times": "take five one hundred times",
    "1984 mp3 10:00": "one thousand nine hundred and eighty four mp three ten",
    "Mrs. May. dr who, Jan. 1st. a+b": "missus may dr who january first a plus b",
    "$1, $0.01, $2 million": "one dollar one cent two million dollars",
    "9" * 40: " ".join(["nine"] * 40),
}


def test_english(folder):
    got = tokens(folder, [{"text": text} for text in ENGLISH], batch_size=16)
    assert ["".join(LABELS[index] for index in ids) for ids in got] == list(ENGLISH.values())


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" Ab 1 ", {"parser": "base"}, [0, 1, 2]),
        ("Ab", {"normalize": False, "unk_index": 9}, [9, 1]),
        ("ab", {"blank_index": 0, "bos_id": 0, "eos_id": 8}, [0, 1, 8]),
        ("Ё, e\u0301!ж", {"parser": "ru", "labels": list("еж e")}, [0, 2, 3, 2, 1]),
        ("A <NOISE> b", {"labels": ["a", "b", " ", "<NOISE>"]}, [0, 2, 3, 2, 1]),
        ("a, b", {"labels": list("ab ,")}, [0, 3, 2, 1]),
        ("ab", {"parser": lambda text: [5] * len(text)}, [5, 5]),
        ("ab", {"parser": lambda text: text[::-1]}, [1, 0]),
    ],
)
def test_character_options(folder, text, options, expected):
    assert tokens(folder, [{"text": text}], **{"labels": list("ab "), **options}) == [expected]


def test_unknown_characters_are_counted_and_padding_uses_pad_id(folder):
    rows = [row(NAME, 1, text=text) for text in ("axyb", "a")]
    loader = loader_of(folder, rows, labels="ab", pad_id=-100, batch_size=2)
    assert [batch[2].tolist() for batch in loader] == [[[0, 1], [0, -100]]]
    assert loader.stats.unknown_characters == 2
