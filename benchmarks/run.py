"""`make bench`: measure everything, and write the figures into the manual."""

import argparse
import json
import platform
import re
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import nemo_tokens, report, scale, throughput
from benchmarks.data import WORK


def machine(rounds: int) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    packages = "torch", "nvidia-dali-cuda120", "av", "torchcodec", "decord", "numpy"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    processor = named[1] if named else platform.machine()
    return (
        f"{throughput.CORES} logical cores of an {processor}, {gpu}; "
        f"Python {platform.python_version()}, {versions}; {rounds} rounds"
    )


def _parts(arguments: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    parts: dict[str, Callable[[], Any]] = {}
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        for case in (
            *throughput.video_cases(device),
            *throughput.duplex_cases(device, arguments.nemo_python),
            *throughput.lidar_cases(device),
        ):
            name = case.name + (", CUDA" if device == "cuda" else "")
            parts[name] = partial(throughput.measure, case, arguments.rounds, arguments.seconds)
    parts["tokens"] = partial(nemo_tokens.compare, arguments.nemo_python)
    parts["s2s tokens"] = partial(nemo_tokens.compare_speech_to_speech, arguments.nemo_python)
    return parts | scale.PARTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nemo-python", required=True, help="the Python that has NeMo")
    parser.add_argument("--only", help="a pattern for the parts to measure again; others are kept")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="the least length of a run")
    arguments = parser.parse_args()
    saved, results = WORK / "results.json", {"machine": machine(arguments.rounds)}
    if arguments.only and saved.exists():
        earlier = json.loads(saved.read_text())
        results = earlier if earlier["machine"] == results["machine"] else results
    print("Making whatever data is missing", flush=True)
    parts = _parts(arguments)
    for name, measure in parts.items():
        if re.search(arguments.only or "", name):
            print(name, flush=True)
            results[name] = measure()
            saved.write_text(json.dumps(results, indent=1))
    if missing := [name for name in parts if name not in results]:
        print(f"The figures are in {saved}. The manual still needs {', '.join(missing)}.")
    else:
        report.write({name: results[name] for name in ["machine", *parts]})
        print("Wrote docs/performance.md.")


if __name__ == "__main__":
    main()
