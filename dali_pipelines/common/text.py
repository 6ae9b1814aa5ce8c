"""The options for transcripts, checked."""

from typing import Any

import numpy as np

from python_ops import arguments
from python_ops.text.characters import CharacterParser
from python_ops.text.templates import Ends, has_template, special_ids, template_ends
from python_ops.text.tokenizers import Tokenizer, adapt, loaded
from python_ops.text.transcripts import TranscriptEncoder

CHARACTER_DEFAULTS: dict[str, Any] = {
    "parser": "en",
    "normalize": True,
    "unk_index": -1,
    "blank_index": -1,
    "bos_id": None,
    "eos_id": None,
    "pad_id": None,
}


def text_encoder(
    tokenizer: Any,
    labels: Any,
    start_end: bool | str,
    max_tokens: int | None,
    as_dict: bool,
    characters: dict[str, Any],
) -> TranscriptEncoder:
    if not isinstance(start_end, bool | np.bool_) and start_end != "tokenizer":
        arguments.refuse("use_start_end_token", start_end, "True or False, or 'tokenizer'")
    pad = characters.pop("pad_id")
    if pad is not None and abs(arguments.integer("pad_id", pad, None)) >= 2**63:
        arguments.refuse("pad_id", pad, "an integer that fits into 64 bits")
    encoder: Tokenizer | CharacterParser | None
    if tokenizer is None:
        start, end = (_given_id(name, characters.pop(name)) for name in ("bos_id", "eos_id"))
        encoder = None if labels is None else CharacterParser(labels, **characters)
    else:
        if labels is not None:
            arguments.refuse("labels", labels, "None when a tokenizer is given")
        for name, value in characters.items():
            if value != CHARACTER_DEFAULTS[name]:
                arguments.refuse(name, value, "left out when a tokenizer is given")
        tokenizer = loaded(tokenizer)
        encoder = adapt(tokenizer)
        start, end = _ends(tokenizer, encoder, start_end)
        if pad is None:
            pad = encoder.pad
    room = None
    if max_tokens is not None:
        room = arguments.integer("max_tokens", max_tokens, 1) - len(start + end)
        if room < 0:
            allowed = f"at least {len(start + end)}, the number of start and end tokens"
            arguments.refuse("max_tokens", max_tokens, allowed)
    return TranscriptEncoder(
        encoder, start, end, int(pad or 0), room, raw=as_dict and encoder is None
    )


def _given_id(name: str, value: Any) -> tuple[int, ...]:
    return () if value is None else (arguments.integer(name, value),)


def _ends(tokenizer: Any, adapted: Tokenizer, start_end: bool | str) -> Ends:
    if not start_end:
        return (), ()
    start, end = _given_id("bos_id", adapted.bos), _given_id("eos_id", adapted.eos)
    if not has_template(tokenizer):
        return start, end
    # BOS and EOS are enough for GPT-2 or Llama, but not for BERT's CLS or Whisper's task tokens.
    if start_end == "tokenizer" or not set(special_ids(tokenizer)) <= {*start, *end}:
        return template_ends(tokenizer, start_end)
    return start, end
