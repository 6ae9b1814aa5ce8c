"""Each loader beside its peers and its limit."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from benchmarks import data, harness
from benchmarks.harness import Contender

CORES = len(os.sched_getaffinity(0))
_LIBRARIES = {"TorchCodec": "torchcodec", "decord": "decord", "PyAV": "av"}


@dataclass
class Case:
    name: str
    unit: str
    first_pass: int
    """The batches in one pass over the files."""
    ours: list[Contender]
    peers: list[Contender]
    limits: list[Contender] = field(default_factory=list)
    tolerances: dict[str, float] = field(default_factory=dict)
    """The mean absolute difference that a key may have. Others may differ by 1e-6 in any value."""
    for_checking: dict[str, Any] = field(default_factory=dict)


def video_cases(device: str) -> Iterator[Case]:
    for size, gray in (96, False), (96, True), (224, False), (224, True):
        common = {"folder": data.videos(size), "gray": gray, "device": device}
        ours = Contender("ours", "ours.video", common)
        variants = {"ours": {}, "ours, cached": {"cache_decoded": True}}
        if device == "cuda":
            variants = {
                f"ours, {d}": {"decoder": d} for d in ("pyav", "dali_decoder", "dali_reader")
            }
        elif not gray:
            variants = {"ours": {}} | ({"ours, tarred": {"tarred": True}} if size == 96 else {})
        yield Case(
            f"Video {size}x{size}, {'gray 88x88' if gray else 'RGB'}",
            "frames",
            8,
            [replace(ours.having(**options), name=name) for name, options in variants.items()],
            [
                Contender(name, "video_peers.load", common | {"library": module}, (module,))
                for name, module in _LIBRARIES.items()
            ],
            [
                Contender(
                    "limit", "video_peers.bare", {"folder": common["folder"], "library": m}, (m,)
                )
                for m in ("av", "decord")
            ],
            {"video": 3 / 255 / 0.165 if gray else 3},
        )


def noise_and_room(folder: str) -> dict[str, Any]:
    noise = {"use_noise_aug": True, "noise_aug_path": f"{folder}/noise", "noise_prob": 1}
    return noise | {"use_room_ir_aug": True, "roomir_aug_path": f"{folder}/room", "roomir_prob": 1}


def duplex_cases(device: str, nemo_python: str) -> Iterator[Case]:
    wav, flac = data.conversations("wav"), data.conversations("flac")
    for name, folder, cfg in [
        ("WAV", wav, {}),
        ("FLAC", flac, {}),
        ("noise and room", wav, noise_and_room(wav)),
        ("codecs", wav, {"use_codec_aug": True, "codec_prob": 1}),
        ("speech-to-speech", data.two_sided(), {}),
    ]:
        options = {"folder": folder, "cfg": cfg, "device": device}
        if name == "speech-to-speech":
            options["target_sample_rate"] = data.TARGET_RATE
        yield Case(
            f"Duplex, {name}",
            "audio s",
            4,
            [Contender("ours", "ours.duplex", options)],
            [Contender("NeMo", "nemo_peer.load", options, python=nemo_python)],
            tolerances={"source_audio": np.inf} if cfg else {},  # The draws differ.
        )


def lidar_cases(device: str) -> Iterator[Case]:
    for length, frames in (21, 8), (200, 8), (21, 21):
        mode = {"folder": data.sweeps(length), "frames": frames, "tokenizer": frames == 8}
        ours = [Contender("ours", "ours.lidar", mode | {"device": device})]
        if (length, frames) == (21, 8):
            ours += [
                replace(ours[0].having(folder=data.packed_sweeps()), name="ours, packed"),
                replace(ours[0].having(cache_decoded=True), name="ours, cached"),
            ]
        yield Case(
            f"LiDAR {'tokenizer' if frames == 8 else 'diffusion'}, {frames} of {length}",
            "windows",
            16 if length == 21 else 4,
            ours,
            [
                Contender(name, "lidar_peers.load", mode | {"device": device, "whole": whole})
                for name, whole in (("NumPy, all members", True), ("NumPy, needed members", False))
            ],
            [Contender("limit", "lidar_peers.bare", mode)],
            for_checking={"train": False},
        )


def check_outputs(case: Case, contenders: list[Contender]) -> None:
    first, *others = (
        harness.outputs(contender.having(**case.for_checking), case.first_pass)
        for contender in contenders
    )
    for contender, found in zip(contenders[1:], others, strict=True):
        assert found and found.keys() <= first.keys(), (
            f"{case.name}: {contender.name} has other keys"
        )
        for key, values in found.items():
            difference = np.abs(values.astype(float) - first[key])
            allowed = case.tolerances.get(key.rpartition(" ")[0])
            agrees = difference.max() <= 1e-6 if allowed is None else difference.mean() <= allowed
            assert agrees, f"{case.name}: {key} of {contender.name} is off by {difference.max()}"


def measure(case: Case, rounds: int, seconds: float) -> dict[str, Any]:
    timing = {"first_pass": case.first_pass, "seconds": seconds}

    def fastest(choices: list[Contender], **options: Any) -> Contender:
        tried = [c.having(workers=n, **options) for c in choices for n in (CORES, CORES * 3 // 2)]
        results = harness.race(tried, **timing | {"seconds": seconds / 2})
        return tried[np.argmax([result["later"] for result in results])]

    loaders = case.ours + [fastest([peer], ahead=2) for peer in case.peers]
    check_outputs(case, loaders)
    contenders = loaders + ([fastest(case.limits)] if case.limits else [])
    rows: dict[str, Any] = {c.name: {"options": c.options, "runs": []} for c in contenders}
    for _ in range(rounds):
        for contender, result in zip(contenders, harness.race(contenders, **timing), strict=True):
            rows[contender.name]["runs"].append(result)
    equal = [c.having(prefetch=CORES) for c in case.ours]
    for contender in equal + [peer.having(workers=CORES, ahead=1) for peer in case.peers]:
        rows[contender.name] |= harness.memory(contender, **timing | {"seconds": seconds / 2})
    for row in rows.values():
        later, first = ([run[key] for run in row["runs"]] for key in ("later", "first"))
        row |= {"median": statistics.median(later), "first": statistics.median(first)}
        row["spread"] = (max(later) - min(later)) / row["median"]
    return {"unit": case.unit, "rows": rows}
