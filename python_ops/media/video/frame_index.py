"""When each frame of a stream is shown, in containers that say so well or badly."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import av
from msgspec.structs import replace

from python_ops.errors import BadData
from python_ops.media.video import headers
from python_ops.media.video.clip import StreamInfo, numbered_copy, open_decoder
from python_ops.media.video.container import describe
from python_ops.media.video.keyframes import entry_picture
from python_ops.media.video.packets import REORDER, Packets, counted, frame_ticks
from python_ops.media.video.timing import Segment

NEAR_SECONDS = 2.0
"""Reading on to here is cheaper than seeking."""


class FrameIndex(NamedTuple):
    """Consecutive frames of a stream."""

    info: StreamInfo
    packets: list[av.Packet]
    order: list[int]
    """Indices of the packets, in display order."""
    shown: list[int]
    """Those of them that make a frame."""
    times: list[float]
    """When each of these starts, in seconds from the stream's first frame."""
    end: float
    complete: bool
    """Whether the stream ends at `end`."""
    regular: bool
    origin: float
    joined: bool
    """Whether the timestamps had to be shifted, or a codec header or palette carried over."""
    false_keyframes: bool
    """Whether keyframe flags of the file had to be taken back."""
    incomplete: int | None = None
    """The index of the first packet of which a part is missing."""

    @property
    def origin_seconds(self) -> float:
        return self.origin * float(self.packets[0].stream.time_base or 1)

    def end_of(self, frame: int) -> float:
        """When the frame that starts at `times[frame]` ends."""
        return self.times[frame + 1] if frame + 1 < len(self.times) else self.end


class Approach(Enum):
    """Ways to reach a segment, cheapest first."""

    SEEK = "seek to its keyframe"
    SCAN = "pass over the packets before its keyframe"
    DECODE = "decode from the first keyframe"
    UNMARKED = "decode from the first packet, where none is marked as a keyframe"


class IndexReader:
    def __init__(
        self,
        container: Any,
        stream: Any,
        approach: Approach,
        indexed: bool,
        reorder_by_decoding: bool,
    ) -> None:
        """`reorder_by_decoding` is for a stream whose timestamps misorder its frames."""
        self._packets, self._doubtful = Packets(container, stream, indexed), reorder_by_decoding
        self._container, self._stream, self._approach = container, stream, approach
        self._tick = float(stream.time_base or 0) or 1.0
        self._format = container.format.name
        # A program stream stamps blocks, not frames, and a raw stream stamps nothing.
        self._sparse = self._format == "mpeg" or stream.start_time is None
        self._counted = self._sparse and approach is not Approach.SEEK
        # AVI numbers frames in decoding order. Its other timestamps are FFmpeg's guesses.
        self._numbered = self._format == "avi" or self._counted

    def read(self, segment: Segment) -> FrameIndex | None:
        """None if this approach does not reach the segment."""
        packets = self._demux()
        if self._approach is not Approach.UNMARKED:
            packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
        head = self._head(packets)
        info = describe(self._stream, head[0]) if head and self._stamped(head[:1]) else None
        opening = self._timeline(info, head, None, False) if info else None
        if opening is None:
            return None
        origin = opening.origin
        start, stop = (origin + s / self._tick for s in (segment.first_by, segment.last_before))
        if self._approach is Approach.SEEK and segment.offset > NEAR_SECONDS:
            run = self._seek(origin, start, stop)
        else:
            latest = start if self._approach in (Approach.SEEK, Approach.SCAN) else -math.inf
            run = self._collect(itertools.chain(head, packets), latest, stop)
        if run is None or not self._stamped(run[0]):
            return None
        if run[0][0] is not head[0]:
            info = entry_picture(run[0][0])
        line = self._timeline(info, run[0], origin, run[1]) if info else None
        if line is None or line.times[0] > segment.first_by:
            return None
        # Often only the first frame tells how HDR was mastered, and all rows are to look alike.
        info = self._picture_at(line, segment.first_by)
        return line._replace(info=replace(info, mastering=opening.info.mastering))

    def _picture_at(self, line: FrameIndex, seconds: float) -> StreamInfo:
        """The packets may begin some GOPs early, where the frames had another size."""
        earlier = line.shown[: bisect.bisect_right(line.times, seconds)]
        keys = (line.packets[i] for i in reversed(earlier) if i and line.packets[i].is_keyframe)
        for key in keys:
            if not headers.may_change_picture(line.info, key):
                break
            if info := entry_picture(key):
                return info
        return line.info

    def _demux(self) -> Iterator[av.Packet]:
        packets = iter(self._packets)
        return counted(self._stream, packets) if self._counted else packets

    def _stamped(self, packets: list[av.Packet]) -> bool:
        """Whether these packets' times can be trusted."""
        if self._counted or not self._sparse:
            return True
        return all(packet.pos is not None and packet.pts is not None for packet in packets)

    def _stamp(self, packet: av.Packet) -> int | None:
        return packet.dts if self._numbered or packet.pts is None else packet.pts

    def _head(self, packets: Iterator[av.Packet]) -> list[av.Packet]:
        """Enough packets to hold the first frame shown."""
        head, shown = [], 0
        for packet in packets:
            head.append(packet)
            shown += not packet.is_discard
            if shown == REORDER:
                break
        return head

    def _seek(
        self, origin: float, start: float, stop: float
    ) -> tuple[list[av.Packet], bool] | None:
        """Seeks are approximate in streams without an index, so step back until one is early."""
        margin = 0.0
        while start - margin > origin:
            try:
                self._container.seek(int(min(start - margin, 2**62)), stream=self._stream)
            except av.FFmpegError:
                return None
            packets = self._demux()
            if self._format == "mpeg":
                packets = itertools.islice(packets, 2, None)  # The first begins in mid-frame.
            if run := self._collect(packets, start, stop, seeked=True):
                return run
            margin = margin * 3 + 1 / self._tick
        return None

    def _collect(
        self, packets: Iterator[av.Packet], start: float, stop: float, seeked: bool = False
    ) -> tuple[list[av.Packet], bool] | None:
        """Packets from the last keyframe by `start` to past `stop`, and if the stream ended."""
        run: list[av.Packet] = []
        beyond, showing = 0, False
        # A numbered keyframe may be shown some frames after its number.
        latest = start - REORDER * frame_ticks(self._stream) if self._numbered else start
        for packet in packets:
            stamp = self._stamp(packet)
            early = packet.is_keyframe and stamp is not None and stamp <= latest
            if early and not (showing and packet.is_discard):
                run, showing = [], False
            elif seeked and not run:
                if stamp is not None and stamp > latest and packet.is_keyframe:
                    return None
                continue
            run.append(packet)
            if self._sparse and not self._stamped([packet]):
                return run, False
            showing = showing or not packet.is_discard
            beyond += stamp is not None and stamp >= stop and not packet.is_discard
            if beyond >= REORDER * (1 + self._numbered):
                return run, False
        return (run, True) if run else None

    def _timeline(
        self, info: StreamInfo, packets: list[av.Packet], origin: float | None, complete: bool
    ) -> FrameIndex | None:
        """`origin` is the timestamp of the stream's first frame; None if that is in `packets`."""
        stamps: list[Any] = [self._stamp(packet) for packet in packets]
        hidden = {index for index, packet in enumerate(packets) if packet.is_discard}
        regular = not (self._numbered and self._stream.codec_context.has_b_frames) and (
            self._numbered or None not in [packet.pts for packet in packets]
        )
        regular = regular and len(set(stamps)) == len(stamps)
        regular = regular and not headers.may_lack_frames(info, packets)
        trusted = regular and not self._doubtful and not self._in_decoding_order(info, packets)
        if trusted and (origin is not None or min(stamps) == stamps[0]):
            order = sorted(range(len(packets)), key=stamps.__getitem__)
            shown = [index for index in order if index not in hidden]
            ticks = [stamps[index] for index in shown]
            if origin is not None and ticks and ticks[0] < origin:
                shown, ticks = (
                    [i for i in shown if stamps[i] >= origin],
                    [t for t in ticks if t >= origin],
                )
        else:
            decoded = _display_order(info, packets)
            order = sorted(set(range(len(packets))).difference(decoded)) + decoded
            shown = [index for index in decoded if index not in hidden]
            ticks = self._estimate(packets, shown, stamps)
            regular = regular and _rising([stamps[index] for index in decoded])
        if not shown:
            return None
        origin = ticks[0] if origin is None else origin
        times = [(tick - origin) * self._tick for tick in ticks]
        usual = ticks[-1] - ticks[-2] if len(ticks) > 1 else frame_ticks(self._stream)
        end = times[-1] + (packets[shown[-1]].duration or usual) * self._tick
        if complete:
            self._refuse_early_end(end + origin * self._tick)
        facts = regular, origin, self._packets.changed, self._packets.false_keyframes
        return FrameIndex(info, packets, order, shown, times, end, complete, *facts)

    def _in_decoding_order(self, info: StreamInfo, packets: list[av.Packet]) -> bool:
        """Whether the timestamps may only count the packets, as they do where B-frames were
        copied out of AVI or a raw stream. A B-frame is shown before one that is decoded earlier."""
        stamps: list[Any] = [self._stamp(packet) for packet in packets]
        if info.codec not in headers.TELLS_B_FRAMES:
            return self._stream.codec_context.has_b_frames and _rising(stamps)
        latest = itertools.accumulate(stamps, max)
        return any(
            stamp > before and headers.is_b_frame(info, packet)
            for packet, stamp, before in zip(packets[1:], stamps[1:], latest, strict=False)
        )

    def _estimate(
        self, packets: Sequence[av.Packet], shown: list[int], stamps: list
    ) -> list[float]:
        """Timestamps for frames in display order, where the container has too few."""
        if None not in stamps:
            counting = self._numbered and self._stream.codec_context.has_b_frames
            if counting or not _rising([stamps[index] for index in shown]):
                return _in_turn(packets, shown, stamps)
        known: list[Any] = [stamps[i] if self._numbered else packets[i].pts for i in shown]
        first = next((place for place, tick in enumerate(known) if tick is not None), None)
        step = frame_ticks(self._stream)
        previous = -step if first is None else known[first] - step * (first + 1)
        ticks = []
        for tick in known:
            previous = previous + step if tick is None else max(previous, tick)
            ticks.append(previous)
        return ticks

    def _refuse_early_end(self, end: float) -> None:
        """Matroska has no index of every frame, but says how long its video is."""
        try:
            hours, minutes, seconds = self._stream.metadata["DURATION"].split(":")
            declared = int(hours) * 3600 + int(minutes) * 60 + float(seconds)
        except (KeyError, ValueError):
            return
        if self._format.startswith("matroska") and end < declared - 0.25:
            raise BadData(
                f"is cut off: it declares {declared:g} s, but its frames end at {end:g} s"
            )


def _rising(stamps: list) -> bool:
    return all(earlier <= later for earlier, later in itertools.pairwise(stamps))


def _in_turn(packets: Sequence[av.Packet], shown: list[int], stamps: list) -> list[float]:
    """The timestamps in rising order, one for each frame shown."""
    # Packets right after the keyframe may lean on the GOP before it, and make no frame here. They
    # would have come first. Any later packet that makes no frame just leaves a gap.
    made = set(shown)
    second = min(made - {0}, default=len(packets))
    kept = (i for i, p in enumerate(packets) if i in made or (i < second and not p.is_discard))
    ticks = sorted(stamps[index] for index in kept)
    return ticks[len(ticks) - len(shown) :]


def _display_order(info: StreamInfo, packets: Sequence[av.Packet]) -> list[int]:
    """Which packets make a frame, and in what order, found by decoding them."""
    decoder, order = open_decoder(info), []
    for index, packet in enumerate(packets):
        order += [frame.pts for frame in decoder.decode(numbered_copy(packet, index))]
    order += [frame.pts for frame in decoder.decode(None)]
    return [index for index in dict.fromkeys(order) if index is not None]
