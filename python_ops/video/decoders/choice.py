"""Which decoder is to try a sample. It depends on the sample and the options alone."""

from typing import NamedTuple

from python_ops.media.video.clip import StreamInfo
from python_ops.video.decoders.route import SMALL, Route

NVDEC_FROM_SIDE = 720
"""Under "auto". NVDEC has a fixed cost for each frame, which small frames do not earn back."""


class Choice(NamedTuple):
    decoder: str
    reason: str | None = None
    """Why it is "pyav", where DALI was allowed."""


def choose(route: Route, info: StreamInfo, cache_needs_more: bool) -> Choice:
    """`cache_needs_more` is whether the cache must keep other frames than the sample has."""
    if route.decoder == "pyav":
        return Choice("pyav", route.reason)
    if route.decoder == "auto" and min(info.height, info.width) < NVDEC_FROM_SIDE:
        return Choice("pyav", SMALL)
    if cache_needs_more:
        return Choice("pyav", "cache_decoded with num_frames or random_resized_crop in training")
    if route.only_bt601 and not info.bt601:
        return Choice("pyav", "colour matrix other than BT.601, with a DALI other than 2.4")
    return Choice("dali_decoder" if route.decoder == "dali_decoder" else "dali_reader")
