"""The cases: each loader, its peers, and decoding or inflation alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.harness import Contender, our_loader

GRAPHS = "ours, CUDA's graphs"
CACHED, PACKED, TARRED = "ours, cached", "ours, packed", "ours, tarred"
LIBRARIES = {"TorchCodec": "torchcodec", "decord": "decord", "PyAV": "av", "SPDL": "spdl.io"}
ALL_MEMBERS = "NumPy, all members"


@dataclass
class Case:
    name: str
    unit: str
    first_pass: int
    """The batches in one pass over the files."""
    batch_size: int
    ours: list[Contender]
    peers: list[Contender]
    helped: list[Contender] = field(default_factory=list)
    """A peer that has the same help as our cached and packed rows."""
    bare: list[Contender] = field(default_factory=list)
    """Ways of decoding or inflating that make no batch. The fastest is reported."""
    tolerances: dict[str, float] = field(default_factory=dict)
    """The mean absolute difference that a key may have. Others may differ by 1e-6 in any value."""
    for_checking: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.ours[0].function.partition(".")[2]


def _ours(kind: str, options: dict[str, Any], variants: dict[str, dict]) -> list[Contender]:
    if options["device"] == "cpu":
        variants = {GRAPHS: {"graphs": True}} | variants
    plain = our_loader(kind, **options)
    return [plain, *(plain.having(**more).called(name) for name, more in variants.items())]


def peer(name: str, function: str, **options: Any) -> Contender:
    """A video peer. SPDL runs on the threads of its own pipeline, and the rest in a DataLoader."""
    options["library"] = library = LIBRARIES[name]
    if name == "SPDL":
        return Contender(name, function, options | {"threads": True}, (library, "spdl.pipeline"))
    return Contender(name, function, options, (library,))


def video_cases(device: str) -> Iterator[Case]:
    for size, gray in (96, False), (96, True), (224, False), (224, True):
        common = {"folder": (folder := data.videos(size)), "gray": gray, "device": device}
        variants: dict[str, dict] = {TARRED: {"tarred": True}} if size == 96 else {}
        helped = []
        if device == "cuda":
            variants = {f"ours, {d}": {"decoder": d} for d in ("dali_decoder", "dali_reader")}
        elif gray:
            variants = {CACHED: {"cache_decoded": True}}
            frames = {"folder": data.gray_frames(size), "library": "numpy", "size": size}
            helped = [Contender("NumPy, decoded frames", "video_peers.load", common | frames)]
        names = [name for name in LIBRARIES if device == "cpu" or name != "SPDL"]
        yield Case(
            f"Video {size}x{size}, {'gray 88x88' if gray else 'RGB'}",
            "frames",
            first_pass=8,
            batch_size=8,
            ours=_ours("video", common, variants),
            peers=[peer(name, "video_peers.load", size=size, **common) for name in names],
            helped=helped,
            bare=[Contender("bare decoding", "video_peers.bare", {"folder": folder})],
            tolerances={"video": 3 / 255 / 0.165 if gray else 3},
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
            first_pass=4,
            batch_size=8,
            ours=_ours("duplex", options, {}),
            peers=[Contender("NeMo", "nemo_peer.load", options, python=nemo_python)],
            # The draws differ, so `benchmarks.augmented` checks this audio.
            tolerances={"source_audio": np.inf} if cfg else {},
        )


def speech_cases(device: str, nemo_python: str) -> Iterator[Case]:
    for name, suffix in ("WAV", "wav"), ("FLAC", "flac"), ("Whisper's features", "wav"):
        options = {"folder": data.utterances(suffix), "device": device}
        other = Contender("NeMo", "nemo_peer.utterances", options, python=nemo_python)
        if whisper := name.startswith("Whisper"):
            other = Contender("Transformers", "speech_peers.whisper", options)
        yield Case(
            f"Speech, {name}",
            "audio s",
            first_pass=8,
            batch_size=data.UTTERANCES_A_BATCH,
            ours=_ours("speech", options | {"whisper": whisper}, {}),
            peers=[other],
            tolerances={"features": 1e-3},
        )


def lidar_cases(device: str) -> Iterator[Case]:
    for length, frames in (21, 8), (200, 8), (21, 21):
        mode = {"folder": data.sweeps(length), "frames": frames, "tokenizer": frames == 8}
        options, variants, helped = mode | {"device": device}, {}, []
        needed = Contender("NumPy, needed members", "lidar_peers.load", options | {"whole": False})
        if (length, frames) == (21, 8):
            variants = {PACKED: {"folder": data.packed_sweeps()}, CACHED: {"cache_decoded": True}}
            helped = [needed.having(**variants[PACKED]).called("NumPy, uncompressed NPZ")]
        yield Case(
            f"LiDAR {'tokenizer' if frames == 8 else 'diffusion'}, {frames} of {length}",
            "windows",
            first_pass=16 if length == 21 else 4,
            batch_size=1,
            ours=_ours("lidar", options, variants),
            peers=[needed.having(whole=True).called(ALL_MEMBERS), needed],
            helped=helped,
            bare=[Contender("bare inflation", "lidar_peers.bare", mode)],
            for_checking={"train": False},
        )


def own_cases(device: str) -> Iterator[Case]:
    for name, shape, size in ("256 bytes", [64], 256), ("float 3x224x224", [3, 224, 224], 64):
        options = {"shape": shape, "batch_size": size}
        yield Case(
            f"Own data, {name}",
            "samples",
            first_pass=4,
            batch_size=size,
            ours=[our_loader("own", device=device, **options)],
            peers=[Contender("DataLoader", "own_data.load", options)],
        )


def all_cases(device: str, nemo_python: str) -> list[Case]:
    cases = [*video_cases(device), *speech_cases(device, nemo_python)]
    cases += [*duplex_cases(device, nemo_python), *lidar_cases(device)]
    return cases + list(own_cases(device)) * (device == "cpu")
