"""`dali-pipelines doctor`."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from dali_pipelines.cli.common.output import progress, say, show_facts, show_json, show_table
from dali_pipelines.cli.doctor.machine import describe, describe_gpu, gpu_count
from dali_pipelines.cli.doctor.process import Lost, Process
from dali_pipelines.cli.doctor.routes import Route, routes
from dali_pipelines.cli.doctor.trial import blank_result, examine

ROUTE_SECONDS = 120.0
"""For a route that is stuck where the loader's own `timeout` cannot end it."""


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
