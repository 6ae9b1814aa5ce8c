"""What the project aims for, against what was measured. A part that is missing gives no rows."""

from collections.abc import Iterator
from typing import Any

from benchmarks import remote
from benchmarks.cases import ALL_MEMBERS, CACHED, GRAPHS, PACKED, TARRED

Row = tuple[str, str, str, str]
# How the names of parts begin.
LATER, FIRST_PASS, FILLING = "Later passes: ", "First pass: ", "Filling a cache: "
MEMORY, REMOTE, HD = "Memory: ", "Remote: ", "HD: "
_SMALL_VIDEO = {"Video 96x96, RGB": 1.6, "Video 96x96, gray 88x88": 1.6}
_VIDEO = _SMALL_VIDEO | {"Video 224x224, RGB": 1.7, "Video 224x224, gray 88x88": 1.3}
_LEAST_OF_BARE = 0.75  # for small video
LEAST_FIRST_PASS = _SMALL_VIDEO | {"Duplex, WAV": 4, "LiDAR tokenizer, 8 of 21": 2}
LEAST_OF_SHORTCUT, MOST_FILLING, MOST_MEMORY = 0.7, 0.1, 1.25
_AGAINST_NEMO = {"WAV": 4, "FLAC": 2, "noise and room": 5, "codecs": 2, "speech-to-speech": 3}


def under(prefix: str, results: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in results.items() if k.startswith(prefix)}


def memory_by_case(results: dict[str, Any]) -> dict[str, Any]:
    return {case: rows for part in under(MEMORY, results).values() for case, rows in part.items()}


def fastest_peer(case: dict[str, Any]) -> str:
    return max(case["peers"], key=lambda name: case["rows"][name]["median"])


def speed_up(case: dict[str, Any], name: str = "ours", over: str | None = None) -> float:
    return case["rows"][name]["median"] / case["rows"][over or fastest_peer(case)]["median"]


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def at_least(what: str, value: float, least: float, form: str = "{:.2f}x") -> Row:
    return what, form.format(value), f"{least:g}x", verdict(value >= least)


def at_most(what: str, value: float, most: float, form: str = "{:.2f}x") -> Row:
    return what, form.format(value), f"at most {form.format(most)}", verdict(value <= most)


def first_pass(results: dict[str, Any]) -> Iterator[list[str]]:
    for case, found in under(FIRST_PASS, results).items():
        _, *cells = at_least(case, found["theirs"] / found["ours"], LEAST_FIRST_PASS[case])
        theirs = f"{found['theirs']:.1f} s, {found['peer']}"
        yield [case, f"{found['files']:,}", f"{found['ours']:.1f} s", theirs, *cells]
        if case in _SMALL_VIDEO and LATER + case in results:
            bare = results[LATER + case]["rows"]["bare decoding"]["median"]
            yield ["", "", "", *_of_bare("bare decoding", found["units"] / found["ours"] / bare)]


def _of_bare(what: str, share: float) -> Row:
    return what, f"{share:.0%}", f"{_LEAST_OF_BARE:.0%}", verdict(share >= _LEAST_OF_BARE)


def filling(results: dict[str, Any]) -> Iterator[list[str]]:
    for case, found in under(FILLING, results).items():
        _, *cells = at_most(case, found["cached"] / found["plain"] - 1, MOST_FILLING, "{:.0%}")
        times = (f"{found[key]:.1f} s" for key in ("plain", "cached"))
        yield [case, f"{found['files']:,}", f"{found['gigabytes']:.1f} GB", *times, *cells]


def from_server(results: dict[str, Any]) -> Iterator[list[str]]:
    for case, found in under(REMOTE, results).items():
        share, fetched = found["remote_rate"] / found["local_rate"], found["fetched"]
        least = next(least for word, least in remote.LEAST_SPEED.items() if word in case)
        yield [
            case + ("" if found["whole"] else " (cut short)"),
            f"{found['samples']:,}",
            "{remote_rate:,.0f} ({local_rate:,.0f})".format(**found),
            f"{share:.0%} of {least:.0%}, {verdict(share >= least)}",
            f"{fetched:.2f}, {verdict(fetched <= remote.MOST_FETCHED)}",
            "{remote_first:.1f} ({local_first:.1f})".format(**found),
            f"{found['server_share']:.0%}",
        ]


def bucket(results: dict[str, Any]) -> Iterator[Row]:
    if found := results.get("Large bucket"):
        small, large = found["small"], found["large"]
        yield at_most("First batch, from an empty cache", large["seconds"], 30, "{:.1f} s")
        yield at_most("Memory", large["memory"] / 1e9, 2, "{:.2f} GB")
        what = f"Bytes fetched by then, of {large['size'] / 1e9:.0f} GB"
        yield at_most(what, large["bytes"] / large["size"], 0.01, "{:.2%}")
        yield at_most("First batch, on a second start", large["second"], 10, "{:.1f} s")
        for key in "seconds", "memory":
            what = f"{large['shards']:,} shards against {small['shards']:,}: {key}"
            yield at_most(what, large[key] / small[key], 12)


def speed(cases: dict[str, Any]) -> Iterator[Row]:
    """The targets are for the CPU."""
    for name, case in cases.items():
        if not name.endswith("CUDA"):
            kind = {"Video": _video, "Duplex,": _duplex, "LiDAR": _lidar, "Own": _own}
            kind["Speech,"] = _speech
            yield from kind[name.split()[0]](name, case)


def _video(name: str, case: dict[str, Any]) -> Iterator[Row]:
    ratio, share = speed_up(case), speed_up(case, over="bare decoding")
    form = f"{{:.2f}}x {fastest_peer(case)}; bare decoding is {ratio / share:.2f}x"
    yield at_least(name, ratio, _VIDEO[name], form)
    if name in _SMALL_VIDEO:
        yield _of_bare(f"{name}, against bare decoding", share)
    if TARRED in case["rows"]:
        ratio = speed_up(case, TARRED, "ours")
        yield at_least(f"{name}, tarred", ratio, 0.95, "{:.2f}x loose files")


def _speech(name: str, case: dict[str, Any]) -> Iterator[Row]:
    if least := {"Speech, WAV": 3, "Speech, FLAC": 1.5}.get(name):
        yield at_least(name, speed_up(case), least, "{:.2f}x NeMo")
    else:
        yield name, f"{speed_up(case):.2f}x {fastest_peer(case)}", "", ""


def _duplex(name: str, case: dict[str, Any]) -> Iterator[Row]:
    yield at_least(name, speed_up(case), _AGAINST_NEMO[name.partition(", ")[2]], "{:.2f}x NeMo")


def _lidar(name: str, case: dict[str, Any]) -> Iterator[Row]:
    form = f"{{:.2f}}x all members; {speed_up(case):.2f}x the faster peer"
    least, share = 3 if "tokenizer" in name else 2.5, speed_up(case, over="bare inflation")
    yield at_least(name, speed_up(case, over=ALL_MEMBERS), least, form)
    yield name, f"{share:.0%} of bare inflation", "80%", verdict(share >= 0.8)


def _own(name: str, case: dict[str, Any]) -> Iterator[Row]:
    is_small = "bytes" in name
    yield at_least(name, speed_up(case), 0.4 if is_small else 1.3, "{:.2f}x DataLoader")
    if is_small:
        what = f"{name}: the training process's CPU for a sample"
        yield at_most(what, 1e6 * case["rows"]["ours"]["main_cpu"], 15, "{:.1f} µs")


def with_help(cases: dict[str, Any]) -> Iterator[list[str]]:
    """The target is for the unequal ratio, which is what turning the help on gains a user."""
    for name, case in cases.items():
        over, least = (ALL_MEMBERS, 15) if "LiDAR" in name else (fastest_peer(case), 8)
        for ours in (row for row in (PACKED, CACHED) if row in case["rows"]):
            equal = f"{speed_up(case, ours, case['helped'][0]):.2f}x {case['helped'][0]}"
            _, *cells = at_least(name, speed_up(case, ours, over), least, f"{{:.1f}}x {over}")
            yield [name + ours.removeprefix("ours"), equal, *cells]


def graphs(cases: dict[str, Any]) -> Iterator[list[str]]:
    for name, case in cases.items():
        if row := case["rows"].get(GRAPHS):
            _, *cells = at_least(name, speed_up(case, GRAPHS, "ours"), LEAST_OF_SHORTCUT)
            yield [name, f"{1000 * row['workers_cpu']:.1f}", *cells]


def memory(name: str, rows: dict[str, Any], peers: list[str], has_target: bool) -> list[str]:
    leanest = min(peers, key=lambda peer: rows[peer]["peak"])
    ours, theirs = rows["ours"]["peak"], rows[leanest]["peak"]
    _, ratio, *cells = at_most(name, ours / theirs, MOST_MEMORY)
    cells = cells if has_target else ["", ""]
    return [name, f"{ours:,.0f}", f"{theirs:,.0f}, {leanest}", ratio, *cells]


def scale(results: dict[str, Any]) -> Iterator[Row]:
    if found := results.get("cuts"):
        what = "{count:,} cuts: first batch in {first:.1f} s, against a `json.loads` pass"
        yield at_most(what.format(**found), found["first"] / found["json"], 2)
    if "catalog" in results:
        yield from _catalog(results["catalog"])
    if found := results.get("buckets"):
        what = "1 million rows into 400 buckets, against by duration"
        yield at_most(f"{what}: the plan", found["plan"], 2)
        yield at_most("The same to the first batch, less the function's time", found["start"], 2)
    for kind, found in results.get("overlap", {}).items():
        yield at_most(f"Waiting for data, {kind}", found["waiting"], 0.02, "{:.1%}")
    if found := results.get("seek"):
        what = "2 s from the end of a ten-minute video, against its start"
        yield at_most(what, found["end / start"], 2)
    for name, found in results.get("late_cuts", {}).items():
        what = f"5 s from the end of an hour of {name}, against its start"
        yield at_most(f"{what} (first use: {found['first_s']:.0f} s)", found["ratio"], 2)
    for name, found in results.get("windows", {}).items():
        what = f"A window of an hour of two-channel {name}, against a 30 s cut"
        yield at_most(f"{what} ({found['per_second']:.2f}x a second)", found["per_sample"], 1.2)
    for key in ("memory", "threads", "files") if "growth" in results else ():
        worst = max(found[key] for found in results["growth"].values())
        yield at_most(f"Growth in {key} from epoch 10 to 200, worst loader", worst, 0.05, "{:.1%}")
    if plan := results.get("planning"):
        what = "10,000 clips of 1 to 15 s in a budget of 120 s"
        yield at_most(f"{what}: padding", plan["padding"], 0.05, "{:.1%}")
        yield at_most(f"{what}: batches", plan["batches"], 740, "{}")
        yield at_most("Planning for rank 0 of 1,024, against 0 of 1", plan["1024 / 1"], 1.2)
    if found := results.get("ranks"):
        what = "Bytes fetched for each byte used, four ranks on remote tars, indexing included"
        yield at_most(what, found["fetched / used"], 1.2, "{:.2f}")


def _catalog(runs: dict[str, Any]) -> Iterator[Row]:
    empty, million, large = (runs[size] for size in ("empty", "million", "large"))
    one_pass, second = runs["json"]["seconds"], runs["second"]["seconds"]
    what = f"1 million video rows: first batch, against a `json.loads` pass of {one_pass:.1f} s"
    yield at_most(what, million["seconds"] / one_pass, 1.5)
    yield at_most("The same on a second start", second / one_pass, 0.5)
    yield at_most("Resuming at 90%, against that start", runs["resumed"]["seconds"] / second, 1.5)
    held, held_large = (run["held"] - empty["held"] for run in (million, large))
    yield at_most("Bytes held for each row", held / 10**6, 150, "{:.0f}")
    yield at_most("10 million rows against 1: time", large["seconds"] / million["seconds"], 12)
    yield at_most("10 million rows against 1: memory", held_large / held, 12)
