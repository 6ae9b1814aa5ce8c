"""The first pass: from building a loader to its last batch, with an empty cache and each file seen
once. The files are hard links to those of a case, and that case's results say how many to make."""

import math
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import copies, data, harness
from benchmarks.cases import Case
from benchmarks.harness import Contender
from benchmarks.targets import fastest_peer

_MARGIN = 1.1


@contextmanager
def _linked(case: Case, count: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=data.WORK) as folder:
        source = case.ours[0].options["folder"]
        for file in copies.originals(case.kind, source):
            data.warm(file)
        copies.link(case.kind, source, Path(folder), count)
        yield folder


def _one_epoch(case: Case, folder: str) -> Contender:
    return case.ours[0].having(folder=folder, samples_per_epoch=None)


def _copies_for(case: Case, contender: Contender, rate: float, seconds: float) -> int:
    units = harness.run(contender, first_pass=case.first_pass)["units"]
    return max(1, math.ceil(seconds * rate / units))


def against_peer(case: Case, later: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Against the peer that was fastest in later passes, over at least `seconds` of its work."""
    row = later["rows"][name := fastest_peer(later)]
    peer = next(peer for peer in case.peers if peer.name == name).having(**row["options"])
    count = _copies_for(case, case.ours[0], row["median"], _MARGIN * seconds)
    while True:
        with _linked(case, count) as folder:
            batches = count * case.first_pass
            theirs = harness.run(peer.having(folder=folder), first_pass=batches)
            if theirs["seconds"] >= seconds:
                ours = harness.run(_one_epoch(case, folder), first_pass=batches)
                break
        count = math.ceil(count * _MARGIN * seconds / theirs["seconds"])
    assert math.isclose(ours["units"], theirs["units"]), f"{ours} is not the work of {theirs}"
    files = batches * case.batch_size
    seconds_of = {"theirs": theirs["seconds"], "ours": ours["seconds"]}
    return {"files": files, "units": ours["units"], "peer": name, **seconds_of}


def filling(case: Case, later: dict[str, Any], seconds: float, rounds: int) -> dict[str, Any]:
    """With `cache_decoded` and without, in turn, over about `seconds` of our later speed."""
    count = _copies_for(case, case.ours[0], later["rows"]["ours"]["median"], seconds)
    batches, plain, cached = count * case.first_pass, [], []
    with _linked(case, count) as folder:
        ours = _one_epoch(case, folder)
        for _ in range(rounds):
            plain.append(harness.run(ours, first_pass=batches)["seconds"])
            with tempfile.TemporaryDirectory(dir=data.WORK) as cache:
                found = harness.run(ours.having(cache_decoded=True), cache, first_pass=batches)
                stored = sum(p.stat().st_size for p in Path(cache).rglob("*") if p.is_file())
            cached.append(found["seconds"])
    return {
        "files": batches * case.batch_size,
        "plain": statistics.median(plain),
        "cached": statistics.median(cached),
        "gigabytes": stored / 1e9,
    }
