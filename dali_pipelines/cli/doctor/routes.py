"""The routes that `doctor` runs: each is a loader, a device, options and a synthetic file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from python_ops.synthetic.numbered import Film

_DALI = "dali_decoder", "dali_reader"
_ALL = "pyav", *_DALI
_720P, _1080P = (720, 1280), (1080, 1920)
_LIPS = {
    "resize": (112, 112), "crop": (88, 88), "grayscale": True, "horizontal_flip": True,
    "time_masking": True, "spatial_masking": True, "layout": "BCTHW", "dtype": "float32",
}  # fmt: skip
_SQUARE = {"short_side": 256, "crop": 224}
_HIDDEN = "hidden frames in VP9"


@dataclass(frozen=True)
class Route:
    name: str
    device: str
    kind: Literal["video", "speech", "duplex", "lidar"]
    options: Mapping[str, Any] = field(default_factory=dict)
    """The loader's options as JSON values: a transform is a dict, and features a name."""
    film: Film | None = None
    rows: int = 4
    obstacle: str | None = None
    """If set, the decoder must fall back to PyAV, or the reader refuse, for this reason."""


@dataclass(frozen=True)
class _Case:
    """A synthetic video and loader options. It gives one route for each of its decoders."""

    film: Film
    name: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    decoders: tuple[str, ...] = _DALI
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """The `Route.obstacle` to expect, by decoder."""
    rows: int = 4
    in_process: bool = False
    """Whether to load it in a worker process even on a CPU. Others use threads, to be quick."""


def routes(device: str) -> list[Route]:
    """Every route for a device, "cpu" or "cuda"."""
    gpu, common = device == "cuda", {"batch_size": 3, "num_workers": 1, "worker_type": "process"}
    found = [Route("duplex", device, "duplex", common)]
    for preset in "whisper", "nemo":
        options = {**common, "features": preset, "spec_augment": True}
        options |= {} if gpu else {"worker_type": "thread"}
        found.append(Route(f"speech, {preset} features", device, "speech", options))
    for mode in "tokenizer", "diffusion":
        options = {**common, "frames": 2, "tokenizer": mode == "tokenizer"}
        found.append(Route(f"lidar, {mode} mode", device, "lidar", options))
    for case in _video_cases(gpu):
        workers = {} if gpu or case.in_process else {"worker_type": "thread", "prefetch": 1}
        for decoder in case.decoders:
            name = ", ".join(filter(None, ["video", case.film.coding, decoder, case.name]))
            options = {**common, **workers, "decoder": decoder, **case.options}
            obstacle = case.obstacles.get(decoder)
            found.append(Route(name, device, "video", options, case.film, case.rows, obstacle))
    return found


def _video_cases(gpu: bool) -> Iterator[_Case]:
    """DALI's CPU backend has only VP9, and gets less of it so that `doctor` stays quick."""
    codings, small = (["h264", "hevc", "vp9"], (160, 192)) if gpu else (["vp9"], (64, 96))
    for coding in codings:
        film = Film(coding, small, 60)
        yield _Case(film, decoders=_ALL, in_process=True)
        yield _Case(film, "transform", {"transform": _LIPS}, _ALL)
        yield _Case(film, "every fifth frame", {"fps": 5})
        yield _Case(film, "repeated frames", {"fps": 50})
        uneven = {"dali_reader": "not evenly apart"}
        yield _Case(film, "random frames", {"num_frames": 7}, obstacles=uneven)
        few_frames = {"gpu_decode_bytes": 200 * small[0] * small[1]}
        yield _Case(film, "in parts", few_frames)
    hidden = dict.fromkeys(_DALI, _HIDDEN) if gpu else {}
    yield _Case(Film("vp9 with hidden frames", small, 60), obstacles=hidden)
    if gpu:
        not_idr = {"dali_reader": "keyframes that are not IDR"}
        yield _Case(Film("hevc with open GOPs", small, 60), obstacles=not_idr)
    for coding in codings:
        frames, fewer, rows = (10, 8, 4) if gpu else (4, 2, 1)
        film, square = Film(coding, _720P, frames, bt709=True), {"transform": _SQUARE}
        yield _Case(film, "720p BT.709", square, ("auto", *_DALI), rows=rows)
        # Not scaled, which would hide the 8 rows more that H.264 codes than it shows.
        yield _Case(Film(coding, _1080P, fewer, bt709=True), "1080p BT.709", rows=rows)
    if gpu:
        # DALI makes an NVDEC decoder for each of these rows, and keeps 100. The free memory before
        # and after shows what they take, so this comes last.
        film = Film("h264", _1080P, 5, bt709=True)
        yield _Case(film, "100 clips of 1080p", square, ("dali_decoder",), rows=100)
