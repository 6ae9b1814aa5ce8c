"""`python -m benchmarks.gpu`, on DALI's CPU backend. Its CUDA graphs are only serialized."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from nvidia.dali import backend

from benchmarks.gpu import check, cli, datasets, findings, plain_dali, schedule, torch_peers
from benchmarks.gpu.cases import CASES, Feed, Settings, Setup
from benchmarks.gpu.contenders import Contender
from benchmarks.gpu.isolation import isolated
from benchmarks.gpu.report import Report
from dali_pipelines import VideoTextLoader
from python_ops.plan.steps import first_draw
from python_ops.video.decoders.route import Route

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


def quick(output):
    return ["--quick", "--device", "cpu", "--workers", "2", "--output", str(output)]


def small_setup(folder, name):
    return Setup(CASES[name].shortened(), folder / name, Settings("cpu", 1, 0.02))


def reference_of(setup):
    list(isolated(partial(datasets.prepare, setup), 60, CLEAN_FORK))
    return check.load_reference(setup.folder)


def test_a_quick_run_checks_and_times_every_contender(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", *quick(output := tmp_path / "result.json")]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    status, result = run.returncode, json.loads(output.read_text())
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
        wrong_colours = (row["case"], row["contender"]) == ("720p", "plain DALI")
        assert ("wrong colours" in (row["unequal"] or "")) == wrong_colours
        assert ("product" in row) == (row["load"] == "busy")
        assert all(value > 0 for value in row.get("product", {}).values())
        if (decoder := row["contender"].removeprefix("ours, ")) in DECODERS:
            too_small = decoder == "auto" and row["case"] in ("96x96", "224x224")
            reasons = {"smaller than 720p": row["decoded_by"]["pyav"]} if too_small else {}
            assert row["decoded_by"] and row["fallback_reasons"] == reasons
            assert decoder == "auto" or set(row["decoded_by"]) == {decoder}
    for load, found in result["findings"].items():
        for target in found["targets"]:
            assert (
                f"{load}: at {target['case']}, ours, auto is {target['ratio']:.2f}x" in run.stdout
            )
        assert all(found["against_pyav"]["dali_decoder"]["ratios"][c] for c in ("96x96", "720p"))
    assert list(result["findings"]) == ["idle", "busy"]


def test_past_the_deadline_rows_are_skipped_and_the_run_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # pytest keeps its own handlers.
    arguments = [*quick(output := tmp_path / "result.json"), "--cases", "lidar", "--deadline", "1"]
    status, result = cli.main(arguments, time.monotonic() - 1), json.loads(output.read_text())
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
    report = Report(path := tmp_path / "result.json", {"device": "cpu"}, [], time.monotonic())
    setup = small_setup(tmp_path, "96x96")
    monkeypatch.setitem(schedule.CONTENDERS, "video", contenders)
    schedule.run_all([setup], schedule.Budget(time.monotonic() + 200, 60, CLEAN_FORK), report)
    monkeypatch.setitem(schedule.CONTENDERS, "video", hung)
    monkeypatch.setattr(datasets, "prepare", already_prepared)
    schedule.run_all([setup], schedule.Budget(time.monotonic() + 200, 1, CLEAN_FORK), report)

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
    if name == "720p":
        wrong_matrix = second | {"video": check.taken_for_bt601(second["video"])}
        with pytest.raises(check.WrongOutput, match="video is off"):
            check.compare([first, wrong_matrix], reference, "cpu")


@pytest.mark.parametrize("name", ["96x96", "720p", "1080p"])
def test_nvdecs_routes_take_the_clips_of_a_gpu_run(tmp_path, monkeypatch, name):
    """The clips have their full length. HD is cut down to a size that NVDEC treats alike."""
    monkeypatch.setattr("python_ops.video.decoders.choice.NVDEC_FROM_SIDE", 128)
    size = {"96x96": (96, 96), "720p": (144, 128), "1080p": (360, 128)}[name]
    case = replace(CASES[name], size=size, resize=None)
    setup = Setup(case, tmp_path, Settings("cuda", 1, 1))
    datasets._video(setup, 0)
    loader = VideoTextLoader(setup.paths(".mp4")[0], labels="a", device="cpu")
    draw = first_draw(loader._planner.options, 0, 0)
    auto = "pyav" if name == "96x96" else "dali_reader"
    for asked, wanted in ("auto", auto), ("dali_decoder",) * 2, ("dali_reader",) * 2:
        video = loader._kind.dataset.load(draw, Route(asked, True, None, 2**31, 7), np.empty).notes
        assert (video.decoder, video.codec, video.frames) == (wanted, "h264", case.frames)
        assert (video.matrix == 1) == (name != "96x96")


def test_findings_give_the_ratios_and_the_size_from_which_a_decoder_wins():
    def rows(contender, rates, by=()):
        named = {"contender": contender, "load": "idle"}
        return [
            {**named, "case": case, "rate": rate, "decoded_by": [contender[6:], *by]}
            for case, rate in zip(CASES, rates, strict=False)
        ]

    def found(decoder_rates, by=()):
        measured = rows("ours, pyav", [10] * 4) + rows("ours, dali_decoder", decoder_rates, by)
        measured += rows("ours, auto", [60, 1, 20]) + rows("PyAV DataLoader", [10, 1, 1])
        measured += rows("plain DALI", [1, 1, 8])
        return findings.of(measured, list(CASES.values())[::-1])

    def side(*arguments):
        return found(*arguments)["idle"]["against_pyav"]["dali_decoder"]["faster_from_side"]

    idle, busy = (load["targets"] for load in found([]).values())
    assert [(target["ratio"], target["met"]) for target in idle] == [(6, True), (2.5, False)]
    assert [(target["ratio"], target["met"]) for target in busy] == [(None, None)] * 2
    assert (side([11, 9, 11, 11]), side([9, 11, 11, 11])) == (720, 224)
    assert side([11, 11, 11, 9]) is side([11, 11, 11, None]) is side([11] * 4, ["pyav"]) is None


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
