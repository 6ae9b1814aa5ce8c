"""Frames sampled from HD clips, beside TorchCodec, decord and SPDL."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import cases, harness, hd_data, report, targets, throughput
from benchmarks.cases import PACKED, Case
from benchmarks.harness import CORES, Contender, our_loader
from benchmarks.hd_data import BATCH, SIDE
from benchmarks.parts import Parts, Results
from benchmarks.targets import LATER, MEMORY, fastest_peer, speed_up

JOBS = {
    "16 frames over the clip": {"num_frames": 16, "fps": None},
    "16 at 7.5 fps": {"num_frames": 16, "fps": 7.5},
    "49 in a row": {"num_frames": 49, "fps": hd_data.FPS},
}
_PEERS = "TorchCodec", "decord", "SPDL"
_MINUTE = "60 s of 1080p, all frames"
_VIEWS = "340x256, 5x3 views"
_ROUNDS = 2
_LEAST_GAIN, _LEAST_VIEWS_GAIN, _LEAST_PACKED_GAIN, _MOST_BATCHES = 1.35, 2, 10, 3


def _contenders(manifest: str, job: str) -> list[Contender]:
    """All have as many batches on order as there are cores."""
    options = {"manifest": manifest, **JOBS[job]}
    return [
        our_loader("hd", batch_size=BATCH, prefetch=CORES, **options),
        *(cases.peer(name, "hd_peers.load", workers=CORES, ahead=1, **options) for name in _PEERS),
    ]


def _case(height: int, job: str) -> Case:
    ours, *peers = _contenders(f"{hd_data.hd_videos(height)}/manifest.jsonl", job)
    case = Case(f"{height}p, {job}", "clips", CORES, BATCH, [ours], peers, tolerances={"video": 3})
    if job == next(iter(JOBS)):
        folder = hd_data.hd_packed(height)
        ours, *peers = _contenders(f"{folder}/manifest.jsonl", job)
        case.ours.append(ours.having(manifest=f"{folder}/shards/shard-000000.tar").called(PACKED))
        case.helped = [peer.called(f"{peer.name}, packed") for peer in peers]
    return case


def all_cases() -> list[Case]:
    return [_case(height, job) for height in (720, 1080) for job in JOBS]


def _views(rounds: int, seconds: float) -> dict[str, Any]:
    manifest = f"{hd_data.hd_videos(256)}/manifest.jsonl"
    ours = our_loader("hd", manifest=manifest, batch_size=1, prefetch=CORES, **hd_data.VIEWS)
    loading = {"manifest": manifest, "workers": CORES, "ahead": 2}
    peers = [cases.peer(name, "hd_peers.views", **loading) for name in _PEERS]
    case = Case(_VIEWS, "views", hd_data.CLIPS, 15, [ours], peers, tolerances={"video": 3})
    return _speeds(case, rounds, seconds)


def _speeds(case: Case, rounds: int, seconds: float) -> dict[str, Any]:
    """Each of a peer's workers makes whole batches, so a pass is a batch from each worker."""
    contenders = case.ours + case.peers + case.helped
    results = throughput.checked_race(case, contenders, rounds=rounds, seconds=seconds, skip=0)
    return throughput.summary(case, contenders, results)


def _memory(listed: list[Case]) -> dict[str, Any]:
    """Ours is watched for two passes. One is enough for a peer, whose batches are all alike."""
    found: dict[str, dict] = {case.name: {} for case in listed}
    for number in range(1 + len(_PEERS)):
        for case in listed:
            contender = [case.ours[0], *case.peers][number]
            timing = {"first_pass": CORES, "rounds": int(not number), "seconds": 0, "skip": 0}
            found[case.name][contender.name] = harness.memory(contender, **timing)
    return found


def _minute() -> dict[str, float]:
    """Peak MB above idle until the first batch is in hand, and the batch's MB."""
    ours = our_loader(
        "hd", manifest=f"{hd_data.hd_minute()}/manifest.jsonl", samples_per_epoch=None
    )
    found = harness.memory(ours, first_pass=1, rounds=0)
    batch = 60 * hd_data.FPS * SIDE * SIDE * 3 / 1e6
    return {"peak": found["peak"] - found["imports"], "batch": batch}


def _targets(results: Results) -> Iterator[targets.Row]:
    for name, case in targets.under(LATER, results).items():
        peer = fastest_peer(case)
        least = _LEAST_VIEWS_GAIN if name == _VIEWS else _LEAST_GAIN
        yield targets.at_least(name, speed_up(case), least, f"{{:.2f}}x {peer}")
        if case["helped"]:
            helped = fastest_peer(case | {"peers": case["helped"]})
            form = f"{speed_up(case, PACKED, helped):.2f}x {helped}; unequal: {{:.1f}}x {peer}"
            what, measured, target, verdict = targets.at_least(
                f"{name}, packed", speed_up(case, PACKED), _LEAST_PACKED_GAIN, form
            )
            yield what, measured, f"{target}, unequal", verdict
    if found := results.get(_MINUTE):
        what = f"{_MINUTE}: {found['peak']:.0f} MB above idle, against the batch"
        yield targets.at_most(what, found["peak"] / found["batch"], _MOST_BATCHES)


def tables(results: Results) -> dict[str, str]:
    memory = targets.memory_by_case(results)
    lean = (targets.memory(name, rows, list(_PEERS), True) for name, rows in memory.items())
    return {
        "hd_targets": report.table(["Case", "Measured", *report.TARGET], _targets(results)),
        "hd_memory": report.table(report.MEMORY_HEADER, lean),
        "hd_figures": report.table(
            ["Case", "Loader", "Per second", "Spread", *report.CPU_HEADER, "Peak MB"],
            report.figures(targets.under(LATER, results), memory),
        ),
    }


def parts(seconds: float) -> Parts:
    listed = all_cases()
    found: Parts = {_MINUTE: _minute, f"{MEMORY}HD": partial(_memory, listed)}
    for case in listed:
        found[LATER + case.name] = partial(_speeds, case, _ROUNDS, seconds)
    found[LATER + _VIEWS] = partial(_views, _ROUNDS, seconds)
    return {targets.HD + name: part for name, part in found.items()}
