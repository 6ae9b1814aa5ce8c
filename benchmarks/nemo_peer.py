"""NeMo's data sets for speech. This module runs in NeMo's own environment."""

from typing import Any

import numpy as np
from lhotse import CutSet
from nemo.collections.asr.data.audio_to_text import AudioToBPEDataset
from nemo.collections.asr.data.audio_to_text_lhotse import LhotseSpeechToTextBpeDataset
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.speechlm2.data.duplex_stt_dataset import DuplexSTTDataset
from nemo.collections.speechlm2.data.s2s_dataset import DuplexS2SDataset

from benchmarks import peers
from benchmarks.data import UTTERANCES_A_BATCH
from benchmarks.trial import Batches


def _batches(
    cuts: str, tokenizer: str, target_rate: int | None = None, **settings: Any
) -> tuple[Any, list[CutSet]]:
    is_file = tokenizer.endswith(".model")
    wrapped = (
        SentencePieceTokenizer(tokenizer) if is_file else AutoTokenizer(tokenizer, use_fast=True)
    )
    listed = list(CutSet.from_file(cuts))
    groups = [CutSet.from_cuts(listed[n : n + 8]) for n in range(0, len(listed), 8)]
    if target_rate:
        return DuplexS2SDataset(wrapped, 0.08, 16000, target_rate), groups
    return DuplexSTTDataset(wrapped, 0.08, 16000, **settings), groups


def load(folder: str, cfg: dict, target_sample_rate: int | None = None, **loading: Any) -> Batches:
    """The cuts are parsed and batched beforehand, so no sampler is timed."""
    files = f"{folder}/cuts.jsonl", f"{folder}/tokenizer.model"
    dataset, groups = _batches(*files, target_sample_rate, cfg=cfg)

    def batch(number: int) -> tuple[float, dict]:
        data = dataset[groups[number % len(groups)]]
        data = data.get("audio_data", data)
        return int(data["source_audio_lens"].sum()) / 16000, data

    return peers.data_loader(batch, **loading)


def utterances(folder: str, **loading: Any) -> Batches:
    """The data set of NeMo's Lhotse loader. Here too no sampler is timed."""
    dataset = LhotseSpeechToTextBpeDataset(SentencePieceTokenizer(f"{folder}/tokenizer.model"))
    cuts, size = list(LazyNeMoIterator(f"{folder}/manifest.jsonl")), UTTERANCES_A_BATCH
    groups = [CutSet.from_cuts(cuts[n : n + size]) for n in range(0, len(cuts), size)]

    def batch(number: int) -> tuple[float, dict]:
        names = "audio", "audio_lens", "tokens", "token_lens"
        data = dict(zip(names, dataset[groups[number % len(groups)]], strict=True))
        return int(data["audio_lens"].sum()) / 16000, data

    return peers.data_loader(batch, **loading)


def recognition(manifest: str, tokenizer: str, folder: str) -> int:
    """Save each utterance's audio, tokens and features in `folder`. Returns their number."""
    dataset = AudioToBPEDataset(manifest, SentencePieceTokenizer(tokenizer), 16000)
    front = AudioToMelSpectrogramPreprocessor(window_size=0.025, features=80, n_fft=512, dither=0)
    for number in range(len(dataset)):
        audio, length, ids, _ = dataset[number]
        features, frames = front(input_signal=audio[None], length=length[None])
        arrays = {"audio": audio, "tokens": ids, "features": features[0, :, : frames[0]]}
        np.savez(f"{folder}/{number}.npz", **arrays)
    return len(dataset)


def tokens(**settings: Any) -> list[dict[str, Any]]:
    dataset, groups = _batches(**settings)
    batches = (dataset[group]["audio_data"] for group in groups)
    return [
        {
            k: v if isinstance(v, list) else v.tolist()
            for k, v in data.items()
            if k != "source_audio"
        }
        for data in batches
    ]


def speech_to_speech(folder: str, audio: bool, **settings: Any) -> list[dict[str, Any]]:
    """Each batch's keys. Its audio is too large for JSON, and goes into files in `folder`."""
    (dataset, groups), found = _batches(**settings), []
    for number, data in enumerate(dataset[group] for group in groups):
        sides = {key: data.pop(key).numpy() for key in ("source_audio", "target_audio")}
        if audio:
            np.savez(f"{folder}/{number}.npz", **sides)
        found.append({k: v if isinstance(v, list) else v.tolist() for k, v in data.items()})
    return found
