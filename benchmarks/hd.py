"""`make bench-hd`: frames sampled from HD clips, beside TorchCodec and decord."""

import argparse
import json
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks import harness, hd_data, report, targets, throughput
from benchmarks.data import WORK
from benchmarks.harness import Contender
from benchmarks.hd_peers import BATCH, SIDE
from benchmarks.run import machine
from benchmarks.throughput import CORES, Case

JOBS = {
    "16 frames over the clip": {"num_frames": 16, "fps": None},
    "16 at 7.5 fps": {"num_frames": 16, "fps": 7.5},
    "49 in a row": {"num_frames": 49, "fps": hd_data.FPS},
}
_PEERS = {"TorchCodec": "torchcodec", "decord": "decord"}
_PACKED, _MINUTE = ", packed", "60 s of 1080p, all frames"
_LEAST_GAIN, _LEAST_PACKED_GAIN, _MOST_MEMORY, _MOST_BATCHES = 1.35, 10, 1.25, 3


def _contenders(manifest: str, sampling: dict[str, Any]) -> list[Contender]:
    options = {"manifest": manifest, **sampling}
    loading = {"workers": CORES, "ahead": 1}  # as many batches on order as ours
    return [
        Contender("ours", "ours.hd", options | {"batch_size": BATCH, "prefetch": CORES}),
        *(
            Contender(name, "hd_peers.load", options | loading | {"library": module}, (module,))
            for name, module in _PEERS.items()
        ),
    ]


def measure(height: int, job: str, rounds: int, seconds: float) -> dict[str, Any]:
    contenders = _contenders(f"{hd_data.hd_videos(height)}/manifest.jsonl", JOBS[job])
    case = Case(f"{height}p, {job}", "clips", 1, [], [], tolerances={"video": 3})
    checked = list(contenders)
    if job == next(iter(JOBS)):
        folder = hd_data.hd_packed(height)
        ours, *others = _contenders(f"{folder}/manifest.jsonl", JOBS[job])
        ours = ours.having(manifest=f"{folder}/shards/shard-000000.tar")
        throughput.check_outputs(case, [ours, *others])
        checked.append(ours)
        contenders += [replace(each, name=each.name + _PACKED) for each in (ours, *others)]
    throughput.check_outputs(case, checked)
    # Each of a peer's workers makes whole batches, so those are counted in rounds of all workers.
    timing = {"first_pass": CORES, "skip": 0, "seconds": seconds}
    runs = [harness.race(contenders, **timing) for _ in range(rounds)]
    rows = {}
    for contender, *results in zip(contenders, *runs, strict=True):
        speeds = [result["later"] for result in results]
        median = statistics.median(speeds)
        rows[contender.name] = {"median": median, "spread": (max(speeds) - min(speeds)) / median}
    for contender in contenders[:3]:
        rows[contender.name]["memory"] = sum(harness.memory(contender, **timing).values())
    return rows


def minute() -> dict[str, float]:
    """Peak MB above idle until the first batch is in hand, and the batch's MB."""
    options = {"manifest": f"{hd_data.hd_minute()}/manifest.jsonl", "samples_per_epoch": None}
    found = harness.memory(Contender("ours", "ours.hd", options), 1, first_pass=1, seconds=0)
    return {"peak": found["peak"], "batch": 60 * hd_data.FPS * SIDE * SIDE * 3 / 1e6}


def _targets(results: dict[str, Any]) -> Iterator[list[str]]:
    for case, rows in results.items():
        if case == _MINUTE:
            what = f"{case}: {rows['peak']:.0f} MB above idle, against the batch"
            yield targets.at_most(what, rows["peak"] / rows["batch"], _MOST_BATCHES)
            continue
        peer = max(_PEERS, key=lambda name: rows[name]["median"])
        for suffix, least in ("", _LEAST_GAIN), (_PACKED, _LEAST_PACKED_GAIN):
            if ours := rows.get("ours" + suffix):
                ratio = ours["median"] / rows[peer]["median"]
                yield targets.at_least(f"{case}{suffix}: against {peer}", ratio, least)
        ratio = rows["ours"]["memory"] / rows["TorchCodec"]["memory"]
        yield targets.at_most(f"{case}: memory, against TorchCodec", ratio, _MOST_MEMORY)


def _figures(results: dict[str, Any]) -> Iterator[list[str]]:
    for case, rows in results.items():
        for number, (name, row) in enumerate({} if case == _MINUTE else rows.items()):
            memory = f"{row['memory']:.0f}" if "memory" in row else ""
            speed = [f"{row['median']:.2f}", f"{row['spread']:.0%}"]
            yield ["" if number else f"**{case}**", name, *speed, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="a pattern for the parts to measure again; others are kept")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="the least length of a run")
    arguments = parser.parse_args()
    parts = {f"{height}p, {job}": (height, job) for height in (720, 1080) for job in JOBS}
    saved, results = WORK / "hd.json", {"machine": machine(arguments.rounds)}
    if arguments.only and saved.exists():
        earlier = json.loads(saved.read_text())
        results = earlier if earlier["machine"] == results["machine"] else results
    for name in filter(re.compile(arguments.only or "").search, [*parts, _MINUTE]):
        timing = arguments.rounds, arguments.seconds
        results[name] = measure(*parts[name], *timing) if name in parts else minute()
        print(name, json.dumps(results[name]), flush=True)
        saved.write_text(json.dumps(results, indent=1))
    if results.keys() >= {*parts, _MINUTE}:
        cases = {name: results[name] for name in (*parts, _MINUTE)}
        header = ["Case", "Loader", "Clips per second", "Spread", "Peak MB"]
        report.fill(
            report.ROOT / "docs/performance.md",
            hd_machine=results["machine"] + ".",
            hd_targets=report.table(["Case", "Measured", "Target", ""], _targets(cases)),
            hd_figures=report.table(header, _figures(cases)),
        )


if __name__ == "__main__":
    main()
