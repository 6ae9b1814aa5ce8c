"""TorchCodec, decord, PyAV and SPDL as loaders, and decoding that throws the frames away."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch

from benchmarks import peers
from benchmarks.trial import Batches

_BATCH, _CROP, _MEAN, _STD = 8, 88, 0.421, 0.165
_LUMA = torch.tensor([0.299, 0.587, 0.114])


def _rows(folder: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, "manifest.jsonl").read_text().splitlines()]


def _centre(frames: Any) -> Any:
    top, left = ((side - _CROP) // 2 for side in frames.shape[-3:-1])
    return frames[..., top : top + _CROP, left : left + _CROP, :]


def _fill(frames: torch.Tensor, gray: bool, out: torch.Tensor) -> None:
    if not gray:
        out.copy_(frames)
        return
    for piece, place in zip(_centre(frames).split(8), out.split(8), strict=True):  # stays in cache
        torch.matmul(piece.float(), _LUMA / (255 * _STD), out=place[..., 0]).sub_(_MEAN / _STD)


def _torchcodec(path: str, gray: bool, out: torch.Tensor) -> None:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", seek_mode="approximate")
    _fill(decoder.get_frames_in_range(0, len(out)).data, gray, out)


def _decord(path: str, gray: bool, out: torch.Tensor) -> None:
    import decord

    decord.bridge.set_bridge("torch")
    _fill(decord.VideoReader(path, num_threads=1).get_batch(range(len(out))), gray, out)


def _pyav(path: str, gray: bool, out: torch.Tensor) -> None:
    import av

    scaler, array = av.video.reformatter.VideoReformatter(), out.numpy()
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        for place, frame in zip(array, container.decode(video=0), strict=True):
            image = scaler.reformat(frame, format="gray" if gray else "rgb24", threads=1)
            place[:] = _centre(image.to_ndarray()[..., None]) if gray else image.to_ndarray()
    if gray:
        out.mul_(1 / (255 * _STD)).sub_(_MEAN / _STD)


def _copy(frames: np.ndarray, gray: bool, out: torch.Tensor) -> None:
    """From frames that are already cropped and converted."""
    frames, array = frames.reshape(out.shape), out.numpy()
    if not gray:
        array[:] = frames
        return
    for start in range(0, len(array), 16):  # stays in cache
        place = array[start : start + 16]
        np.multiply(frames[start : start + 16], np.float32(1 / (255 * _STD)), out=place)
        place -= np.float32(_MEAN / _STD)


def _spdl(path: str, gray: bool, out: torch.Tensor) -> None:
    import spdl.io

    filters = f"crop={_CROP}:{_CROP},format=gray" if gray else "format=rgb24"
    _copy(spdl.io.to_numpy(spdl.io.load_video(path, filter_desc=filters)), gray, out)


def _npy(path: str, gray: bool, out: torch.Tensor) -> None:
    _copy(np.asarray(np.load(path, mmap_mode="r")), gray, out)


_DECODERS = {
    "torchcodec": _torchcodec, "decord": _decord, "av": _pyav, "spdl.io": _spdl, "numpy": _npy,
}  # fmt: skip


def load(folder: str, library: str, size: int, gray: bool, **loading: Any) -> Batches:
    decode, rows = _DECODERS[library], _rows(folder)
    tokenizer = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")
    frame, dtype = ((_CROP, _CROP, 1), torch.float32) if gray else ((size, size, 3), torch.uint8)

    def batch(number: int) -> tuple[float, dict]:
        chosen = rows[number * _BATCH % len(rows) :][:_BATCH]
        lengths = [round(row["duration"] * 25) for row in chosen]
        video = peers.zeros((_BATCH, max(lengths), *frame), dtype)
        for row, length, out in zip(chosen, lengths, video, strict=True):
            decode(row["video_filepath"], gray, out[:length])
        ids = [
            torch.tensor(tokenizer.encode(row["text"], add_bos=True, add_eos=True))
            for row in chosen
        ]
        return sum(lengths), {
            "video": video,
            "video_lens": torch.tensor(lengths),
            "tokens": torch.nn.utils.rnn.pad_sequence(ids, True, tokenizer.pad_id()),
            "token_lens": torch.tensor([len(row) for row in ids]),
        }

    return peers.batches(batch, **loading)


def bare(folder: str, workers: int) -> Batches:
    """Our compiled loop, with no index, no conversion and no batch."""
    from python_ops.media.video.container import open_video
    from python_ops.media.video.core import core
    from python_ops.storage.extents import LocalExtent

    paths = [row["video_filepath"] for row in _rows(folder)]

    def decode(number: int) -> int:
        file = open(paths[number % len(paths)], "rb", buffering=0)  # noqa: SIM115
        with LocalExtent(file) as extent, open_video(extent) as stream:
            packets = []
            while more := stream.read(1000):
                packets += more
            decoder, count = core.Decoder(stream, {"threads": "1"}), len(packets)
            # All have one rank but the last, so the loop decodes each frame and comes back once.
            last = max(range(count), key=lambda index: packets[index].pts)
            decoder.start(packets, [int(index == last) for index in range(count)], [], [1], 0)
            assert decoder.advance()
        return count

    return peers.bare(decode, workers, _BATCH)
