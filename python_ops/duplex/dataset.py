"""The duplex data set: loading a conversation or a text as a sample, and the bytes it will read."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from python_ops.augment.degradation import Degradation
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.structs import Audio, Conversation, Roles, TextExample
from python_ops.cuts.index.catalog import CutRows
from python_ops.cuts.lhotse.recordings import is_command
from python_ops.cuts.windows.edges import Windowing
from python_ops.cuts.windows.excerpts import LeftOut, without_overhang
from python_ops.cuts.windows.split import cut_out
from python_ops.duplex.tokens.tokenizing import Interruption, TokenRules, interrupt_audio, tokenize
from python_ops.duplex.untranscribed import find_untranscribed
from python_ops.errors import DataError, blame
from python_ops.media.audio.wav import wav_header
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import ByteRange, Read, Reads
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields
from python_ops.storage.extents import Extent
from python_ops.storage.tars import FileRef

_CLEAN_TASKS = ("asr", "s2s_duplex_overlap_as_s2s_duplex")
CHANNELS = ("source", "target", "prompt")

_WHOLE_FILE_SHARE = 0.85  # A cut with this share of its file has all of it read ahead.
_HEAD_BYTES = 4096


@dataclass(eq=False)
class DuplexDataset(Dataset):
    catalog: Catalog[CutRows]
    rules: TokenRules
    reader: AudioReader
    degradation: Degradation
    degrades_every_task: bool
    fields: Sequence[str]
    target_rate: int | None
    windowing: Windowing | None
    train: bool
    may_widen: bool
    """Whether a sample may be longer than its cut, as no option limits the durations."""

    def __post_init__(self) -> None:
        sides = ("source", "target") if self.target_rate else ("source",)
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
        try:
            talk, window = rows.record(index)
        except DataError as error:
            return error.path, error.location
        if isinstance(talk, TextExample):
            return talk.file, f"line {talk.line}"
        name = f"cut {talk.id}-{window.number}" if window else f"cut {talk.id}"
        return talk.audio.tracks[0].path if talk.audio.tracks else talk.file, name

    def reads(self) -> "DuplexReads":
        rows = self.catalog, self.windowing, self.rules.roles
        return DuplexReads(self.reader.storage, *rows, self.train, bool(self.target_rate))

    def load(self, draw: Draw, prepared: dict[int, str | None] | None, empty: Empty) -> Sample:
        """`prepared` has the texts that forced alignment has marked, by turn number."""
        start, (talk, left_out), aligned = time.perf_counter(), self.record(draw), prepared or {}
        if isinstance(talk, TextExample):
            return Sample(draw, {"text_tokens": self.rules.text_tokens(talk)}, part="text")
        length = self.reader.length(talk, self.rules.grid.rate)
        with blame(talk.file, f"cut {talk.id}"):
            added = pick_fields(self.fields, talk.custom)
            tokenized = tokenize(self.rules, talk, aligned, draw.rng)
        seconds = {"read": time.perf_counter() - start}
        sides = self._audio(talk, length, tokenized.interruption, empty)
        audio, augmented = sides["source_audio"], ["interruption"] if tokenized.interruption else []
        if len(audio) and (self.degrades_every_task or talk.task not in _CLEAN_TASKS):
            rate = self.rules.grid.rate
            augmented += self.degradation.apply(audio, rate, draw.rng, f"cut {talk.id}")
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
            if audio:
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
    with_target: bool

    def of(self, draw: Draw) -> Iterator[Read]:
        rows, index = self.catalog.locate(draw.row)
        whole, window = rows.record(index)
        if not isinstance(whole, Conversation):
            return
        talk = whole
        if window and self.windowing:
            lap = draw.lap if self.train else None
            talk, _ = cut_out(whole, window, self.windowing, self.roles, lap)
        for audio in filter(None, (talk.audio, talk.target if self.with_target else None)):
            stored = audio.declared_seconds or whole.audio.offset + whole.audio.seconds
            is_whole = audio.seconds >= _WHOLE_FILE_SHARE * stored
            for track in audio.tracks:
                if track.data is None:
                    ref = FileRef(track.path, track.member)
                    yield Read(ref, math.inf if is_whole else 0, partial(_wav_ranges, audio))
            yield from (Read(FileRef(path), 0) for path in _files_of(audio.cut or {}))


def _wav_ranges(audio: Audio, extent: Extent) -> Iterator[ByteRange]:
    """The bytes to fetch. Only WAV maps times to bytes; in other formats the worker seeks."""
    yield 0, _HEAD_BYTES
    if wav := wav_header(extent, extent.read(0, min(extent.size, _HEAD_BYTES))):
        start, size = (int(s * wav.rate) * wav.block for s in (audio.offset, audio.seconds))
        yield wav.start + start - _HEAD_BYTES, wav.start + start + size + _HEAD_BYTES


def _files_of(cut: dict[str, Any]) -> Iterator[str]:
    """The audio files of a cut that Lhotse mixes or transforms."""
    for track in cut.get("tracks", ()):
        yield from _files_of(track["cut"])
    for source in (cut.get("recording") or {}).get("sources", ()):
        if source["type"] in ("file", "url") and not is_command(source["type"], source["source"]):
            yield str(source["source"])
