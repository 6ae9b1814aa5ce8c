"""PyAV, soundfile and NumPy in a pinned DataLoader."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import torch
from av.video.reformatter import VideoReformatter
from sentencepiece import SentencePieceProcessor

from benchmarks import lidar_peers, peers
from benchmarks.gpu.cases import BATCHES, Batch, Case, Feed, Setup
from python_ops.media.ffmpeg import ONE_THREAD
from python_ops.synthetic.duplex import RATE

_PAD_ID = 3
_TOKEN_SAMPLES = 1280  # 80 ms
_TIME_MARK = re.compile(r"<\|\d+\|>")


def video(setup: Setup) -> Feed:
    case, tokenizer = setup.case, open_tokenizer(setup)
    shape = (case.batch_size, case.frames, *(case.resize or case.size), 3)

    def load(rows: list[dict[str, Any]]) -> Batch:
        frames = peers.zeros(shape, torch.uint8)
        for row, out in zip(rows, frames.numpy(), strict=True):
            _decode(row["video_filepath"], out, rgb_options(case))
        texts = [transcript(row["text"], tokenizer, case.frames) for row in rows]
        return {"video": frames, **padded(texts)}

    return _data_loader(load, read_lines(setup.folder / "manifest.jsonl"), setup)


def duplex(setup: Setup) -> Feed:
    tokenizer = open_tokenizer(setup)

    def sample(cut: dict[str, Any]) -> Batch:
        return conversation(cut, soundfile.read(audio_path(cut), dtype="float32")[0], tokenizer)

    cuts = read_lines(setup.folder / "cuts.jsonl")
    return _data_loader(lambda rows: padded(list(map(sample, rows))), cuts, setup)


def lidar(setup: Setup) -> Feed:
    def sample(path: Path) -> Batch:
        arrays = lidar_peers._sample(
            path, setup.case.frames, tokenizer=True, train=False, whole=False
        )
        return {key: torch.from_numpy(value) for key, value in arrays.items()}

    return _data_loader(lambda rows: padded(list(map(sample, rows))), setup.paths(".npz"), setup)


def _data_loader(load: Callable[[list], Batch], rows: list, setup: Setup) -> Feed:
    """Unlike `peers.data_loader`, it never waits for the whole GPU, and so for the product."""
    size = setup.case.batch_size
    loader = torch.utils.data.DataLoader(
        [rows[number * size :][:size] for number in range(BATCHES)],  # type: ignore[arg-type]
        batch_size=None,
        sampler=itertools.cycle(range(BATCHES)),
        collate_fn=load,
        num_workers=setup.settings.workers,
        pin_memory=setup.cuda,
        multiprocessing_context="fork",
    )

    def batches() -> Iterator[Batch]:
        for batch in loader:
            yield {k: v.to(setup.settings.device, non_blocking=True) for k, v in batch.items()}

    return Feed(batches(), burst=setup.settings.workers)


def rgb_options(case: Case) -> dict[str, Any]:
    """For PyAV's `reformat`. PyAV 16 applies a colour matrix only if it is given two."""
    matrices = {"src_colorspace": "ITU709", "dst_colorspace": "ITU601"} if case.bt709 else {}
    return {"format": "rgb24", **matrices, **ONE_THREAD}


def _decode(path: str, out: np.ndarray, options: dict[str, Any]) -> None:
    """FFmpeg scales and converts in one step, so HD frames never exist as RGB."""
    scaler, (height, width) = VideoReformatter(), out.shape[1:3]
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1  # Each core has a worker already.
        for place, frame in zip(out, container.decode(video=0), strict=True):
            place[:] = scaler.reformat(frame, width, height, **options).to_ndarray()


def padded(samples: list[Batch]) -> Batch:
    """Stacks samples in shared memory. Tokens are padded with the pad id, and the rest with 0."""
    batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        if values[0].ndim == 0:
            batch[key] = torch.stack(values)
            continue
        longest = max(values, key=len)
        batch[key] = peers.zeros((len(values), *longest.shape), longest.dtype)
        if key.endswith("tokens"):
            batch[key].fill_(_PAD_ID)
        for row, value in zip(batch[key], values, strict=True):
            row[: len(value)] = value
    return batch


def transcript(text: str, tokenizer: SentencePieceProcessor, frames: int) -> Batch:
    ids = tokenizer.encode(text, add_bos=True, add_eos=True)
    fields = {"video_lens": frames, "tokens": ids, "token_lens": len(ids)}
    return {key: torch.tensor(value) for key, value in fields.items()}


def conversation(
    cut: dict[str, Any], audio: np.ndarray, tokenizer: SentencePieceProcessor
) -> Batch:
    """The audio and both token channels, of a cut whose turns end before it does."""
    sample = {
        "source_audio": torch.from_numpy(audio),
        "source_audio_lens": torch.tensor(len(audio), dtype=torch.int32),
    }
    for side, speaker in ("source", "user"), ("target", "agent"):
        channel = np.full(round(len(audio) / _TOKEN_SAMPLES), _PAD_ID, np.int64)
        for turn in cut["supervisions"]:
            if turn["speaker"] == speaker:
                start = round(turn["start"] * RATE / _TOKEN_SAMPLES)
                end = round((turn["start"] + turn["duration"]) * RATE / _TOKEN_SAMPLES)
                text = " ".join(_TIME_MARK.sub("", turn["text"]).split())
                ids = tokenizer.encode(text, add_bos=True)[: end - start]
                channel[start : start + len(ids)] = ids
                channel[end] = tokenizer.eos_id()
        sample[f"{side}_tokens"] = torch.from_numpy(channel)
        sample[f"{side}_token_lens"] = torch.tensor(len(channel))
    return sample


def audio_path(cut: dict[str, Any]) -> str:
    return cut["recording"]["sources"][0]["source"]


def open_tokenizer(setup: Setup) -> SentencePieceProcessor:
    return SentencePieceProcessor(str(setup.tokenizer))


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
