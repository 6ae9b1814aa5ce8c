"""`doctor`. Its GPU routes are checked here only as far as the workers take them."""

import json
import os
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from dali_pipelines.cli.doctor import command as doctor
from dali_pipelines.cli.doctor.routes import Route, routes
from dali_pipelines.cli.doctor.trial import examine, opener
from dali_pipelines.video import graphs
from dali_pipelines.video.nvdec import decoder
from dali_pipelines.video.nvdec import routes as dali_routes
from dali_pipelines.video.nvdec.comparison import Verdict
from dali_pipelines.video.nvdec.output import Output
from python_ops.errors import Mismatch
from python_ops.plan.steps import first_draw
from python_ops.video.decoders.route import Route as WorkerRoute
from tests.support import doctor as endings
from tests.support.cli import command

CPU = {route.name: route for route in routes("cpu")}
GPU_VIDEO = [route for route in routes("cuda") if route.film]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("doctor")


@pytest.fixture
def trusting(monkeypatch):
    """The loader's own comparison passes anything, so that only doctor's can notice."""
    monkeypatch.setattr(dali_routes, "compare", lambda *_: Verdict(None, True))


def in_threads(name, **changes):
    return replace(CPU[name], options={**CPU[name].options, "worker_type": "thread"}, **changes)


def test_every_route_passes_and_the_report_is_complete(monkeypatch, quick_start):
    monkeypatch.setenv("DALI_PIPELINES_HUB_TOKEN", "hunter2")
    monkeypatch.setenv("DALI_PIPELINES_MIRROR", "https://me:hunter2@example.invalid/a")
    monkeypatch.setenv("NVIDIA_DRIVER_CAPABILITIES", "compute")
    monkeypatch.setenv("UNRELATED", "hunter2")
    report = command("doctor", "--json")
    machine, results = report["machine"], report["routes"]
    assert [result for result in results if not result["ok"]] == []
    assert "hunter2" not in json.dumps(report)
    assert machine["environment"]["NVIDIA_DRIVER_CAPABILITIES"] == "compute"
    assert machine["CPUs"]["all"] == os.cpu_count() and "Linux" in machine["OS"]
    on_cpu = {result["route"]: result for result in results if result["device"] == "cpu"}
    assert list(on_cpu) == list(CPU)
    sampled = on_cpu["video, vp9, dali_reader, every fifth frame"]
    assert (sampled["options"]["fps"], sampled["decoded_by"]) == (5, {"dali_reader": 4})
    assert sampled["seconds"] > 0 and sampled["error"] is None
    assert ("duplex" in report["not_run"]) != torch.cuda.is_available()
    if torch.cuda.is_available():
        assert machine["GPU 0"]["nvdec_engines"] and results[-1]["free_gpu_bytes_after"]


def test_a_route_that_crashes_or_hangs_hides_no_other(monkeypatch):
    def only(*names):
        chosen = [Route(name, "cpu", "video") for name in names]
        monkeypatch.setattr(doctor, "routes", lambda device: chosen if device == "cpu" else [])

    monkeypatch.setattr(doctor, "examine", endings.examine)
    monkeypatch.setattr(doctor, "ROUTE_SECONDS", 0.5)
    only("hangs", "crashes", "works")
    hung, crashed, right = command("doctor", "--json", status=1)["routes"]
    assert (hung["detail"], crashed["detail"]) == ("hung for 0.5 s", "crashed: Aborted")
    assert all("in examine" in lost["output"] and not lost["ok"] for lost in (hung, crashed))
    assert right["ok"] and right["output"] == "a line from DALI\n"
    only("works", "crashes")
    table = command("doctor", status=1)
    assert [line.split()[0] for line in table.splitlines() if "FAILED" in line] == ["crashes"]
    assert "works left 3,072 MiB" in table


def test_wrong_values_fail(folder, monkeypatch):
    monkeypatch.setattr("dali_pipelines.lidar.graph.scale_of", lambda _: np.float32(0.02))
    result = examine(in_threads("lidar, tokenizer mode"), folder)
    assert not result["ok"] and "finished on the host" in result["detail"]
    monkeypatch.setattr("dali_pipelines.engine.collator.check_against_host", lambda *_: None)
    result = examine(in_threads("lidar, tokenizer mode"), folder)
    assert not result["ok"] and "is allowed" in result["detail"]


@pytest.mark.parametrize("case", ["", ", transform", ", every fifth frame", ", 720p BT.709"])
def test_frames_that_are_one_early_fail(folder, monkeypatch, trusting, case):
    def early(self, feeds, *rest, run=decoder.Pipeline.run):
        if "fragment" in feeds:
            feeds = feeds | {"frames": [np.maximum(frames - 1, 0) for frames in feeds["frames"]]}
        return run(self, feeds, *rest)

    monkeypatch.setattr(decoder.Pipeline, "run", early)
    result = examine(in_threads(f"video, vp9, dali_decoder{case}"), folder)
    assert not result["ok"] and "where 3 is allowed" in result["detail"]
    assert set(result["decoded_by"]) == {"dali_decoder"}


def test_the_wrong_colour_matrix_fails(folder, monkeypatch, trusting):
    right = graphs.colour_matrix
    monkeypatch.setattr(graphs, "colour_matrix", lambda _, *rest: right(2, *rest))
    result = examine(CPU["video, vp9, dali_reader, 720p BT.709"], folder)
    assert not result["ok"] and "where 3 is allowed" in result["detail"]


@pytest.mark.parametrize("decoder", ["dali_decoder", "dali_reader"])
def test_an_error_in_dali_fails_the_route_though_pyav_covers_it(folder, monkeypatch, decoder):
    def full(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(Output, "put", full)
    covered = examine(in_threads(f"video, vp9, {decoder}"), folder)
    assert not covered["ok"] and covered["fallback_reasons"] == {f"{decoder} failed": 4}
    assert "fell back" in covered["detail"] and "out of memory" in covered["warnings"][0]


def test_a_fallback_or_refusal_passes_only_where_it_is_expected(folder):
    h264 = CPU["video, vp9, pyav"].film._replace(coding="h264")
    for name in "video, vp9, dali_decoder", "video, vp9, dali_reader":
        reason = "codec h264 on DALI's CPU backend"
        assert examine(in_threads(name, film=h264, obstacle=reason), folder)["ok"]
        for changes in {"film": h264}, {"film": h264, "obstacle": "AVI"}, {"obstacle": reason}:
            assert not examine(in_threads(name, **changes), folder)["ok"]


@pytest.mark.parametrize("route", GPU_VIDEO, ids=lambda route: route.name)
def test_nvdec_takes_or_refuses_the_files_of_each_gpu_route_as_expected(folder, route):
    asked, loader = route.options["decoder"], opener(route, folder)(device="cpu")
    given = WorkerRoute(asked, True, None, route.options.get("gpu_decode_bytes", 2**31), 7)
    draws = [first_draw(loader._planner.options, row, 0) for row in range(min(route.rows, 4))]
    if asked == "dali_reader" and route.obstacle:
        with pytest.raises(Mismatch, match=route.obstacle):
            loader._kind.dataset.load(draws[0], given, np.empty)
        return
    videos = [loader._kind.dataset.load(draw, given, np.empty).notes for draw in draws]
    by = "pyav" if route.obstacle else asked.replace("auto", "dali_reader")
    assert {(video.decoder, video.fallback_reason) for video in videos} == {(by, route.obstacle)}
    if by != "pyav":
        assert {video.matrix for video in videos} == {1 if route.film.bt709 else 2}
    if "gpu_decode_bytes" in route.options:
        assert all(len(video.parts) > 2 for video in videos)
    if route.film.coding.startswith("h"):
        with av.open(loader._kind.dataset.origin(0)[0]) as container:
            stamps = [packet.pts for packet in container.demux(video=0) if packet.size]
        assert stamps != sorted(stamps)  # B-frames
