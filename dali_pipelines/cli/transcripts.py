"""What `check` says about texts that load without an error and would still teach nothing."""

from collections import Counter
from typing import Any

from python_ops.duplex.dataset import DuplexDataset
from python_ops.duplex.marks import strip_marks
from python_ops.samples.sample import Dataset, Sample
from python_ops.text.tokenizers import Tokenizer
from python_ops.video.dataset import VideoDataset
from python_ops.video.records import KNOWN_FIELDS

_KNOWN_FIELDS = {*KNOWN_FIELDS, "source_filename"}


class Transcripts:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._texts = self._empty = self._ready = self._tokens = self._unknown = 0
        self._other_fields: Counter[str] = Counter()
        """Fields with text in them, in the rows that have no transcript."""

    def add(self, sample: Sample) -> None:
        if isinstance(self._dataset, VideoDataset):
            self._add_row(self._dataset, sample)
        elif isinstance(self._dataset, DuplexDataset) and not sample.part:
            rules = self._dataset.rules
            text = strip_marks("{source_texts} {target_texts}".format(**sample.fields))
            ids = rules.encode(text)
            self._add_text(text, len(ids), sum(token == rules.unk for token in ids))

    def result(self) -> dict[str, Any]:
        if not self._texts:
            return {}
        facts = {"empty_transcripts": self._empty, "unknown_tokens": self._unknown}
        if isinstance(self._dataset, VideoDataset):
            facts["rows_with_token_labels"] = self._ready
        return facts

    def warnings(self) -> list[str]:
        found = []
        if 2 * self._empty > self._texts:
            if isinstance(self._dataset, VideoDataset):
                others = ", ".join(repr(name) for name, _ in self._other_fields.most_common(5))
                hint = f"They are read from the field {self._dataset.catalog.parts[0].text_field!r}"
                if others:
                    hint += f"; these rows have {others}, which text_field can name"
            else:
                hint = "They are the texts of the turns whose speakers are among the roles"
            found.append(f"{self._empty} of {self._texts} transcripts are empty. {hint}.")
        if 2 * self._unknown > self._tokens:
            found.append(
                f"{self._unknown / self._tokens:.0%} of the tokens are unknown. Do the texts have "
                "the letter case and the alphabet of the tokenizer or the labels?"
            )
        return found

    def _add_row(self, dataset: VideoDataset, sample: Sample) -> None:
        part, index = dataset.catalog.locate(sample.draw.row)
        labels, encoder = part.entry(index).row.token_labels, dataset.text.encoder
        if labels is not None:
            self._ready, self._texts = self._ready + 1, self._texts + 1
            self._empty += not labels
            return
        text, ids = sample.fields["text"], sample.fields.get("tokens", ())
        ids = ids[len(dataset.text.start) : len(ids) - len(dataset.text.end)]
        if isinstance(encoder, Tokenizer):
            self._add_text(text, len(ids), int((ids == encoder.unk).sum()))
        else:
            unknown: Any = sample.counts["unknown_characters"]
            self._add_text(
                text, len(ids) + unknown * bool(encoder and encoder.drops_unknown), unknown
            )
        if not text.strip():
            fields = part.fields(index).items()
            named = (name for name, value in fields if value and isinstance(value, str))
            self._other_fields.update(name for name in named if name not in _KNOWN_FIELDS)

    def _add_text(self, text: str, tokens: int, unknown: int) -> None:
        words = len(text.split())
        self._texts, self._empty = self._texts + 1, self._empty + (not words)
        self._unknown += unknown
        # The space before an unknown word is a known token, which would hide half of the harm.
        self._tokens += max(unknown, tokens - min(words, unknown))
