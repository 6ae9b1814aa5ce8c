"""Text to the indices of character labels."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from anyascii import anyascii

from python_ops import arguments
from python_ops.errors import BadData
from python_ops.text import english
from python_ops.workers.pickling import TextFunction

_NOT_CYRILLIC = re.compile("[^\u0400-\u04ff]+")


class CharacterParser:
    def __init__(
        self,
        labels: Iterable[str],
        parser: str | Callable[[str], Any],
        normalize: bool,
        unk_index: int,
        blank_index: int,
    ) -> None:
        listed = list(labels) if isinstance(labels, Iterable) else []
        if not listed or not all(isinstance(label, str) and label for label in listed):
            arguments.refuse("labels", labels, "a list of strings")
        if not callable(parser):
            arguments.choice("parser", parser, ("en", "base", "ru"))
        self.labels = listed
        self._indices = {label: index for index, label in enumerate(listed)}
        self._words = {label for label in listed if len(label) > 1}
        self._parser = TextFunction(parser) if callable(parser) else parser
        self._normalize = arguments.flag("normalize", normalize)
        self._unk = arguments.integer("unk_index", unk_index, None)
        self._blank = arguments.integer("blank_index", blank_index, None)

    @property
    def drops_unknown(self) -> bool:
        return self._unk == self._blank

    def encode(self, text: str) -> tuple[list[int], int]:
        """The indices, and how many characters were not among the labels."""
        if callable(self._parser):
            parsed = self._parser(text)
            if parsed is None:
                raise BadData(f"the parser refused the text {text!r}")
            if not isinstance(parsed, str):
                return list(map(int, parsed)), 0
            text = parsed
        elif self._normalize:
            text = self._normalized(text)
        symbols: list[str] = []
        for word in text.split(" "):
            symbols += [" ", word] if word in self._words else [" ", *word]
        found = [self._indices.get(symbol) for symbol in symbols[1:]]
        indices = (self._unk if index is None else index for index in found)
        return [index for index in indices if index != self._blank], found.count(None)

    def _normalized(self, text: str) -> str:
        if self._words and not self._words.isdisjoint(text.split()):
            # A label such as <noise> has to outlive lower-casing and the loss of punctuation.
            labels = "|".join(map(re.escape, self._words))
            pieces = re.split(rf"(?<!\S)({labels})(?!\S)", text)
            pieces[::2] = map(self._normalized, pieces[::2])
            return " ".join(filter(None, pieces))
        text = unicodedata.normalize("NFC", text)
        if self._parser == "en":
            return english.normalize(text, self._indices)
        text = text.strip().lower()
        if self._parser == "ru":
            text = _NOT_CYRILLIC.sub(lambda match: anyascii(match[0]).lower(), text)
            kept = (c if c.isalnum() or c in self._indices else " " for c in text.replace("ё", "е"))
            return " ".join("".join(kept).split())
        return text
