"""FFmpeg called directly gives what PyAV gives, errors included."""

import random

import av
import numpy as np
import pytest

from dali_pipelines import VideoTransform
from python_ops.video import decode, direct, libav
from tests.support.compare import epoch
from tests.support.video import loader_of, row, write_video

pytestmark = pytest.mark.skipif(av.library_versions["libavutil"][0] != 60, reason="not FFmpeg 8")

FORMATS = [
    {"size": (64, 96)},
    {"size": (50, 70), "colorspace": "ITU709"},
    {"size": (48, 64), "color_range": 2},
    {"size": (48, 36), "pix_fmt": "yuvj420p", "colorspace": "ITU709", "color_range": 2},
    {"size": (64, 64), "codec": "libx265"},
]
TRANSFORMS = [
    None,
    VideoTransform(crop=(30, 32), horizontal_flip=True),
    VideoTransform(mean=(0.1, 0.2, 0.3), std=0.5, dtype="float16", layout="BCTHW"),
]


def noisy(path, size, **format):
    images = np.random.default_rng(0).integers(256, size=(45, *size, 3), dtype=np.uint8)
    return write_video(path, 45, images=images, **format)


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_used_and_gives_the_same_bits(tmp_path, format, monkeypatch):
    rows = [row(noisy(tmp_path / "a.mp4", **format), *span) for span in [(1.8, 0), (0.3, 1)]]

    def batches():
        options = {"batch_size": 2, "train": True, "worker_type": "thread"}
        return [epoch(loader_of(tmp_path, rows, transform=t, **options)) for t in TRANSFORMS]

    with monkeypatch.context() as patch:
        patch.delattr(decode, "_images")
        ours = batches()
    monkeypatch.setattr(libav, "library", lambda: None)
    monkeypatch.delattr(direct, "_Decoder")
    assert batches() == ours


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_damage_has_the_same_outcome(tmp_path, codec, monkeypatch):
    content, rng = noisy(tmp_path / "a.mp4", (64, 64), codec=codec).read_bytes(), random.Random(0)
    rows = [row(tmp_path / f"{number}.mp4", 1.8) for number in range(40)]
    for number in range(len(rows)):
        place = rng.randrange(1000, content.index(b"moov") - 50)
        (tmp_path / f"{number}.mp4").write_bytes(content[:place] + bytes(9) + content[place + 9 :])

    def outcome():
        with loader_of(tmp_path, rows, on_error="skip", worker_type="thread") as loader:
            return epoch(loader), list(map(str, loader.stats.skipped))

    ours = outcome()
    monkeypatch.setattr(libav, "library", lambda: None)
    assert outcome() == ours and ours[1]
