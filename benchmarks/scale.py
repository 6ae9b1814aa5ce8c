"""How our loaders behave in long runs, on large data and on many ranks."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks import data, harness
from benchmarks.harness import Contender
from benchmarks.late_cuts import late_cuts
from benchmarks.throughput import CORES, noise_and_room
from benchmarks.windows import windows

_GPT2 = "openai-community/gpt2"


def _probe(name: str, cache: str | None = None, **options: Any) -> dict[str, float]:
    return harness.run(Contender("ours", f"probes.{name}", options), cache)


def _medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def _thrice(name: str, **options: Any) -> dict[str, float]:
    return _medians([_probe(name, **options) for _ in range(3)])


def _loaders() -> dict[str, dict[str, Any]]:
    return {
        "video": {"folder": data.videos(96)},
        "duplex": {"folder": data.conversations("flac")},
        "lidar": {"folder": data.sweeps(21), "frames": 8, "tokenizer": True},
    }


def seek() -> dict[str, Any]:
    return _probe("seek", folder=data.videos(96), long_video=f"{data.ten_minutes()}/long.mp4")


def overlap() -> dict[str, Any]:
    """Epochs of 16 clips get threads, so LiDAR is also run as it would be on more data."""
    cases = {kind: {"kind": kind, **options} for kind, options in _loaders().items()}
    cases["lidar, in processes"] = cases["lidar"] | {"worker_type": "process"}
    return {name: _thrice("overlap", **options) for name, options in cases.items()}


def growth() -> dict[str, Any]:
    short = {"video": 16, "duplex": 16, "lidar": 4}
    return {
        kind: _thrice("growth", kind=kind, samples_per_epoch=short[kind], **options)
        for kind, options in _loaders().items()
    }


def catalog() -> dict[str, Any]:
    """Medians of three rounds. The 64 rows show what a loader costs without its catalog."""
    runs = defaultdict(list)
    for _ in range(3):
        for rows in 64, 10**6, 10**7:
            manifest = f"{data.long_manifest(rows)}/manifest.jsonl"
            options = {"folder": data.videos(96), "manifest": manifest}
            options |= {"batch_size": None, "max_batch_duration": 12}
            with tempfile.TemporaryDirectory(dir=data.WORK) as cache:
                runs[f"first {rows}"].append(_probe("start", cache, **options))
                if rows == 10**6:
                    runs["second"].append(_probe("start", cache, **options))
                    runs["resumed"].append(_probe("start", cache, resume_at=0.9, **options))
                    runs["json"].append(_probe("json_pass", manifest=manifest))
    return {name: _medians(found) for name, found in runs.items()}


def planning() -> dict[str, Any]:
    return _probe("planning")


def remote() -> dict[str, Any]:
    return _probe("remote", folder=data.videos(96), shards=f"{data.many_videos()}/shards")


def gil() -> dict[str, Any]:
    loaders, wav = _loaders(), data.conversations("wav")
    cases = {
        "Video 96x96, RGB": ("video", loaders["video"]),
        "Duplex, WAV": ("duplex", {"folder": wav}),
        "Duplex, WAV, Hugging Face tokenizer": ("duplex", {"folder": wav, "hub_tokenizer": _GPT2}),
        "Duplex, FLAC": ("duplex", loaders["duplex"]),
        "Duplex, noise and room": ("duplex", {"folder": wav, "cfg": noise_and_room(wav)}),
        "Duplex, codecs": (
            "duplex",
            loaders["duplex"] | {"cfg": {"use_codec_aug": True, "codec_prob": 1}},
        ),
        "LiDAR tokenizer, 8 of 21": ("lidar", loaders["lidar"]),
    }
    return {
        name: {
            workers: harness.gil_share(
                Contender("ours", f"ours.{kind}", options).having(
                    worker_type=workers, num_workers=CORES
                )
            )
            for workers in ("thread", "process")
        }
        for name, (kind, options) in cases.items()
    }


PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    part.__name__: part
    for part in (seek, late_cuts, windows, overlap, growth, catalog, planning, remote, gil)
}
