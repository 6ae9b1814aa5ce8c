"""What the loader keeps of a cut: its turns, and where its audio and its arrays are."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from python_ops.storage.tar.members import Member

Interval = tuple[float, float]
"""A start and an end, in seconds."""

GRACE_SECONDS = 0.5
"""By how much a turn may reach past its cut and still count as whole."""
ALIGNMENT_UNIT = 0.001
"""The seconds that a time mark counts if it comes from a word alignment."""


class Overhang(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The seconds of a turn that lie before and after the audio of its cut."""

    before: float
    after: float
    has_neighbour: bool
    """Whether the recording goes on there, so that a neighbouring cut may hold those seconds."""
    name: str
    """Identifies the turn. It is the same in every cut that overlaps the turn."""


class Turn(msgspec.Struct, array_like=True, frozen=True, gc=False, omit_defaults=True):
    """One speaker's stretch of speech, a Lhotse supervision. Times are seconds in the cut."""

    speaker: str | None
    start: float
    end: float
    text: str
    unit: float | None = None
    """The seconds that one of its time marks counts. None for the loader's `timestamp_unit`."""
    aligned: str | None = None
    """The text with marks from its word alignment, for use in windows and at a cut's ends."""
    overhang: Overhang | None = None
    spills: bool = False
    """Whether tokens that do not fit the turn take free frames, where NeMo would drop them."""
    language: str | None = None

    @property
    def audible(self) -> Interval:
        if not self.overhang:
            return self.start, self.end
        return self.start + self.overhang.before, self.end - self.overhang.after

    def shifted(self, seconds: float) -> "Turn":
        start, end = round(self.start + seconds, 8), round(self.end + seconds, 8)
        return replace(self, start=start, end=end)

    def with_alignment(self) -> "Turn":
        if self.aligned is None:
            return self
        return replace(self, text=self.aligned, unit=ALIGNMENT_UNIT, aligned=None)


class Track(msgspec.Struct, array_like=True):
    """Some channels of one audio file, which may be a tar's member or held in the cut."""

    path: str
    member: Member | None = None
    columns: list[int] | None = None
    """Which of the file's channels to take. None for all."""
    data: bytes | None = None
    """The file's bytes, if the cut holds them. `path` is then the manifest's."""


class Audio(msgspec.Struct, array_like=True):
    """`seconds` of audio from `offset` on; the conversation is silent after that.

    It has no seconds if the loader reads no audio.
    """

    offset: float
    seconds: float
    tracks: list[Track] = []
    declared_seconds: float | None = None
    """The length of the whole recording, according to the cut."""
    cut: dict[str, Any] | None = None
    """A cut for Lhotse to load, where `tracks` cannot describe the audio."""
    is_target: bool = False
    only: list[Interval] | None = None
    """If set, everything outside these times is silenced."""
    channel: int | None = None
    """Which of its channels to take, whatever the loader's `channel`."""
    truncate: bool = False
    """Whether Lhotse loads only the wanted part of `cut`."""
    needed: float | None = None
    """How many of the seconds the file must hold, if not all."""
    muted: list[Interval] | None = None
    """Times to silence, as the sample does not have the text of their speech."""

    def trimmed(self, start: float, seconds: float) -> "Audio":
        recorded = max(0.0, min(seconds, round(self.seconds - start, 8)))
        only = self.only and [(a - start, b - start) for a, b in self.only if b > start]
        needed = self.needed and max(0.0, self.needed - start)
        muted = self.muted and [(a - start, b - start) for a, b in self.muted]
        offset = self.offset + start
        return replace(self, offset=offset, seconds=recorded, only=only, needed=needed, muted=muted)


class StoredArray(msgspec.Struct, array_like=True):
    """One of Lhotse's arrays or feature matrices."""

    format: str
    """For a file of its own, "numpy" or "lilcom". Else Lhotse's name for the kind of archive."""
    track: Track
    key: str
    """Within an archive."""
    shape: list[int]
    axis: int | None = None
    """That of time, if it has one."""
    frame_seconds: float = 0.0
    origin: float = 0.0
    """When its first frame starts, in the seconds of its cut."""
    stretch: Interval = (-math.inf, math.inf)
    """In a mixed cut, the seconds that its track takes."""
    fill: float = 0
    """In a mixed cut, the value of the frames that no track has."""

    @property
    def seconds(self) -> float:
        return 0.0 if self.axis is None else self.shape[self.axis] * self.frame_seconds

    def holds(self, start: float, end: float) -> bool:
        """Whether it has what a sample of these seconds of its cut needs."""
        slack = self.frame_seconds / 2
        return (
            self.axis is None
            or self.origin - slack < start <= end < self.origin + self.seconds + slack
        )


class Untranscribed(NamedTuple):
    """A stretch of one role's audio that sounds like speech and has no turn."""

    role: str
    start: float
    end: float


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
    """The agent's audio, if the loader was asked for it or it is a channel of the recording."""
    window_start: float = 0.0
    hears_agent: bool = True
    """Whether the agent's voice may be in `audio`, as it has no recording or channel of its own."""
    untranscribed: list[Untranscribed] = []
    """Only `check` looks for these."""
    arrays: dict[str, list[StoredArray]] = {}
    """Those of the cut's arrays that the loader was asked for, each as its tracks hold it."""
    start_in_cut: float = 0.0
    """Where it begins, if it is a window or was widened."""

    @property
    def has_temporal_arrays(self) -> bool:
        return any(parts[0].axis is not None for parts in self.arrays.values())


class Window(msgspec.Struct, array_like=True, tag=True):
    """One window of a long conversation. An index stores them in order, after the conversation."""

    number: int
    edges: dict[int, float]
    """The usual edges near it, in seconds by edge number. Window n lies between edges n and n+1."""
    turns: list[Turn]
    """Every turn that the window can hold, or that affects where its edges move."""


class TextExample(msgspec.Struct, array_like=True, tag=True):
    file: str
    line: int
    content: str | list[int]


class Broken(msgspec.Struct, array_like=True, tag=True):
    """An item that could not be indexed. Its error is raised when a batch needs it."""

    file: str
    line: int
    location: str
    cause: str


Record = Conversation | Window | TextExample | Broken


class Roles(msgspec.Struct, frozen=True):
    user: tuple[str, ...]
    agent: tuple[str, ...]

    def of(self, turn: Turn) -> str | None:
        return self.of_speaker(turn.speaker)

    def of_speaker(self, name: str | None) -> str | None:
        """The role, or None. Letter case is ignored unless it tells the two roles apart."""
        if name in self.user:
            return "user"
        if name in self.agent:
            return "agent"
        for role, names in ("user", self.user), ("agent", self.agent):
            if name and name.casefold() in map(str.casefold, names):
                return role
        return None

    def user_turns(self, turns: Iterable[Turn]) -> list[Turn]:
        return [turn for turn in turns if self.of_speaker(turn.speaker) == "user"]

    def agent_turns(self, turns: Iterable[Turn]) -> list[Turn]:
        return [
            turn
            for turn in turns
            if turn.speaker in self.agent or self.of_speaker(turn.speaker) == "agent"
        ]  # A speaker who is listed in both roles is in both channels.
