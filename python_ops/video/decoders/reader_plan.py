"""What DALI's video reader is to decode of a sample, or why it must not be given the sample.

The reader opens the file itself. It turns frame numbers into times by the declared frame rate, and
then waits for each frame with no time-out. So its packets are checked first. Only the sample's own
are read, and nothing depends on any other sample.
"""

import zlib

import numpy as np

from python_ops.media.video import headers
from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.container import VideoStream, is_entry
from python_ops.media.video.core import core
from python_ops.media.video.selection import Selection
from python_ops.storage.paths import is_remote
from python_ops.storage.tar.reading import FileRef
from python_ops.video.decoders import obstacles
from python_ops.video.decoders.chunks import Chunk, in_chunks, reader_cost
from python_ops.video.decoders.protocol import Refusal, Request
from python_ops.video.decoders.route import SPARSE, ReaderFile, ReaderFormat, Route, Video

_FEWEST_FRAMES = 8
"""NVDEC's parser holds some frames back, and the reader fails if a file ends before the first."""
_FALSE_KEYFRAMES = "keyframes that need other frames"


class ReaderRefusal(Refusal):
    """A sample that is not for DALI's reader."""


class DaliReader:
    gives_pixels = False

    def decode(self, request: Request, selection: Selection, video: Video) -> None:
        """The reader is fed nothing, as it opens the file."""
        plan_for_reader(selection, request.file, request.route, video)


def can_open(file: FileRef) -> bool:
    return file.member is None and not is_remote(file.path)


def plan_for_reader(selection: Selection, file: FileRef, route: Route, video: Video) -> None:
    """Fill `video` in for the reader. After a `ReaderRefusal` it is as it was."""
    info, must_pay = selection.info, route.decoder == "auto"
    if not can_open(file):
        raise ReaderRefusal("not a loose, local file")
    cost = reader_cost(video.framing)
    most = cost.frames_within(route.budget)
    usual = cost.frames_within(route.budget // route.engines)
    parts, times, decoded, own_headers, rate = [], [], 0, set[frozenset[bytes]](), 0.0
    for clip in selection.clips():
        flagged = [n for n, packet in enumerate(clip.packets) if packet.is_keyframe]
        keys = sorted({min(clip.ranks), *(clip.ranks[n] for n in flagged)})
        decoded += sum(part.decoded for part in in_chunks(clip.wanted, keys, most, most))
        if must_pay and decoded > 2 * selection.count:  # It is not worth reading on.
            raise ReaderRefusal(SPARSE)
        keyframes = [clip.packets[n] for n in flagged]
        if obstacle := _obstacle(clip, keyframes, route.gpu):
            raise ReaderRefusal(obstacle)
        rate, shift = _numbering(clip, route.gpu)
        wanted, keys = ([rank + shift for rank in ranks] for ranks in (clip.wanted, keys))
        own_parts = in_chunks(wanted, keys, usual, most)
        starts = (part.frames[0] - shift for part in own_parts)
        if clip.false_keyframes or not all(_seeks_to_keyframe(clip, rank) for rank in starts):
            raise ReaderRefusal(_FALSE_KEYFRAMES)
        parts += own_parts
        times += clip.times
        own_headers |= {headers.own_sequence_headers(info, key) for key in keyframes}
        if clip.info != info or len(own_headers) > 1:
            raise ReaderRefusal(obstacles.CHANGES)
    if must_pay and decoded > 2 * sum(len(part.frames) for part in parts):
        raise ReaderRefusal(SPARSE)
    header = b"".join([info.extradata or b"", *sorted(frozenset().union(*own_headers))])
    video.file = ReaderFile(file.path, rate, _format(info, header, _stride(parts)))
    video.decoder, video.matrix = "dali_reader", info.colorspace
    video.parts, video.times, video.decoded = parts, times, decoded


def _obstacle(clip: Clip, keyframes: list[core.Packet], gpu: bool) -> str | None:
    info, stream = clip.info, _stream(clip)
    if obstacle := obstacles.picture_obstacle(info, gpu) or obstacles.packet_obstacle(clip, gpu):
        return obstacle
    if not stream.header.format.startswith(("mov", "matroska")):
        return "AVI or another container than MP4 and Matroska"
    if any(packet.is_discard for packet in clip.packets):
        return "edit list"
    # It begins at the last packet that is marked as a keyframe, and believes the mark.
    if info.codec in ("h264", "hevc"):
        if not (keyframes and all(headers.is_idr(key) for key in keyframes)):
            return "keyframes that are not IDR"
    elif not (keyframes and all(is_entry(info, key) for key in keyframes)):
        return _FALSE_KEYFRAMES
    starts = (n for n, packet in enumerate(clip.packets) if packet.is_keyframe)
    if any(min(clip.ranks[start:]) < clip.ranks[start] for start in starts):
        return "open GOP"
    return None


def _seeks_to_keyframe(clip: Clip, rank: int) -> bool:
    """The reader seeks by the file's index. That may list false keyframes even where FFmpeg has put
    the packets' own flags right."""
    stream = _stream(clip)
    stream.seek(clip.packets[clip.ranks.index(rank)].pts or 0)
    return any(is_entry(clip.info, landed) for landed in stream.read(1))


def _numbering(clip: Clip, gpu: bool) -> tuple[float, int]:
    """The declared frame rate, and what turns a rank in the clip into a number in the file."""
    stream, first = _stream(clip), clip.packets[0]
    header, tick, rate = stream.header, stream.timebase.tick, stream.timebase.average_rate or 0
    # The timestamps as the file has them; `times` are counted from the first frame shown.
    numbers = np.array([packet.pts for packet in clip.packets]) * float(tick * rate)
    shift = round(numbers[0]) - clip.ranks[0]
    astray = np.abs(numbers - shift - clip.ranks).max() > 0.25
    late = abs(clip.times[0] * rate - shift - clip.wanted[0]) > 0.25
    counted = round((stream.declared_seconds or 0) * rate)
    declared = min(counted, header.frames or counted)
    uneven = astray or first.duration * tick * rate != 1
    faults = {
        "variable frame rate, or frames that disagree with the declared rate": uneven,
        "first timestamp other than 0": header.start_time or late,
        "more frames than its header declares": declared <= max(clip.ranks) + shift,
        "edit list, or a header that miscounts its frames": header.frames not in (0, counted),
        f"fewer than {_FEWEST_FRAMES} frames": gpu and counted < _FEWEST_FRAMES,
    }
    if fault := next((fault for fault, present in faults.items() if present), None):
        raise ReaderRefusal(fault)
    return float(rate), shift


def _stride(parts: list[Chunk]) -> int:
    strides = set(np.diff([frame for part in parts for frame in part.frames]).tolist()) - {0}
    if len(strides) > 1:
        raise ReaderRefusal("sampled frames that are not evenly apart")
    return strides.pop() if strides else 1


def _format(info: StreamInfo, header: bytes, stride: int) -> ReaderFormat:
    # A reader is set up again for a file of another coded size or with more reference frames,
    # and may then write frames of the size coded into room for the size shown.
    # In MPEG-4 it reads the first file's header alone.
    must_match = obstacles.has_margin(info) or info.codec == "mpeg4"
    checksum = zlib.crc32(header) if must_match else 0
    size, coded = (info.height, info.width), obstacles.nvdec_size(info)
    return ReaderFormat(info.codec, size, coded, checksum, stride)


def _stream(clip: Clip) -> VideoStream:
    return clip.packets[0].stream
