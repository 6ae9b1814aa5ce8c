"""Time marks from the word alignments of Lhotse's supervisions."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from python_ops.cuts.conversation.marks import MarkedWords, format_marks, has_marks, strip_marks
from python_ops.cuts.conversation.structs import ALIGNMENT_UNIT, Turn
from python_ops.cuts.lhotse.recordings import plain_cuts
from python_ops.errors import BadData
from python_ops.media.audio.mono import TOLERANCE_SECONDS
from python_ops.storage.lines import MOST_SECONDS, parse_seconds

Word = tuple[str, float, float]
_MARKS_A_SECOND = round(1 / ALIGNMENT_UNIT)


def mark_words(raw: dict[str, Any], turns: list[Turn]) -> bool:
    """Put time marks into the text of each turn that has an alignment. Returns whether any has."""
    found = False
    for number, (supervision, origin) in enumerate(_with_recording_time(raw)):
        if words := _words(supervision):
            written = strip_marks(turns[number].text).split()
            # The text has the capitals and punctuation, which aligners drop.
            words = _respelled(words, written) if len(written) == len(words) else words
            turns[number], found = _aligned(turns[number], words, origin).with_alignment(), True
    return found


def attach_alignments(raw: dict[str, Any], turns: list[Turn], every_turn: bool) -> None:
    """Set `aligned` in the turns without marks that overhang the cut, or in `every_turn`.

    This serves to divide turns at an edge, and the user has not asked for it. So a turn keeps its
    own words, and an alignment that does not fit is ignored, which keeps the turn whole.
    """
    for number, (supervision, origin) in enumerate(_with_recording_time(raw)):
        turn = turns[number]
        if (every_turn or turn.overhang) and "alignment" in supervision:
            with suppress(BadData):
                turns[number] = _own_words_aligned(turn, supervision, origin) or turn


def time_words(raw: dict[str, Any], turns: list[Turn]) -> None:
    """Put time marks around the own words of each turn that has an alignment and no marks yet."""
    for number, (supervision, origin) in enumerate(_with_recording_time(raw)):
        if timed := _own_words_aligned(turns[number], supervision, origin):
            turns[number] = timed.with_alignment()


def _own_words_aligned(turn: Turn, supervision: dict[str, Any], origin: float) -> Turn | None:
    if has_marks(turn.text) or not (words := _words(supervision)):
        return None
    words = _respelled(words, turn.text.split())
    return _aligned(turn, words, _turn_start(turn, words, origin))


def _turn_start(turn: Turn, words: list[Word], origin: float) -> float:
    """Where the turn starts on the alignment's clock. That should be `origin`, its recording time.

    But Shar forgets where a cut began. Words that fill their turn are then centred in it.
    """
    first, last, length = words[0][1], words[-1][2], turn.end - turn.start
    fits = origin - TOLERANCE_SECONDS <= first and last <= origin + length + TOLERANCE_SECONDS
    if fits or length - (last - first) > 2 * TOLERANCE_SECONDS:
        return origin
    return (first + last - length) / 2


def _with_recording_time(raw: dict[str, Any]) -> Iterator[tuple[dict[str, Any], float]]:
    """Each supervision, and its start in the recording, which is what alignments count from."""
    for _, cut in plain_cuts(raw):
        for turn in cut.get("supervisions") or []:
            yield turn, float(cut.get("start", 0)) + float(turn["start"])


def _words(supervision: dict[str, Any]) -> list[Word]:
    words = []
    try:
        for item in (supervision.get("alignment") or {}).get("word") or ():
            if isinstance(item, dict):  # as Lhotse wrote them before 1.8
                item = item["symbol"], item["start"], item["duration"]
            word, start, duration, *_ = item
            if word.strip():  # An empty one is a pause.
                start = parse_seconds("a word's start", start, -MOST_SECONDS)
                end = start + parse_seconds("a word's duration", duration)
                words.append((word.strip(), start, end))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadData(
            f"the alignment of its turn {supervision.get('id')} is no list of symbol, start "
            "and duration"
        ) from None
    return words


def _respelled(words: list[Word], written: list[str]) -> list[Word]:
    """The `written` words at the alignment's times. Words that it lacks share the time between."""
    if not written:
        return words
    if len(written) == len(words):
        return [(own, start, end) for own, (_, start, end) in zip(written, words, strict=True)]
    timed: list[Word] = []
    theirs = [_letters(word) for word, *_ in words]
    matcher = difflib.SequenceMatcher(None, list(map(_letters, written)), theirs, autojunk=False)
    for _, low, high, first, last in matcher.get_opcodes():
        if high - low == last - first:
            timed += _respelled(words[first:last], written[low:high])
        elif high > low:
            start = words[first][1] if first < last or not first else words[first - 1][2]
            end = words[last - 1][2] if first < last else words[min(last, len(words) - 1)][1]
            timed.append((" ".join(written[low:high]), start, max(start, end)))
    return timed


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word)).casefold()


def _aligned(turn: Turn, words: list[Word], origin: float) -> Turn:
    pairs, length = [], turn.end - turn.start
    for word, start, end in words:
        if start < origin - TOLERANCE_SECONDS or end > origin + length + TOLERANCE_SECONDS:
            raise BadData(
                f"the word {word!r} is aligned at {start:g} to {end:g} s, but its turn lies at "
                f"{origin:g} to {origin + length:g} s: alignments count from the recording's start"
            )
        first, last = (
            round(min(max(0, t - origin), length) * _MARKS_A_SECOND) for t in (start, end)
        )
        pairs.append(MarkedWords(first, last, [word]))
    return replace(turn, aligned=format_marks(pairs))
