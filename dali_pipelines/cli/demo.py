"""`dali-pipelines demo`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from dali_pipelines import (
    DuplexLoader,
    LidarLoader,
    LogMel,
    SpeechLoader,
    VideoTextLoader,
    VideoTransform,
)
from dali_pipelines.cli.common.output import say, show_json, show_table
from dali_pipelines.engine.base import BaseLoader
from python_ops.synthetic.duplex import RATE, write_conversations
from python_ops.synthetic.lidar import write_clips
from python_ops.synthetic.numbered import Film, write_film
from python_ops.synthetic.speech import write_utterances
from python_ops.synthetic.text import write_tokenizer
from python_ops.synthetic.video import write_videos

_SWEEPS = 8
_HD = Film("vp9", (720, 1280), 8, bt709=True)  # DALI's CPU backend cannot decode H.264.


def run(device: str, as_json: bool) -> None:
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common: dict[str, Any] = {"device": device, "cache_dir": folder / "cache"}
        # Use processes, as real data would, though threads would be quicker for so little.
        common |= {"worker_type": "process", "num_workers": 2}
        say("Making videos, speech, LiDAR clips and a tokenizer...", aside=True)
        tokenizer = write_tokenizer(folder)
        manifest, cuts = write_videos(folder / "video", 48), write_conversations(folder / "duplex")
        root = write_clips(folder / "lidar", 4, _SWEEPS)

        small = VideoTextLoader(manifest, tokenizer=tokenizer, batch_size=8, **common)
        results["video"] = _video(small)
        write_film(folder / "hd.mp4", _HD)
        rows = [{"video_filepath": str(folder / "hd.mp4"), "text": "red"}] * 4
        square = VideoTransform(short_side=256, crop=224)
        hd = VideoTextLoader(rows, tokenizer=tokenizer, transform=square, batch_size=2, **common)
        results["HD video"] = _video(hd)
        said, features = write_utterances(folder / "speech"), LogMel.nemo()
        speech = SpeechLoader(said, tokenizer=tokenizer, features=features, batch_size=8, **common)
        batch, seconds = _epoch(speech)
        speed = {"times_real_time": speech.stats.filled / RATE / seconds}
        results["speech"] = _describe(speech, batch) | speed
        duplex = DuplexLoader(cuts, tokenizer=tokenizer, batch_size=4, **common)
        batch, seconds = _epoch(duplex)
        speed = {"times_real_time": duplex.stats.filled / RATE / seconds}
        results["duplex"] = _describe(duplex, batch["audio_data"]) | speed
        lidar = LidarLoader(root, frames=_SWEEPS, tokenizer=True, batch_size=2, **common)
        batch, seconds = _epoch(lidar)
        speed = {"sweeps_per_second": lidar.stats.samples * _SWEEPS / seconds}
        results["lidar"] = _describe(lidar, batch) | speed
    if as_json:
        show_json(results)
        return
    for kind, result in results.items():
        say("")
        say(kind, "bold")
        shapes = [(f"  {key}", tuple(shape)) for key, shape in result.pop("shapes").items()]
        show_table(
            ("", ""), shapes + [(key.replace("_", " "), value) for key, value in result.items()]
        )
    say("")
    say(
        "Speeds are for one short epoch, start-up included. `dali-pipelines bench` times your data."
    )


def _video(loader: VideoTextLoader) -> dict[str, Any]:
    batch, seconds = _epoch(loader)
    named = dict(zip(("video", "video_lens", "tokens", "token_lens"), batch, strict=True))
    return _describe(loader, named) | {
        "decoder": ", ".join(loader.stats.decoded_by),
        "frames_per_second": loader.stats.filled / seconds,
    }


def _epoch(loader: BaseLoader) -> tuple[Any, float]:
    """The first batch, and the seconds that the whole epoch took."""
    loader._rehearse = True  # Run the DALI graphs on a CPU too, which would skip them.
    with loader:
        start = time.perf_counter()
        first, *_ = loader
        return first, time.perf_counter() - start


def _describe(loader: BaseLoader, batch: dict[str, Any]) -> dict[str, Any]:
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    backend = f"DALI's {'GPU' if loader.device.type == 'cuda' else 'CPU'} backend"
    return {
        "backend": "the host, as DALI failed" if loader.stats.fallback_batches else backend,
        "shapes": {key: list(tensor.shape) for key, tensor in tensors.items()},
        "device": ", ".join({str(tensor.device) for tensor in tensors.values()}),
        "batches": loader.stats.batches,
    }
