"""The choice of a decoder, and the cache around any decoder."""

from types import SimpleNamespace

import numpy as np
import pytest

from dali_pipelines import VideoTransform
from python_ops.media.video.selection import Selection
from python_ops.media.video.timing import TimeSpan
from python_ops.video.decoders import frame_cache
from python_ops.video.decoders.choice import choose
from python_ops.video.decoders.route import SMALL, Route
from tests.support.video import loader_of, row, write_video


@pytest.mark.parametrize(
    ("route", "height", "cache_needs_more", "decoder", "reason"),
    [
        (Route("pyav"), 1080, False, "pyav", None),
        (Route("pyav", reason="map"), 1080, False, "pyav", "map"),
        (Route("auto"), 720, False, "dali_reader", None),
        (Route("auto"), 719, False, "pyav", SMALL),
        (Route("auto"), 720, True, "pyav", "cache_decoded"),
        (Route("dali_reader"), 96, False, "dali_reader", None),
        (Route("dali_decoder"), 96, False, "dali_decoder", None),
        (Route("dali_decoder", only_bt601=True), 96, False, "pyav", "colour matrix"),
    ],
)
def test_the_choice(route, height, cache_needs_more, decoder, reason):
    choice = choose(
        route, SimpleNamespace(height=height, width=1920, bt601=False), cache_needs_more
    )
    assert choice.decoder == decoder
    assert choice.reason is None if reason is None else choice.reason.startswith(reason)


class Ramp:
    """A decoder whose pixels are their column."""

    def __init__(self, gives_pixels):
        self.gives_pixels = gives_pixels

    def decode(self, request, selection, video):
        video.times, out, crop = [0.0, 0.04], request.empty_frames(video), video.framing.crop
        out[:] = np.arange(crop.left, crop.left + crop.width)[:, None]
        return out if self.gives_pixels else None


@pytest.mark.parametrize("gives_pixels", [True, False])
def test_the_cache_wraps_any_decoder(tmp_path, gives_pixels):
    rows, transform = [row(write_video(tmp_path / "a.mp4", 2), 0.08)], VideoTransform(crop=16)
    loader = loader_of(tmp_path, rows, cache_decoded=True, transform=transform, train=True)
    dataset, span = loader._kind.dataset, TimeSpan(0, 0.08, 0)
    entry = dataset.catalog.locate(0)[0].entry(0)

    def request(seed):
        draw = SimpleNamespace(row=0, rng=SimpleNamespace(up_to=lambda *_: seed, coin=None))
        return dataset._request(entry, draw, Route(), np.empty)

    assert not frame_cache.has(request(3)) and frame_cache.load(request(3)) is None
    video, cached = request(3).video((64, 64), 1, 2, span), frame_cache.Cached(Ramp(gives_pixels))
    data = cached.decode(request(3), Selection(None, 2, span, tuple), video)
    assert frame_cache.has(request(3)) == gives_pixels == (video.cache_key is None)
    if gives_pixels:  # Whole frames were kept, so another draw gets its own crop.
        other, notes = frame_cache.load(request(40))
        assert data[0, 0, :, 0].tolist() == list(range(3, 19))
        assert other[0, 0, :, 0].tolist() == list(range(40, 56)) and notes.cached
