"""Times each loader and decoder against a pinned DataLoader and plain DALI, and writes JSON."""

import argparse
import math
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu import findings, machine
from benchmarks.gpu.cases import CASES, Settings, Setup
from benchmarks.gpu.datasets import CODECS
from benchmarks.gpu.isolation import Failed
from benchmarks.gpu.report import Report
from benchmarks.gpu.schedule import Budget, run_all

_OUTPUT = Path(__file__).parents[1] / ".work" / "gpu.json"
_QUICK_CASES = ["96x96", "720p", "duplex", "lidar"]


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=_OUTPUT, help="default: %(default)s")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto: a GPU if found")
    add("--cases", nargs="+", choices=CASES, help="default: all")
    add("--quick", action="store_true", help="tiny clips and two video sizes, to test the code")
    add("--seconds", type=_positive, help="least time for each rate; default: 2, or 0.02 if quick")
    add(
        "--workers",
        type=int,
        default=min(16, len(os.sched_getaffinity(0))),
        help="workers or threads of every contender; default: one a core, up to 16",
    )
    add("--limit", type=_positive, default=40, help="seconds for one contender; default: 40")
    add("--deadline", type=_positive, default=460, help="seconds for the whole run; default: 460")
    return parser


def main(arguments: list[str], started: float) -> int:
    """Returns 0 if every row has its figures. The deadline counts from `started`."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To clean up.
    try:
        gpu, start_method = (None, "fork") if options.device == "cpu" else machine.find_gpu(60)
    except Failed as error:
        parser.error(f"cannot start CUDA: {error}")
    if options.device == "cuda" and not gpu:
        parser.error("--device cuda, but PyTorch finds no GPU")

    seconds = options.seconds or (0.02 if options.quick else 2.0)
    settings = Settings("cuda" if gpu else "cpu", options.workers, seconds)
    names = dict.fromkeys(options.cases or (_QUICK_CASES if options.quick else CASES))
    cases = [CASES[name].shortened() if options.quick else CASES[name] for name in names]
    note = f"Run on {gpu}." if gpu else "Run on DALI's CPU backend. No figure is a GPU's."
    if options.quick:
        note += " A quick run only tests the code: its rates mean nothing."
    heading = {
        "note": note,
        **asdict(settings),
        "gpu": gpu,
        "quick": options.quick,
        "codec": CODECS[settings.device],
        "start_method": start_method,
        "machine": machine.describe(),
    }
    print(note, flush=True)
    report = Report(options.output, heading, cases, started)
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        setups = [Setup(case, Path(folder, case.name), settings) for case in cases]
        run_all(setups, Budget(started + options.deadline, options.limit, start_method), report)
    report.write(finished=True)
    print(*findings.lines(findings.of(report.rows, cases)), sep="\n")
    failed = sum(row["error"] is not None for row in report.rows)
    print(f"{len(report.rows)} rows in {options.output}, of which {failed} failed")
    return 1 if failed else 0
