"""Videos with the frame number painted into each picture, and the rule for choosing frames."""

import json
import struct
from fractions import Fraction

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from dali_pipelines import VideoTextLoader
from python_ops.media.ffmpeg import PYAV_MAJOR

ONE_THREAD = {"threads": 1} if PYAV_MAJOR >= 17 else {}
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
        for tick, image in zip(ticks, images, strict=False):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
                format=pix_fmt, dst_colorspace=colorspace, dst_color_range=color_range or 0,
                **ONE_THREAD,
            )  # fmt: skip
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if rotation is not None:
        rotate(path, rotation, mirror)
    return path


def write_image(path, image, codec, pix_fmt):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *image.shape[:2], pix_fmt
    encoder.time_base, encoder.thread_count = Fraction(1, 25), 1
    frame = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(format=pix_fmt)
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    return path


def rotate(path, degrees, mirror):
    """Have an MP4 shown turned anticlockwise, and then mirrored."""
    cos, sin = (round(f(np.radians(degrees))) << 16 for f in (np.cos, np.sin))
    sign, content = -1 if mirror else 1, bytearray(path.read_bytes())
    matrix = sign * cos, -sin, 0, sign * sin, cos, 0, 0, 0, 1 << 30
    struct.pack_into(">9i", content, content.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(content)


def remux(path, sources, restamp=None, muxer=None):
    """Copy the packets of files of 25 fps one after the other, as `ffmpeg -c copy` does.

    `restamp(pts, dts)`, in frames, gives each packet its timestamps. A later file's codec header
    goes with its first packet.
    """
    with av.open(str(path), "w", container_options=muxer or {}) as new:
        stream, count = None, 0
        for source in sources:
            with av.open(str(source)) as old:
                stream = stream or new.add_stream_from_template(old.streams.video[0], opaque=True)
                packets = [packet for packet in old.demux(video=0) if packet.size]
                if count and (header := old.streams.video[0].codec_context.extradata):
                    data = PacketSideData(
                        packet_sidedata_type_from_literal("new_extradata"), len(header)
                    )
                    data.update(header)
                    packets[0].set_sidedata(data)
            ranks = np.argsort(np.argsort([packet.pts for packet in packets])).tolist()
            for number, (packet, rank) in enumerate(zip(packets, ranks, strict=True), count):
                stamps = (
                    (count + rank, number - 2) if not restamp else restamp(count + rank, number)
                )
                packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 25), 1
                packet.pts, packet.dts = stamps
                new.mux(packet)
            count += len(packets)
    return path


def rgb(frame):
    if PYAV_MAJOR >= 17:
        return frame.to_ndarray(format="rgb24", threads=1)
    # PyAV 16's own conversion ignores the frame's fields and its colour tags.
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
        ),
        graph.add("scale", "flags=bilinear:interl=-1:in_chroma_loc=left"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    return graph.pull().to_ndarray()


def straight_frames(path):
    """Every frame from the start, as RGB."""
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return [rgb(frame).copy() for frame in container.decode(video=0)]


def straight_decode(path):
    """Every frame from the start, as RGB, with its time from the first."""
    with av.open(str(path)) as container:
        stream = container.streams.best("video")
        stream.thread_count = 1
        frames = list(container.decode(stream))
        images = [np.rot90(rgb(f), round(f.rotation / 90)) for f in frames]
        return np.stack(images), [float((f.pts - frames[0].pts) * f.time_base) for f in frames]


def on_screen(times, offset, duration):
    first = max(n for n, time in enumerate(times) if time <= offset + 0.001)
    last = max([first] + [n for n, time in enumerate(times) if time < offset + duration - 0.001])
    return list(range(first, last + 1))


def sampled(times, offset, duration, num_frames):
    """The frame on screen in the middle of each equal part."""
    middles = [offset + (part + 0.5) * duration / num_frames for part in range(num_frames)]
    last = on_screen(times, offset, duration)[-1]
    return [min(last, on_screen(times, middle + 1e-9, 0)[0]) for middle in middles]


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


def assert_picks_are_straight(folder, path, frames):
    """Seeded frames of the whole file, out of order and with repeats."""
    wanted = np.random.default_rng(len(frames)).integers(len(frames), size=9).tolist()
    wanted += [len(frames) - 1, 0]

    def pick(clip, _):
        assert len(clip.times) == len(frames)
        return wanted

    (clip,) = clips(loader_of(folder, [row(path, None)], pick=pick, num_workers=0))
    np.testing.assert_array_equal(clip, np.stack(frames)[wanted])


def loader_of(folder, rows, rehearse=False, **options):
    options = {"train": False, "device": "cpu", **options}
    if "tokenizer" not in options:
        options.setdefault("labels", LABELS)
    loader = VideoTextLoader(write_manifest(folder / "rows.jsonl", rows), **options)
    loader._rehearse = rehearse
    return loader
