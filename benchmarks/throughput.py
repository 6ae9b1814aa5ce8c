"""Later passes: each loader's speed and memory beside its peers', once their outputs agree."""

import statistics
from typing import Any

import numpy as np

from benchmarks import augmented, harness
from benchmarks.cases import GRAPHS, Case
from benchmarks.harness import CORES, Contender

Outputs = dict[str, np.ndarray]
_winners: dict[str, int] = {}
"""The best of a peer's set-ups. What wins for RGB is also taken for gray."""


def compare(outputs: dict[str, Outputs], tolerances: dict[str, float]) -> None:
    """By contender. Each must agree with the first."""
    (_, first), *others = outputs.items()
    for name, found in others:
        assert found and found.keys() <= first.keys(), f"{name} has other keys"
        for key, values in found.items():
            difference = np.abs(values.astype(float) - first[key])
            allowed = tolerances.get(key.rpartition(" ")[0])
            agrees = difference.max() <= 1e-6 if allowed is None else difference.mean() <= allowed
            assert agrees, f"{key} of {name} is off by {difference.max()}"


def checked_race(case: Case, contenders: list[Contender], **order: Any) -> list[dict[str, Any]]:
    """The outputs are those of the timed processes, unless the case's windows are random."""
    keep = not case.for_checking
    results = harness.race(contenders, keep, first_pass=case.first_pass, **order)
    outputs = {}
    for contender, result in zip(contenders, results, strict=True):
        found = result.pop("outputs", None)
        if not contender.function.endswith(".bare"):
            fixed = contender.having(**case.for_checking)
            outputs[contender.name] = found if keep else harness.outputs(fixed, case.first_pass)
    # Packing may encode again, so a helped peer is held to our row with the same help.
    helped = {peer.name: outputs.pop(peer.name) for peer in case.helped if peer.name in outputs}
    compare(outputs, case.tolerances)
    if helped:
        compare({"ours": outputs[case.ours[-1].name], **helped}, case.tolerances)
    return results


def summary(case: Case, contenders: list[Contender], results: list[dict]) -> dict[str, Any]:
    rows = {}
    for contender, result in zip(contenders, results, strict=True):
        median = statistics.median(speeds := result["speeds"])
        rows[contender.name] = {
            "median": median,
            "spread": (max(speeds) - min(speeds)) / median,
            "workers_cpu": result["workers_cpu"] / case.batch_size,
            "main_cpu": result["main_cpu"] / case.batch_size,
            "options": contender.options,
        }
    peers, helped = ([peer.name for peer in group] for group in (case.peers, case.helped))
    return {"unit": case.unit, "peers": peers, "helped": helped, "rows": rows}


def measure(case: Case, rounds: int, seconds: float) -> dict[str, Any]:
    def fastest(tried: list[Contender]) -> Contender:
        key = repr([each.having(gray=None) for each in tried])
        if key not in _winners and len(tried) > 1:
            results = harness.race(tried, first_pass=case.first_pass, rounds=1, seconds=seconds / 2)
            _winners[key] = int(np.argmax([result["speeds"][0] for result in results]))
        return tried[_winners.get(key, 0)]

    def setups(peer: Contender) -> list[Contender]:
        # A peer's workers finish their batches together, so their number should divide a pass.
        tried = [peer.having(workers=count, ahead=2) for count in (CORES, 2 * CORES)]
        if case.kind == "own":  # Its target is against two workers.
            return tried[:1]
        return tried + [tried[0].having(threads=False)] * ("threads" in peer.options)

    loaders = case.ours + [fastest(setups(peer)) for peer in case.peers + case.helped]
    bare = [fastest([way.having(workers=CORES) for way in case.bare])] if case.bare else []
    for loader in loaders:
        augmented.check(loader)
    results = checked_race(case, loaders + bare, rounds=rounds, seconds=seconds)
    return summary(case, loaders + bare, results)


def memory(cases: list[Case], seconds: float) -> dict[str, dict[str, dict[str, float]]]:
    """By case and loader. All have as many batches on order as there are cores."""
    runs = []
    for case in cases:
        runs += [(case, ours.having(prefetch=CORES)) for ours in case.ours if ours.name != GRAPHS]
        runs += [(case, peer.having(workers=CORES, ahead=1)) for peer in case.peers + case.helped]
    found: dict[str, dict] = {case.name: {} for case in cases}
    for case, contender in sorted(runs, key=lambda run: run[1].host):  # Imports take long.
        timing = {"first_pass": case.first_pass, "rounds": 1, "seconds": seconds}
        found[case.name][contender.name] = harness.memory(contender, **timing)
    return found
