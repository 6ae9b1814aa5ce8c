"""The video loader's options for text, checked."""

from typing import Any

from python_ops import arguments
from python_ops.text.characters import CharacterParser
from python_ops.text.tokenizers import adapt
from python_ops.video.transcripts import TranscriptEncoder

CHARACTER_DEFAULTS: dict[str, Any] = {
    "parser": "en",
    "normalize": True,
    "unk_index": -1,
    "blank_index": -1,
    "bos_id": None,
    "eos_id": None,
    "pad_id": 0,
}


def text_encoder(
    tokenizer: Any,
    labels: Any,
    start_end: bool | str,
    max_tokens: int | None,
    as_dict: bool,
    characters: dict[str, Any],
) -> TranscriptEncoder:
    arguments.flag("use_start_end_token", start_end)
    if tokenizer is not None:
        if labels is not None:
            arguments.refuse("labels", labels, "None when a tokenizer is given")
        for name, default in CHARACTER_DEFAULTS.items():
            if characters[name] != default:
                arguments.refuse(name, characters[name], "left out when a tokenizer is given")
        adapted = adapt(tokenizer)
        ends = (adapted.bos, adapted.eos) if start_end else (None, None)
        return TranscriptEncoder(adapted, *ends, adapted.pad or 0)
    bos, eos, pad = (characters.pop(name) for name in ("bos_id", "eos_id", "pad_id"))
    if abs(arguments.integer("pad_id", pad, None)) >= 2**63:
        arguments.refuse("pad_id", pad, "an integer that fits into 64 bits")
    return TranscriptEncoder(
        None if labels is None else CharacterParser(labels, **characters),
        None if bos is None else arguments.integer("bos_id", bos),
        None if eos is None else arguments.integer("eos_id", eos),
        int(pad),
        raw=as_dict and labels is None,
    )
