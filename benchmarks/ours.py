"""Our loaders as contenders, with their default workers and prefetch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

import dali_pipelines
from benchmarks import data, own_data
from benchmarks.trial import Batches

if TYPE_CHECKING:  # This module also drives the last release.
    from dali_pipelines.engine.base import BaseLoader

_GRAY = {"crop": (88, 88), "grayscale": True, "mean": 0.421, "std": 0.165, "dtype": "float32"}
_LONG_EPOCH = {"samples_per_epoch": 64_000, "shuffle": False}


def video_loader(
    folder: str, gray: bool = False, tarred: bool = False, **options: Any
) -> "BaseLoader":
    transform = dali_pipelines.VideoTransform(**_GRAY) if gray else None
    options = {"transform": transform, "train": False, "batch_size": 8, **options}
    if tarred:
        options["tar_filepaths"] = f"{folder}/shards/shard-000000.tar"
    manifest = options.pop("manifest", f"{folder}/{'shards/' * tarred}manifest.jsonl")
    return dali_pipelines.VideoTextLoader(
        manifest, tokenizer=f"{folder}/tokenizer.model", **options
    )


def duplex_loader(folder: str, hub_tokenizer: str | None = None, **options: Any) -> "BaseLoader":
    tokenizer: Any = f"{folder}/tokenizer.model"
    if hub_tokenizer:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(hub_tokenizer)
    cuts = options.pop("manifest", f"{folder}/cuts.jsonl")
    return dali_pipelines.DuplexLoader(cuts, tokenizer=tokenizer, batch_size=8, **options)


def lidar_loader(folder: str, **options: Any) -> "BaseLoader":
    return dali_pipelines.LidarLoader(folder, **options)


def video(**options: Any) -> Batches:
    names = "video", "video_lens", "tokens", "token_lens"
    return _counted(video_loader, options, lambda batch: dict(zip(names, batch, strict=True)), 1)


def hd(manifest: str, **options: Any) -> Batches:
    shape = {"short_side": 224, "crop": 224} if "views" in options else {"resize": 224}

    def make(**options: Any) -> "BaseLoader":
        options |= {"transform": dali_pipelines.VideoTransform(**shape), "return_dict": True}
        return dali_pipelines.VideoTextLoader(manifest, train=False, **options)

    return _counted(make, options, lambda batch: {"video": batch["video"]}, None)


def speech(folder: str, whisper: bool = False, **options: Any) -> Batches:
    names = "features" if whisper else "audio", "audio_lens", "tokens", "token_lens"

    def make(**options: Any) -> "BaseLoader":
        options |= {"features": dali_pipelines.LogMel.whisper()} if whisper else {}
        options |= {"tokenizer": f"{folder}/tokenizer.model", "use_start_end_token": False}
        options |= {"batch_size": data.UTTERANCES_A_BATCH, "return_dict": False, "pad_id": 0}
        return dali_pipelines.SpeechLoader(f"{folder}/manifest.jsonl", **options)

    return _counted(make, options, lambda batch: dict(zip(names, batch, strict=True)), 1 / 16000)


def duplex(**options: Any) -> Batches:
    if options.get("target_sample_rate"):
        return _counted(duplex_loader, options | {"batch_format": "s2s"}, dict, 1 / 16000)
    return _counted(duplex_loader, options, lambda batch: batch["audio_data"], 1 / 16000)


def lidar(**options: Any) -> Batches:
    return _counted(lidar_loader, options, lambda batch: batch, None)


def own(shape: list[int], **options: Any) -> Batches:
    def make(**options: Any) -> "BaseLoader":
        return dali_pipelines.Loader(own_data.Rows(shape), **options)

    return _counted(make, options | {"samples_per_epoch": None}, lambda batch: batch, None)


def _counted(make: Callable, options: dict, keys: Callable, unit: float | None) -> Batches:
    """One long epoch, as the peers get. The units are frames, seconds of audio, or samples."""
    graphs = options.pop("graphs", False)
    loader, done = make(**{"device": "cpu", **_LONG_EPOCH, **options}), 0.0
    if graphs:
        loader._rehearse = True  # Take the graphs that CUDA takes, not the CPU's shortcut.
    for batch in loader:
        if loader.device.type == "cuda":
            torch.cuda.synchronize()
        before, done = done, loader.stats.filled * unit if unit else loader.stats.samples
        yield done - before, keys(batch)
        del batch
