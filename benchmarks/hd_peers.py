"""TorchCodec, decord and SPDL as loaders, sampling HD clips and scaling them as they decode."""

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.hd_data import BATCH, SIDE
from benchmarks.trial import Batches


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


def _spdl(path: str, seconds: float, **sampling: Any) -> torch.Tensor:
    """`sample_decode_video` would scale every frame, and each job here needs the first GOP."""
    import spdl.io

    packets = spdl.io.demux_video(path)
    numbers = _frame_numbers(seconds, packets.frame_rate[0] / packets.frame_rate[1], **sampling)
    wanted = "+".join(f"eq(n,{number})" for number in numbers)
    filters = f"select='{wanted}',scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
    frames = spdl.io.decode_packets(packets, filter_desc=filters, num_frames=len(numbers))
    return spdl.io.to_torch(spdl.io.convert_frames(frames))


def load(
    manifest: str, library: str, num_frames: int, fps: float | None, **loading: Any
) -> Batches:
    decode = {"torchcodec": _torchcodec, "decord": _decord, "spdl.io": _spdl}[library]
    rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()]

    def batch(number: int) -> tuple[float, dict]:
        video = peers.zeros((BATCH, num_frames, SIDE, SIDE, 3), torch.uint8)
        for row, out in zip(rows[number * BATCH % len(rows) :], video, strict=False):
            out[:] = decode(row["video_filepath"], row["duration"], num_frames=num_frames, fps=fps)
        return BATCH, {"video": video}

    return peers.batches(batch, **loading)
