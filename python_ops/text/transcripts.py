"""A row's transcript as the tokens of its batch."""

from dataclasses import dataclass

from python_ops.errors import Misfit
from python_ops.rows.manifest import TextSpan
from python_ops.text.characters import CharacterParser
from python_ops.text.tokenizers import Tokenizer


def as_text(transcript: str | list[TextSpan]) -> str:
    return transcript if isinstance(transcript, str) else " ".join(s.text for s in transcript)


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

    def encode(
        self,
        transcript: str | list[TextSpan],
        lang: str | None = None,
        ready: list[int] | None = None,
    ) -> tuple[list[int] | None, int]:
        """The ids, and how many characters had no label. `ready` ids stand in for the text's."""
        ids, unknown = ready, 0
        if ids is None:
            if self.raw:
                return None, 0
            ids, unknown = self._ids(transcript, lang)
        return [*self.start, *ids[: self.room], *self.end], unknown

    def _ids(self, transcript: str | list[TextSpan], lang: str | None) -> tuple[list[int], int]:
        spans = [TextSpan(transcript)] if isinstance(transcript, str) else transcript
        if not any(span.text for span in spans):
            return [], 0
        if self.encoder is None:
            raise Misfit("has text, but the loader was given neither a tokenizer nor labels")
        if isinstance(self.encoder, Tokenizer) and self.encoder.by_language:
            encode = self.encoder.encode
            return [id_ for span in spans for id_ in encode(span.text, span.lang or lang)], 0
        text = as_text(transcript)
        if isinstance(self.encoder, Tokenizer):
            return self.encoder.encode(text), 0
        return self.encoder.encode(text)
