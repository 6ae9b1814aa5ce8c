"""moshi-finetune's data as cuts: a list of stereo files, with a JSON file of words beside each."""

import posixpath
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

from python_ops.cuts.conversation.marks import MarkedWords, format_marks
from python_ops.cuts.conversation.structs import ALIGNMENT_UNIT, GRACE_SECONDS
from python_ops.cuts.lhotse.cuts import MARK_UNIT_FIELD
from python_ops.cuts.lhotse.inputs import Item, first_objects, manifest_items
from python_ops.errors import BadData, redact
from python_ops.storage.files import Storage, each_file, for_each_file
from python_ops.storage.lines import decode_text, parse_object, parse_seconds, read_small
from python_ops.storage.paths import absolute, resolve
from python_ops.storage.tables import TableWriter, cached_table

AGENT_CHANNEL, USER_CHANNEL = 0, 1
_AGENT = "SPEAKER_MAIN"
_LONGEST_PAUSE = 1.0
"""The seconds between two words of one turn. A longer pause ends it."""


class _Word(NamedTuple):
    start: float
    end: float
    text: str


def is_moshi_row(row: dict[str, Any]) -> bool:
    is_other = row.keys() & {"type", "supervisions", "recording", "text", "input_ids"}
    return isinstance(row.get("path"), str) and "duration" in row and not is_other


def moshi_manifests(storage: Storage, manifests: list[str]) -> list[str]:
    """Those that begin with such a row. It is cached, so that a second start reads none of them."""

    def fill(table: TableWriter) -> None:
        firsts = for_each_file(lambda path: first_objects(storage, path, 1), manifests)
        found = (any(map(is_moshi_row, first)) for first in firsts)
        table.notes["manifests"] = list(compress(manifests, found))

    key = storage.versions(manifests), storage.encoding
    return cached_table(storage.cache, "moshi", key, fill).notes["manifests"] if manifests else []


def audio_path(row: dict[str, Any], manifest: str) -> str:
    return resolve(row["path"], manifest, absolute("."))


def words_path(row: dict[str, Any], manifest: str) -> str:
    path = audio_path(row, manifest)
    path, mark, query = path.partition("?") if path.startswith("http") else (path, "", "")
    return f"{posixpath.splitext(path)[0]}.json{mark}{query}"


def words_versions(storage: Storage, manifest: str) -> list[str]:
    """For a cache key, as the index holds the words."""
    _, paths = _rows(storage, manifest)

    def version(number: int) -> str:
        try:
            return storage.version(paths[number])
        except BadData:
            return "missing"

    return list(each_file(version, paths))


def moshi_items(storage: Storage, manifest: str) -> Iterator[Item]:
    items, paths = _rows(storage, manifest)

    def converted(number: int) -> Item:
        item = items[number]
        if isinstance(row := item.content, BadData):
            return item
        if not is_moshi_row(row):
            return item._replace(content=BadData("needs a path and a duration, as the first has"))
        try:
            with storage.open(paths[number]) as extent:
                notes = parse_object(decode_text(read_small(extent), storage.encoding).encode())
            return item._replace(content=_cut(row, manifest, notes), is_moshi=True)
        except BadData as error:
            return item._replace(content=BadData(redact(f"{paths[number]}: {error}")))

    return each_file(converted, paths)


def _rows(storage: Storage, manifest: str) -> tuple[list[Item], list[str]]:
    """Its items, and each one's file of words. The manifest stands in for that of a broken row."""
    items = list(manifest_items(storage, manifest))
    rows = (item.content if isinstance(item.content, dict) else {} for item in items)
    return items, [words_path(row, manifest) if is_moshi_row(row) else manifest for row in rows]


def _cut(row: dict[str, Any], manifest: str, notes: dict[str, Any]) -> dict[str, Any]:
    name, duration = row["path"], parse_seconds("its row's duration", row["duration"])
    turns = [
        _supervision(words, channel) | {"recording_id": name}
        for channel, spoken in _words(notes.pop("alignments", None), duration).items()
        for words in _turns(spoken)
    ]
    turns.sort(key=lambda turn: turn["start"])
    source = {"type": "file", "channels": [0, 1], "source": audio_path(row, manifest)}
    cut = {"id": name, "type": "MultiCut", "start": 0, "duration": duration, "channel": [0, 1]}
    cut["recording"] = {"id": name, "sources": [source], "duration": duration}
    return cut | {"supervisions": turns, "custom": notes | row}


def _words(alignments: Any, duration: float) -> dict[int, list[_Word]]:
    """By channel, in time order."""
    found: dict[int, list[_Word]] = {AGENT_CHANNEL: [], USER_CHANNEL: []}
    speakers = set()
    try:
        for text, (start, end), speaker in alignments:
            start, end = parse_seconds("a word's start", start), parse_seconds("a word's end", end)
            if start > duration + GRACE_SECONDS:
                raise BadData(f"has {text!r} at {start:g} s, but the audio lasts {duration:g} s")
            if text.strip():
                speakers.add(speaker)
                start, end = min(start, duration), min(max(start, end), duration)
                found[AGENT_CHANNEL if speaker == _AGENT else USER_CHANNEL].append(
                    _Word(start, end, text)
                )
    except (TypeError, ValueError, AttributeError):
        raise BadData("needs alignments, a list of [word, [start, end], speaker]") from None
    if len(speakers) > 1 and _AGENT not in speakers:
        named = sorted(map(str, speakers))[:5]
        raise BadData(f"has the speakers {named}: call the one on the left channel {_AGENT}")
    return {channel: sorted(words, key=lambda w: w.start) for channel, words in found.items()}


def _turns(words: list[_Word]) -> list[list[_Word]]:
    turns: list[list[_Word]] = []
    end = 0.0
    for word in words:
        if not turns or word.start > end + _LONGEST_PAUSE:
            turns.append([])
        turns[-1].append(word)
        end = max(end, word.end)
    return turns


def _supervision(words: list[_Word], channel: int) -> dict[str, Any]:
    start, end = words[0].start, max(word.end for word in words)

    def mark(time: float) -> int:
        return round((time - start) / ALIGNMENT_UNIT)

    text = format_marks([MarkedWords(mark(w.start), mark(w.end), w.text.split()) for w in words])
    times = {"start": start, "duration": end - start, "custom": {MARK_UNIT_FIELD: ALIGNMENT_UNIT}}
    return {"id": f"at {start:g} s", "channel": channel, "text": text, **times}
