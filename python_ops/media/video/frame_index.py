"""When each frame of a stream is shown, in containers that say so well or badly."""

import bisect
import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import av
import numpy as np
from msgspec.structs import replace

from python_ops.errors import BadData
from python_ops.media.video import headers
from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.container import VideoStream, describe, entry_picture
from python_ops.media.video.core import core
from python_ops.media.video.decode import decoded_order
from python_ops.media.video.packets import NO_STAMP, REORDER, Packets, Table
from python_ops.media.video.timing import Segment

NEAR_SECONDS = 2.0
"""Reading on to here is cheaper than seeking."""


class FrameIndex(NamedTuple):
    """Consecutive frames of a stream."""

    info: StreamInfo
    packets: list[core.Packet]
    table: Table
    ranks: np.ndarray
    """Each packet's place in display order."""
    shown: np.ndarray
    """The indices of the packets that make a frame, in display order."""
    times: list[float]
    """When each of these starts, in seconds from the stream's first frame."""
    end: float
    complete: bool
    """Whether the stream ends at `end`."""
    regular: bool
    """As in `Clip`."""
    origin: float
    """The timestamp of the stream's first frame."""
    joined: bool
    """Whether the timestamps had to be shifted, or a codec header or palette carried over."""
    false_keyframes: bool
    """Whether keyframe flags of the file had to be taken back."""
    incomplete: int | None = None
    """The index of the first packet of which a part is missing."""

    @property
    def stream(self) -> VideoStream:
        return self.packets[0].stream

    @property
    def origin_seconds(self) -> float:
        return self.origin * float(self.stream.timebase.tick)

    def end_of(self, frame: int) -> float:
        """When the frame that starts at `times[frame]` ends."""
        return self.times[frame + 1] if frame + 1 < len(self.times) else self.end


class Approach(Enum):
    """Ways to reach a segment, cheapest first."""

    SEEK = "seek to its keyframe"
    SCAN = "pass over the packets before its keyframe"
    DECODE = "decode from the first keyframe"
    UNMARKED = "decode from the first packet, where none is marked as a keyframe"


class _Run(NamedTuple):
    """Packets from a keyframe on."""

    packets: list[core.Packet]
    complete: bool
    """Whether the stream ends with them."""


class _Unstamped(Exception):
    """A packet has no timestamp of its own, so a seek cannot tell where it has landed."""


class IndexReader:
    def __init__(
        self, stream: VideoStream, approach: Approach, indexed: bool, reorder_by_decoding: bool
    ) -> None:
        """`reorder_by_decoding` is for a stream whose timestamps misorder its frames."""
        self._stream, self._approach, self._indexed = stream, approach, indexed
        self._reorder_by_decoding, self._timebase = reorder_by_decoding, stream.timebase
        self._tick, self._format = float(stream.timebase.tick), stream.header.format
        # A program stream stamps blocks, not frames, and a raw stream stamps nothing.
        self._sparse = self._format == "mpeg" or stream.header.start_time is None
        self._counted = self._sparse and approach is not Approach.SEEK
        # AVI numbers frames in decoding order. Its other timestamps are FFmpeg's guesses.
        self._numbered = self._format == "avi" or self._counted

    def read(self, segment: Segment) -> FrameIndex | None:
        """None if this approach does not reach the segment."""
        try:
            return self._read(segment)
        except _Unstamped:
            return None

    def _read(self, segment: Segment) -> FrameIndex | None:
        source = Packets(self._stream, self._indexed, self._counted)
        head = self._head(source)
        info = describe(self._stream, head[0]) if head else None
        opening = self._index(info, _Run(head, False), None) if info else None
        if opening is None:
            return None
        origin = opening.origin
        start, stop = (origin + s / self._tick for s in (segment.first_by, segment.last_before))
        if self._approach is Approach.SEEK and segment.offset > NEAR_SECONDS:
            run = self._seek(origin, start, stop)
        else:
            skips_gops = self._approach in (Approach.SEEK, Approach.SCAN)
            run = self._collect(
                head, source, self._latest(start) if skips_gops else -math.inf, stop
            )
        if run is None:
            return None
        if run.packets[0] is not head[0]:
            info = entry_picture(run.packets[0])
        index = self._index(info, run, origin) if info else None
        if index is None or index.times[0] > segment.first_by:
            return None
        # Often only the first frame tells how HDR was mastered, and all rows are to look alike.
        info = _picture_at(index, segment.first_by)
        return index._replace(info=replace(info, mastering=opening.info.mastering))

    # Reading the packets

    def _head(self, source: Packets) -> list[core.Packet]:
        """From the first keyframe, enough packets to hold the first frame shown."""
        head = source.read(1)
        while head and not (head[0].is_keyframe or self._approach is Approach.UNMARKED):
            head = source.read(1)
        shown = int(bool(head) and not head[0].is_discard)
        if head:
            self._check_stamped(Table.of(head))
        while head and shown < REORDER and (more := source.read(REORDER - shown)):
            head += more
            shown += len(more) - int(np.count_nonzero(Table.of(more).bits & core.DISCARD))
        return head

    def _seek(self, origin: float, start: float, stop: float) -> _Run | None:
        """Seeks are approximate in streams without an index, so step back until one is early."""
        margin, latest = 0.0, self._latest(start)
        while start - margin > origin:
            try:
                self._stream.seek(int(min(start - margin, 2**62)))
            except av.FFmpegError:
                return None
            source = Packets(self._stream, self._indexed)
            if self._format == "mpeg":
                source.read(2)  # The first begins in mid-frame.
            while landed := source.read(1):
                if (
                    landed[0].is_keyframe
                    and (stamp := self._stamps(Table.of(landed))[0]) > NO_STAMP
                ):
                    if stamp <= latest:
                        return self._collect(landed, source, latest, stop)
                    break
            margin = margin * 3 + 1 / self._tick
        return None

    def _collect(
        self, packets: list[core.Packet], source: Packets, latest: float, stop: float
    ) -> _Run:
        """These packets and more: from the last keyframe stamped by `latest`, to past `stop`."""
        run: list[core.Packet] = []
        showing = False  # whether the run has a frame that is shown
        lacking = REORDER * (1 + self._numbered)  # of the frames that are wanted beyond `stop`
        while packets:
            table = Table.of(packets)
            self._check_stamped(table)
            stamps, shown, first = self._stamps(table), ~table.having(core.DISCARD), 0
            early = table.having(core.KEYFRAME) & (stamps > NO_STAMP) & (stamps <= latest)
            for key in early.nonzero()[0].tolist():
                # A hidden keyframe begins a later edit, while the earlier one is still on screen.
                if shown[key] or not (showing or shown[first:key].any()):
                    run, first, showing = [], key, False
            run += packets[first:]
            showing = showing or bool(shown[first:].any())
            lacking -= int(np.count_nonzero(shown & (stamps >= stop)))
            if lacking <= 0:
                return _Run(run, False)
            packets = source.read(lacking, stop)
        return _Run(run, True)

    def _latest(self, start: float) -> float:
        """The latest stamp of a keyframe that is sure to be shown by `start`. A numbered one may
        be shown some frames after its number."""
        return start - REORDER * self._timebase.frame_ticks if self._numbered else start

    def _check_stamped(self, table: Table) -> None:
        if self._sparse and not self._counted and ((table.pos < 0) | (table.pts == NO_STAMP)).any():
            raise _Unstamped

    def _stamps(self, table: Table) -> np.ndarray:
        return (
            table.dts if self._numbered else np.where(table.pts == NO_STAMP, table.dts, table.pts)
        )

    # Ordering and timing them

    def _index(self, info: StreamInfo, run: _Run, origin: float | None) -> FrameIndex | None:
        """`origin` is the timestamp of the stream's first frame; None if that is in `run`."""
        packets, table = run.packets, Table.of(run.packets)
        stamps, is_shown = self._stamps(table), ~table.having(core.DISCARD)
        order = stamps.argsort()
        regular = self._is_regular(info, table, stamps[order])
        trusted = regular and not (
            self._reorder_by_decoding or self._only_count(info, table, stamps)
        )
        if trusted and (origin is not None or order[0] == 0):
            shown = order[(is_shown if origin is None else is_shown & (stamps >= origin))[order]]
            ticks = stamps[shown]
        else:
            decoded = _display_order(packets)
            order = np.concatenate([np.setdiff1d(np.arange(len(packets)), decoded), decoded])
            shown = decoded[is_shown[decoded]]
            ticks = np.array(self._estimate(packets, shown.tolist(), stamps))
            regular = regular and _rising(stamps[decoded])
        if not len(shown):
            return None
        origin = ticks[0].item() if origin is None else origin
        times = ((ticks - origin) * self._tick).tolist()
        usual = float(ticks[-1] - ticks[-2]) if len(ticks) > 1 else self._timebase.frame_ticks
        end = times[-1] + (packets[shown[-1]].duration or usual) * self._tick
        if run.complete:
            self._refuse_early_end(end + origin * self._tick)
        facts = run.complete, regular, origin, self._stream.changed, self._stream.false_keyframes
        return FrameIndex(info, packets, table, order.argsort(), shown, times, end, *facts)

    def _is_regular(self, info: StreamInfo, table: Table, sorted_stamps: np.ndarray) -> bool:
        if self._numbered:
            is_stamped = not self._timebase.has_b_frames and sorted_stamps[0] > NO_STAMP
        else:
            is_stamped = table.pts.min() > NO_STAMP
        # VP8 has frames that are never shown, and DivX and Xvid write placeholders.
        may_lack_frames = info.codec in ("vp8", "mpeg4") and table.having(core.HIDDEN).any()
        repeats = (sorted_stamps[1:] == sorted_stamps[:-1]).any()
        return bool(is_stamped) and not (may_lack_frames or repeats)

    def _only_count(self, info: StreamInfo, table: Table, stamps: np.ndarray) -> bool:
        """Whether the timestamps may only count the packets, as they do where B-frames were
        copied out of AVI or a raw stream. A B-frame is shown before one that is decoded earlier."""
        if info.codec not in headers.TELLS_B_FRAMES:
            return self._timebase.has_b_frames and _rising(stamps)
        is_latest = stamps[1:] > np.maximum.accumulate(stamps)[:-1]
        return bool((is_latest & table.having(core.B_FRAME)[1:]).any())

    def _estimate(
        self, packets: Sequence[core.Packet], shown: list[int], stamps: np.ndarray
    ) -> list[float]:
        """Timestamps for frames in display order, where the container has too few."""
        if stamps.min() > NO_STAMP:
            counting = self._numbered and self._timebase.has_b_frames
            if counting or not _rising(stamps[shown]):
                return _in_turn(packets, shown, stamps.tolist())
        known: list[Any] = [packets[i].dts if self._numbered else packets[i].pts for i in shown]
        first = next((place for place, tick in enumerate(known) if tick is not None), None)
        step = self._timebase.frame_ticks
        previous = -step if first is None else known[first] - step * (first + 1)
        ticks = []
        for tick in known:
            previous = previous + step if tick is None else max(previous, tick)
            ticks.append(previous)
        return ticks

    def _refuse_early_end(self, end: float) -> None:
        """Matroska has no index of every frame, but says how long its video is."""
        if not self._format.startswith("matroska"):
            return
        try:
            hours, minutes, seconds = self._stream.header.duration_tag.split(b":")
            declared = int(hours) * 3600 + int(minutes) * 60 + float(seconds)
        except ValueError:
            return
        if end < declared - 0.25:
            raise BadData(
                f"is cut off: it declares {declared:g} s, but its frames end at {end:g} s"
            )


def _picture_at(index: FrameIndex, seconds: float) -> StreamInfo:
    """The packets may begin some GOPs early, where the frames had another size."""
    earlier = index.shown[: bisect.bisect_right(index.times, seconds)]
    for key in earlier[index.table.having(core.KEYFRAME)[earlier] & (earlier > 0)][::-1]:
        if not headers.may_change_picture(index.info, index.packets[key]):
            break
        if info := entry_picture(index.packets[key]):
            return info
    return index.info


def _rising(stamps: np.ndarray) -> bool:
    return bool((stamps[:-1] <= stamps[1:]).all())


def _in_turn(packets: Sequence[core.Packet], shown: list[int], stamps: list) -> list[float]:
    """The timestamps in rising order, one for each frame shown."""
    # Packets right after the keyframe may lean on the GOP before it, and make no frame here. They
    # would have come first. Any later packet that makes no frame just leaves a gap.
    made = set(shown)
    second = min(made - {0}, default=len(packets))
    kept = (i for i, p in enumerate(packets) if i in made or (i < second and not p.is_discard))
    ticks = sorted(stamps[index] for index in kept)
    return ticks[len(ticks) - len(shown) :]


def _display_order(packets: Sequence[core.Packet]) -> np.ndarray:
    """The indices of the packets that make a frame. It costs decoding them all one more time."""
    return np.array([index for index in decoded_order(packets) if index < len(packets)], np.int64)
