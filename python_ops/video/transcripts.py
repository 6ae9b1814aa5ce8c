"""A row's transcript as the tokens of its batch."""

from dataclasses import dataclass

from python_ops.errors import Misfit
from python_ops.text.characters import CharacterParser
from python_ops.text.tokenizers import Tokenizer
from python_ops.video.manifest import Row, TextSpan


@dataclass(frozen=True)
class TranscriptEncoder:
    """With no `encoder`, a row that has text and no ready ids is an error, unless it is `raw`."""

    encoder: Tokenizer | CharacterParser | None
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    pad: int = 0
    room: int | None = None
    """The most ids to keep between `start` and `end`."""
    raw: bool = False
    """Whether text stays text, so that only a row with `token_labels` has ids."""

    def encode(self, row: Row, transcript: str | list[TextSpan]) -> tuple[list[int] | None, int]:
        """The ids, and how many characters had no label."""
        ids, unknown = row.token_labels, 0
        if ids is None:
            if self.raw:
                return None, 0
            ids, unknown = self._ids(row, transcript)
        return [*self.start, *ids[: self.room], *self.end], unknown

    def _ids(self, row: Row, transcript: str | list[TextSpan]) -> tuple[list[int], int]:
        spans = [TextSpan(transcript)] if isinstance(transcript, str) else transcript
        if not any(span.text for span in spans):
            return [], 0
        if self.encoder is None:
            raise Misfit("has text, but the loader was given neither a tokenizer nor labels")
        if isinstance(self.encoder, Tokenizer) and self.encoder.by_language:
            encode = self.encoder.encode
            return [id_ for span in spans for id_ in encode(span.text, span.lang or row.lang)], 0
        text = " ".join(span.text for span in spans)
        if isinstance(self.encoder, Tokenizer):
            return self.encoder.encode(text), 0
        return self.encoder.encode(text)
