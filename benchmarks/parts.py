"""Running a benchmark part by part. Each result is saved at once, and a failure ends one part."""

import argparse
import json
import os
import platform
import re
import shutil
import time
import traceback
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.data import ROOT, WORK

Results = dict[str, Any]
Parts = dict[str, Callable[[], Any]]
_PACKAGES = "torch", "nvidia-dali-cuda120", "av", "torchcodec", "decord", "spdl", "numpy"


def parser(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", help="a pattern for the parts to measure again; others are kept")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seconds", type=float, default=1.5, help="the least for a round")
    parser.add_argument(
        "--into", type=Path, help="a folder for the results and for copies of the manual's pages"
    )
    return parser


@cache
def gpu_name() -> str:
    return harness.run(harness.Contender("", "probes.gpu_name"))


def _machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    processor = named[1] if named else platform.machine()
    return (
        f"{harness.CORES} logical cores of an {processor}, {gpu_name() or 'no GPU'}; "
        f"Python {platform.python_version()}, {versions}."
    )


def run(
    name: str,
    arguments: argparse.Namespace,
    make_parts: Callable[[Results], Parts],
    write: Callable[[Results, Path], None],
) -> None:
    """A part may read the results of earlier ones. `write` gets those that exist, however the run
    ends, and the root of the pages to fill."""
    WORK.mkdir(exist_ok=True)
    harness.clean_up_when_terminated()
    if root := arguments.into:
        for page in "README.md", "docs/performance.md", "benchmarks/README.md":
            (root / page).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / page, root / page)
    saved, results = (root or WORK) / f"{name}.json", {"machine": _machine()}
    if arguments.only and saved.exists():
        results = json.loads(earlier := saved.read_text())
        if results["machine"] != _machine():
            raise SystemExit(f"{saved} is from {json.loads(earlier)['machine']} Delete it first.")
    parts, begin, failed = make_parts(results), time.monotonic(), False
    try:
        for part in filter(re.compile(arguments.only or "").search, parts):
            start = time.monotonic()
            print(part, flush=True)
            results.pop(part, None)
            try:
                results[part] = parts[part]()
            except Exception:
                traceback.print_exc()
                failed = True
            (new := saved.with_suffix(".new")).write_text(json.dumps(results, indent=1))
            os.replace(new, saved)
            now, verdict = time.monotonic(), "took" if part in results else "FAILED after"
            print(
                f"  {verdict} {now - start:.0f} s; {(now - begin) / 60:.1f} min so far", flush=True
            )
    finally:
        harness.close_hosts()
        print(f"The figures are in {saved}.")
        if missing := [part for part in parts if part not in results]:
            print(f"Still to measure, with --only: {'; '.join(missing)}")
        write({key: results[key] for key in ["machine", *parts] if key in results}, root or ROOT)
    raise SystemExit(failed)
