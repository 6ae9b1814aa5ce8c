"""The duplex data set: loading a conversation or a text as a sample, and the bytes it will read."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.augment.degradation import Degradation
from python_ops.cuts.arrays import ArrayReader
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import Conversation, Roles, TextExample
from python_ops.cuts.index.catalog import CutRows
from python_ops.cuts.reads import cut_reads
from python_ops.cuts.windows.edges import Windowing
from python_ops.cuts.windows.excerpts import LeftOut, without_overhang
from python_ops.cuts.windows.split import cut_out
from python_ops.duplex.tokens.tokenizing import Interruption, TokenRules, interrupt_audio, tokenize
from python_ops.duplex.untranscribed import find_untranscribed
from python_ops.errors import DataError, blame
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import Read, Reads
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields

_CLEAN_TASKS = ("asr", "s2s_duplex_overlap_as_s2s_duplex")
CHANNELS = ("source", "target", "prompt")


@dataclass(eq=False)
class DuplexDataset(Dataset):
    catalog: Catalog[CutRows]
    rules: TokenRules
    reader: AudioReader
    array_reader: ArrayReader
    with_audio: bool
    degradation: Degradation
    degrades_every_task: bool
    fields: Sequence[str]
    target_rate: int | None
    windowing: Windowing | None
    train: bool
    may_widen: bool
    """Whether a sample may be longer than its cut, as no option limits the durations."""

    def __post_init__(self) -> None:
        sides = self._sides = ("source", "target")[: self.with_audio + bool(self.target_rate)]
        self.arrays = {f"{side}_audio": Array("float32", 1) for side in sides}
        self.arrays |= {f"{name}_tokens": Array("int64", 1) for name in CHANNELS}
        self.reserved = (
            *self.arrays, *(f"{name}_token_lens" for name in (*CHANNELS, "text")),
            *(f"{side}_audio_lens" for side in sides), *["window_start"] * bool(self.windowing),
            "sample_id", "source_texts", "target_texts", "task", "text_tokens",
        )  # fmt: skip

    def record(self, draw: Draw) -> tuple[Conversation | TextExample, list[LeftOut]]:
        """The conversation, window or text of a draw, and the phrases lost at its edges."""
        rows, index = self.catalog.locate(draw.row)
        (talk, window), rules = rows.record(index), self.rules
        if isinstance(talk, TextExample):
            return talk, []
        if window and self.windowing:
            lap = draw.lap if self.train else None
            return cut_out(talk, window, self.windowing, rules.roles, lap)
        return without_overhang(talk, rules.roles, rules.mark_seconds, self.may_widen)

    def origin(self, row: int) -> tuple[str, str]:
        rows, index = self.catalog.locate(row)
        return rows.origin(index)

    def reads(self) -> "DuplexReads":
        rows = self.catalog, self.windowing, self.rules.roles
        return DuplexReads(self.reader.storage, *rows, self.train, len(self._sides))

    def load(self, draw: Draw, prepared: dict[int, str | None] | None, empty: Empty) -> Sample:
        """`prepared` has the texts that forced alignment has marked, by turn number."""
        start, (talk, left_out), aligned = time.perf_counter(), self.record(draw), prepared or {}
        if isinstance(talk, TextExample):
            return Sample(draw, {"text_tokens": self.rules.text_tokens(talk)}, part="text")
        grid = self.rules.grid
        length = self.reader.length(talk, grid.rate)
        with blame(talk.file, f"cut {talk.id}"):
            added = pick_fields(self.fields, talk.custom | talk.arrays)
            tokenized = tokenize(self.rules, talk, aligned, draw.rng)
        seconds = {"read": time.perf_counter() - start}
        interruption = tokenized.interruption
        gaps = interruption.gaps(grid.hop / grid.rate) if interruption else ()
        added |= self.array_reader.read(talk, *gaps)
        sides = self._audio(talk, length, interruption, empty) if self.with_audio else {}
        audio, augmented = sides.get("source_audio", ()), ["interruption"] if interruption else []
        if len(audio) and (self.degrades_every_task or talk.task not in _CLEAN_TASKS):
            augmented += self.degradation.apply(
                sides["source_audio"], grid.rate, draw.rng, f"cut {talk.id}"
            )
        fields: dict[str, object] = {
            "sample_id": talk.id,
            **sides,
            "source_tokens": tokenized.source_tokens,
            "target_tokens": tokenized.target_tokens,
            "prompt_tokens": tokenized.prompt,
            "source_texts": tokenized.source_text,
            "target_texts": tokenized.target_text,
            "task": talk.task,
        }
        if self.windowing:
            fields["window_start"] = talk.window_start
        counts: dict[str, Any] = {
            "tokens_lost": tokenized.tokens_lost,
            "turns_not_aligned": list(aligned.values()).count(None),
            "turns_untimed": tokenized.turns_untimed,
            "augmented": augmented,
            "left_out": left_out,
        }
        notes = self._with_untranscribed(talk) if self.thorough else None
        return Sample(draw, added | fields, counts=counts, notes=notes, seconds=seconds)

    def _with_untranscribed(self, talk: Conversation) -> Conversation:
        """For `check`. It reads the audio again, as the sample's own may be augmented."""
        rate, decoded = self.rules.grid.rate, dict[tuple, Any]()
        length, sides = self.reader.length(talk, rate), {}
        for role, audio in ("user", talk.audio), ("agent", talk.target):
            if audio and self.with_audio:
                with suppress(DataError):  # The sample has loaded, so it does not need this side.
                    side = replace(talk, audio=audio)
                    sides[role] = self.reader.read(side, length, rate, decoded=decoded)
        return replace(talk, untranscribed=find_untranscribed(talk, self.rules.roles, sides, rate))

    def _audio(
        self, talk: Conversation, length: int, interruption: Interruption | None, empty: Empty
    ) -> dict[str, np.ndarray]:
        grid, audio = self.rules.grid, {}
        sides = [("source_audio", talk, length, grid.rate)]
        if talk.target and (rate := self.target_rate):
            agent = replace(talk, audio=talk.target)
            sides.append(("target_audio", agent, self.reader.length(agent, rate), rate))
        decoded: dict = {}
        for key, side, length, rate in sides:
            audio[key] = self.reader.read(
                side, length, rate, np.empty if interruption else empty, decoded
            )
            if interruption:
                hop = grid.hop * rate / grid.rate
                audio[key] = interrupt_audio(audio[key], interruption, hop, side is not talk, empty)
        return audio


@dataclass(eq=False)
class DuplexReads(Reads):
    catalog: Catalog[CutRows]
    windowing: Windowing | None
    roles: Roles
    train: bool
    sides: int
    """How many audios are read: none, the user's, or the agent's too."""

    def of(self, draw: Draw) -> Iterator[Read]:
        rows, index = self.catalog.locate(draw.row)
        whole, window = rows.record(index)
        if not isinstance(whole, Conversation):
            return
        talk = whole
        if window and self.windowing:
            lap = draw.lap if self.train else None
            talk, _ = cut_out(whole, window, self.windowing, self.roles, lap)
        yield from cut_reads(whole, talk, (talk.audio, talk.target)[: self.sides])
