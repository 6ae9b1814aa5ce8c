"""The files that a conversation will read."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from python_ops.cuts.conversation.structs import Audio, Conversation
from python_ops.cuts.lhotse.recordings import is_command
from python_ops.media.audio.ranges import audio_ranges
from python_ops.read_ahead.reads import Read
from python_ops.storage.tar.reading import FileRef

_WHOLE_FILE_SHARE = 0.85  # A cut with this share of its file has all of it read ahead.


def cut_reads(
    whole: Conversation, talk: Conversation, sides: Iterable[Audio | None]
) -> Iterator[Read]:
    """`talk` is the cut `whole` or a window of it. Of its audio, only the `sides` are read."""
    for audio in filter(None, sides):
        stored = audio.declared_seconds or whole.audio.offset + whole.audio.seconds
        whole_up_to = math.inf if audio.seconds >= _WHOLE_FILE_SHARE * stored else 0
        ranges = partial(audio_ranges, audio.offset, audio.seconds)
        for track in audio.tracks:
            if track.data is None:
                yield Read(FileRef(track.path, track.member), whole_up_to, ranges)
        yield from (Read(FileRef(path), 0) for path in _files_of(audio.cut or {}))
    for array in (part for parts in talk.arrays.values() for part in parts):
        if array.track.data is None and not array.key:
            is_whole = talk.duration >= _WHOLE_FILE_SHARE * array.seconds
            yield Read(FileRef(array.track.path, array.track.member), math.inf if is_whole else 0)


def _files_of(cut: dict[str, Any]) -> Iterator[str]:
    """The audio files of a cut that Lhotse mixes or transforms."""
    for track in cut.get("tracks", ()):
        yield from _files_of(track["cut"])
    for source in (cut.get("recording") or {}).get("sources", ()):
        if source["type"] in ("file", "url") and not is_command(source["type"], source["source"]):
            yield str(source["source"])
