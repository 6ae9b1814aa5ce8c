"""What `check` adds up over the samples that load: their media, and their transcripts."""

import heapq
import re
from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from dali_pipelines.duplex.kind import DuplexStats
from dali_pipelines.speech.kind import SpeechStats
from python_ops.cuts.conversation.marks import strip_marks
from python_ops.cuts.conversation.structs import Conversation
from python_ops.cuts.windows.excerpts import LeftOut
from python_ops.duplex.dataset import DuplexDataset
from python_ops.errors import redact
from python_ops.rows.catalog import MediaRows
from python_ops.samples.sample import Dataset, Sample
from python_ops.speech import schema as speech
from python_ops.speech.dataset import SpeechDataset, Utterance
from python_ops.text.tokenizers import Tokenizer
from python_ops.video.dataset import VideoDataset
from python_ops.video.decoders.route import Video
from python_ops.video.schema import SCHEMA

TEXT_FACTS = {
    "most_tokens", "unknown_characters", "rows_with_more_tokens_than_frames", "empty_transcripts",
    "unknown_tokens", "rows_with_token_labels",
}  # fmt: skip
_NO_TRANSCRIPTS = {
    *SCHEMA.known,
    *SCHEMA.aliases,
    *speech.SCHEMA.aliases,
    "source_filename",
    "label",
    "class",
    "category",
}
_TEXT_FIELDS = {"text", "text_filepath", "normalized_text", "token_labels"}
_WORDS = re.compile(r"[^\W\d]{2}\W*\s+[^\W\d]|[\u3040-\u9fff]{2}")
"""Two words in a row, which no id or number has. Chinese and Japanese put no space between them."""
_STRETCHES_SHOWN = 5


class Summary:
    def __init__(self, dataset: Dataset) -> None:
        self._catalog = dataset.catalog
        self._seconds = array("d")
        self._kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self._totals: Counter[str] = Counter()
        self._refused: dict[str, dict[str, None]] = defaultdict(dict)
        self._longest_text = (0, "")

    def add(self, sample: Sample) -> None:
        notes = sample.notes
        if isinstance(notes, Video):
            self._add_video(sample, notes)
        elif isinstance(notes, Utterance):
            self._seconds.append(notes.seconds)
            self._totals["unknown_characters"] += sample.counts.get("unknown_characters", 0)
            if notes.file_rate:
                self._kinds["sample_rates"][str(notes.file_rate)] += 1
        elif isinstance(notes, Conversation):
            lost = sample.counts.get("tokens_lost", 0)
            self._seconds.append(notes.duration)
            self._kinds["tasks"][notes.task] += 1
            self._kinds["speakers"].update(str(turn.speaker) for turn in notes.turns)
            self._totals["tokens_that_do_not_fit"] += lost
            self._totals["cuts_that_lose_tokens"] += lost > 0
        elif sample.part:
            self._totals["text_examples"] += 1
        elif notes:
            sweeps, fps = notes  # of a LiDAR clip
            self._seconds.append(sweeps / fps)
            self._kinds["sweeps"][str(sweeps)] += 1

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"hours": sum(self._seconds) / 3600}
        if self._seconds:
            spread = np.percentile(self._seconds, [0, 50, 95, 100]).tolist()
            result["seconds"] = dict(
                zip(("shortest", "median", "p95", "longest"), spread, strict=True)
            )
        result |= {name: dict(counts.most_common(20)) for name, counts in self._kinds.items()}
        if "codecs" in result:
            result["most_tokens"] = dict(zip(("count", "text"), self._longest_text, strict=True))
            result["nvdec_would_refuse"] = {
                why: list(files) for why, files in self._refused.items()
            }
        return result | self._totals

    def _add_video(self, sample: Sample, video: Video) -> None:
        tokens, text = len(sample.fields.get("tokens", ())), sample.fields["text"]
        unknown = sample.counts.get("unknown_characters", 0)
        self._seconds.append(video.seconds)
        self._kinds["codecs"][video.codec] += 1
        self._kinds["sizes"]["{}x{}".format(*video.size)] += 1
        self._kinds["frame_rates"][f"{round(video.rate, 2):g}"] += 1
        self._totals["unknown_characters"] += unknown
        self._totals["rows_with_more_tokens_than_frames"] += tokens > video.frames
        if tokens > self._longest_text[0]:
            self._longest_text = tokens, text[:200]
        if video.nvdec_obstacle:
            rows, index = self._catalog.locate(sample.draw.row)
            path, member = rows.entry(index).media
            name = redact(path) + (f" ({member.name})" if member else "")
            self._refused[video.nvdec_obstacle][name] = None


class Transcripts:
    """Finds texts that load without an error and would still teach a model nothing."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._texts = self._empty = self._ready = self._tokens = self._unknown = 0
        self._other_fields: Counter[str] = Counter()
        """Fields with text in them, in the rows that have no transcript."""
        self._hint = "They are the texts of the turns whose speakers are among the roles"
        self.has_text = not isinstance(dataset, VideoDataset)
        """Whether any row has a field for its transcript, or what looks like one elsewhere."""
        self._left_out: dict[LeftOut, None] = {}
        self._untranscribed: list[tuple[float, str]] = []
        """The length and a description of each stretch of speech that has no turn."""

    def add(self, sample: Sample) -> None:
        self._left_out |= dict.fromkeys(sample.counts.get("left_out", ()))
        if isinstance(self._dataset, VideoDataset | SpeechDataset):
            self._add_row(self._dataset, sample)
        elif isinstance(self._dataset, DuplexDataset) and not sample.part:
            rules = self._dataset.rules
            text = strip_marks("{source_texts} {target_texts}".format(**sample.fields))
            ids = rules.encode(text)
            self._add_text(text, len(ids), sum(token == rules.unk for token in ids))
            self._add_gaps(sample, sample.notes)

    def result(self) -> dict[str, Any]:
        if not self._texts:
            return {}
        facts: dict[str, Any] = {"empty_transcripts": self._empty, "unknown_tokens": self._unknown}
        if not isinstance(self._dataset, DuplexDataset):
            facts["rows_with_token_labels"] = self._ready
        if not isinstance(self._dataset, VideoDataset):
            facts["words_left_out"] = sum(turn.words for turn in self._left_out)
        if isinstance(self._dataset, DuplexDataset):
            facts["seconds_without_turn"] = round(sum(s for s, _ in self._untranscribed), 2)
        return facts

    def warnings(self) -> list[str]:
        found = []
        if self.has_text and 2 * self._empty > self._texts:
            others = ", ".join(repr(name) for name, _ in self._other_fields.most_common(5))
            hint = self._hint + f"; these rows have {others}, which text_field can name" * bool(
                others
            )
            found.append(f"{self._empty} of {self._texts} transcripts are empty. {hint}.")
        if 2 * self._unknown > self._tokens:
            found.append(
                f"{self._unknown / self._tokens:.0%} of the tokens are unknown. Do the texts have "
                "the letter case and the alphabet of the tokenizer or the labels?"
            )
        if self._left_out:
            stats = SpeechStats if isinstance(self._dataset, SpeechDataset) else DuplexStats
            found.append(
                f"{sum(turn.words for turn in self._left_out)} words are left out and silenced, "
                f"first those of {next(iter(self._left_out)).name}. {stats.advice}."
            )
        if self._untranscribed:
            longest = heapq.nlargest(_STRETCHES_SHOWN, self._untranscribed)
            found.append(
                f"{len(self._untranscribed)} long stretches sound like speech but have no turn, so "
                "a model would learn to ignore them. The longest: "
                + "; ".join(where for _, where in longest)
                + "."
            )
        return found

    def _add_gaps(self, sample: Sample, talk: Conversation) -> None:
        for role, start, end in talk.untranscribed:
            times = f"{talk.window_start + start:.1f} to {talk.window_start + end:.1f} s"
            self._untranscribed.append((end - start, f"cut {talk.id}, {role}'s audio, {times}"))

    def _add_row(self, dataset: VideoDataset | SpeechDataset, sample: Sample) -> None:
        rows, index = dataset.catalog.locate(sample.draw.row)
        labels = rows.entry(index).row.token_labels if isinstance(rows, MediaRows) else None
        encoder = dataset.text.encoder
        self.has_text |= labels is not None or bool(sample.fields["text"].strip())
        if labels is not None:
            self._ready, self._texts = self._ready + 1, self._texts + 1
            self._empty += not labels
            return
        text, ids = sample.fields["text"], sample.fields.get("tokens", ())
        ids = ids[len(dataset.text.start) : len(ids) - len(dataset.text.end)]
        if isinstance(encoder, Tokenizer):
            self._add_text(text, len(ids), int((ids == encoder.unk).sum()))
        else:
            unknown = sample.counts.get("unknown_characters", 0)
            self._add_text(
                text, len(ids) + unknown * bool(encoder and encoder.drops_unknown), unknown
            )
        if not isinstance(rows, MediaRows):
            self._hint = "They are the texts of the cuts' supervisions"
        elif not text.strip():
            self._hint = f"They are read from the field {rows.layout.text_field!r}"
            label = isinstance(dataset, VideoDataset) and dataset.labels and dataset.labels.field
            fields = rows.fields(index)
            others = {
                name: value
                for name, value in fields.items()
                if value and isinstance(value, str) and name not in (label, *_NO_TRANSCRIPTS)
                if value != fields.get(rows.layout.path_field)
            }
            self._other_fields.update(others.keys())
            self.has_text |= any(map(_WORDS.search, others.values()))
            self.has_text |= not fields.keys().isdisjoint(_TEXT_FIELDS)

    def _add_text(self, text: str, tokens: int, unknown: int) -> None:
        words = len(text.split())
        self._texts, self._empty = self._texts + 1, self._empty + (not words)
        self._unknown += unknown
        # The space before an unknown word is a known token, which would hide half of the harm.
        self._tokens += max(unknown, tokens - min(words, unknown))
