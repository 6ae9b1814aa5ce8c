"""How our loaders behave in long runs, on large data and on many ranks."""

import statistics
import tempfile
from collections import defaultdict
from functools import partial
from typing import Any

from benchmarks import data, harness
from benchmarks.cases import noise_and_room
from benchmarks.harness import CORES, Contender, our_loader
from benchmarks.parts import Parts

_GPT2 = "openai-community/gpt2"


def _probe(name: str, cache: str | None = None, **options: Any) -> dict[str, float]:
    return harness.run(Contender("ours", f"probes.{name}", options), cache)


def _medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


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
    return {name: _probe("overlap", **options) for name, options in cases.items()}


def growth(size: float) -> dict[str, Any]:
    short, epochs = {"video": 16, "duplex": 16, "lidar": 4}, 10 + round(190 * size)
    return {
        kind: _probe("growth", kind=kind, epochs=epochs, samples_per_epoch=short[kind], **options)
        for kind, options in _loaders().items()
    }


def cuts(size: float) -> dict[str, Any]:
    count = round(10**6 * size)
    data.warm(manifest := f"{data.many_cuts(count)}/cuts.jsonl")
    first = _probe("start", kind="duplex", folder=data.conversations("wav"), manifest=manifest)
    one_pass = _probe("json_pass", manifest=manifest)
    return {"count": count, "first": first["seconds"], "json": one_pass["seconds"]}


def catalog(size: float) -> dict[str, Any]:
    """The 64 rows show what a loader costs without its catalog."""
    runs = defaultdict(list)
    million = round(10**6 * size)
    for name, rows in [("empty", 64), ("million", million)] * 3 + [("large", 10 * million)]:
        data.warm(manifest := f"{data.long_manifest(rows)}/manifest.jsonl")
        options = {"kind": "video", "folder": data.videos(96), "manifest": manifest}
        options |= {"batch_size": None, "max_batch_duration": 12}
        with tempfile.TemporaryDirectory(dir=data.WORK) as cache:
            runs[name].append(_probe("start", cache, **options))
            if name == "million":
                runs["second"].append(_probe("start", cache, **options))
                runs["resumed"].append(_probe("start", cache, resume_at=0.9, **options))
                runs["json"].append(_probe("json_pass", manifest=manifest))
    return {name: _medians(found) for name, found in runs.items()}


def buckets(size: float) -> dict[str, Any]:
    data.warm(manifest := f"{data.long_manifest(round(10**6 * size))}/manifest.jsonl")
    return _probe("buckets", folder=data.videos(96), manifest=manifest)


def planning() -> dict[str, Any]:
    return _probe("planning")


def ranks() -> dict[str, Any]:
    return _probe("ranks", folder=data.videos(96), shards=f"{data.many_videos()}/shards")


def gil(size: float) -> dict[str, Any]:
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
    seconds, found = max(1, round(5 * size)), {}
    for name, (kind, options) in cases.items():
        ours = our_loader(kind, num_workers=CORES, **options)
        found[name] = {
            workers: harness.gil_share(ours.having(worker_type=workers), seconds)
            for workers in ("thread", "process")
        }
    return found


def parts(size: float) -> Parts:
    found: Parts = {part.__name__: partial(part, size) for part in (cuts, catalog, buckets, growth)}
    found |= {part.__name__: part for part in (overlap, seek, planning, ranks)}
    for name in "late_cuts", "windows":
        found[name] = partial(harness.run, Contender("ours", f"{name}.{name}"))
    return found | {"gil": partial(gil, size)}
