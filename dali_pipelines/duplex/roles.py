"""The arguments that say who is the user and who the agent, checked against the data."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from python_ops import arguments
from python_ops.duplex.conversation.structs import Roles
from python_ops.duplex.lhotse.speakers import ASSIGNED, ByChannel, ByFunction
from python_ops.errors import Mismatch
from python_ops.storage.tables import Table


@dataclass(frozen=True)
class RoleOptions:
    roles: Roles
    assignment: ByChannel | ByFunction | None
    labels: tuple[str, str]
    """What messages call the two arguments."""

    @classmethod
    def of(cls, users: Any, agents: Any, user_channel: Any, agent_channel: Any) -> "RoleOptions":
        user, agent = _role("input_roles", users, "user"), _role("output_roles", agents, "agent")
        has_function = callable(user) or callable(agent)
        if user_channel is None and agent_channel is None:
            if has_function:
                return cls(ASSIGNED, ByFunction(user, agent), ("input_roles", "output_roles"))
            labels = f"input_roles={list(user)}", f"output_roles={list(agent)}"
            return cls(Roles(user, agent), None, labels)
        user = arguments.integer("user_channel", user_channel)
        if (agent := arguments.integer("agent_channel", agent_channel)) == user:
            arguments.refuse("agent_channel", agent, "another than user_channel")
        if has_function:
            arguments.refuse("user_channel", user, "None where a function gives the roles")
        return cls(
            ASSIGNED, ByChannel(user, agent), (f"user_channel={user}", f"agent_channel={agent}")
        )

    def check(self, tables: list[Table], first: str) -> None:
        """`first` is what errors call the data."""
        if not any(table.notes.get("has_cuts") for table in tables):
            return
        speakers = sorted({name for table in tables for name in table.notes["speakers"]}, key=str)
        roles = self.roles
        for label, role, names in zip(
            self.labels, ("user", "agent"), (roles.user, roles.agent), strict=True
        ):
            if not any(name in names or roles.of_speaker(name) == role for name in speakers):
                cause = f"{label} matches no speaker; the speakers found are {speakers}"
                raise Mismatch(first, "", cause)
        if others := [name for name in speakers if not roles.of_speaker(name)]:
            warnings.warn(
                f"the turns of the speakers {others[:10]} are left out, as they are in neither "
                + " nor ".join(self.labels),
                stacklevel=4,
            )


def _role(name: str, value: Any, default: str) -> Any:
    if callable(value):
        return value
    listed = [default] if value is None else [value] if isinstance(value, str) else value
    if isinstance(listed, set | frozenset):
        listed = sorted(listed)
    roles = tuple(listed) if isinstance(listed, Iterable) else ()
    if not roles or not all(isinstance(role, str) for role in roles):
        arguments.refuse(name, value, "a list of speakers' names, or a function of a cut")
    return tuple(map(str.__str__, roles))  # NumPy's strings would print otherwise in cache keys.
