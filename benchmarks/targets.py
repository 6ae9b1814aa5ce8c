"""What the project aims for, against what was measured."""

from collections.abc import Iterator
from typing import Any

Row = tuple[str, str, str, str]
_AGAINST_NEMO = {"WAV": 4, "FLAC": 2, "noise and room": 5, "codecs": 2, "speech-to-speech": 3}
_BASELINE = "NumPy, all members"


def _peers(rows: dict[str, Any]) -> list[str]:
    return [name for name in rows if not name.startswith(("ours", "limit"))]


def fastest_peer(rows: dict[str, Any]) -> str:
    return max(_peers(rows), key=lambda name: rows[name]["median"])


def speed_up(rows: dict[str, Any], name: str = "ours", over: str | None = None) -> float:
    return rows[name]["median"] / rows[over or fastest_peer(rows)]["median"]


def _row(what: str, measured: str, target: str, met: bool) -> Row:
    return what, measured, target, "met" if met else "**missed**"


def at_least(what: str, value: float, least: float, form: str = "{:.2f}x") -> Row:
    return _row(what, form.format(value), f"{least:g}x", value >= least)


def at_most(what: str, value: float, most: float, form: str = "{:.2f}x") -> Row:
    return _row(what, form.format(value), f"at most {form.format(most)}", value <= most)


def speed(cases: dict[str, Any]) -> Iterator[Row]:
    """The targets are for the CPU."""
    lean = []
    for case, found in cases.items():
        if not case.endswith("CUDA"):
            rows = found["rows"]
            kind = {"Video": _video, "Duplex,": _duplex, "LiDAR": _lidar}[case.split()[0]]
            yield from kind(case, rows)
            lean.append(rows["ours"]["peak"] <= min(rows[name]["peak"] for name in _peers(rows)))
    what = "Peak memory within the leanest peer's"
    yield _row(what, f"{sum(lean)} of {len(lean)} cases", "all", all(lean))


def _video(case: str, rows: dict[str, Any]) -> Iterator[Row]:
    ratio, share = speed_up(rows), speed_up(rows, over="limit")
    measured = f"{ratio:.2f}x {fastest_peer(rows)}; {share:.0%} of the limit"
    yield _row(case, measured, "1.7x or 85%", ratio >= 1.7 or share >= 0.85)
    if "ours, cached" in rows:
        yield at_least(f"{case}, cached", speed_up(rows, "ours, cached"), 8)
    if "ours, tarred" in rows:
        ratio = speed_up(rows, "ours, tarred", "ours")
        yield at_least(f"{case}, tarred", ratio, 0.95, "{:.2f}x loose files")


def _duplex(case: str, rows: dict[str, Any]) -> Iterator[Row]:
    yield at_least(case, speed_up(rows), _AGAINST_NEMO[case.partition(", ")[2]], "{:.2f}x NeMo")


def _lidar(case: str, rows: dict[str, Any]) -> Iterator[Row]:
    form, share = "{:.2f}x all members", speed_up(rows, over="limit")
    least = 3 if "tokenizer" in case else 2.5
    yield at_least(case, speed_up(rows, over=_BASELINE), least, form)
    yield _row(case, f"{share:.0%} of the limit", "80%", share >= 0.8)
    for how in "packed", "cached":
        if f"ours, {how}" in rows:
            yield at_least(f"{case}, {how}", speed_up(rows, f"ours, {how}", _BASELINE), 15, form)


def scale(results: dict[str, Any]) -> Iterator[Row]:
    for kind, found in results["overlap"].items():
        yield at_most(f"Waiting for data, {kind}", found["waiting"], 0.02, "{:.1%}")
    what = "2 s from the end of a ten-minute video, against its start"
    yield at_most(what, results["seek"]["end / start"], 2)
    for name, found in results["late_cuts"].items():
        what = f"5 s from the end of an hour of {name}, against its start"
        yield at_most(f"{what} (first use: {found['first_s']:.0f} s)", found["ratio"], 2)
    for name, found in results["windows"].items():
        what = f"A window of an hour of two-channel {name}, against a 30 s cut"
        yield at_most(f"{what} ({found['per_second']:.2f}x a second)", found["per_sample"], 1.2)
    for key in "memory", "threads", "files":
        worst = max(found[key] for found in results["growth"].values())
        yield at_most(f"Growth in {key} from epoch 10 to 200, worst loader", worst, 0.05, "{:.1%}")
    yield from _catalog(results["catalog"])
    plan, what = results["planning"], "10,000 clips of 1 to 15 s in a budget of 120 s"
    yield at_most(f"{what}: padding", plan["padding"], 0.05, "{:.1%}")
    yield at_most(f"{what}: batches", plan["batches"], 740, "{}")
    yield at_most("Planning for rank 0 of 1,024, against 0 of 1", plan["1024 / 1"], 1.2)
    what = "Bytes fetched for each byte used, four ranks on remote tars"
    yield at_most(what, results["remote"]["fetched / used"], 1.2, "{:.2f}")


def _catalog(runs: dict[str, Any]) -> Iterator[Row]:
    empty, million, large = (runs[f"first {rows}"] for rows in (64, 10**6, 10**7))
    one_pass, second = runs["json"]["seconds"], runs["second"]["seconds"]
    what = f"1 million rows: first batch, against a `json.loads` pass of {one_pass:.1f} s"
    yield at_most(what, million["seconds"] / one_pass, 1.5)
    yield at_most("The same on a second start", second / one_pass, 0.5)
    yield at_most("Resuming at 90%, against that start", runs["resumed"]["seconds"] / second, 1.5)
    held, held_large = (run["held"] - empty["held"] for run in (million, large))
    yield at_most("Bytes held for each row", held / 10**6, 150, "{:.0f}")
    yield at_most("10 million rows against 1: time", large["seconds"] / million["seconds"], 12)
    yield at_most("10 million rows against 1: memory", held_large / held, 12)
