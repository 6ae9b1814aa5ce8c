"""Decoding on the CPU, with PyAV's FFmpeg. It takes every sample."""

from collections.abc import Iterator

import numpy as np

from python_ops.media.video.clip import Clip
from python_ops.media.video.decode import decode_into
from python_ops.media.video.selection import Selection
from python_ops.video.decoders.protocol import Request
from python_ops.video.decoders.route import Video


class HostDecoder:
    gives_pixels = True

    def decode(self, request: Request, selection: Selection, video: Video) -> np.ndarray:
        def clips() -> Iterator[Clip]:
            for clip in selection.clips():
                video.times += clip.times
                video.decoded += len(clip.packets)
                yield clip

        out = request.empty_frames(video)
        decode_into(clips(), selection.info, video.framing, out, request.storage.cache)
        return out
