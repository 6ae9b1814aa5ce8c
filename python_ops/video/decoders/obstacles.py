"""What DALI's decoders would refuse, get wrong without a word, or hang on."""

from collections.abc import Sequence

from python_ops.media.video import headers
from python_ops.media.video.clip import Clip, StreamInfo
from python_ops.media.video.container import entry_picture
from python_ops.media.video.core import core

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
# is coded alike. So of each set of sides that are coded as one multiple of 16, only one is decoded.
_USUAL_SIDES = {368: 360, 544: 540, 1088: 1080}
CHANGES = "size, colours or codec header that change"
DAMAGED = "a packet that looks damaged"


def picture_obstacle(info: StreamInfo, gpu: bool) -> str | None:
    """Why NVDEC, or DALI's CPU backend, would refuse the stream or get its pixels wrong."""
    codec, height, width = info.codec, info.height, info.width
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
    plain_jpeg = codec == "mjpeg" and info.pixel_format == "yuvj420p"
    faults = {
        f"pixel format {info.pixel_format}": info.pixel_format != "yuv420p" and not plain_jpeg,
        "HDR": info.hdr,
        "odd size": height % 2 or width % 2,
        "full colour range": info.full_range and not plain_jpeg,
        "rotated": info.transposed or info.flip_x or info.flip_y,
        "interlaced": info.interlaced,
    }
    return next((fault for fault, present in faults.items() if present), None)


def clip_obstacle(clip: Clip, gpu: bool) -> str | None:
    """For `fn.decoders.video`. The clip's file must still be open."""
    info = clip.info
    if obstacle := picture_obstacle(info, gpu) or packet_obstacle(clip, gpu):
        return obstacle
    # HEVC marks the frames that lean on the previous GOP so that they can be left out.
    has_leading = min(clip.ranks) < clip.ranks[0]
    if has_leading and (info.codec != "hevc" or clip.wanted[0] < clip.ranks[0]):
        return "open GOP"
    return _nvdec_obstacle(clip) if gpu else None


def packet_obstacle(clip: Clip, gpu: bool) -> str | None:
    """For the decoder and the reader alike. The clip's file must still be open."""
    info, packets = clip.info, clip.packets
    if not all(headers.is_well_framed(info, packet) for packet in packets):
        return DAMAGED
    if gpu and (hidden := _hidden_frames(info, packets)):
        return hidden
    if not clip.regular:
        return "frames without timestamps of their own"
    if info.codec in ("h264", "hevc", "mpeg4") and not info.extradata:
        return "no codec header"
    if any(packet.is_corrupt for packet in packets):
        return "a join between transport streams"
    return CHANGES if _changes(info, packets) else None


def _changes(info: StreamInfo, packets: Sequence[core.Packet]) -> bool:
    """DALI sets its decoder up once, from the container's header. The container must be open."""
    keyframes = [packet for packet in packets if packet.is_keyframe]
    if any(packet.has_new_header for packet in keyframes):
        return True
    doubted = (key for key in keyframes[1:] if headers.may_change_picture(info, key))
    return any(entry_picture(key) not in (info, None) for key in doubted)


def _hidden_frames(info: StreamInfo, packets: Sequence[core.Packet]) -> str | None:
    """On a GPU DALI gives every picture that it decodes, shown or not, which moves later frames."""
    if info.codec in ("vp8", "vp9") and any(p.traits & core.HIDDEN for p in packets):
        return f"hidden frames in {info.codec.upper()}"
    return None


def has_margin(info: StreamInfo) -> bool:
    """Whether more is coded than is shown, as 1080 rows are coded as 1088."""
    return nvdec_size(info) != (info.height, info.width)


def nvdec_size(info: StreamInfo) -> tuple[int, int]:
    """The size coded, as NVDEC gives it: in whole blocks of 16."""
    height, width = info.coded_size
    return -(-height // 16) * 16, -(-width // 16) * 16


def _nvdec_obstacle(clip: Clip) -> str | None:
    info = clip.info
    for side, coded in zip((info.height, info.width), nvdec_size(info), strict=True):
        if side != _USUAL_SIDES.get(coded, coded):
            return "size that NVDEC's decoder pool confuses with another"
    if info.codec == "h264" and not headers.is_idr(clip.packets[0]):
        return "open GOP"
    return None
