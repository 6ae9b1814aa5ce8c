"""Every CUDA graph is defined and checked anywhere. The `gpu` tests run them."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from nvidia.dali import backend

from dali_pipelines import Loader, LogMel, VideoTransform
from dali_pipelines.engine.cuda import each_tensor
from dali_pipelines.engine.graph_steps import Bundle, Move, Pad
from dali_pipelines.engine.pipeline import Inputs, Pipeline, define
from dali_pipelines.lidar.graph import SweepGraph
from dali_pipelines.speech.graph import LogMelGraph
from dali_pipelines.video.graphs import DecoderGraph, FramesGraph, ReaderGraph
from dali_pipelines.video.transform import resolved
from tests.support.compare import epoch, fingerprint
from tests.support.video import clips, loader_of, numbers, row, write_video

EVERYTHING = VideoTransform(
    resize=112, crop=88, grayscale=True, mean=0.4, std=0.2, horizontal_flip=True, time_masking=True,
    spatial_masking=True, layout="BCTHW", dtype="float16",
)  # fmt: skip
TRANSFORMS = [
    VideoTransform(),
    VideoTransform(crop=88, time_masking=True, layout="BCTHW"),
    VideoTransform(mean=(0.1, 0.2, 0.3), spatial_masking=True, dtype="float32"),
    VideoTransform(crop=88, random_resized_crop=(0.5, 1), layout="BTCHW", dtype="bfloat16"),
    EVERYTHING,
]
GRAPHS = [Move("stacked"), Move("padded", Pad.of(4, 255)), SweepGraph(True), SweepGraph(False)]
GRAPHS += [LogMelGraph(each, True) for each in (LogMel(), LogMel.nemo(), LogMel.whisper())]
for applied in (resolved(transform, True) for transform in TRANSFORMS):
    GRAPHS += [
        FramesGraph(applied, Pad.of(8)),
        FramesGraph(applied, Pad.of(2, planes=3), resident=True),
        DecoderGraph(applied),
        ReaderGraph(applied, "rows.txt", 25, 2),
    ]
REGISTERED = {
    "cpu": backend.RegisteredCPUOps(),
    "gpu": backend.RegisteredGPUOps(),
    "mixed": backend.RegisteredMixedOps(),
}


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: type(graph).__name__)
def test_a_cuda_graph_serializes_and_each_operator_has_its_backend(graph):
    pipeline, names = define([graph, Bundle.graph], Inputs(gpu=True), 4, 1, None)
    assert pipeline.serialize()
    operators = {(op._op.schema.Name(), op._op.device) for op in pipeline._ops}
    assert not {(name, device) for name, device in operators if name not in REGISTERED[device]}
    outputs = dict(zip(names, pipeline._graph_outputs, strict=True))
    assert {node.device for node in outputs.values()} == {"gpu"}
    if isinstance(graph, DecoderGraph | ReaderGraph):
        (device,) = [device for name, device in operators if re.search("ers__Video", name)]
        assert device == ("mixed" if isinstance(graph, DecoderGraph) else "gpu")


def test_the_graph_gives_the_batches_of_the_shortcut_in_one_run_each(worked, eleven, monkeypatch):
    runs, run = [], Pipeline.run
    monkeypatch.setattr(Pipeline, "run", lambda *args: runs.append(1) or run(*args))
    with worked.open(eleven, **worked.budget) as shortcut:
        expected = epoch(shortcut)
    assert not runs
    with worked.open(eleven, **worked.budget) as graph:
        graph._rehearse = True
        assert epoch(graph) == expected
    assert len(expected) <= len(runs) <= len(expected) + 3  # It has begun the next epoch.


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", 255), ("u1", 200), ("i1", -3), ("u2", 2**16 - 1), ("i4", -1)]
)
def test_the_graph_pads_a_large_field_with_any_repeated_byte(dtype, fill):
    rows = [(np.arange(n * 2**14 * 6) % 97).astype(dtype).reshape(-1, 6) for n in (1, 0, 2)]
    options = {"batch_size": 3, "train": False, "device": "cpu", "pad": {"x": fill}}
    with Loader([{"x": each} for each in rows], **options) as loader:
        loader._rehearse = True
        (batch,) = loader
    expected = [np.pad(x, [(0, 2**15 - len(x)), (0, 0)], constant_values=fill) for x in rows]
    np.testing.assert_array_equal(batch["x"].numpy(), np.stack(expected), strict=True)


LAZY = """
import os, signal, sys
from dali_pipelines import DuplexLoader, LidarLoader, Loader, VideoTextLoader

for rehearse in False, True:
    loader = Loader([{"x": 7}] * 9, device="cpu", worker_type="thread")
    loader._rehearse = rehearse
    print(next(iter(loader))["x"][0].item(), "nvidia.dali" in sys.modules, flush=True)
if child := os.fork():  # It inherits the pipeline, but not its threads.
    sys.exit(os.waitpid(child, 0)[1])
signal.alarm(20)
"""


def test_dali_is_imported_only_for_a_graph_and_holds_up_no_exit():
    done = subprocess.run([sys.executable, "-c", LAZY], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "7 False\n7 True\n"), done.stderr


@pytest.mark.gpu
def test_small_inputs_survive_a_second_run_behind_a_busy_stream():
    pipeline, fed = Pipeline([Move("x")], torch.device("cuda", 0), 4, 1), []
    torch.cuda._sleep(500_000_000)
    for number in range(50):
        fed.append(pipeline.run({"x": [np.full(64, number, "u1") for _ in range(4)]})["x"])
    pipeline.close()
    assert [each.unique().tolist() for each in fed] == [[number] for number in range(50)]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*which is slower")
def test_cuda_batches_equal_cpu_batches(worked, eleven):
    ours, theirs = [], []
    each_tensor(list(worked.open(eleven, device="cuda", **worked.budget)), ours.append)
    each_tensor(list(worked.open(eleven, **worked.budget)), theirs.append)
    for got, wanted in zip(ours, theirs, strict=True):
        assert got.is_cuda
        torch.testing.assert_close(got.cpu(), wanted, atol=1e-6, rtol=0)


@pytest.mark.gpu
def test_cuda_batches_are_safe_on_a_busy_stream(kind, eleven):
    loader, copies = kind.open(eleven, device="cuda", train=False), []
    expected = []
    each_tensor(list(loader), expected.append)
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            torch.cuda._sleep(50_000_000)  # The batch is dropped before the copy runs.
            each_tensor(batch, lambda tensor: copies.append(tensor.clone()))
    torch.cuda.synchronize()
    assert fingerprint(copies) == fingerprint(expected)
    assert epoch(loader) == epoch(loader)


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["dali_reader", "dali_decoder", "auto"])
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_nvdec_gives_the_frames_of_pyav(tmp_path, codec, decoder):
    size = (720, 1280) if decoder == "auto" else (160, 160)
    plain = {
        "libx265": {"x265-params": "log-level=none:keyint=20:open-gop=0"},
        "libvpx-vp9": {"auto-alt-ref": "0"},  # no hidden frames
    }.get(codec, {})
    kind = {"codec": codec, "size": size, "colorspace": "ITU709", "options": {"g": "20", **plain}}
    path = write_video(tmp_path / "a.mp4", 150, **kind)
    rows = [row(path, [0.01, 1, 0.4][n % 3], n * 0.23) for n in range(21)]
    if decoder == "auto":  # It takes a clip of which at least half the decoded frames are wanted.
        rows = [row(path, [1, 1.4][n % 2], n * 0.23) for n in range(18)]
    for transform, scale in (None, 1), (EVERYTHING, 255 * 0.2):
        options = {"batch_size": 4, "transform": transform, "train": True}
        loader = loader_of(tmp_path, rows, device="cuda", decoder=decoder, **options)
        for ours, theirs in zip(loader, loader_of(tmp_path, rows, **options), strict=True):
            difference = (ours[0].cpu().float() - theirs[0].float()).abs() * scale
            assert difference.squeeze(1 if transform else -1).flatten(2).mean(2).max() <= 3
        assert not loader.stats.decoded_by["pyav"]
    sparse = [] if decoder == "auto" else [{"fps": 5}, {"gpu_decode_bytes": 2**24}]
    for options in {}, {"fps": 50}, *sparse:
        loader = loader_of(tmp_path, rows, device="cuda", decoder=decoder, **options)
        expected = clips(loader_of(tmp_path, rows, **options))
        assert list(map(numbers, clips(loader))) == list(map(numbers, expected))
        assert not loader.stats.decoded_by["pyav"]


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["dali_reader", "dali_decoder"])
def test_nvdec_keeps_to_its_budget_and_gives_its_memory_back(tmp_path, decoder):
    """These frames take 3.3 GB at their full size. The GPU must be otherwise idle."""
    path = write_video(tmp_path / "a.mp4", 300, size=(720, 1280), options={"g": "30"})
    options = {"transform": VideoTransform(resize=64), "batch_size": 4, "device": "cuda"}
    options |= {"decoder": decoder, "gpu_decode_bytes": 2**28}
    clips(loader_of(tmp_path, [row(path, 2)] * 4, **options))  # DALI keeps its NVDEC decoders.
    before = torch.cuda.mem_get_info()[0]
    with loader_of(tmp_path, [row(path, 12)] * 4, **options) as loader:
        assert numbers(next(iter(loader))[0][3].cpu()) == list(range(300))
        assert before - torch.cuda.mem_get_info()[0] < 2**28 + 2**30  # with the readers' decoders
    assert before - torch.cuda.mem_get_info()[0] < 2**27
