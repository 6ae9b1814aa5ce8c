"""`make bench-versions`: the working tree against the last release, and against itself without
each of its shortcuts. It prints its tables."""

import argparse
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import cases, data, harness, hd, parts, report, targets, throughput
from benchmarks.cases import GRAPHS, Case
from benchmarks.data import ROOT
from benchmarks.harness import Contender
from benchmarks.parts import Parts, Results

RELEASE = "8c17b97"
_LEAST = {"release": 1.0, "shortcuts": 1.1}
# By case: the shortcut, the file that holds it, and the one function that is its way in.
_SHORTCUTS = {
    "Duplex, FLAC": ("miniaudio", "media/audio/flac.py", "decode_whole"),
    "LiDAR tokenizer, 8 of 21": ("Restarts", "lidar/seeking.py", "read_with_restarts"),
}


@data.made_once
def checkout(folder: Path, commit: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def _copy(name: str, folder: str) -> None:
    shutil.rmtree(Path(folder, name), ignore_errors=True)
    shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns(".work"))


def _ratio(case: Case, ours: Contender, root: str, rounds: int, seconds: float) -> dict[str, float]:
    """Our speed over that of the code in `root`: the median of the rounds, and their range.

    Each round has fresh processes, as a process can be a few percent off for all its life.
    """
    pair = [ours, replace(ours, name="the other version", root=root)]
    timing = {"rounds": 1, "seconds": seconds} | ({"skip": 0} if case.kind == "hd" else {})
    runs = [throughput.checked_race(replace(case, tolerances={}), pair, **timing)]
    runs += [harness.race(pair, first_pass=case.first_pass, **timing) for _ in range(rounds - 1)]
    ratios = [new["speeds"][0] / old["speeds"][0] for new, old in runs]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def _memory(case: Case, root: str, seconds: float) -> dict[str, float]:
    """Peak MB, watched as in the other benchmarks."""
    ours, timing = case.ours[0].having(prefetch=harness.CORES), {"rounds": 1, "seconds": seconds}
    timing = timing | {"seconds": 0, "skip": 0} if case.kind == "hd" else timing
    pair = {"ours": ours, "release": replace(ours, root=root)}
    return {
        name: harness.memory(each, first_pass=case.first_pass, **timing)["peak"]
        for name, each in pair.items()
    }


def _without(case: Case, file: str, function: str, *timing: float) -> dict[str, float]:
    """Against a copy of the working tree in which that function always declines."""
    with tempfile.TemporaryDirectory(dir=data.WORK) as folder:
        for name in "benchmarks", "dali_pipelines", "python_ops":
            _copy(name, folder)
        source = Path(folder, "python_ops", file)
        assert f"def {function}(" in source.read_text(), f"{file} has no {function}"
        source.write_text(f"{source.read_text()}\n{function} = lambda *_, **__: None\n")
        try:
            return _ratio(case, case.ours[0], folder, *timing)
        finally:
            harness.close_hosts()


def _parts(arguments: argparse.Namespace, _: Results) -> Parts:
    timing, root = (arguments.rounds, arguments.seconds), checkout(arguments.commit)
    _copy("benchmarks", root)  # Both versions are driven by the same code.
    listed = cases.all_cases("cpu", "")
    found: Parts = {}
    listed += [replace(case, ours=case.ours[:1], helped=[]) for case in hd.all_cases()]
    for case in (case for case in listed if case.kind in ("video", "hd")):
        found[f"memory: {case.name}"] = partial(_memory, case, root, arguments.seconds / 2)
    for case in listed:
        for ours in (ours for ours in case.ours if ours.name != GRAPHS):
            name = f"release: {case.name}{ours.name.removeprefix('ours')}"
            found[name] = partial(_ratio, case, ours, root, *timing)
    for case in (case for case in listed if case.name in _SHORTCUTS):
        shortcut, *place = _SHORTCUTS[case.name]
        found[f"shortcuts: {shortcut}: {case.name}"] = partial(_without, case, *place, *timing)
    return found


def _write(results: Results, _: Path) -> None:
    def rows(table: str) -> Iterator[list[str]]:
        for name, found in targets.under(f"{table}: ", results).items():
            *cells, target, verdict = targets.at_least(name, found["median"], _LEAST[table])
            yield [*cells, "{least:.2f} to {most:.2f}".format(**found), target, verdict]

    header = ["Case", "Measured", "Range", *report.TARGET]
    tables = {table: report.table(header, rows(table)) for table in _LEAST}
    memory = (
        targets.at_most("{}: {ours:,.0f} MB".format(name, **mb), mb["ours"] / mb["release"], 1)
        for name, mb in targets.under("memory: ", results).items()
    )
    tables["release_memory"] = report.table(["Peak memory", "Measured", *report.TARGET], memory)
    print(*tables.values(), sep="\n\n")


def main() -> None:
    parser = parts.parser(__doc__)
    parser.add_argument("--commit", default=RELEASE, help="another commit to race")
    arguments = parser.parse_args()
    parts.run("versions", arguments, partial(_parts, arguments), _write)


if __name__ == "__main__":
    main()
