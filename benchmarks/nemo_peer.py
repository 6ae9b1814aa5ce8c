"""NeMo's `DuplexSTTDataset`. This module runs in NeMo's own environment."""

from typing import Any

from lhotse import CutSet
from nemo.collections.common.tokenizers import AutoTokenizer, SentencePieceTokenizer
from nemo.collections.speechlm2.data.duplex_stt_dataset import DuplexSTTDataset

from benchmarks import peers
from benchmarks.trial import Batches


def _batches(cuts: str, tokenizer: str, **settings: Any) -> tuple[Any, list[CutSet]]:
    is_file = tokenizer.endswith(".model")
    wrapped = (
        SentencePieceTokenizer(tokenizer) if is_file else AutoTokenizer(tokenizer, use_fast=True)
    )
    listed = list(CutSet.from_file(cuts))
    groups = [CutSet.from_cuts(listed[n : n + 8]) for n in range(0, len(listed), 8)]
    return DuplexSTTDataset(wrapped, 0.08, 16000, **settings), groups


def load(folder: str, cfg: dict, **loading: Any) -> Batches:
    """The cuts are parsed and batched beforehand, so no sampler is timed."""
    dataset, groups = _batches(f"{folder}/cuts.jsonl", f"{folder}/tokenizer.model", cfg=cfg)

    def batch(number: int) -> tuple[float, dict]:
        data = dataset[groups[number % len(groups)]]["audio_data"]
        return int(data["source_audio_lens"].sum()) / 16000, data

    return peers.data_loader(batch, **loading)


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
