"""`python -m benchmarks.gpu`, on DALI's CPU backend. Its CUDA graphs are only serialized."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from nvidia.dali import backend

from benchmarks.gpu import check, datasets, plain_dali, schedule, torch_peers
from benchmarks.gpu.cases import CASES, Feed, Settings, Setup
from benchmarks.gpu.contenders import Contender
from benchmarks.gpu.isolation import isolated
from benchmarks.gpu.report import Report

# The benchmark forks a clean process. A fork of pytest's could hang on what earlier tests left.
CLEAN_FORK = "forkserver"
multiprocessing.set_forkserver_preload(["benchmarks.gpu.schedule"])

DECODERS = "auto", "pyav", "dali_decoder", "dali_reader"
VIDEO = [*(f"ours, {decoder}" for decoder in DECODERS), "PyAV DataLoader", "plain DALI"]
EXPECTED = {
    "96x96": VIDEO,
    "720p": VIDEO,
    "duplex": ["ours", "soundfile DataLoader", "plain DALI"],
    "lidar": ["ours", "NumPy DataLoader", "plain DALI"],
}


def benchmark(folder, *arguments):
    output = folder / "result.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--quick", "--device", "cpu"]
    command += ["--workers", "2", "--output", str(output), *arguments]
    status = subprocess.run(command, cwd=Path(__file__).parents[1], check=False).returncode
    return status, json.loads(output.read_text())


def small_setup(folder, name):
    return Setup(CASES[name].shortened(), folder / name, Settings("cpu", 1, 0.02))


def reference_of(setup):
    list(isolated(partial(datasets.prepare, setup), 60, CLEAN_FORK))
    return check.load_reference(setup.folder)


def test_a_quick_run_checks_and_times_every_contender(tmp_path):
    status, result = benchmark(tmp_path)
    rows = result["rows"]
    assert [row for row in rows if row["error"]] == []
    assert status == 0 and result["finished"]
    assert (result["device"], result["gpu"], result["codec"]) == ("cpu", None, "vp9")
    assert sorted((row["case"], row["contender"], row["load"]) for row in rows) == sorted(
        (case, name, load)
        for case, names in EXPECTED.items()
        for name in names
        for load in ("idle", "busy")
    )
    for row in rows:
        assert row["checked"] and row["differences"] and row["rate"] > 0
        assert row["device"] == "cpu" and row["peak_gpu_bytes"] is None
        assert bool(row["unequal"]) == (row["contender"] == "plain DALI")
        assert ("product" in row) == (row["load"] == "busy")
        assert all(value > 0 for value in row.get("product", {}).values())
        if (decoder := row["contender"].removeprefix("ours, ")) in DECODERS:
            assert row["decoded_by"] and row["fallback_reasons"] == {}
            assert decoder == "auto" or set(row["decoded_by"]) == {decoder}


def test_past_the_deadline_rows_are_skipped_and_the_run_fails(tmp_path):
    status, result = benchmark(tmp_path, "--cases", "lidar", "--deadline", "0.001")
    assert status == 1 and len(result["rows"]) == 6
    assert all("deadline" in row["error"] and row["rate"] is None for row in result["rows"])


def a_frame_late(setup):
    batches = torch_peers.video(setup).batches
    return Feed(batch | {"video": batch["video"].roll(1, 1)} for batch in batches)


def crash(setup):
    os._exit(7)


def hang(setup):
    time.sleep(600)


def already_prepared(setup):
    yield 3


def test_a_wrong_crashed_or_hung_contender_costs_only_its_own_rows(tmp_path, monkeypatch):
    contenders = [
        Contender("late", a_frame_late),
        Contender("crashed", crash),
        Contender("right", torch_peers.video),
    ]
    hung = [Contender("hung", hang)]
    report = Report(path := tmp_path / "result.json", {"device": "cpu"}, time.monotonic())
    setup = small_setup(tmp_path, "96x96")
    monkeypatch.setitem(schedule.CONTENDERS, "video", contenders)
    schedule.run_all([setup], schedule.Budget(time.monotonic() + 200, 60, CLEAN_FORK), report)
    monkeypatch.setitem(schedule.CONTENDERS, "video", hung)
    monkeypatch.setattr(datasets, "prepare", already_prepared)
    schedule.run_all([setup], schedule.Budget(time.monotonic() + 200, 3, CLEAN_FORK), report)

    result = json.loads(path.read_text())
    assert not result["finished"] and len(result["rows"]) == 8
    errors = {"late": "video is off by", "crashed": "status 7", "hung": "timed out"}
    for row in result["rows"]:
        if row["contender"] == "right":
            assert row["error"] is None and row["rate"] > 0
        else:
            assert errors[row["contender"]] in row["error"]
            assert row["rate"] is None and not row["checked"]


@pytest.mark.parametrize("name", ["720p", "duplex", "lidar"])
def test_the_check_notices_a_fault_under_any_key(tmp_path, name):
    reference = first, second = reference_of(small_setup(tmp_path, name))
    assert set(check.compare(reference, reference, "cpu").values()) == {0}
    with pytest.raises(check.WrongOutput):
        check.compare([second, first], reference, "cpu")
    with pytest.raises(check.WrongOutput, match="not \\('cuda'"):
        check.compare(reference, reference, "cuda")
    for key, value in second.items():
        faults = [None, value + 4, value[1:], value.double()]
        faults += [value * torch.nan] if value.is_floating_point() else []
        for fault in faults:
            with pytest.raises(check.WrongOutput, match=key):
                check.compare([first, second | {key: fault}], reference, "cpu")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_plain_cuda_graph_serializes_and_each_operator_has_its_backend(tmp_path, case):
    pipeline, _ = plain_dali.define(Setup(case, tmp_path, Settings("cuda", 2, 1)), None)
    assert pipeline.serialize()
    registered = {
        "cpu": backend.RegisteredCPUOps(),
        "gpu": backend.RegisteredGPUOps(),
        "mixed": backend.RegisteredMixedOps(),
    }
    operators = {(op._op.schema.Name(), op._op.device) for op in pipeline._ops}
    assert not {(name, device) for name, device in operators if name not in registered[device]}
    assert {node.device for node in pipeline._graph_outputs} == {"gpu"}
    assert (("readers__Video", "gpu") in operators) == (case.kind == "video")
