"""Time marks from the word alignments of Lhotse's supervisions."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from python_ops.audio.mono import TOLERANCE_SECONDS
from python_ops.duplex.conversation import Turn
from python_ops.duplex.marks import Marked, format_marks, strip_marks
from python_ops.duplex.recordings import plain_cuts
from python_ops.errors import BadData
from python_ops.storage.lines import MOST_SECONDS, parse_seconds

_MARKS_A_SECOND = 1000


def mark_words(raw: dict[str, Any], turns: list[Turn]) -> bool:
    """Replace each of a cut's turns that has an alignment. Returns whether any has."""
    found = False
    for number, (supervision, zero) in enumerate(_with_recording_time(raw)):
        try:
            words = _words(supervision)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise BadData(
                f"the alignment of its turn {supervision.get('id')} is no list of symbol, start "
                "and duration"
            ) from None
        if words:
            turns[number], found = _marked(turns[number], words, zero), True
    return found


def _with_recording_time(raw: dict[str, Any]) -> Iterator[tuple[dict[str, Any], float]]:
    """Each supervision, and its start in the recording, which is what alignments count from."""
    for _, cut in plain_cuts(raw):
        for turn in cut.get("supervisions") or []:
            yield turn, float(cut.get("start", 0)) + float(turn["start"])


def _words(supervision: dict[str, Any]) -> list[tuple[str, float, float]]:
    words = []
    for item in (supervision.get("alignment") or {}).get("word") or ():
        if isinstance(item, dict):  # as Lhotse wrote them before 1.8
            item = item["symbol"], item["start"], item["duration"]
        word, start, duration, *_ = item
        if word.strip():  # An empty one is a pause.
            start = parse_seconds("a word's start", start, -MOST_SECONDS)
            words.append(
                (word.strip(), start, start + parse_seconds("a word's duration", duration))
            )
    return words


def _marked(turn: Turn, words: list[tuple[str, float, float]], zero: float) -> Turn:
    # The text has the capitals and punctuation, which aligners drop.
    written, length = strip_marks(turn.text).split(), turn.end - turn.start
    written = written if len(written) == len(words) else [word for word, *_ in words]
    pairs = []
    for word, (_, start, end) in zip(written, words, strict=True):
        if start < zero - TOLERANCE_SECONDS or end > zero + length + TOLERANCE_SECONDS:
            raise BadData(
                f"the word {word!r} is aligned at {start:g} to {end:g} s, but its turn lies at "
                f"{zero:g} to {zero + length:g} s: alignments count from the recording's start"
            )
        first, last = (round(min(max(0, t - zero), length) * _MARKS_A_SECOND) for t in (start, end))
        pairs.append(Marked(first, last, [word]))
    return replace(turn, text=format_marks(pairs), unit=1 / _MARKS_A_SECOND)
