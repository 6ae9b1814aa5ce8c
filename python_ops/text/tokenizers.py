"""SentencePiece, Hugging Face and NeMo tokenizers behind one small interface."""

import itertools
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import sentencepiece

from python_ops import arguments
from python_ops.errors import BadData
from python_ops.text.loading import load_tokenizer
from python_ops.text.templates import encoded_ids
from python_ops.workers.pickling import TextFunction

_KINDS = (
    "a SentencePiece model path or processor, a Hugging Face tokenizer or its name or folder, "
    "an object with text_to_ids, or a dict of language to tokenizer"
)


class HasTextToIds(Protocol):
    """NeMo's tokenizers."""

    def text_to_ids(self, text: str, /) -> Any: ...


class HasEncode(Protocol):
    """SentencePiece's and Hugging Face's tokenizers."""

    def encode(self, *args: Any, **kwargs: Any) -> Any: ...


TokenizerLike = str | os.PathLike[str] | HasTextToIds | HasEncode


class Tokenizer:
    """Special ids are None where the tokenizer has none."""

    def __init__(
        self,
        encode: Callable[[str, str | None], Any],
        bos: int | None = None,
        eos: int | None = None,
        pad: int | None = None,
        unk: int | None = None,
        by_language: bool = False,
    ) -> None:
        self._encode = TextFunction(lambda *given: list(map(int, encode(*given))), None)
        self.bos, self.eos, self.pad, self.unk, self.by_language = bos, eos, pad, unk, by_language

    def encode(self, text: str, lang: str | None = None) -> list[int]:
        """Ids without BOS or EOS."""
        if not text:
            return []
        if "\0" in text:
            raise BadData("the text holds a NUL character")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadData("the text holds half of a Unicode surrogate pair") from None
        return self._encode(text, lang)


def adapt(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, Mapping):
        return _aggregate(tokenizer)
    tokenizer = loaded(tokenizer)
    ids: Any = [_special_id(tokenizer, name) for name in ("bos", "eos", "pad", "unk")]
    if hasattr(tokenizer, "text_to_ids"):
        if hasattr(tokenizer, "tokenizers_dict"):
            return _nemo_aggregate(tokenizer)
        return Tokenizer(lambda text, _: tokenizer.text_to_ids(text), *ids)
    if isinstance(tokenizer, sentencepiece.SentencePieceProcessor):
        return Tokenizer(lambda text, _: tokenizer.encode(text, out_type=int), *ids)
    if isinstance(tokenizer, bytes) or not hasattr(tokenizer, "encode"):
        arguments.refuse("tokenizer", tokenizer, _KINDS)
    return Tokenizer(lambda text, _: encoded_ids(tokenizer, text, False), *ids)


def loaded(tokenizer: Any) -> Any:
    """The tokenizer itself, also where its path or name was given."""
    return load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer


def _special_id(tokenizer: Any, name: str) -> int | None:
    for attribute in f"{name}_id", f"{name}_token_id", name:
        value = getattr(tokenizer, attribute, None)
        if callable(value) and attribute != name:  # Hugging Face's `pad` pads a batch.
            value = value()
        if isinstance(value, numbers.Integral) and int(value) >= 0:
            return int(value)
    return None


def _vocabulary_size(lang: str, tokenizer: Any) -> int:
    # A Hugging Face tokenizer's vocab_size leaves out its added tokens; its length does not.
    if hasattr(tokenizer, "__len__") and not hasattr(tokenizer, "text_to_ids"):
        return len(tokenizer)
    for attribute in "vocab_size", "get_vocab_size", "vocab":
        value = getattr(tokenizer, attribute, None)
        value = value() if callable(value) else value
        if value is not None:
            return value if isinstance(value, int) else len(value)
    return arguments.refuse(f"tokenizer[{lang!r}]", tokenizer, "a tokenizer with a vocab_size")


def _aggregate(by_language: Mapping[str, Any]) -> Tokenizer:
    if not by_language:
        arguments.refuse("tokenizer", by_language, _KINDS)
    objects = {lang: loaded(tokenizer) for lang, tokenizer in by_language.items()}
    members = {lang: adapt(tokenizer) for lang, tokenizer in objects.items()}
    sizes = itertools.starmap(_vocabulary_size, objects.items())
    shifts = dict(zip(objects, itertools.accumulate(sizes, initial=0), strict=False))

    def encode(text: str, lang: str | None) -> list[int]:
        known = _known_language(lang, members)
        return [token + shifts[known] for token in members[known].encode(text)]

    return Tokenizer(encode, by_language=True)


def _nemo_aggregate(tokenizer: Any) -> Tokenizer:
    def encode(text: str, lang: str | None) -> list[int]:
        return tokenizer.text_to_ids(text, _known_language(lang, tokenizer.tokenizers_dict))

    return Tokenizer(encode, by_language=True)


def _known_language(lang: str | None, languages: Mapping[str, Any]) -> str:
    if lang is None or lang not in languages:
        raise BadData(f"lang is {lang!r}, but the tokenizers are for {list(languages)}")
    return lang
