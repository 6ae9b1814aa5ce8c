"""From conversations and texts to NeMo's duplex batch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dali_pipelines.duplex.script import Row, ScriptWriter
from dali_pipelines.engine.recipe import Recipe, Turn
from dali_pipelines.engine.runtime import Runtime
from dali_pipelines.engine.stats import Stats
from python_ops.audio.bank import Bank
from python_ops.audio.codecs import round_trip
from python_ops.audio.mono import limit
from python_ops.duplex.audio import AudioReader
from python_ops.duplex.config import Degradation
from python_ops.duplex.conversation import TextExample
from python_ops.errors import DataError
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw

_CLEAN_TASKS = ("asr", "s2s_duplex_overlap_as_s2s_duplex")

Sample = Row | np.ndarray
"""A conversation, or the tokens of a text."""


@dataclass
class DuplexStats(Stats):
    tokens_lost: int = 0
    """Text tokens that did not fit into their turn or between their marks."""
    turns_not_aligned: int = 0
    augmented: Counter[str] = field(default_factory=Counter)
    """Samples by stage: "noise", "room", "mic", "codec" and "interruption"."""


@dataclass
class Stage:
    samples: list[Sample]
    slots: dict[int, np.ndarray]
    """Where each conversation's audio goes."""
    batch: np.ndarray | None
    """On the CPU's shortcut, the padded audio that the slots are views of."""


class DuplexRecipe(Recipe[Sample, Stage]):
    stats_type = DuplexStats

    def __init__(
        self,
        catalog: Catalog,
        filters: dict[str, Any],
        scripts: ScriptWriter,
        reader: AudioReader,
        degradation: Degradation,
        bank: Bank,
    ) -> None:
        self.catalog, self.filters, self.scripts = catalog, filters, scripts
        self._reader, self._degradation, self._bank = reader, degradation, bank
        self._rate = scripts.rules.grid.rate

    def read(self, draw: Draw, turn: Turn, runtime: Runtime) -> Sample:
        part, index = self.catalog.locate(draw.row)
        record = part.record(index)
        if isinstance(record, TextExample):
            return self.scripts.text_tokens(record)
        return self.scripts.write(record, draw.rng, runtime)

    def stage(self, samples: list[Sample], runtime: Runtime) -> Stage:
        lengths = {i: s.samples for i, s in enumerate(samples) if isinstance(s, Row)}
        if runtime.as_on_gpu or not lengths:
            slots = {index: runtime.empty((n,), np.float32) for index, n in lengths.items()}
            return Stage(samples, slots, None)
        batch = runtime.empty((len(lengths), max(lengths.values())), np.float32)
        return Stage(samples, dict(zip(lengths, batch, strict=True)), batch)

    def fill(self, stage: Stage, index: int, runtime: Runtime) -> None:
        row = stage.samples[index]
        if not isinstance(row, Row):
            return
        audio = stage.slots[index][: row.samples]
        stage.slots[index][row.samples :] = 0
        if row.script.deleted:
            start, stop = row.script.deleted
            whole = runtime.empty((row.samples + stop - start,), np.float32)
            self._reader.read_into(row.talk, whole, self._rate, runtime.call)
            np.concatenate([whole[:start], whole[stop:]], out=audio)
        else:
            self._reader.read_into(row.talk, audio, self._rate, runtime.call)
        if len(audio) and (self._degradation.on_every_task or row.talk.task not in _CLEAN_TASKS):
            self._degrade(row, audio, runtime)

    def _degrade(self, row: Row, audio: np.ndarray, runtime: Runtime) -> None:
        plan, rng = self._degradation, row.rng
        for name, stage in plan.stages:
            if rng.coin(name, stage.probability):
                try:
                    stage.apply(audio, self._rate, rng, self._bank, runtime.call)
                except DataError as error:
                    where = f"the {name} for cut {row.talk.id}"
                    raise DataError(error.path, where, error.cause) from None
                limit(audio)
                row.degraded.add(name)
        if plan.codecs and rng.coin("codec", plan.codec_probability):
            runtime.call(round_trip, rng.pick("which codec", plan.codecs), audio, self._rate)
            limit(audio)
            row.degraded.add("codec")

    def finish(self, stage: Stage, stats: DuplexStats, runtime: Runtime) -> dict[str, Any]:
        texts = [sample for sample in stage.samples if isinstance(sample, np.ndarray)]
        text_data = None
        if texts:
            padded = {"text_tokens": (texts, self.scripts.rules.pad)}
            text_data = runtime.carry({"text_token_lens": _lengths(texts)}, padded)
        audio_data = self._audio_data(stage, stats, runtime) if stage.slots else None
        return {"audio_data": audio_data, "text_data": text_data}

    def _audio_data(self, stage: Stage, stats: DuplexStats, runtime: Runtime) -> dict[str, Any]:
        rows = [sample for sample in stage.samples if isinstance(sample, Row)]
        scripts, lengths = [row.script for row in rows], [row.samples for row in rows]
        tokens = {
            "source": [script.source_tokens for script in scripts],
            "target": [script.target_tokens for script in scripts],
            "prompt": [script.prompt for script in scripts],
        }
        if not any(map(len, tokens["prompt"])):
            del tokens["prompt"]
        plain = {f"{name}_token_lens": _lengths(ids) for name, ids in tokens.items()}
        plain["source_audio_lens"] = np.array(lengths, np.int32)
        padded = {f"{name}_tokens": (ids, self.scripts.rules.pad) for name, ids in tokens.items()}
        if stage.batch is None:
            padded["source_audio"] = (list(stage.slots.values()), 0)
        data: dict[str, Any] = runtime.carry(plain, padded)
        if stage.batch is not None:
            data["source_audio"] = torch.from_numpy(stage.batch)
        stats.count_padding(lengths)
        for row in rows:
            stats.tokens_lost += row.script.tokens_lost
            stats.turns_not_aligned += row.unaligned
        stats.augmented.update(name for row in rows for name in sorted(row.degraded))
        stats.augmented.update("interruption" for script in scripts if script.deleted)
        return {
            "sample_id": [row.talk.id for row in rows],
            **data,
            "source_texts": [script.source_text for script in scripts],
            "target_texts": [script.target_text for script in scripts],
            "task": [row.talk.task for row in rows],
        }


def _lengths(rows: list[np.ndarray]) -> np.ndarray:
    return np.array([len(row) for row in rows], np.int64)
