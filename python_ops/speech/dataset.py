"""An utterance as a sample, from a row or a cut: its audio, its tokens and its arrays."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from python_ops.augment.degradation import Degradation
from python_ops.cuts.arrays import ArrayReader
from python_ops.cuts.audio import AudioReader
from python_ops.cuts.conversation.marks import strip_marks
from python_ops.cuts.conversation.structs import Conversation
from python_ops.cuts.index.catalog import CutRows
from python_ops.cuts.reads import cut_reads
from python_ops.cuts.windows.excerpts import LeftOut, without_overhang
from python_ops.errors import BadData, DataError, Misfit, Mismatch, blame
from python_ops.media.audio.files import read_audio
from python_ops.media.audio.mono import check_length, one_channel, render
from python_ops.media.audio.ranges import audio_ranges
from python_ops.media.audio.timing import AudioRequest, check_size, sample_count
from python_ops.plan.catalog import Catalog
from python_ops.plan.steps import Draw
from python_ops.read_ahead.reads import Read, Reads
from python_ops.rows.catalog import Entry, MediaRows
from python_ops.rows.manifest import TextSpan
from python_ops.samples.sample import Array, Dataset, Empty, Sample, pick_fields
from python_ops.samples.values import checked_array
from python_ops.speech.cuts import ONE_ROLE
from python_ops.text.transcripts import TranscriptEncoder, as_text

FIELDS = ("audio", "tokens", "sample_id", "text")
_TOKENS = Array("int64", 1)
_MARK_SECONDS = 0.08  # what NeMo's time marks count
_BYTES_A_SECOND = 400_000
"""A file that is larger than this for its row's seconds is taken to be longer than the row."""

SpeechRows = MediaRows | CutRows


class Lengths(NamedTuple):
    """The fewest and the most samples that features can be made of."""

    least: int = 0
    most: float = math.inf


class Utterance(NamedTuple):
    """What `check` and `preview` tell of a sample."""

    seconds: float
    file_rate: int | None = None


@dataclass(eq=False, kw_only=True)
class SpeechDataset(Dataset):
    catalog: Catalog[SpeechRows]
    text: TranscriptEncoder
    reader: AudioReader
    array_reader: ArrayReader
    with_audio: bool
    rate: int
    speeds: Sequence[float]
    degradation: Degradation
    lengths: Lengths
    fields: Sequence[str]
    may_widen: bool
    """Whether a sample may be longer than its cut, as no option limits the durations."""
    takes_fields: bool
    """Whether batches are dicts, which have room for the user's fields."""

    def __post_init__(self) -> None:
        self.storage = self.reader.storage
        arrays = {"audio": Array("float32", 1)} if self.with_audio else {}
        self.arrays = arrays | ({} if self.text.raw else {"tokens": _TOKENS})
        features = ["features", "feature_lens"] * bool(self.lengths.least)
        self.reserved = [*self.arrays, *features, "audio_lens", "token_lens", "sample_id", "text"]

    def origin(self, row: int) -> tuple[str, str]:
        part, index = self.catalog.locate(row)
        return part.origin(index)

    def reads(self) -> "SpeechReads":
        return SpeechReads(self.storage, self.catalog, self.with_audio)

    def load(self, draw: Draw, given: None, empty: Empty) -> Sample:
        part, index = self.catalog.locate(draw.row)
        sample = Sample(draw, {})
        try:
            if isinstance(part, MediaRows):
                self._load_row(sample, part, index, empty)
            else:
                self._load_cut(sample, part, index, empty)
        except Misfit as why:
            raise Mismatch(*part.origin(index), str(why)) from None
        return sample

    def complete(self, sample: Sample) -> None:
        fields = sample.fields
        if not self.takes_fields and (added := fields.keys() - FIELDS):
            raise ValueError(f"map added {sorted(added)}, which needs return_dict=True")
        if self.text.raw and "tokens" in fields:
            fields["tokens"] = checked_array("tokens", fields["tokens"], _TOKENS)
        if self.lengths.least:
            if (count := len(fields["audio"])) < self.lengths.least:
                raise BadData(f"has {count} samples, but features need {self.lengths.least}")
            if count > self.lengths.most:
                raise too_long(*self.origin(sample.draw.row), count / self.rate, self)

    def described(self, row: int) -> dict[str, Any]:
        """A row's fields; or a cut's id, duration, text and plain `fields`."""
        part, index = self.catalog.locate(row)
        if isinstance(part, MediaRows):
            return part.fields(index)
        talk = self._cut(part, index)[0]
        return {
            "id": talk.id,
            "duration": talk.duration,
            "text": as_text(_said(talk)),
        } | talk.custom

    def _load_row(self, sample: Sample, part: MediaRows, index: int, empty: Empty) -> None:
        start, entry = time.perf_counter(), part.entry(index)
        said = entry.transcript(self.storage)
        self._add_text(sample, said, entry.row.lang, entry.row.token_labels)
        if self.fields:
            sample.fields |= pick_fields(self.fields, part.described(index))
        sample.notes, sample.seconds["read"] = (
            Utterance(entry.row.duration or 0),
            time.perf_counter() - start,
        )
        if self.with_audio:
            samples, own_rate = self._decode(entry)
            sample.notes = Utterance(seconds := len(samples) / own_rate, own_rate)
            rate = self._rate_for_speed(seconds, sample)
            check_size(count := sample_count(seconds, rate), self.reader.max_bytes)
            render(samples, own_rate, audio := empty((count,), np.float32), rate)
            self._add_audio(sample, audio, entry.location)

    def _load_cut(self, sample: Sample, part: CutRows, index: int, empty: Empty) -> None:
        start, (talk, left_out) = time.perf_counter(), self._cut(part, index)
        self._add_text(sample, _said(talk))
        with blame(talk.file, f"cut {talk.id}"):
            sample.fields |= pick_fields(self.fields, talk.custom | talk.arrays)
        sample.notes, sample.counts["left_out"] = Utterance(talk.duration), left_out
        sample.seconds["read"] = time.perf_counter() - start
        sample.fields |= self.array_reader.read(talk)
        if self.with_audio:
            rate = self._rate_for_speed(talk.duration, sample)
            audio = self.reader.read(talk, self.reader.length(talk, rate), rate, empty)
            self._add_audio(sample, audio, f"cut {talk.id}")

    def _cut(self, part: CutRows, index: int) -> tuple[Conversation, list[LeftOut]]:
        talk, _ = part.record(index)
        if not isinstance(talk, Conversation):
            raise DataError(*part.origin(index), "is a text, and no cut")
        return without_overhang(talk, ONE_ROLE, _MARK_SECONDS, self.may_widen)

    def _add_text(
        self,
        sample: Sample,
        said: str | list[TextSpan],
        lang: str | None = None,
        ready: list[int] | None = None,
    ) -> None:
        tokens, sample.counts["unknown_characters"] = self.text.encode(said, lang, ready)
        if tokens is not None:
            sample.fields["tokens"] = np.array(tokens, np.int64)
        sample.fields |= {"sample_id": np.int32(sample.draw.row), "text": as_text(said)}

    def _add_audio(self, sample: Sample, audio: np.ndarray, name: str) -> None:
        if not len(audio):
            raise BadData(f"is shorter than one sample at {self.rate} Hz")
        stages = self.degradation.apply(audio, self.rate, sample.draw.rng, name)
        sample.counts["augmented"] = [*sample.counts.get("augmented", ()), *stages]
        sample.fields = {"audio": audio, **sample.fields}

    def _decode(self, entry: Entry) -> tuple[np.ndarray, int]:
        """(time, channels) samples. As in NeMo, a file that ends a little early is not padded."""
        reader, offset = self.reader, entry.row.offset or 0.0
        request = AudioRequest(offset, entry.duration, reader.max_bytes)
        identity = partial(entry.media.identity, self.storage)
        with entry.media.open(self.storage) as extent:
            samples, rate, _ = read_audio(extent, request, reader.compressed, identity)
        if entry.row.duration:
            check_length(len(samples), rate, sample_count(entry.row.duration, rate), rate)
        if not len(samples):
            raise BadData(f"holds no samples from {offset:g} s on")
        return one_channel(samples, reader.channel), rate

    def _rate_for_speed(self, seconds: float, sample: Sample) -> int:
        """Audio that is read at a higher rate and played at ours is slower, and lower in pitch."""
        if not self.speeds:
            return self.rate
        fitting = [s for s in self.speeds if seconds * self.rate / s <= self.lengths.most]
        speed = sample.draw.rng.pick("speed", fitting or [1.0])
        sample.counts["augmented"] = ["speed"] * (speed != 1)
        return max(1, math.floor(self.rate / speed))


def too_long(path: str, location: str, seconds: float, dataset: SpeechDataset) -> Mismatch:
    most = dataset.lengths.most / dataset.rate
    cause = f"lasts {seconds:g} s, but the features hold {most:g} s, and its text would not fit"
    return Mismatch(path, location, f"{cause} them: give max_duration={most:g}")


def _said(talk: Conversation) -> list[TextSpan]:
    spans = (TextSpan(strip_marks(turn.text), turn.language) for turn in talk.turns)
    return [span for span in spans if span.text]


@dataclass(eq=False)
class SpeechReads(Reads):
    catalog: Catalog[SpeechRows]
    with_audio: bool

    def of(self, draw: Draw) -> Iterator[Read]:
        part, index = self.catalog.locate(draw.row)
        if isinstance(part, CutRows):
            if isinstance(talk := part.record(index)[0], Conversation):
                yield from cut_reads(talk, talk, [talk.audio] * self.with_audio)
            return
        entry = part.entry(index)
        if self.with_audio:
            offset, seconds = entry.row.offset or 0, entry.duration
            whole_up_to = 0 if offset else (seconds or math.inf) * _BYTES_A_SECOND
            ranges = partial(audio_ranges, offset, seconds) if seconds else None
            yield Read(entry.media, whole_up_to, ranges)
        if entry.text_file:
            yield Read(entry.text_file)
