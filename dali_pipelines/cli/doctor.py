"""`dali-pipelines doctor`."""

import ctypes
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
from nvidia import dali

from dali_pipelines import DuplexLoader, LidarLoader, VideoTextLoader, VideoTransform
from dali_pipelines.cli.output import progress, say, show_json, show_table
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.cuda import each_tensor
from python_ops.synthetic.duplex import write_conversations
from python_ops.synthetic.lidar import write_clips
from python_ops.synthetic.text import write_tokenizer
from python_ops.synthetic.video import write_videos

TOLERANCE = 3.0
_TRANSFORM = VideoTransform(
    resize=(112, 112), crop=(88, 88), grayscale=True, horizontal_flip=True, time_masking=True,
    spatial_masking=True, layout="BCTHW", dtype="float32",
)  # fmt: skip


class Route(NamedTuple):
    name: str
    make: Callable[..., BaseLoader]
    device: str
    decoder: str | None = None
    tolerance: float = 1e-6
    """For the mean absolute difference of a frame or row."""


def run(as_json: bool) -> bool:
    machine, results = _machine(), []
    with tempfile.TemporaryDirectory() as folder:
        routes = list(_routes(Path(folder)))
        for route in progress(routes, "Comparing", len(routes)):
            results.append({"route": route.name, "device": route.device, **_try(route)})
    if as_json:
        show_json({"machine": machine, "routes": results})
    else:
        show_table(("", ""), machine.items())
        say("")
        rows = (
            (r["route"], r["device"], "ok" if r["ok"] else "FAILED", r["detail"]) for r in results
        )
        show_table(("route", "device", "result", "against the CPU route"), rows)
        if not torch.cuda.is_available():
            say("PyTorch finds no GPU, so no CUDA or NVDEC route was run.", "yellow")
    return all(result["ok"] for result in results)


def _machine() -> dict[str, str]:
    driver = "not found"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        driver = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    try:
        nvdec = ctypes.CDLL("libnvcuvid.so.1") and "libnvcuvid.so.1 found"
    except OSError:
        nvdec = "libnvcuvid.so.1 not found (a container needs NVIDIA_DRIVER_CAPABILITIES=all)"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "dali-pipelines": metadata.version("dali-pipelines"),
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}",
        "DALI": dali.__version__,
        "PyAV": f"{av.__version__}, FFmpeg {av.ffmpeg_version_info}",
        "driver": driver,
        "GPUs": ", ".join(map(torch.cuda.get_device_name, range(count))) or "none",
        "NVDEC": nvdec,
    }


def _routes(folder: Path) -> Iterator[Route]:
    common: dict[str, Any] = {"batch_size": 3, "cache_dir": folder / "cache"}
    text = {"tokenizer": write_tokenizer(folder), **common}
    codecs = {"cpu": ["vp9"], "cuda": ["h264", "hevc", "vp9"]}
    cuts, root = write_conversations(folder / "duplex", 4), write_clips(folder / "lidar", 2, 3)
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        for codec in codecs[device]:
            manifest = write_videos(folder / device / codec, 4, 160, codec)
            for decoder in "pyav", "dali_decoder", "dali_reader":
                plain = partial(VideoTextLoader, manifest, **text)
                name = f"video, {codec}, {decoder}"
                yield Route(name, plain, device, decoder, TOLERANCE)
                transformed = partial(plain, transform=_TRANSFORM)
                yield Route(f"{name}, transform", transformed, device, decoder, TOLERANCE / 255)
        yield Route("duplex", partial(DuplexLoader, cuts, **text), device)
        for mode in "tokenizer", "diffusion":
            make = partial(LidarLoader, root, frames=2, tokenizer=mode == "tokenizer", **common)
            yield Route(f"lidar, {mode} mode", make, device)


def _try(route: Route) -> dict[str, Any]:
    try:
        difference = _difference(route)
    except Exception as error:  # One broken route must not hide the state of the others.
        return {
            "ok": False,
            "detail": f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}",
        }
    return {"ok": difference <= route.tolerance, "detail": f"differs by {difference:.3g}"}


def _difference(route: Route) -> float:
    chosen: dict[str, Any] = {"worker_type": "process", "num_workers": 1}
    chosen |= {"decoder": route.decoder} if route.decoder else {}
    ours: list[torch.Tensor] = []
    theirs: list[torch.Tensor] = []
    with route.make(device="cpu") as reference, route.make(device=route.device, **chosen) as loader:
        loader._rehearse = True
        with warnings.catch_warnings():
            # Such as that worker processes cannot start, or that memory cannot be page-locked.
            warnings.filterwarnings("error", ".*which is slower")
            each_tensor(list(loader), ours.append)
        each_tensor(list(reference), theirs.append)
    if route.decoder and set(loader.stats.decoded_by) != {route.decoder}:
        raise RuntimeError(f"fell back to PyAV: {dict(loader.stats.fallback_reasons)}")
    worst = 0.0
    for got, wanted in zip(ours, theirs, strict=True):
        if (got.shape, got.dtype, got.device.type) != (wanted.shape, wanted.dtype, route.device):
            raise RuntimeError(f"gave {got.dtype} {list(got.shape)} on {got.device}")
        difference = (got.cpu().double() - wanted.double()).abs().nan_to_num(nan=float("inf"))
        if route.decoder and difference.dim() == 5:
            difference = difference.squeeze(1 if got.is_floating_point() else -1).flatten(2).mean(2)
        elif difference.any() and not got.is_floating_point():
            raise RuntimeError("gave other lengths, tokens or ids")
        worst = max(worst, float(difference.max()))
    return worst
