"""Where decoding can begin. A packet's keyframe flag is only a claim.

Files mark every frame, or a placeholder chunk, or a frame of a gradual refresh. Most decoders do
not fail on such a start, but paint the changes onto gray.
"""

from typing import Any

import av

from python_ops.media.video import headers
from python_ops.media.video.clip import StreamInfo
from python_ops.media.video.container import describe


def is_entry(info: StreamInfo, packet: av.Packet) -> bool:
    """Whether this frame, and all that are shown after it, need no earlier packet."""
    if not packet.is_keyframe:
        return False
    stream: Any = packet.stream
    if stream.codec_context.codec.intra_only or headers.is_keyframe(info, packet):
        return True
    return entry_picture(packet) is not None


def entry_picture(packet: av.Packet) -> StreamInfo | None:
    """The picture of a packet, if the decoder confirms that it is a keyframe."""
    stream: Any = packet.stream
    try:
        return describe(stream, packet, only_keyframe=True)
    except av.FFmpegError as error:  # Decoders name a missing reference in many ways.
        if isinstance(error, MemoryError):
            raise
        return None
