"""Damaged and resized streams through the compiled core, for `make test-sanitized`.

Each trial is seeded by its number. It must give frames or be refused.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import av
import numpy as np

from python_ops.errors import BadData
from python_ops.media.video.convert import Crop, Framing
from python_ops.media.video.decode import decode_into
from python_ops.media.video.selection import Selector
from python_ops.media.video.timing import Segment
from python_ops.storage.cache import Cache
from python_ops.storage.extents import MemoryExtent
from python_ops.video.sampling import Sampling
from tests.support.video import paint, write_video

STREAMS = [
    ("mp4", "libx264", "yuv420p"), ("mkv", "libx264", "yuv444p"), ("ts", "libx264", "yuv420p"),
    ("ts", "libx264", "yuv422p10le"), ("h264", "libx264", "yuvj420p"),
    ("flv", "libx264", "yuv420p"),
    ("mp4", "libx265", "yuv420p10le"), ("ts", "libx265", "yuv420p"), ("webm", "libvpx", "yuv420p"),
    ("webm", "libvpx-vp9", "yuv420p"), ("mkv", "libvpx-vp9", "gbrp"), ("avi", "mpeg4", "yuv420p"),
    ("mp4", "mpeg4", "yuv420p"), ("mpg", "mpeg2video", "yuv420p"), ("avi", "mjpeg", "yuvj422p"),
    ("mkv", "ffv1", "yuva420p"), ("mkv", "ffv1", "gray"), ("mov", "qtrle", "rgb24"),
    ("avi", "rawvideo", "yuyv422"), ("mov", "png", "rgba"), ("mkv", "libsvtav1", "yuv420p"),
]  # fmt: skip
SIZES = (64, 64), (66, 98), (232, 250)
_MAX_BYTES = 2**26


def write_seeds(folder):
    """For each kind of stream, a file of each size."""
    seeds, texture = [], np.random.default_rng(0).integers(40, size=(300, 300, 3), dtype=np.uint8)
    for number, (suffix, codec, pix_fmt) in enumerate(STREAMS):
        seeds.append([])
        for height, width in SIZES:
            count = 80 if height < 100 else 12
            images = [
                paint(n, (height, width)) + texture[n % 9 :][:height, :width] for n in range(count)
            ]
            options = {"g": "16"} | ({"bf": "2"} if codec.startswith("mpeg") else {})
            options |= {"preset": "12"} if "av1" in codec else {}
            path = folder / f"{number} {height}.{suffix}"
            write_video(path, count, images=images, codec=codec, pix_fmt=pix_fmt, options=options)
            seeds[-1].append(path.read_bytes())
    return seeds


def damaged(sizes, rng):
    """One file, or several joined so that the size changes, with some bytes changed or lost."""
    data = bytearray(b"".join(rng.choices(sizes, k=rng.choice([1, 1, 3]))))
    for _ in range(rng.choice([0, 1, 1, 2, 5, 40])):
        edge = rng.randrange(min(len(data), 1500))  # where the headers are
        start = rng.choice([edge, len(data) - 1 - edge, rng.randrange(len(data))])
        length = rng.choice([1, 1, 1, 2, 4, 188])
        other = data[rng.randrange(len(data)) :][:length]
        same_length = [rng.randbytes(length), bytes(length), b"\xff" * length, other]
        data[start : start + length] = rng.choice([*same_length, b""])
    return bytes(data)


def some_box(size, rng):
    if rng.random() < 0.4:
        return Crop(0, 0, *size)
    height, width = (rng.randint(1, side) for side in size)
    return Crop(rng.randint(0, size[0] - height), rng.randint(0, size[1] - width), height, width)


def some_framing(size, rng):
    scaled = rng.choice([None, (rng.randint(1, 130), rng.randint(1, 130))])
    region = some_box(size, rng) if scaled else Crop(0, 0, *size)
    crop = some_box(scaled or size, rng)._replace(flip=rng.random() < 0.3)
    return Framing(size, region, scaled, crop)


def trial(seeds, number, cache):
    rng = random.Random(number)
    extent = MemoryExtent(damaged(rng.choice(seeds), rng))
    segment = Segment(rng.choice([0, 0, 0, 0.3, 2.5]), rng.choice([None, None, 0.2]))
    sampling = rng.choice([None, Sampling(None, 5), Sampling(40, 9)])
    selector = Selector(extent, segment, _MAX_BYTES, lambda _: False, rng.random() < 0.1)
    with selector.select((sampling, None)) as selection:
        framing = some_framing(selection.info.upright_size, rng)
        shape = selection.count, *framing.crop.size, rng.choice([1, 3])
        if np.prod(shape) > _MAX_BYTES:
            raise BadData("is too large")
        decode_into(selection.clips(), selection.info, framing, out := np.empty(shape, "u1"), cache)
    return out


def main(seconds):
    with tempfile.TemporaryDirectory() as folder:
        seeds, cache = write_seeds(Path(folder)), Cache(f"{folder}/cache", 2**30)
        outcomes, deadline = Counter(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            print(f"trial {outcomes.total()}", end="\r", flush=True)
            try:
                trial(seeds, outcomes.total(), cache)
            except (BadData, av.error.MemoryError):  # A header may ask for any amount.
                outcomes["refused"] += 1
            else:
                outcomes["decoded"] += 1
    print(f"{outcomes['decoded']} streams were decoded and {outcomes['refused']} refused")


if __name__ == "__main__":
    main(float(sys.argv[1]))
