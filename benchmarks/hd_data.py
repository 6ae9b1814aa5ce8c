"""HD clips, as a camera or a video site would encode them."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import made_once, pack, write_lines

FPS, SECONDS, CLIPS = 30, 10, 4
BATCH, SIDE = 4, 224
_BT709 = 1
WIDTHS = {256: 340, 720: 1280, 1080: 1920}
"""By height. Kinetics is usually stored at the first size."""
VIEWS: dict[str, Any] = {"num_frames": 16, "frame_stride": 4, "views": (5, 3)}
_BIT_RATES = {256: "600k", 720: "2500k", 1080: "5000k"}  # as video sites serve them


def _footage(rng: np.random.Generator, height: int, width: int) -> Iterator[np.ndarray]:
    """A panning scene with detail at three scales, objects that cross it, and sensor noise."""
    from scipy import ndimage

    def texture(rows: int, columns: int) -> np.ndarray:
        image = np.full((rows, columns, 3), 128, np.float32)
        for scale, channels, strength in (2, 1, 5), (9, 1, 18), (70, 3, 35):
            grain = rng.normal(0, strength, (rows // scale + 2, columns // scale + 2, channels))
            zoomed = ndimage.zoom(grain.astype(np.float32), (scale, scale, 1), order=1)
            image += zoomed[:rows, :columns]
        return image.clip(8, 247).astype(np.uint8)

    margin, side = height // 4, height // 3
    scene, things = texture(height + margin, width + margin), [texture(side, side) for _ in "abc"]
    noise = rng.integers(0, 5, (height + 64, width + 64, 1), np.uint8).repeat(3, 2)
    phases = rng.uniform(0, 6, (4, 2))
    for frame in range(FPS * SECONDS):
        swing = (
            1 + np.sin(phases + frame / np.array([[61, 43], [37, 71], [53, 29], [83, 47]]))
        ) / 2
        top, left = (swing[0] * margin).astype(int)
        image = scene[top : top + height, left : left + width].copy()
        for thing, place in zip(things, swing[1:], strict=True):
            top, left = (place * (height - side, width - side)).astype(int)
            image[top : top + side, left : left + side] = thing
        top, left = rng.integers(64, size=2)
        yield image + noise[top : top + height, left : left + width]


@made_once
def hd_videos(folder: Path, height: int) -> None:
    """BT.709 H.264 with x264's defaults, which include B-frames, and a keyframe every 150."""
    import av

    rng, rows, width = np.random.default_rng(0), [], WIDTHS[height]
    for number in range(CLIPS):
        with av.open(str(path := folder / f"{number}.mp4"), "w") as container:
            stream: Any = container.add_stream(
                "libx264", FPS, {"g": "150", "b": _BIT_RATES[height]}
            )
            stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
            stream.colorspace = stream.color_primaries = stream.color_trc = _BT709
            stream.thread_type = "FRAME"  # PyAV's default would cut each frame into slices.
            for image in _footage(rng, height, width):
                frame = av.VideoFrame.from_ndarray(image, format="rgb24")
                container.mux(
                    stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709"))
                )
            container.mux(stream.encode())
        rows.append({"video_filepath": str(path), "duration": SECONDS})
    write_lines(folder / "manifest.jsonl", rows)


@made_once
def hd_packed(folder: Path, height: int) -> None:
    """The shard, and for the peers its members as loose files."""
    manifest = Path(hd_videos(height), "manifest.jsonl")
    pack("video", manifest, folder / "shards", "--short-side", 256, "--gop", 16)
    rows = []
    with tarfile.open(folder / "shards" / "shard-000000.tar") as shard:
        for member in shard:
            if member.name.endswith(".mp4") and (content := shard.extractfile(member)):
                (path := folder / member.name).write_bytes(content.read())
                rows.append({"video_filepath": str(path), "duration": SECONDS})
    write_lines(folder / "manifest.jsonl", rows)


@made_once
def hd_minute(folder: Path) -> None:
    """Six of the 1080p clips end to end."""
    import av

    with av.open(str(path := folder / "minute.mp4"), "w") as new:
        stream = None
        for number in range(6):
            with av.open(f"{hd_videos(1080)}/{number % CLIPS}.mp4") as old:
                stream = stream or new.add_stream_from_template(old.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, old.demux(video=0)):
                    shift = round(number * SECONDS / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    new.mux(packet)
    write_lines(folder / "manifest.jsonl", [{"video_filepath": str(path), "duration": 60}])
