"""The ways in which a cut could make Lhotse run a shell command."""

import re
from typing import Any

from python_ops.errors import Mismatch

_SHELL_SYNTAX = re.compile(r"[^\w@%+=:,./-]")


def is_command(kind: Any, source: Any) -> bool:
    """Whether an audio source of this type is a command line."""
    return kind == "command" or (kind == "url" and str(source).startswith("pipe:"))


def name_reaches_shell(path: Any) -> bool:
    """Lhotse pastes the names of SPHERE and Opus files into command lines, without escaping."""
    name = "" if isinstance(path, bytes) else str(path)
    if name.lower().endswith(".opus"):
        return "'" in name
    return name.lower().endswith(".sph") and _SHELL_SYNTAX.search(name) is not None


def has_command(value: Any, lhotse_opens_files: bool = False) -> bool:
    """Whether there is one at any depth of a cut's dictionary.

    The names of files are harmless where we open them ourselves. Lhotse opens those within a
    transform, such as a room's impulse response.
    """
    if isinstance(value, list | tuple):
        return any(has_command(item, lhotse_opens_files) for item in value)
    if not isinstance(value, dict):
        return False
    if "source" in value and is_command(value.get("type"), value["source"]):
        return True
    if lhotse_opens_files and (
        name_reaches_shell(value.get("source")) or isinstance(value.get("sampling_rate"), str)
    ):
        return True
    return any(
        has_command(item, lhotse_opens_files or key == "transforms") for key, item in value.items()
    )


def refusal(path: str, location: str) -> Mismatch:
    """It does not quote the command, which may hold a password."""
    return Mismatch(
        path,
        location,
        "loading its audio would run a shell command. If you trust this data, pass "
        "allow_commands=True (on the command line, --set allow_commands=true, or for align "
        "--allow-commands)",
    )
