"""Runs one of `doctor`'s routes, and compares its batches with those of the CPU route."""

import json
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dali_pipelines import (
    DuplexLoader,
    LidarLoader,
    LogMel,
    SpeechLoader,
    VideoTextLoader,
    VideoTransform,
)
from dali_pipelines.cli.doctor.routes import Route
from dali_pipelines.engine.base import BaseLoader
from dali_pipelines.engine.cuda import each_tensor
from python_ops.errors import Mismatch
from python_ops.synthetic.duplex import write_conversations
from python_ops.synthetic.lidar import write_clips
from python_ops.synthetic.numbered import write_film
from python_ops.synthetic.speech import write_utterances
from python_ops.synthetic.text import write_tokenizer
from python_ops.synthetic.video import FPS

PIXEL_TOLERANCE = 3.0
"""A frame's mean difference, out of 255. Neighbouring frames differ by 10 or more."""
FEATURE_TOLERANCE = 1e-3
"""A batch's mean difference."""
VALUE_TOLERANCE = 1e-6
BATCH_SECONDS = 30.0
# Where each row starts and ends, in thirtieths of its film. Most start inside a GOP and cross one.
_ROW_RANGES = (0, 30), (3, 17), (11, 29), (6, 24)


class RouteFailure(Exception):
    """A route ran, but not as it should."""


def blank_result(route: Route) -> dict[str, Any]:
    """Every key of a route's result, as for one that has not passed."""
    return {
        "route": route.name,
        "device": route.device,
        "ok": False,
        "detail": "",
        "options": dict(route.options),
        "video": route.film._asdict() if route.film else None,
        "expected_obstacle": route.obstacle,
        "decoded_by": {},
        "fallback_reasons": {},
        "warnings": [],
        "seconds": None,
        "error": None,
        "free_gpu_bytes_before": None,
        "free_gpu_bytes_after": None,
    }


def examine(route: Route, folder: Path) -> dict[str, Any]:
    """The route's result. Its files are written to `folder`, unless an earlier route did so."""
    result, started = blank_result(route), time.perf_counter()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            result["free_gpu_bytes_before"] = _free_bytes(route)
            result["detail"] = _against_cpu(route, folder, result)
            result["ok"] = True
        except Exception as error:  # One broken route must not hide the state of the others.
            name = "" if isinstance(error, RouteFailure) else f"{type(error).__name__}: "
            result["detail"] = name + " ".join(str(error).split())[-300:]  # DALI's gist comes last.
            result["error"] = traceback.format_exc()
    with suppress(RuntimeError):  # The route's error may have been the end of CUDA.
        result["free_gpu_bytes_after"] = _free_bytes(route)
    result["warnings"] = texts = [str(warning.message) for warning in warned]
    # A fallback fails the route: worker processes could not start, say, or DALI failed.
    if slower := [text for text in texts if "which is slower" in text]:
        result |= {"ok": False, "detail": f"{result['detail']}; {slower[0]}"}
    return result | {"seconds": round(time.perf_counter() - started, 2)}


def opener(route: Route, folder: Path) -> Callable[..., BaseLoader]:
    """A function that makes the route's loader. Its keywords override the route's options."""
    options = {**route.options, "cache_dir": folder / "cache", "timeout": BATCH_SECONDS}
    if route.kind == "lidar":
        root = folder / "lidar"
        return partial(LidarLoader, root if root.exists() else write_clips(root, 2, 3), **options)
    model = folder / "tokenizer.model"
    options["tokenizer"] = model if model.exists() else write_tokenizer(folder)
    if route.kind == "duplex":
        return partial(DuplexLoader, write_conversations(folder / "duplex", 4), **options)
    if route.kind == "speech":
        options["features"] = getattr(LogMel, options["features"])()
        return partial(SpeechLoader, write_utterances(folder / "speech", 4), **options)
    if "transform" in options:
        options["transform"] = VideoTransform(**options["transform"])
    return partial(VideoTextLoader, _write_rows(route, folder), **options)


def _free_bytes(route: Route) -> int | None:
    if route.device != "cuda":
        return None
    torch.cuda.empty_cache()  # What then stays in use is DALI's.
    return torch.cuda.mem_get_info()[0]


def _write_rows(route: Route, folder: Path) -> Path:
    """Write the route's manifest. Its rows alternate between two files with different frames."""
    film, lines = route.film, []
    assert film is not None
    for number in range(route.rows):
        path = folder / "{} {} {} {} {}.mp4".format(*film, number % 2)
        if not path.exists():
            write_film(draft := folder / "draft.mp4", film, first=128 * (number % 2))
            draft.rename(path)
        start, stop = (
            film.frames * bound // 30 for bound in _ROW_RANGES[number % len(_ROW_RANGES)]
        )
        row = {"offset": start / FPS, "duration": (stop - start) / FPS, "text": "a " * number}
        lines.append(json.dumps({"video_filepath": str(path), **row}) + "\n")
    (manifest := folder / "rows.jsonl").write_text("".join(lines))
    return manifest


def _against_cpu(route: Route, folder: Path, result: dict[str, Any]) -> str:
    """Say how far the batches are from the CPU's, or raise. Notes their decoders in `result`."""
    make, decoder = opener(route, folder), route.options.get("decoder")
    ours: list[torch.Tensor] = []
    theirs: list[torch.Tensor] = []
    with make(device=route.device) as loader:
        loader._rehearse = True
        try:
            for batch in loader:
                each_tensor(batch, ours.append)
        except Mismatch as error:
            if decoder == "dali_reader" and route.obstacle and route.obstacle in error.cause:
                return f"refused, as it should: {route.obstacle}"
            raise
        finally:
            for name in "decoded_by", "fallback_reasons":
                result[name] = dict(getattr(loader.stats, name, {}))
    if loader.stats.fallback_batches:
        raise RouteFailure(f"{loader.stats.fallback_batches} batches were finished on the host")
    plainest = {"worker_type": "thread"} | ({"decoder": "pyav"} if decoder else {})
    with make(device="cpu", **plainest) as reference:
        each_tensor(list(reference), theirs.append)
    pairs = zip(ours, theirs, strict=True)
    detail = f"differs by {max(_difference(route, *pair) for pair in pairs):.3g}"
    if decoder:
        _check_decoders(route, result["decoded_by"], result["fallback_reasons"])
    return f"left to PyAV, as it should: {route.obstacle}" if route.obstacle else detail


def _check_decoders(route: Route, decoded_by: dict[str, int], reasons: dict[str, int]) -> None:
    asked = route.options["decoder"]
    if route.obstacle:
        if reasons != {route.obstacle: route.rows}:
            raise RouteFailure(f"{asked} should take no clip ({route.obstacle}), but: {decoded_by}")
    elif decoded_by != {"dali_reader" if asked == "auto" else asked: route.rows}:
        raise RouteFailure(f"fell back to PyAV: {reasons or decoded_by}")


def _difference(route: Route, got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The largest difference of any value; of frames and features, that of their mean."""
    if (got.shape, got.dtype, got.device.type) != (wanted.shape, wanted.dtype, route.device):
        raise RouteFailure(f"gave {got.dtype} {list(got.shape)} on {got.device}")
    got, is_float = got.cpu(), got.is_floating_point()
    if route.kind == "video" and got.dim() == 5:
        # Floats are gray, so in any layout the first three axes count frames.
        frames = zip(
            *(each.flatten(0, 2 if is_float else 1) for each in (got, wanted)), strict=True
        )
        means = torch.stack([(a.float() - b).abs().mean() for a, b in frames])
        worst, allowed = float(means.max()) * (255 if is_float else 1), PIXEL_TOLERANCE
    elif route.kind == "speech" and got.dim() == 3:
        worst, allowed = float((got - wanted).abs().mean()), FEATURE_TOLERANCE
    elif is_float:
        worst, allowed = float((got - wanted).abs().max()), VALUE_TOLERANCE
    elif torch.equal(got, wanted):
        return 0.0
    else:
        raise RouteFailure("gave other lengths, tokens or ids")
    if not worst <= allowed:  # NaN fails too.
        raise RouteFailure(f"differs by {worst:.3g}, where {allowed:g} is allowed")
    return worst
