"""Writes a case's files, and the batches that every contender has to make of them."""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import av
import numpy as np
import soundfile
import torch
from torch.nn.functional import interpolate

from benchmarks.gpu import check, torch_peers
from benchmarks.gpu.cases import Batch, Case, Setup
from python_ops.media.ffmpeg import ONE_THREAD
from python_ops.synthetic.duplex import RATE, write_conversations
from python_ops.synthetic.lidar import clip_arrays
from python_ops.synthetic.text import sentence, write_tokenizer
from python_ops.synthetic.video import FPS

# DALI's CPU backend has no H.264.
CODECS = {"cuda": "h264", "cpu": "vp9"}
# A keyframe every 2 s. x264 makes them IDR, and NVDEC's routes take no hidden frames.
_VP9 = {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0", "auto-alt-ref": "0"}
_ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "crf": "20", "g": "50"}),
    "vp9": ("libvpx-vp9", {**_VP9, "g": "50"}),
}
_BT709 = 1  # in ITU-T H.273
LIDAR_MEMBERS = "range_m", "valid_mask", "ray_directions"


def prepare(setup: Setup) -> Iterator[float]:
    """Yields once, when all is written: the frames, seconds or sweeps in an average sample."""
    torch.set_num_threads(1)
    write_tokenizer(setup.folder)
    write = {"video": _videos, "duplex": _conversations, "lidar": _sweeps}[setup.case.kind]
    samples, size = write(setup), setup.case.batch_size
    batches = [torch_peers.padded(samples[n : n + size]) for n in range(0, len(samples), size)]
    check.save_reference(setup.folder, batches)
    if setup.case.kind == "duplex":
        yield sum(len(sample["source_audio"]) for sample in samples) / len(samples) / RATE
    else:
        yield setup.case.frames


def _each_file(write: Callable[[Setup, int], dict[str, np.ndarray]], setup: Setup) -> list[Batch]:
    workers = min(setup.settings.workers, setup.case.files)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        samples = list(pool.map(partial(write, setup), range(setup.case.files)))
    return [{key: torch.from_numpy(value) for key, value in row.items()} for row in samples]


def _videos(setup: Setup) -> list[Batch]:
    rng, seconds = np.random.default_rng(0), setup.case.frames / FPS
    rows: list[dict[str, Any]] = [
        {"video_filepath": str(path), "duration": seconds, "text": sentence(rng, 3 + number % 4)}
        for number, path in enumerate(setup.paths(".mp4"))
    ]
    (setup.folder / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = torch_peers.open_tokenizer(setup)
    return [
        sample | torch_peers.transcript(row["text"], tokenizer, setup.case.frames)
        for sample, row in zip(_each_file(_video, setup), rows, strict=True)
    ]


def _video(setup: Setup, number: int) -> dict[str, np.ndarray]:
    """Writes one clip, and decodes it in the plainest way."""
    case, path = setup.case, str(setup.paths(".mp4")[number])
    encoder, options = _ENCODERS[CODECS[setup.settings.device]]
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(encoder, FPS, options)
        stream.height, stream.width = case.size
        stream.pix_fmt, stream.thread_count = "yuv420p", 1
        options = {"format": "yuv420p", **ONE_THREAD}
        if case.bt709:
            stream.colorspace, options["dst_colorspace"] = _BT709, "ITU709"
        for image in _panning_shot(np.random.default_rng(number), case):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            container.mux(stream.encode(frame.reformat(**options)))
        container.mux(stream.encode())
    with av.open(path) as container:
        options = torch_peers.rgb_options(case)
        images = (frame.to_ndarray(**options) for frame in container.decode(video=0))
        kept = [_resized(image, case.resize) if case.resize else image for image in images]
    return {"video": np.stack(kept)}


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    planes = torch.from_numpy(image).permute(2, 0, 1)[None]
    planes = interpolate(planes, size, mode="bilinear", antialias=True)
    return planes[0].permute(1, 2, 0).numpy()


def _panning_shot(rng: np.random.Generator, case: Case) -> Iterator[np.ndarray]:
    """A texture that slides by, with sensor noise.

    It moves fast enough that a clip which is one frame late fails the check. Its colours are soft,
    because correct decoders disagree at sharp edges between colours. In BT.709 it has a tint, with
    which the wrong colour matrix fails too.
    """
    (height, width), frames = case.size, case.frames
    mean = np.array((170, 100, 110) if case.bt709 else (128, 128, 128), np.float32)
    step = max(2, width // 100)
    canvas = (height, width + step * frames)

    def texture(channels: int, grain: float) -> np.ndarray:
        shape = (1, channels, *(round(side / grain) + 2 for side in canvas))
        coarse = torch.from_numpy(rng.standard_normal(shape, np.float32))
        return interpolate(coarse, canvas, mode="bilinear")[0].permute(1, 2, 0).numpy()

    scene = mean + 14 * texture(3, height / 3) + 32 * texture(1, height / 16) + 6 * texture(1, 3)
    noises = 2 * rng.standard_normal((min(3, frames), *canvas, 1), np.float32)
    noisy = [np.ascontiguousarray((scene + noise).clip(0, 255), np.uint8) for noise in noises]
    for frame in range(frames):
        yield np.ascontiguousarray(noisy[frame % 3][:, frame * step :][:, :width])


def _conversations(setup: Setup) -> list[Batch]:
    cuts = torch_peers.read_lines(write_conversations(setup.folder, setup.case.files))
    tokenizer = torch_peers.open_tokenizer(setup)
    recordings = (soundfile.read(torch_peers.audio_path(cut), dtype="int16")[0] for cut in cuts)
    return [
        torch_peers.conversation(cut, (audio / 32768).astype(np.float32), tokenizer)
        for cut, audio in zip(cuts, recordings, strict=True)
    ]


def _sweeps(setup: Setup) -> list[Batch]:
    return _each_file(_lidar_clip, setup)


def _lidar_clip(setup: Setup, number: int) -> dict[str, np.ndarray]:
    """Writes one clip, as NPZ and as NPY files, and scales it as the manual says."""
    clip = clip_arrays(number, setup.case.frames)
    np.savez_compressed(setup.paths(".npz")[number], **clip)
    for name in LIDAR_MEMBERS:
        np.save(setup.paths(f".{name}.npy")[number], clip[name])
    sweeps = [0, *range(setup.case.frames)]
    ranges = clip["range_m"][None, sweeps]
    valid = clip["valid_mask"][None, sweeps] & (ranges >= 2.5) & (ranges <= 100)
    video = np.where(valid, np.interp(ranges, (2.5, 100), (-1, 1)), -1).astype(np.float32)
    return {
        "video": video,
        "recon_target": video,
        "loss_mask": valid.astype(np.float32),
        "sensor_ray_directions": clip["ray_directions"],
    }
