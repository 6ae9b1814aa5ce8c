"""Raw text, and Hugging Face's tokenizers with their templates."""

import sys

import pytest
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dali_pipelines import DataError, VideoTextLoader
from tests.support.video import row, write_video

VOCABULARY = {"[CLS]": 0, "[PAD]": 1, "[SEP]": 2, "[UNK]": 3, "en": 4, "a": 5, "cat": 6}
TEXTS = ["a cat a dog a cat", "cat", ""]


@pytest.fixture(scope="module")
def batch_of(tmp_path_factory):
    video = write_video(tmp_path_factory.mktemp("video") / "a.mp4", 1)

    def batch_of(rows, **options):
        rows = [row(video, 0.04, **({"text": r} if isinstance(r, str) else r)) for r in rows]
        options = {"return_dict": True, "train": False, "device": "cpu", **options}
        with VideoTextLoader(rows, batch_size=len(rows), **options) as loader:
            return next(iter(loader))

    return batch_of


def core(template="[CLS] $A [SEP]"):
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [(name, VOCABULARY[name]) for name in ("[CLS]", "[SEP]", "en")]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


def wrapped(template="[CLS] $A [SEP]", **named):
    return PreTrainedTokenizerFast(tokenizer_object=core(template), pad_token="[PAD]", **named)


def unpadded(batch):
    return [ids[:n].tolist() for ids, n in zip(batch["tokens"], batch["token_lens"], strict=True)]


def test_without_a_tokenizer_a_dict_has_the_raw_text(batch_of):
    batch = batch_of(["Dr. No, 1962!", {}])
    assert batch["text"] == ["Dr. No, 1962!", ""]
    assert not batch.keys() & {"tokens", "token_lens"}
    assert unpadded(batch_of([{"text": "a", "token_labels": [7, 8]}])) == [[7, 8]]
    with pytest.raises(DataError, match="neither a tokenizer nor labels"):
        batch_of(["a"], return_dict=False, on_error="skip")


@pytest.mark.parametrize("template", ["[CLS] $A [SEP]", "$A [SEP] en", "[CLS] en $A", "$A"])
@pytest.mark.parametrize("most", [None, 4])
def test_the_template_gives_what_the_tokenizer_itself_gives(batch_of, template, most):
    own = wrapped(template, bos_token="[UNK]")
    expected = own(TEXTS, padding=True, truncation=bool(most), max_length=most)["input_ids"]
    options = {"use_start_end_token": "tokenizer", "max_tokens": most}
    assert batch_of(TEXTS, tokenizer=own, **options)["tokens"].tolist() == expected
    ready = [{"token_labels": own.encode(text, add_special_tokens=False)} for text in TEXTS[:2]]
    batch = batch_of([*ready, ""], tokenizer=core(template), pad_id=1, **options)
    assert batch["tokens"].tolist() == expected


def test_a_template_that_cannot_be_followed_is_refused(batch_of):
    (cutting := core()).enable_truncation(9)
    for tokenizer, cause in (cutting, "no_truncation"), (core("$A [SEP] $A"), "more than surround"):
        with pytest.raises(ValueError, match=cause):
            batch_of(TEXTS, tokenizer=tokenizer, use_start_end_token="tokenizer")
    with pytest.raises(ValueError, match="or 'tokenizer'"):
        batch_of(TEXTS, tokenizer=core(), use_start_end_token="template")


@pytest.mark.filterwarnings("error")
def test_a_template_is_applied_where_bos_and_eos_do_not_cover_it(batch_of):
    def ids(tokenizer, **options):
        return unpadded(batch_of(["cat"], tokenizer=tokenizer, **options))[0]

    ends = {"bos_token": "[CLS]", "eos_token": "[SEP]"}
    (padding := core()).enable_padding(length=9)
    assert ids(core()) == ids(wrapped()) == ids(padding) == [0, 6, 2]  # as BERT's
    assert ids(wrapped("[CLS] en $A [SEP]", **ends)) == [0, 4, 6, 2]  # as Whisper's
    assert ids(wrapped("[CLS] $A", **ends)) == ids(wrapped("$A", **ends)) == [0, 6, 2]
    assert ids(padding, use_start_end_token=False) == [6]


def test_max_tokens_keeps_the_start_and_the_end(batch_of, bpe):
    ids = sentencepiece.SentencePieceProcessor(model_file=str(bpe)).encode("red up red up")
    for ends in True, "tokenizer":
        batch = batch_of(["red up red up"], tokenizer=bpe, max_tokens=4, use_start_end_token=ends)
        assert unpadded(batch) == [[1, *ids[:2], 2]]
    assert unpadded(batch_of(["abab", "a"], labels="ab", eos_id=9, max_tokens=3)) == [
        [0, 1, 9],
        [0, 9],
    ]
    with pytest.raises(ValueError, match="max_tokens=1.*at least 2"):
        batch_of(["a"], tokenizer=bpe, max_tokens=1)


@pytest.mark.parametrize(("given", "pad"), [({}, 1), ({"pad_id": 0}, 0), ({"pad_id": -100}, -100)])
def test_pad_id_beside_a_tokenizer(batch_of, given, pad):
    batch = batch_of(["a cat", "a"], tokenizer=wrapped("$A"), **given)
    assert batch["tokens"].tolist() == [[5, 6], [5, pad]]


def test_a_folder_or_a_hub_name_is_a_tokenizer(batch_of, tmp_path, monkeypatch):
    # The hub's cache holds the name, and the hub itself is never asked.
    model, commit = tmp_path / "models--someone--tiny", "0" * 40
    wrapped().save_pretrained(folder := model / "snapshots" / commit)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Version 4 of transformers keeps its own copy of the cache's path.
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(tmp_path), raising=False)
    (folder / "config.json").write_text('{"model_type": "tiny"}')
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    for name in folder, "someone/tiny":
        batch = batch_of(TEXTS, tokenizer=name, use_start_end_token="tokenizer")
        assert unpadded(batch) == expected
    (bare := tmp_path / "bare").mkdir()
    (bare / "config.json").write_text('{"model_type": "bert"}')
    for name in "someone/other", model, bare:
        with pytest.raises(ValueError, match="tokenizer=.*Hugging Face name or folder"):
            batch_of(TEXTS, tokenizer=name)


def test_only_a_name_or_a_folder_needs_transformers(batch_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for path in "bpe.modle.model", "models/bpe.model", "./bpe", "/nowhere/bpe", "a/b/c":
        with pytest.raises(ValueError, match="SentencePiece model, and this file does not exist"):
            batch_of(TEXTS, tokenizer=path)
    with pytest.raises(ValueError, match="pip install transformers"):
        batch_of(TEXTS, tokenizer="someone/tiny")


def test_map_may_make_the_tokens_of_raw_text(tmp_path):
    def tokenize(sample, _):
        return sample | {"tokens": list(sample["text"].encode())}

    path = write_video(tmp_path / "a.mp4", 2)
    rows = [{"video_filepath": path, "text": text} for text in ("ab", "c")]
    options = {"return_dict": True, "batch_size": 2, "train": False, "device": "cpu"}
    (batch,) = VideoTextLoader(rows, map=tokenize, pad_id=-1, **options)
    assert batch["tokens"].tolist() == [[97, 98], [99, -1]]
    assert batch["token_lens"].tolist() == [2, 1]
