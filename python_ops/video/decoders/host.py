"""Decoding on the CPU, with PyAV's FFmpeg. It takes every sample."""

from collections.abc import Iterator, Sequence

import numpy as np

from python_ops.media.video.clip import Clip
from python_ops.media.video.decode import View, decode_into, decode_views
from python_ops.media.video.selection import Selection
from python_ops.video.decoders.protocol import Request
from python_ops.video.decoders.route import Video


class HostDecoder:
    gives_pixels = True

    def decode(self, request: Request, selection: Selection, video: Video) -> np.ndarray:
        return decode_on_host(request, selection, [video])[0]


def decode_on_host(
    request: Request, selection: Selection, videos: Sequence[Video]
) -> list[np.ndarray]:
    """The pixels of each of the selection's views."""
    times: list[float] = []

    def clips() -> Iterator[Clip]:
        for clip in selection.clips():
            times.extend(clip.times)
            videos[0].decoded += len(clip.packets)
            yield clip

    outs, cache = list(map(request.empty_frames, videos)), request.storage.cache
    if not selection.places:
        decode_into(clips(), selection.info, videos[0].framing, outs[0], cache)
        videos[0].times = times
        return outs
    views = [
        View(video.framing, places.tolist(), out)
        for video, places, out in zip(videos, selection.places, outs, strict=True)
    ]
    decode_views(clips(), selection.info, views, cache)
    for video, view in zip(videos, views, strict=True):
        video.times = [times[place] for place in view.places]
    return outs
