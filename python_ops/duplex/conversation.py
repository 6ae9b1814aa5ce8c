"""What the loader keeps of a cut: its turns, and where its audio is."""

from typing import Any

import msgspec
from msgspec.structs import replace

from python_ops.storage.tars import Member


class Turn(msgspec.Struct, array_like=True, frozen=True, gc=False):
    speaker: str | None
    start: float
    end: float
    text: str
    unit: float | None = None
    """The seconds that one of its time marks counts, if they come from a word alignment."""

    def shifted(self, seconds: float) -> "Turn":
        start, end = round(self.start + seconds, 8), round(self.end + seconds, 8)
        return replace(self, start=start, end=end)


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
    """In place of tracks: a cut for Lhotse to load."""
    is_target: bool = False
    only: list[tuple[float, float]] | None = None
    """The times to keep, where the rest is to be silent."""
    channel: int | None = None
    """Which of its channels to take, whatever the loader's `channel`."""
    truncate: bool = False
    """Whether Lhotse loads only the wanted part of `cut`."""
    needed: float | None = None
    """How many of the seconds the file must hold, if not all."""

    def part(self, start: float, seconds: float) -> "Audio":
        heard = max(0.0, min(seconds, round(self.seconds - start, 8)))
        only = self.only and [(a - start, b - start) for a, b in self.only if b > start]
        needed = self.needed and max(0.0, self.needed - start)
        return replace(self, offset=self.offset + start, seconds=heard, only=only, needed=needed)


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
    target: Audio | None = None
    """The agent's audio, if the loader was asked for it."""
    window_start: float = 0.0


class Window(msgspec.Struct, array_like=True, tag=True):
    """In an index, a long conversation is followed by its windows in order."""

    number: int
    edges: dict[int, float]
    """The usual ones around it. It lies between those of its own number and the next."""
    turns: list[Turn]
    """All that its edges depend on, wherever they move."""


class TextExample(msgspec.Struct, array_like=True, tag=True):
    file: str
    line: int
    content: str | list[int]


class Broken(msgspec.Struct, array_like=True, tag=True):
    file: str
    line: int
    location: str
    cause: str


Record = Conversation | Window | TextExample | Broken


class Roles(msgspec.Struct, frozen=True):
    user: tuple[str, ...]
    agent: tuple[str, ...]
