"""Checks one contender and times it, idle and then busy. It runs in a process of its own."""

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu import check
from benchmarks.gpu.background import PeakMemory, Product
from benchmarks.gpu.cases import BATCHES, Feed, Setup
from benchmarks.gpu.contenders import Contender


def measure(contender: Contender, setup: Setup, sample_units: float) -> Iterator[dict[str, Any]]:
    """Yields the figures of the idle row, and then of the busy row."""
    device, seconds = setup.settings.device, setup.settings.seconds
    torch.set_num_threads(1)
    # An empty cache for each contender, and no files left behind when it is killed.
    scratch = tempfile.mkdtemp(dir=setup.folder.parent)
    tempfile.tempdir = os.environ["XDG_CACHE_HOME"] = scratch
    reference = check.load_reference(setup.folder)
    if contender.only_bt601 and setup.case.bt709:
        reference = [
            batch | {"video": check.taken_for_bt601(batch["video"])} for batch in reference
        ]
    product = Product(device)
    alone = _rate_alone(product, seconds / 4)
    memory = PeakMemory(device)  # From here on: the CUDA context and the product do not count.

    started = time.perf_counter()
    feed = contender.open(setup)
    first = [next(feed.batches)]
    first_batch_seconds = time.perf_counter() - started
    first += [next(feed.batches) for _ in range(BATCHES - 1)]
    differences = check.compare(first, reference, device, contender.omits)
    del first, reference
    _take(feed, setup, -BATCHES % feed.burst)

    def timed() -> dict[str, Any]:
        start = time.perf_counter()
        batches = _take_for(feed, setup, seconds)
        elapsed = time.perf_counter() - start
        return {
            "rate": batches * setup.case.batch_size * sample_units / elapsed,
            "batches": batches,
            "seconds": elapsed,
            "first_batch_seconds": first_batch_seconds,
            "peak_gpu_bytes": memory.bytes(),
            "checked": True,
            "differences": differences,
            **feed.details(),
        }

    _take_for(feed, setup, seconds / 2)  # This also uses up what was loaded during the check.
    yield timed()

    with product.running():
        _take_for(feed, setup, seconds / 4)
        start, before = time.perf_counter(), product.teraflop()
        row = timed()
        beside = _rate_since(product, start, before)
    yield row | {"product": {"tflops": beside, "tflops_alone": alone, "share": beside / alone}}


def _take(feed: Feed, setup: Setup, count: int) -> None:
    for _ in range(count):
        next(feed.batches)
        if setup.cuda:
            # A batch counts once this stream can use it. The product's stream is not waited for.
            torch.cuda.current_stream().synchronize()


def _take_for(feed: Feed, setup: Setup, seconds: float) -> int:
    """Takes whole bursts, as part of one would count batches without the wait for them."""
    end, count = time.perf_counter() + seconds, 0
    while not count or time.perf_counter() < end:
        _take(feed, setup, feed.burst)
        count += feed.burst
    return count


def _rate_alone(product: Product, seconds: float) -> float:
    with product.running():
        time.sleep(seconds / 2)
        start, before = time.perf_counter(), product.teraflop()
        time.sleep(seconds)
        return _rate_since(product, start, before)


def _rate_since(product: Product, start: float, before: float) -> float:
    product.wait_past(before)
    return (product.teraflop() - before) / (time.perf_counter() - start)
