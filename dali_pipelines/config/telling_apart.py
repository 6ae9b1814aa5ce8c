"""Telling speech from video, and utterances from conversations.

NeMo's blocks have the same keys for each pair, and their files the same names. So only the options
that come with them, or their first rows, give them away.
"""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dali_pipelines.duplex.loader import DuplexLoader
from dali_pipelines.speech.loader import SpeechLoader
from python_ops.cuts.lhotse.cuts import supervisions
from python_ops.errors import BadData, DataError
from python_ops.rows.columns import Schema
from python_ops.rows.records import file_records, is_media_list, is_parquet, parse_record
from python_ops.speech import schema as speech
from python_ops.storage.files import Storage
from python_ops.video import schema as video

_DUPLEX, _SPEECH = (set(inspect.signature(c).parameters) for c in (DuplexLoader, SpeechLoader))
DUPLEX_OPTIONS, SPEECH_OPTIONS = _DUPLEX - _SPEECH, _SPEECH - _DUPLEX
"""Those that the other loader of cuts does not take."""

_ROLES = {"user", "agent", "assistant"}
_DUPLEX_FIELDS = {"target_audio", "agent_segments"}
_ROWS_LOOKED_AT = 100
_AS_NAMED = replace(speech.SCHEMA, paths=speech.SCHEMA.paths + speech.SCHEMA.aliases, aliases=())
"""It finds a table's header, and renames no column."""


def lists_speech(storage: Storage, path: str) -> bool:
    """Whether a manifest or a table names audio files and no videos. If it is bad, it does not."""
    with suppress(BadData, DataError):
        if not is_parquet(path) and is_media_list(storage, path, speech.SCHEMA):
            return not is_media_list(storage, path, video.SCHEMA)
        _, records = next(file_records(storage, path, _AS_NAMED), ((), []))
        return are_speech(map(_row, records[:_ROWS_LOOKED_AT]))
    return False


def _row(record: bytes) -> dict[str, Any]:
    with suppress(BadData):
        return parse_record(record)
    return {}


def are_speech(rows: Iterable[Any]) -> bool:
    listed = [row for row in rows if isinstance(row, Mapping)]
    has_audio, has_video = (any(_names(row, s.SCHEMA) for row in listed) for s in (speech, video))
    return has_audio and not has_video


def _names(row: Mapping, schema: Schema) -> bool:
    values = (str(row[name]).lower() for name in schema.aliases if name in row)
    return any(name in row for name in schema.paths) or any(
        v.endswith(schema.suffixes) for v in values
    )


def are_utterances(cuts: list[dict[str, Any]]) -> bool:
    """Whether there are cuts, and none has two speakers, a role for a speaker or a second side."""
    for cut in cuts:
        with suppress(KeyError, TypeError, AttributeError, ValueError):  # The loader names it.
            speakers = {str(turn.get("speaker")).lower() for turn in supervisions(cut)}
            if (
                speakers & _ROLES
                or len(speakers) > 1
                or _DUPLEX_FIELDS & set(cut.get("custom") or ())
            ):
                return False
    return bool(cuts)
