"""Videos with the frame number painted into each picture, and the rule for choosing frames."""

import json
from fractions import Fraction

import av
import numpy as np

from dali_pipelines import VideoTextLoader

LABELS = list("abcdefghijklmnopqrstuvwxyz '")
QUIET = {
    "libx265": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "500k"},
    "libx264": {"preset": "veryfast"},
}


def paint(number, size):
    bits = (number >> np.arange(16) & 1).reshape(4, 4) * 160 + 48
    rows, columns = (np.arange(side) * 4 // side for side in size)
    return np.repeat(bits[rows][:, columns, None], 3, axis=2).astype(np.uint8)


def numbers(frames):
    """The painted numbers of (T, H, W, C) frames."""
    frames = np.asarray(frames)
    rows, columns = ((2 * np.arange(4) + 1) * side // 8 for side in frames.shape[1:3])
    bits = frames[:, rows][:, :, columns, 0].reshape(len(frames), 16) > 128
    return (bits << np.arange(16)).sum(1).tolist()


def write_video(
    path, count=50, *, codec="libx264", size=(64, 64), rate=25, first=0, ticks=None, images=None,
    pix_fmt="yuv420p", options=None, muxer=None, colorspace=None, color_range=None, rotation=None,
    mirror=False,
):  # fmt: skip
    """`ticks` are the frames' timestamps in units of 1 / rate."""
    ticks = range(count) if ticks is None else ticks
    images = [paint(first + n, size) for n in range(len(ticks))] if images is None else images
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate, {**QUIET.get(codec, {}), **(options or {})})
        stream.height, stream.width = images[0].shape[:2]
        stream.pix_fmt, stream.thread_count = pix_fmt, 1
        if colorspace:
            stream.colorspace = {"ITU709": 1, "ITU601": 6}[colorspace]
        if color_range:
            stream.color_range = color_range
        if rotation is not None:
            stream.set_display_rotation(rotation, hflip=mirror)
        for tick, image in zip(ticks, images, strict=False):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
                format=pix_fmt, dst_colorspace=colorspace, dst_color_range=color_range or 0,
                threads=1,
            )  # fmt: skip
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def straight_decode(path):
    """Every frame from the start, as RGB, with its time from the first."""
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        stream.thread_count = 1
        frames = list(container.decode(stream))
        images = [
            np.rot90(f.to_ndarray(format="rgb24", threads=1), round(f.rotation / 90))
            for f in frames
        ]
        return np.stack(images), [float((f.pts - frames[0].pts) * f.time_base) for f in frames]


def on_screen(times, offset, duration):
    first = max(n for n, time in enumerate(times) if time <= offset + 0.001)
    last = max([first] + [n for n, time in enumerate(times) if time < offset + duration - 0.001])
    return list(range(first, last + 1))


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def row(path, duration, offset=0, **fields):
    return {"video_filepath": str(path), "duration": duration, "offset": offset, **fields}


def clips(loader):
    """Each sample's frames, without padding."""
    with loader:
        return [
            video[:length].cpu().numpy()
            for batch in loader
            for video, length in zip(batch[0], batch[1], strict=True)
        ]


def loader_of(folder, rows, rehearse=False, **options):
    options = {"train": False, "device": "cpu", **options}
    if "tokenizer" not in options:
        options.setdefault("labels", LABELS)
    loader = VideoTextLoader(write_manifest(folder / "rows.jsonl", rows), **options)
    loader._rehearse = rehearse
    return loader
