"""Which hosts have answered. One that has is waited for when it falls silent. One that never has
is more likely misspelt or out of reach, which is an error at once."""

import re
from collections.abc import Iterable

_HOST = re.compile(r"(.*?://)(?:[^/?#]*@)?([^/?#]*)")
_answered: set[str] = set()
_in_order: list[str] = []


def host_of(url: str) -> str:
    """With its scheme, but without credentials. A bucket counts as a host."""
    match = _HOST.match(url)
    return "".join(match.groups()) if match else url


def has_answered(host: str) -> bool:
    return host in _answered


def note_answer(host: str) -> None:
    if host not in _answered:
        _answered.add(host)
        _in_order.append(host)


class HostNews:
    """One end of a connection between two of a loader's processes, which thus know the same hosts.

    Else a worker whose first request meets an outage would take the host for one that is not there.
    """

    def __init__(self) -> None:
        self._sent = 0

    def to_send(self) -> list[str]:
        news = _in_order[self._sent :]
        self._sent += len(news)
        return news

    def receive(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            note_answer(host)
