"""TorchCodec and decord in a DataLoader, sampling HD clips and scaling them as they decode."""

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.trial import Batches

BATCH, SIDE = 4, 224


def _frame_numbers(seconds: float, rate: float, num_frames: int, fps: float | None) -> list[int]:
    """Those that our loader takes outside training."""
    start, step = seconds / num_frames / 2, seconds / num_frames
    if fps:
        start, step = (seconds - num_frames / fps) / 2, 1 / fps
    return [int((start + n * step + 0.001) * rate) for n in range(num_frames)]


def _torchcodec(path: str, seconds: float, **sampling: Any) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(
        path, dimension_order="NHWC", seek_mode="approximate", transforms=[Resize((SIDE, SIDE))]
    )
    rate: Any = decoder.metadata.average_fps
    return decoder.get_frames_at(_frame_numbers(seconds, rate, **sampling)).data


def _decord(path: str, seconds: float, **sampling: Any) -> torch.Tensor:
    import decord

    decord.bridge.set_bridge("torch")
    reader = decord.VideoReader(path, width=SIDE, height=SIDE, num_threads=1)
    return reader.get_batch(_frame_numbers(seconds, reader.get_avg_fps(), **sampling))


def load(
    manifest: str, library: str, num_frames: int, fps: float | None, **loading: Any
) -> Batches:
    decode = {"torchcodec": _torchcodec, "decord": _decord}[library]
    rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()]

    def batch(number: int) -> tuple[float, dict]:
        video = peers.shared_zeros((BATCH, num_frames, SIDE, SIDE, 3), torch.uint8)
        for row, out in zip(rows[number * BATCH % len(rows) :], video, strict=False):
            out[:] = decode(row["video_filepath"], row["duration"], num_frames=num_frames, fps=fps)
        return BATCH, {"video": video}

    return peers.data_loader(batch, **loading)
