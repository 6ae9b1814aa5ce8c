"""A tokenizer from its path or its name."""

import os
import re
from typing import Any

import sentencepiece

from python_ops import arguments
from python_ops.errors import summary

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".model", ".spm", ".json", ".txt", ".vocab")


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """A SentencePiece model's file, or a Hugging Face folder or hub name."""
    path = os.path.expanduser(arguments.path("tokenizer", name))
    # What looks like a file is never looked up on the hub, so a mistyped path fails at once.
    on_hub = (
        isinstance(name, str)
        and _HUB_NAME.fullmatch(path)
        and not path.endswith(_FILE_SUFFIXES)
        and not os.path.exists(path)
    )
    return _hugging_face(path) if on_hub or os.path.isdir(path) else _sentencepiece(path)


def _sentencepiece(path: str) -> sentencepiece.SentencePieceProcessor:
    try:
        return sentencepiece.SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError, ValueError):
        found = "is not one" if os.path.exists(path) else "does not exist"
        arguments.refuse("tokenizer", path, f"a SentencePiece model, and this file {found}")


def _hugging_face(name: str) -> Any:
    wanted = "a SentencePiece model's file, or a Hugging Face name or folder"
    try:
        import transformers
    except ImportError:
        arguments.refuse("tokenizer", name, f"{wanted}, which needs `pip install transformers`")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Its parsers raise anything, even a bare Exception.
        arguments.refuse("tokenizer", name, f"{wanted}, and loading it gave {summary(error)}")
    # From a model's config alone, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        arguments.refuse("tokenizer", name, f"{wanted}, and this one has no vocabulary")
    return tokenizer
