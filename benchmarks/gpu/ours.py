"""This library's loaders, with their defaults but for the number of workers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.gpu.cases import Batch, Feed, Setup
from dali_pipelines import DuplexLoader, LidarLoader, VideoTextLoader, VideoTransform

_VIDEO_KEYS = "video", "video_lens", "tokens", "token_lens"
_EPOCH_BATCHES = 4000


def video(setup: Setup, decoder: str) -> Feed:
    loader = VideoTextLoader(
        setup.folder / "manifest.jsonl",
        tokenizer=setup.tokenizer,
        transform=VideoTransform(resize=setup.case.resize),
        decoder=decoder,
        **_options(setup),
    )
    counters = "decoded_by", "fallback_reasons"
    return _feed(loader, setup, lambda batch: dict(zip(_VIDEO_KEYS, batch, strict=True)), counters)


def duplex(setup: Setup) -> Feed:
    loader = DuplexLoader(setup.folder / "cuts.jsonl", tokenizer=setup.tokenizer, **_options(setup))
    return _feed(loader, setup, lambda batch: batch["audio_data"])


def lidar(setup: Setup) -> Feed:
    loader = LidarLoader(setup.folder, frames=setup.case.frames, tokenizer=True, **_options(setup))
    return _feed(loader, setup, lambda batch: batch)


def _options(setup: Setup) -> dict[str, Any]:
    return {
        "batch_size": setup.case.batch_size,
        "samples_per_epoch": _EPOCH_BATCHES * setup.case.batch_size,  # The peers' never ends.
        "train": False,
        "device": setup.settings.device,
        "num_workers": setup.settings.workers,
    }


def _feed(
    loader: Any, setup: Setup, named: Callable[[Any], Batch], counters: tuple[str, ...] = ()
) -> Feed:
    if not setup.cuda:
        loader._rehearse = True  # Take the graphs that CUDA takes, not the CPU's shortcuts.
    earlier: dict[str, Counter[str]] = {name: Counter() for name in counters}

    def totals() -> dict[str, Counter[str]]:
        return {name: earlier[name] + Counter(getattr(loader.stats, name)) for name in counters}

    def batches() -> Iterator[Batch]:
        while True:
            for batch in loader:
                if loader.stats.fallback_batches:  # Its rate would not be that of the GPU route.
                    raise RuntimeError("a DALI graph failed, and the host finished its batches")
                yield named(batch)
            earlier.update(totals())  # The next epoch counts from 0.

    return Feed(batches(), math.ceil(setup.settings.workers / setup.case.batch_size), totals)
