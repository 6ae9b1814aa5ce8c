"""Measurements of our loaders alone. Each runs in a fresh process and returns a dict."""

import gc
import http.client
import json
import os
import resource
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import data, ours
from dali_pipelines import Bucket, DuplexLoader, LidarLoader, VideoTextLoader  # noqa: F401 (untimed)
from dali_pipelines.engine.base import BaseLoader
from python_ops.plan.catalog import Catalog, SourceRows
from python_ops.plan.planner import Planner, PlanOptions
from python_ops.plan.steps import Steps
from tests.support.servers import serve


def _open(kind: str, **options: Any) -> BaseLoader:
    return getattr(ours, f"{kind}_loader")(**options)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _epochs(loader: BaseLoader, count: int) -> object:
    """Returns the last batch."""
    for _ in range(count):
        for batch in loader:  # noqa: B007
            pass
    return batch


def _ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    return statistics.median(_seconds(first) / _seconds(second) for _ in range(9))


def gpu_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else ""


def seek(folder: str, long_video: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:

        def load(offset: int) -> None:
            row = {"video_filepath": long_video, "offset": offset, "duration": 2}
            data.write_lines(manifest := Path(scratch, f"{offset}.jsonl"), [row] * 64)
            with ours.video_loader(folder, manifest=manifest, num_workers=1) as loader:
                _epochs(loader, 1)

        return {"end / start": _ratio(lambda: load(598), lambda: load(0))}


def overlap(kind: str, **options: Any) -> dict[str, float]:
    """The share of time spent waiting, by a step that takes 1.5x as long as loading a batch."""
    with _open(kind, **options) as loader:
        _epochs(loader, 2)
        step = 1.5 * _seconds(lambda: _epochs(loader, 5)) / (5 * len(loader))
        working = start = 0.0
        for epoch in range(21):
            if epoch == 1:
                working, start = 0.0, time.perf_counter()
            for _ in loader:
                working += _seconds(lambda: time.sleep(step))
        return {"waiting": 1 - working / (time.perf_counter() - start)}


def _holdings(_batch: object) -> np.ndarray:
    """With a batch in hand, as a training step has."""
    time.sleep(1)  # until prefetching has ended
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return np.sum([(p.memory_full_info().pss, p.num_threads(), p.num_fds()) for p in family], 0)


def growth(kind: str, epochs: int, **options: Any) -> dict[str, float]:
    with _open(kind, **options) as loader:
        early, late = (_holdings(_epochs(loader, count)) for count in (10, epochs - 10))
        return dict(zip(("memory", "threads", "files"), late / early - 1, strict=True))


def json_pass(manifest: str) -> dict[str, float]:
    def parse() -> None:
        with open(manifest) as file:
            for line in file:
                json.loads(line)

    return {"seconds": _seconds(parse)}


def start(kind: str, resume_at: float = 0, **options: Any) -> dict[str, float]:
    """From construction to the first batch, and the memory held then."""
    begin = time.perf_counter()
    with _open(kind, train=True, **options) as loader:
        if resume_at:
            loader.load_state_dict(loader.state_dict() | {"position": int(resume_at * len(loader))})
        next(iter(loader))
        seconds = time.perf_counter() - begin
        return {"seconds": seconds, "held": psutil.Process().memory_info().rss}


def bucket(port: int | None, **options: Any) -> dict[str, float]:
    """From construction to the first batch. The memory is this process's peak, and what its
    children have of their own."""
    os.environ["no_proxy"] = "127.0.0.1"
    before, begin = _server_counts(port), time.perf_counter()
    with _open("video", train=True, device="cpu", **options) as loader:
        batch = next(iter(loader))
        found = {"seconds": time.perf_counter() - begin, "digest": _digest(batch)}
        found |= {key: value - before[key] for key, value in _server_counts(port).items()}
        children = psutil.Process().children(recursive=True)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return found | {"memory": peak + sum(each.memory_full_info().uss for each in children)}


def _digest(batch: Any) -> int:
    """Of each tensor's shape and values. Of a large one it takes some from every page."""
    if isinstance(batch, dict | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return hash(tuple(map(_digest, parts)))
    if not hasattr(batch, "numpy"):
        return 0
    flat = batch.numpy().reshape(-1)
    step = 1 if flat.size < 10**4 else 4096 // flat.itemsize - 3
    return hash((*batch.shape, zlib.crc32(flat[::step].tobytes())))


def _server_counts(port: int | None) -> dict[str, float]:
    if port is None:
        return {"cpu_seconds": 0}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/.counts")
        return json.load(connection.getresponse())


def epoch(kind: str, port: int | None, most_seconds: float, **options: Any) -> dict[str, Any]:
    """Seconds to the first batch, samples a second from then on, and the work of the server."""
    os.environ["no_proxy"] = "127.0.0.1"
    begin, digests = time.perf_counter(), []
    loader = _open(kind, train=True, device="cpu", **options)
    for batch in loader:
        digests.append(_digest(batch))
        del batch
        now, samples = time.perf_counter(), loader.stats.samples
        if len(digests) == 1:
            first, early, before = now, samples, _server_counts(port)
        elif now - first > most_seconds:
            break
    counts = _server_counts(port)
    return counts | {
        "first": first - begin,
        "rate": (samples - early) / (now - first),
        "samples": samples,
        "whole": len(digests) == len(loader),
        "digests": digests,
        "server_cores": (counts["cpu_seconds"] - before["cpu_seconds"]) / (now - first),
    }


def _planner(rows: int) -> Planner:
    catalog = Catalog([SourceRows(count=rows, digest="", durations=np.linspace(1, 15, rows))])
    return Planner(catalog, PlanOptions(batch_size=None, max_batch_duration=120))


def planning() -> dict[str, float]:
    def plan(world_size: int) -> None:
        Steps(_planner(1_000_000), 0, 0, 0, world_size).draws(0)

    durations, steps = np.linspace(1, 15, 10_000), Steps(_planner(10_000), 0, 0, 0, 1)
    batches = [[draw.row for draw in steps.draws(step)] for step in range(len(steps))]
    return {
        "1024 / 1": _ratio(lambda: plan(1024), lambda: plan(1)),
        "batches": len(batches),
        "padding": 1 - durations.sum() / sum(durations[b].max() * len(b) for b in batches),
    }


def buckets(folder: str, manifest: str) -> dict[str, float]:
    """Rows into 400 buckets against by duration: from an empty cache to the first batch, less the
    function's own time; and the plan alone."""
    table = [Bucket(1 + n % 20, 64 + n // 20, 1 + n % 32) for n in range(400)]

    def bucket(row: dict[str, Any]) -> Bucket:
        return table[round(row["duration"] * 1000) % 400]

    def first_batch(**options: Any) -> tuple[float, Callable[[], object]]:
        with tempfile.TemporaryDirectory(dir=data.WORK) as cache:
            begin, options = time.perf_counter(), options | {"train": True, "batch_size": None}
            with ours.video_loader(folder, manifest=manifest, cache_dir=cache, **options) as loader:
                next(iter(loader))
                seconds, given = time.perf_counter() - begin, loader._planner.options
        return seconds, lambda: Steps(Planner(loader._kind.dataset.catalog, given), 0, 0, 0, 1)

    rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()]
    own = _seconds(partial(list, map(bucket, rows)))
    del rows
    pairs = [(first_batch(bucket=bucket), first_batch(max_batch_duration=12)) for _ in range(3)]
    start = statistics.median((by_bucket[0] - own) / by_time[0] for by_bucket, by_time in pairs)
    return {"start": start, "plan": _ratio(pairs[0][0][1], pairs[0][1][1])}


def ranks(folder: str, shards: str) -> dict[str, float]:
    """Four ranks take one shuffled epoch from remote tars. They share a cache, at first empty."""
    with serve(Path(shards)) as server, ExitStack() as stack:
        options = {"manifest": f"{shards}/manifest.jsonl", "train": True, "world_size": 4}
        options["tar_filepaths"] = [f"{server.url}/{p.name}" for p in Path(shards).glob("*.tar")]
        loaders = [
            stack.enter_context(
                ours.video_loader(folder, global_rank=rank, return_sample_id=True, **options)
            )
            for rank in range(4)
        ]
        ids = [row for step in zip(*loaders, strict=True) for batch in step for row in batch[4]]
        time.sleep(1)  # What is prefetched for the next epoch counts against us.
        names = (loaders[0].get_manifest_sample(row)["source_filename"] for row in ids)
        used = sum(Path(shards).with_name(name).stat().st_size for name in names)
        return {"fetched / used": sum(size for _, size in server.sent) / used}
