"""Describing the machine, running each route in a child process, and showing the results."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from nvidia import dali

from dali_pipelines import __version__
from dali_pipelines.cli.common.output import progress, say, show_facts, show_json, show_table
from dali_pipelines.cli.doctor.process import Lost, Process
from dali_pipelines.cli.doctor.routes import Route, routes
from dali_pipelines.cli.doctor.trial import blank_result, examine
from dali_pipelines.engine.cuda import nvdec_engines
from dali_pipelines.engine.placement import resolve_workers
from python_ops.errors import redact

ROUTE_SECONDS = 120.0
"""The time limit of a route, for hangs that the loader's own `timeout` cannot end."""

_RELEVANT = re.compile(r"(CUDA|NVIDIA)_VISIBLE_DEVICES$|NVIDIA_DRIVER_CAPABILITIES$|DALI_")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.I)
_DRIVER_SECONDS = 20


def run(as_json: bool) -> bool:
    machine, gpus = describe(), gpu_count()
    wanted = routes("cpu") + (routes("cuda") if gpus else [])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        process = Process(Path(folder, "output.txt"))
        try:
            results = list(_results(wanted, Path(folder), process))
            machine |= {f"GPU {index}": _gpu(index, process) for index in range(gpus)}
        finally:
            process.stop()
    not_run = [] if gpus else [route.name for route in routes("cuda")]
    if as_json:
        show_json({"machine": machine, "routes": results, "not_run": not_run})
    else:
        _show(machine, results, not_run)
    return all(result["ok"] for result in results)


def _results(wanted: list[Route], folder: Path, process: Process) -> Iterator[dict[str, Any]]:
    for route in progress(wanted, "Comparing", len(wanted)):
        try:
            result = process.call(partial(examine, route, folder), ROUTE_SECONDS)
        except Lost as lost:
            result = blank_result(route) | {"detail": str(lost), "error": str(lost)}
        if route.device == "cuda" and not result["ok"]:
            process.stop()  # After some errors CUDA refuses all further work in the process.
        yield result | {"output": process.output()}


def _gpu(index: int, process: Process) -> dict[str, Any]:
    try:
        return process.call(partial(describe_gpu, index), ROUTE_SECONDS)
    except Lost as lost:
        return {"error": str(lost), "output": process.output()}


def _show(machine: dict[str, Any], results: list[dict[str, Any]], not_run: list[str]) -> None:
    show_facts(machine.items())
    say("")
    rows = ((r["route"], r["device"], "ok" if r["ok"] else "FAILED", r["detail"]) for r in results)
    show_table(("route", "device", "result", "against the CPU route"), rows)
    for result in results:
        before, after = result["free_gpu_bytes_before"], result["free_gpu_bytes_after"]
        if None not in (before, after) and (kept := (before - after) // 2**20) >= 256:
            say(f"{result['route']} left {kept:,} MiB more of the GPU in use.")
    if not_run:
        say(
            f"PyTorch finds no GPU, so {len(not_run)} routes were not run: all on CUDA and NVDEC, "
            "and H.264 and HEVC through DALI.",
            "yellow",
        )
    if not all(result["ok"] for result in results):
        say("For a bug report, attach the output of `dali-pipelines doctor --json`.")


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe() -> dict[str, Any]:
    """The versions and hardware that can be found without using a GPU."""
    return {
        "dali-pipelines": __version__,
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}",
        "DALI": dali.__version__,
        "PyAV": f"{av.__version__}, FFmpeg {av.ffmpeg_version_info}",
        "NumPy": np.__version__,
        "OS": platform.platform(),
        "CPUs": {"all": os.cpu_count(), "usable": resolve_workers(None, 1)},
        "driver": _driver(),
        "GPUs": ", ".join(map(torch.cuda.get_device_name, range(gpu_count()))) or "none",
        "NVDEC": _nvdec_library(),
        "environment": {
            name: "(hidden)" if _SECRET.search(name) else redact(value)
            for name, value in sorted(os.environ.items())
            if _RELEVANT.match(name)
        },
    }


def describe_gpu(index: int) -> dict[str, Any]:
    """One GPU's properties. This creates a CUDA context on it."""
    properties = torch.cuda.get_device_properties(index)
    return {
        "name": properties.name,
        "memory_bytes": properties.total_memory,
        "compute_capability": f"{properties.major}.{properties.minor}",
        "nvdec_engines": nvdec_engines(index),
    }


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "not found"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        return f"nvidia-smi gave no answer in {_DRIVER_SECONDS} s"
    return (answer.stdout or answer.stderr).strip().partition("\n")[0]


def _nvdec_library() -> str:
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        return "libnvcuvid.so.1 not found (a container needs NVIDIA_DRIVER_CAPABILITIES=all)"
    return "libnvcuvid.so.1 found"
