"""The audio that a conversation will read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from python_ops.duplex.conversation.structs import Audio, Conversation, Roles
from python_ops.duplex.index.catalog import DuplexRows
from python_ops.duplex.lhotse.commands import is_command
from python_ops.duplex.windows.edges import Windowing
from python_ops.duplex.windows.split import cut_out
from python_ops.media.audio.wav import wav_header
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import ByteRange, Read, Reads
from python_ops.storage.extents import Extent
from python_ops.storage.tars import FileRef

_MOST_OF_IT = 0.85  # of a recording, from which all of it is read ahead
_HEAD_BYTES = 4096


@dataclass(eq=False)
class DuplexReads(Reads):
    catalog: Catalog[DuplexRows]
    windowing: Windowing | None
    roles: Roles
    train: bool
    with_target: bool

    def of(self, draw: Draw) -> Iterator[Read]:
        part, index = self.catalog.locate(draw.row)
        whole, window = part.record(index)
        if not isinstance(whole, Conversation):
            return
        talk = whole
        if window and self.windowing:
            lap = draw.lap if self.train else None
            talk, _ = cut_out(whole, window, self.windowing, self.roles, lap)
        for audio in filter(None, (talk.audio, talk.target if self.with_target else None)):
            stored = audio.declared_seconds or whole.audio.offset + whole.audio.seconds
            is_whole = audio.seconds >= _MOST_OF_IT * stored
            for track in audio.tracks:
                if track.data is None:
                    place = FileRef(track.path, track.member)
                    yield Read(place, math.inf if is_whole else 0, partial(_wav_spans, audio))
            yield from (Read(FileRef(path), 0) for path in _files_of(audio.cut or {}))


def _wav_spans(audio: Audio, extent: Extent) -> Iterator[ByteRange]:
    """Only in WAV does a time tell its bytes. The worker seeks in other formats."""
    yield 0, _HEAD_BYTES
    if wav := wav_header(extent, extent.read(0, min(extent.size, _HEAD_BYTES))):
        start, size = (int(s * wav.rate) * wav.block for s in (audio.offset, audio.seconds))
        yield wav.start + start - _HEAD_BYTES, wav.start + start + size + _HEAD_BYTES


def _files_of(cut: dict[str, Any]) -> Iterator[str]:
    """Of a cut that Lhotse mixes or transforms."""
    for track in cut.get("tracks", ()):
        yield from _files_of(track["cut"])
    for source in (cut.get("recording") or {}).get("sources", ()):
        if source["type"] in ("file", "url") and not is_command(source["type"], source["source"]):
            yield str(source["source"])
