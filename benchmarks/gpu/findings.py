"""What the rows add up to: the two targets, and the frame size from which DALI's decoders pay."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.cases import Case

Row = dict[str, Any]

TARGETS = [("96x96", "PyAV DataLoader", 5.0), ("720p", "plain DALI", 3.0)]
"""A case, a peer, and how many times its rate our default is to reach."""
_DEFAULT, _HOST = "ours, auto", "ours, pyav"


def of(rows: list[Row], cases: list[Case]) -> dict[str, Any]:
    """For each load. A ratio is None if one of its two rows is missing or has failed."""
    videos = sorted((case for case in cases if case.kind == "video"), key=lambda c: min(c.size))
    found = {}
    for load in "idle", "busy":
        named = {(r["case"], r["contender"]): r for r in rows if r["load"] == load and r["rate"]}
        found[load] = {
            "targets": [_target(named, *target) for target in TARGETS],
            "against_pyav": {
                decoder: _against_pyav(named, videos, decoder)
                for decoder in ("dali_decoder", "dali_reader")
            },
        }
    return found


def lines(findings: dict[str, Any]) -> Iterator[str]:
    for load, found in findings.items():
        for target in found["targets"]:
            if target["ratio"] is not None:
                yield (
                    "{load}: at {case}, {ours} is {ratio:.2f}x {peer}; the target is {target:g}x"
                ).format(load=load, ours=_DEFAULT, **target)
        for decoder, race in found["against_pyav"].items():
            if ratios := [f"{n:.2f}x at {case}" for case, n in race["ratios"].items() if n]:
                side = race["faster_from_side"]
                verdict = (
                    f"faster from a side of {side}" if side else "not faster at the largest size"
                )
                yield f"{load}: {decoder} against our PyAV route is {', '.join(ratios)}: {verdict}"


def _target(rows: dict[tuple[str, str], Row], case: str, peer: str, target: float) -> Row:
    ratio = _ratio(rows.get((case, _DEFAULT)), rows.get((case, peer)))
    met = None if ratio is None else ratio >= target
    return {"case": case, "peer": peer, "target": target, "ratio": ratio, "met": met}


def _against_pyav(rows: dict[tuple[str, str], Row], cases: list[Case], decoder: str) -> Row:
    """`faster_from_side` is the least shorter side at which the decoder wins, as it does at every
    larger one. That of "dali_reader" is the figure for `NVDEC_FROM_SIDE`."""
    ratios: dict[str, float | None] = {}
    for case in cases:
        row = rows.get((case.name, f"ours, {decoder}"))
        alone = row is not None and set(row["decoded_by"]) == {decoder}  # Else PyAV did its work.
        ratios[case.name] = _ratio(row, rows.get((case.name, _HOST))) if alone else None
    side = None
    for case in reversed(cases):
        if (ratios[case.name] or 0) <= 1:
            break
        side = min(case.size)
    return {"ratios": ratios, "faster_from_side": side}


def _ratio(row: Row | None, other: Row | None) -> float | None:
    return row["rate"] / other["rate"] if row and other else None
