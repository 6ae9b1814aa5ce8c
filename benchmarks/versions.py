"""`make bench-versions`: the working tree against the last release, and against itself without
each of its shortcuts."""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import data, harness, report, throughput
from benchmarks.harness import ROOT, Contender
from benchmarks.throughput import Case

RELEASE = "bcce352"
LEAST_OF_RELEASE, LEAST_GAIN = 0.85, 1.1
_FOLDERS = "benchmarks", "dali_pipelines", "python_ops"
# By case: the shortcut, the file that holds it, and the one function that is its way in.
_SHORTCUTS = {
    "Duplex, FLAC": ("miniaudio", "audio/decode.py", "_whole_flac"),
    "LiDAR tokenizer, 8 of 21": ("Restarts", "lidar/seeking.py", "read_with_restarts"),
}


@data.made_once
def checkout(folder: Path, commit: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def _without(file: str, function: str, folder: str) -> str:
    """A copy of the working tree in which that function always declines."""
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns(".work"))
    source = Path(folder, "python_ops", file)
    assert f"def {function}(" in source.read_text()
    source.write_text(f"{source.read_text()}\n{function} = lambda *_: None\n")
    return folder


def _ratio(case: Case, ours: Contender, root: str, rounds: int, seconds: float) -> dict[str, float]:
    """Our speed over that of the code in `root`: the median of the rounds, and their range."""
    pair = [ours, replace(ours, name="the other version", root=root)]
    throughput.check_outputs(replace(case, tolerances={}), pair)
    ratios = []
    for _ in range(rounds):
        new, old = harness.race(pair, first_pass=case.first_pass, seconds=seconds)
        ratios.append(new["later"] / old["later"])
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def _cases() -> Iterator[Case]:
    yield from throughput.video_cases("cpu")
    duplex = throughput.duplex_cases("cpu", nemo_python="")
    yield from (case for case in duplex if "speech-to-speech" not in case.name)
    yield from throughput.lidar_cases("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", help="a pattern for the rows to measure; the manual is left alone"
    )
    parser.add_argument("--commit", default=RELEASE, help="another commit to race; likewise")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="the least length of a run")
    arguments = parser.parse_args()
    results: dict[str, dict[str, dict[str, float]]] = {"release": {}, "shortcuts": {}}

    def measure(table: str, name: str, case: Case, ours: Contender, root: str) -> None:
        if re.search(arguments.only or "", f"{table}: {name}"):
            results[table][name] = _ratio(case, ours, root, arguments.rounds, arguments.seconds)
            print(f"{table}: {name}", json.dumps(results[table][name]), flush=True)

    for case in _cases():
        for ours in case.ours:
            name = case.name + ours.name.removeprefix("ours")
            measure("release", name, case, ours, checkout(arguments.commit))
        if case.name in _SHORTCUTS:
            shortcut, *place = _SHORTCUTS[case.name]
            with tempfile.TemporaryDirectory(dir=data.WORK) as folder:
                root = _without(*place, folder)
                measure("shortcuts", f"{shortcut}: {case.name}", case, case.ours[0], root)
                harness.close_hosts()
    if not arguments.only and arguments.commit == RELEASE:
        report.write_ratios(
            release=(results["release"], LEAST_OF_RELEASE),
            shortcuts=(results["shortcuts"], LEAST_GAIN),
        )


if __name__ == "__main__":
    main()
