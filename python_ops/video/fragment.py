"""What DALI's decoders can take, and clips in the form that they need.

`fn.decoders.video` never seeks and reports no damage, so it gets a small file of checked packets
that starts at a keyframe, with timestamps from 0 and no edit list.
"""

import io
import sys
from fractions import Fraction
from typing import Any

import av
import msgspec

from python_ops.storage.extents import Extent
from python_ops.video import headers
from python_ops.video.clip import Clip, Picture, numbered_copy
from python_ops.video.container import describe
from python_ops.video.demux import open_timeline
from python_ops.video.timing import Segment

_NVDEC_LEAST = {  # (height, width)
    "h264": (64, 48),
    "hevc": (144, 144),
    "mpeg4": (64, 48),
    "vp8": (64, 48),
    "vp9": (128, 128),
}
_NVDEC_MOST = {"mpeg4": 2032, "h264": 4096, "vp8": 4096}
_CPU_CODECS = ("vp8", "vp9", "mjpeg")
# DALI pools NVDEC decoders across the process, and lends one made for 96x96 to an 88x88 clip, which
# is coded alike. So of each set of sides that round up to one multiple of 16, only one is decoded.
_USUAL_SIDES = {368: 360, 544: 540, 1088: 1080}
_TICK = Fraction(1, 25)
_CHANGES = "size, colours or codec header that change"


class Fragment(msgspec.Struct):
    data: bytes
    start_frame: int


class Survey(msgspec.Struct):
    """A whole file, as DALI's reader would index it."""

    picture: Picture
    times: list[float]
    end: float
    origin: float
    obstacle: str | None


def picture_obstacle(picture: Picture, gpu: bool) -> str | None:
    """Why NVDEC, or DALI's CPU backend, would refuse the stream or get its pixels wrong."""
    codec, height, width = picture.codec, picture.height, picture.width
    if gpu:
        if codec not in _NVDEC_LEAST:
            return f"codec {codec} on NVDEC"
        least_height, least_width = _NVDEC_LEAST[codec]
        if height < least_height or width < least_width:
            return "too small for NVDEC"
        if max(height, width) > _NVDEC_MOST.get(codec, 8192):
            return "too large for NVDEC"
    elif codec not in _CPU_CODECS:
        return f"codec {codec} on DALI's CPU backend"
    plain_jpeg = codec == "mjpeg" and picture.pixel_format == "yuvj420p"
    faults = {
        f"pixel format {picture.pixel_format}": picture.pixel_format != "yuv420p"
        and not plain_jpeg,
        "odd size": height % 2 or width % 2,
        "colour matrix other than BT.601": not picture.bt601,
        "full colour range": picture.full_range and not plain_jpeg,
        "rotated": picture.transposed or picture.flip_x or picture.flip_y,
        "interlaced": picture.interlaced,
    }
    return next((fault for fault, present in faults.items() if present), None)


def clip_obstacle(clip: Clip, gpu: bool) -> str | None:
    if obstacle := picture_obstacle(clip.picture, gpu):
        return obstacle
    if not clip.regular or clip.wanted != list(range(clip.wanted[0], clip.wanted[-1] + 1)):
        return "frames without timestamps of their own"
    # HEVC marks the frames that lean on the previous GOP so that they can be left out.
    has_leading = min(clip.ranks) < clip.ranks[0]
    if has_leading and (clip.picture.codec != "hevc" or clip.wanted[0] < clip.ranks[0]):
        return "open GOP"
    if clip.picture.codec in ("h264", "hevc", "mpeg4") and not clip.picture.extradata:
        return "no codec header"
    if any(packet.is_corrupt for packet in clip.packets):
        return "a join between transport streams"
    if _changes(clip.picture, clip.packets):
        return _CHANGES
    return _nvdec_obstacle(clip) if gpu else None


def _changes(picture: Picture, packets: list[av.Packet]) -> bool:
    """DALI sets its decoder up once, from the container's header. The container must be open."""
    keyframes = [packet for packet in packets if packet.is_keyframe]
    if any(packet.has_sidedata("new_extradata") for packet in keyframes):
        return True
    stream: Any = packets[0].stream
    doubted = (key for key in keyframes[1:] if headers.may_change_picture(picture, key))
    return any(describe(stream, key) not in (picture, None) for key in doubted)


def _nvdec_obstacle(clip: Clip) -> str | None:
    """What could make NVDEC give other frames than FFmpeg, with no error."""
    picture = clip.picture
    for side in picture.height, picture.width:
        coded = -(-side // 16) * 16
        if side != _USUAL_SIDES.get(coded, coded):
            return "size that NVDEC's decoder pool confuses with another"
    if picture.codec == "h264" and not headers.is_idr(picture, clip.packets[0]):
        return "open GOP"
    if picture.codec == "vp9" and any(memoryview(p)[0] & 0xF8 == 0x88 for p in clip.packets):
        return "a VP9 frame shown twice"
    return None


def fragment_of(clip: Clip) -> Fragment | None:
    """A Matroska file, which has no edit list, of a clip with no `clip_obstacle`.

    The clip's file must still be open. None if FFmpeg refuses the packets.
    """
    # A fragment's frames are numbered without gaps, which ranks leave for packets not in the clip.
    kept = [i for i, rank in enumerate(clip.ranks) if rank >= clip.ranks[0]]
    numbers = {rank: n for n, rank in enumerate(sorted(clip.ranks[index] for index in kept))}
    delay = max(place - numbers[clip.ranks[index]] for place, index in enumerate(kept))
    file = io.BytesIO()
    options = {"avoid_negative_ts": "disabled", "fflags": "+bitexact"}
    try:
        with av.open(file, "w", "matroska", container_options=options) as container:
            stream = container.add_stream_from_template(clip.packets[0].stream, opaque=True)
            for place, index in enumerate(kept):
                packet = numbered_copy(clip.packets[index], numbers[clip.ranks[index]])
                packet.stream, packet.time_base = stream, _TICK
                packet.dts, packet.duration = place - delay, 1
                container.mux_one(packet)
    except av.FFmpegError:
        return None
    return Fragment(file.getvalue(), numbers[clip.wanted[0]])


def survey(extent: Extent, gpu: bool) -> Survey:
    with open_timeline(extent, Segment(), sys.maxsize) as line:
        first, origin = line.packets[0], line.origin_seconds
        damaged = any(packet.is_corrupt for packet in line.packets)
        changes = _changes(line.picture, line.packets)
        # The GPU reader turns frame numbers into times by the declared rate.
        declared = (first.duration or 0) * first.time_base * (first.stream.average_rate or 0)
    gaps = [later - earlier for earlier, later in zip(line.times, line.times[1:], strict=False)]
    faults = {
        "frames without timestamps of their own": not line.regular,
        "edit list": len(line.shown) != len(line.packets),
        "variable frame rate": bool(gaps) and max(gaps) - min(gaps) > 0.0011,
        "a damaged frame": damaged,
        _CHANGES: changes,
        "timestamps that start afresh": line.joined,
        "frames that disagree with the declared rate": gpu and declared != 1,
        "first timestamp other than 0": gpu and line.origin != 0,
    }
    obstacle = picture_obstacle(line.picture, gpu)
    obstacle = obstacle or next((fault for fault, present in faults.items() if present), None)
    return Survey(line.picture, line.times, line.end, origin, obstacle)
