"""Lhotse's cuts as utterances: conversations in which it does not matter who speaks."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from python_ops.cuts.conversation.structs import Conversation, Roles, Turn
from python_ops.cuts.index.records import RecordMaker
from python_ops.cuts.lhotse.cuts import (
    ParsedCut,
    checking_fields,
    make_turn,
    parse_cut,
    supervisions,
)
from python_ops.cuts.lhotse.inputs import Item
from python_ops.cuts.lhotse.recordings import channels_of
from python_ops.cuts.lhotse.word_alignments import attach_alignments
from python_ops.errors import BadData

_SPEAKER = "user"
ONE_ROLE = Roles((_SPEAKER,), ())


@dataclass
class UtteranceMaker(RecordMaker):
    text_field: str = "text"
    channel: int | None = None
    """Of a cut with several, the one that is heard. The turns on the others are left out."""

    def _parsed(self, raw: dict[str, Any], item: Item, notes: dict[str, Any]) -> ParsedCut:
        cut = parse_cut(raw, item.file, item.shar, self.tags, self.with_audio)
        talk, said = cut.conversation, supervisions(raw)
        with checking_fields():
            if self.text_field == "text":
                attach_alignments(raw, talk.turns, every_turn=False)
            else:
                talk.turns = self._named_texts(cut, said)
            heard = set(channels_of(raw)[self.channel :][:1]) if self.channel is not None else set()
            pairs = [
                (turn, each)
                for turn, each in zip(talk.turns, said or [{}], strict=False)
                if not heard or "channel" not in each or heard & set(channels_of(each))
            ]
            first = pairs[0][1] if pairs else {}
            own = {"id": talk.id, "duration": talk.duration}
            cut.custom = first | (first.get("custom") or {}) | own | cut.custom
        talk.turns = [
            replace(turn, speaker=_SPEAKER, language=_language(cut.custom, each))
            for turn, each in sorted(pairs, key=lambda pair: pair[0].start)
        ]
        if any(turn.text for turn in talk.turns):
            notes["has_transcript"] = True
        return cut

    def _with_options(self, cut: ParsedCut, line: int) -> Conversation:
        return replace(super()._with_options(cut, line), task="")  # No task sets a cut apart.

    def _named_texts(self, cut: ParsedCut, said: list[dict[str, Any]]) -> list[Turn]:
        """From each supervision's custom field, or else from the cut's."""
        talk, name = cut.conversation, self.text_field
        if said and all(name in (each.get("custom") or {}) for each in said):
            texts = (make_turn(None, 0, 0, each["custom"][name]).text for each in said)
            return [replace(turn, text=text) for turn, text in zip(talk.turns, texts, strict=True)]
        if name not in cut.custom:
            raise BadData(f"has no custom field {name!r}, which text_field names")
        return [make_turn(None, 0, talk.duration, cut.custom[name])]


def _language(custom: dict[str, Any], supervision: dict[str, Any]) -> str | None:
    language = custom.get("lang") or supervision.get("language")
    return None if language is None else str(language)
