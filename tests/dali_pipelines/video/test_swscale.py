"""swscale called directly gives what PyAV gives."""

import numpy as np
import pytest

from python_ops.video import decode
from tests.support.video import clips, loader_of, row, straight_decode, write_video


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"colorspace": "ITU709"},
        {"color_range": 2},
        {"pix_fmt": "yuvj420p", "colorspace": "ITU709", "color_range": 2},
        {"codec": "libvpx-vp9", "color_range": 2},
    ],
)
def test_it_is_used_and_gives_the_same_bits(tmp_path, kind, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(40, 50, 96, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", images=images, **kind)
    monkeypatch.delattr(decode, "_images")
    (clip,) = clips(loader_of(tmp_path, [row(path, 1.4, 0.2)], worker_type="thread"))
    np.testing.assert_array_equal(clip, straight_decode(path)[0][5:])
