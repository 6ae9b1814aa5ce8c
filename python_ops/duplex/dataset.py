"""A conversation as a sample: the user's audio and both token channels. Or a text's tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from python_ops.audio.degradation import Degradation
from python_ops.duplex.audio import AudioReader
from python_ops.duplex.catalog import DuplexPart
from python_ops.duplex.conversation import Conversation, TextExample
from python_ops.duplex.script import Rules, write_script
from python_ops.errors import DataError, blame
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields

_CLEAN_TASKS = ("asr", "s2s_duplex_overlap_as_s2s_duplex")
CHANNELS = ("source", "target", "prompt")


@dataclass(eq=False)
class DuplexDataset(Dataset):
    catalog: Catalog[DuplexPart]
    rules: Rules
    reader: AudioReader
    degradation: Degradation
    degrades_every_task: bool
    fields: Sequence[str]

    arrays: ClassVar = {
        "source_audio": Array("float32", 1),
        **{f"{name}_tokens": Array("int64", 1) for name in CHANNELS},
    }
    reserved = (
        *arrays, *(f"{name}_token_lens" for name in (*CHANNELS, "text")), "source_audio_lens",
        "sample_id", "source_texts", "target_texts", "task", "text_tokens",
    )  # fmt: skip

    def record(self, row: int) -> Conversation | TextExample:
        part, index = self.catalog.locate(row)
        return part.record(index)

    def origin(self, row: int) -> tuple[str, str]:
        try:
            talk = self.record(row)
        except DataError as error:
            return error.path, error.location
        if isinstance(talk, TextExample):
            return talk.file, f"line {talk.line}"
        return talk.audio.tracks[0].path if talk.audio.tracks else talk.file, f"cut {talk.id}"

    def load(self, draw: Draw, given: dict[int, str | None] | None, empty: Empty) -> Sample:
        """`given` has the texts that forced alignment has marked, by the number of their turn."""
        start, talk, aligned = time.perf_counter(), self.record(draw.row), given or {}
        if isinstance(talk, TextExample):
            return Sample(draw, {"text_tokens": self.rules.text_tokens(talk)}, part="text")
        length = self.reader.length(talk, self.rules.grid.rate)
        with blame(talk.file, f"cut {talk.id}"):
            added = pick_fields(self.fields, talk.custom)
            script = write_script(self.rules, talk, aligned, draw.rng)
        seconds = {"read": time.perf_counter() - start}
        audio = self._audio(talk, length, script.deleted, empty)
        augmented = ["interruption"] if script.deleted else []
        if len(audio) and (self.degrades_every_task or talk.task not in _CLEAN_TASKS):
            rate = self.rules.grid.rate
            augmented += self.degradation.apply(audio, rate, draw.rng, f"cut {talk.id}")
        fields = {
            "sample_id": talk.id,
            "source_audio": audio,
            "source_tokens": script.source_tokens,
            "target_tokens": script.target_tokens,
            "prompt_tokens": script.prompt,
            "source_texts": script.source_text,
            "target_texts": script.target_text,
            "task": talk.task,
        }
        counts: dict[str, int | list[str]] = {
            "tokens_lost": script.tokens_lost,
            "turns_not_aligned": list(aligned.values()).count(None),
            "augmented": augmented,
        }
        notes = talk if self.thorough else None
        return Sample(draw, added | fields, counts=counts, notes=notes, seconds=seconds)

    def _audio(
        self, talk: Conversation, length: int, deleted: tuple[int, int] | None, empty: Empty
    ) -> np.ndarray:
        whole = self.reader.read(talk, length, self.rules.grid.rate, np.empty if deleted else empty)
        if not deleted:
            return whole
        start, stop = deleted
        out = empty((length - (stop - start),), np.float32)
        return np.concatenate([whole[:start], whole[stop:]], out=out)
