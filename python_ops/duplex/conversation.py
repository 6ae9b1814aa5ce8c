"""What the loader keeps of a cut: its turns, and where its audio is."""

from typing import Any

import msgspec

from python_ops.storage.tars import Member


class Turn(msgspec.Struct, array_like=True, frozen=True):
    speaker: str | None
    start: float
    end: float
    text: str


class Track(msgspec.Struct, array_like=True):
    """Some channels of one audio file, which may be a tar's member or held in the cut."""

    path: str
    member: Member | None = None
    columns: list[int] | None = None
    """None for all."""
    data: bytes | None = None
    """The file itself, where `path` only names the cuts that hold it."""


class Audio(msgspec.Struct, array_like=True):
    """`seconds` of audio from `offset` on; the conversation is silent after that."""

    offset: float
    seconds: float
    tracks: list[Track] = []
    declared_seconds: float | None = None
    """The length of the whole recording, according to the cut."""
    cut: dict[str, Any] | None = None
    """In place of tracks: a cut for Lhotse to load, and `field` of it if not its recording."""
    field: str | None = None
    is_target: bool = False
    only: list[tuple[float, float]] | None = None
    """The times to keep, where the rest is to be silent."""
    channel: int | None = None
    """Which of its channels to take, whatever the loader's `channel`."""


class Conversation(msgspec.Struct, array_like=True, tag=True):
    id: str
    file: str
    duration: float
    turns: list[Turn]
    audio: Audio
    task: str = "s2s_duplex"
    prompt: str | None = None
    line: int = 0
    custom: dict[str, Any] = {}
    """Those of the cut's custom fields that the loader was asked for."""


class TextExample(msgspec.Struct, array_like=True, tag=True):
    file: str
    line: int
    content: str | list[int]


class Broken(msgspec.Struct, array_like=True, tag=True):
    file: str
    line: int
    location: str
    cause: str


Record = Conversation | TextExample | Broken


class Roles(msgspec.Struct, frozen=True):
    user: tuple[str, ...]
    agent: tuple[str, ...]
