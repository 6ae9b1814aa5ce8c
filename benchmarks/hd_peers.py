"""TorchCodec, decord and SPDL as loaders, sampling HD clips and scaling them as they decode."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.hd_data import BATCH, FPS, SECONDS, SIDE, VIEWS, WIDTHS
from benchmarks.trial import Batches

Numbers = Callable[[float], list[int]]
"""From a video's frame rate to the frames that are wanted of it."""


def _frame_numbers(seconds: float, rate: float, num_frames: int, fps: float | None) -> list[int]:
    """Those that our loader takes outside training."""
    start, step = seconds / num_frames / 2, seconds / num_frames
    if fps:
        start, step = (seconds - num_frames / fps) / 2, 1 / fps
    return [int((start + n * step + 0.001) * rate) for n in range(num_frames)]


def _torchcodec(path: str, numbers: Numbers, size: tuple[int, int]) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(
        path, dimension_order="NHWC", seek_mode="approximate", transforms=[Resize(size)]
    )
    rate: Any = decoder.metadata.average_fps
    return decoder.get_frames_at(numbers(rate)).data


def _decord(path: str, numbers: Numbers, size: tuple[int, int]) -> torch.Tensor:
    import decord

    decord.bridge.set_bridge("torch")
    reader = decord.VideoReader(path, height=size[0], width=size[1], num_threads=1)
    return reader.get_batch(numbers(reader.get_avg_fps()))


def _spdl(path: str, numbers: Numbers, size: tuple[int, int]) -> torch.Tensor:
    """`sample_decode_video` would scale every frame, and each job here needs the first GOP."""
    import spdl.io

    packets = spdl.io.demux_video(path)
    chosen = numbers(packets.frame_rate[0] / packets.frame_rate[1])
    wanted = "+".join(f"eq(n,{number})" for number in chosen)
    filters = f"select='{wanted}',scale={size[1]}:{size[0]}:flags=bilinear,format=rgb24"
    frames = spdl.io.decode_packets(packets, filter_desc=filters, num_frames=len(chosen))
    return spdl.io.to_torch(spdl.io.convert_frames(frames))


_DECODERS = {"torchcodec": _torchcodec, "decord": _decord, "spdl.io": _spdl}


def _rows(manifest: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def load(
    manifest: str, library: str, num_frames: int, fps: float | None, **loading: Any
) -> Batches:
    decode, rows = _DECODERS[library], _rows(manifest)

    def batch(number: int) -> tuple[float, dict]:
        video = peers.zeros((BATCH, num_frames, SIDE, SIDE, 3), torch.uint8)
        for row, out in zip(rows[number * BATCH % len(rows) :], video, strict=False):
            numbers = partial(_frame_numbers, row["duration"], num_frames=num_frames, fps=fps)
            out[:] = decode(row["video_filepath"], numbers, (SIDE, SIDE))
        return BATCH, {"video": video}

    return peers.batches(batch, **loading)


def views(manifest: str, library: str, **loading: Any) -> Batches:
    """One video a batch. All its views' frames are decoded and scaled once, and then copied."""
    decode, rows, (windows, crops) = _DECODERS[library], _rows(manifest), VIEWS["views"]
    steps = torch.arange(VIEWS["num_frames"]) * VIEWS["frame_stride"]
    starts = torch.arange(windows) * (FPS * SECONDS - 1 - steps[-1]) // (windows - 1)
    numbers, places = (starts[:, None] + steps).unique(return_inverse=True)
    width = WIDTHS[256] * SIDE // 256

    def batch(number: int) -> tuple[float, dict]:
        path = rows[number % len(rows)]["video_filepath"]
        frames = decode(path, lambda _: numbers.tolist(), (SIDE, width)).numpy()
        video = peers.zeros((windows * crops, len(steps), SIDE, SIDE, 3), torch.uint8)
        for view, out in enumerate(video.numpy()):
            left = (width - SIDE) * (view % crops) // (crops - 1)
            for frame, place in zip(out, places[view // crops].tolist(), strict=True):
                frame[:] = frames[place, :, left : left + SIDE]
        return len(video), {"video": video}

    return peers.batches(batch, **loading)
