"""One DALI pipeline with DALI's own readers, as its tutorials would have it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from benchmarks.gpu.cases import Feed, Setup
from benchmarks.gpu.datasets import LIDAR_MEMBERS

Node = Any


def _video(setup: Setup) -> dict[str, Node]:
    files = list(map(str, setup.paths(".mp4")))
    options = {"filenames": files, "sequence_length": setup.case.frames}
    if setup.cuda:
        # The last option concerns only file lists, but DALI warns if it is not set.
        video = fn.readers.video(device="gpu", **options, file_list_include_preceding_frame=True)
    else:
        video = fn.experimental.readers.video(device="cpu", **options)
    if setup.case.resize:
        video = fn.resize(video, size=list(map(float, setup.case.resize)))
    return {"video": video}


def _duplex(setup: Setup) -> dict[str, Node]:
    files = [str(setup.folder / f"talk{number}.wav") for number in range(setup.case.files)]
    encoded, _ = fn.readers.file(files=files)
    audio, _ = fn.decoders.audio(encoded, dtype=types.FLOAT, downmix=True)
    length = audio.shape(dtype=types.INT32)[0]
    return {
        "source_audio": fn.pad(_moved(audio, setup)),
        "source_audio_lens": _moved(length, setup),
    }


def _lidar(setup: Setup) -> dict[str, Node]:
    # The GPU's NumPy reader needs GPUDirect Storage, which few hosts have.
    ranges, mask, rays = (
        _moved(fn.readers.numpy(files=list(map(str, setup.paths(f".{name}.npy")))), setup)
        for name in LIDAR_MEMBERS
    )
    valid = fn.cast(mask & (ranges >= 2.5) & (ranges <= 100.0), dtype=types.FLOAT)
    video = (ranges - 2.5) * np.float32(2 / 97.5) * valid - 1.0
    video, valid = (
        fn.expand_dims(fn.cat(node[0:1], node, axis=0), axes=[0]) for node in (video, valid)
    )
    return {
        "video": video,
        "recon_target": fn.copy(video),
        "loss_mask": valid,
        "sensor_ray_directions": rays,
    }


def _moved(node: Node, setup: Setup) -> Node:
    return node.gpu() if setup.cuda else node


_GRAPHS: dict[str, Callable[[Setup], dict[str, Node]]] = {
    "video": _video,
    "duplex": _duplex,
    "lidar": _lidar,
}


def define(setup: Setup, device_id: int | None) -> tuple[Pipeline, list[str]]:
    """The pipeline, not yet built, and the names of its outputs."""
    pipeline = Pipeline(setup.case.batch_size, setup.settings.workers, device_id, seed=0)
    with pipeline:
        outputs = _GRAPHS[setup.case.kind](setup)
        pipeline.set_outputs(*outputs.values())
    return pipeline, list(outputs)


def feed(setup: Setup) -> Feed:
    # Given no size, the iterator never ends, and the readers start again after their last file.
    iterator = DALIGenericIterator(*define(setup, 0 if setup.cuda else None))
    return Feed(batch for (batch,) in iterator)
