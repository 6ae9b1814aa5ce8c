"""The transport for each kind of URL."""

import re
from typing import Any

from python_ops.errors import redact
from python_ops.storage.remote.gcs import Gcs
from python_ops.storage.remote.hosts import host_of
from python_ops.storage.remote.http import Http
from python_ops.storage.remote.hub import Hub
from python_ops.storage.remote.s3 import S3
from python_ops.storage.remote.transport import MOST_CONNECTIONS, Transport

_MOST_LOGINS = 8
_OVER_HTTP = re.compile(r"(https?|s3a?|gc?s|hf|az|abfss?)://")
_BY_FILE_SYSTEM: dict[str, type[Transport]] = {
    "HTTPFileSystem": Http,
    "S3FileSystem": S3,
    "GCSFileSystem": Gcs,
    "HfFileSystem": Hub,
}


class UnknownProtocol(ValueError):
    """fsspec has no file system for a URL, or cannot set it up."""


def connections_for(url: str) -> int:
    """How many requests to make at a time. Over SFTP and the like, each takes a login."""
    return MOST_CONNECTIONS if _OVER_HTTP.match(url) else _MOST_LOGINS


def transport_for(url: str, idle_seconds: float) -> Transport:
    filesystem, path = _filesystem(url)
    known = (_BY_FILE_SYSTEM.get(cls.__name__) for cls in type(filesystem).__mro__)
    return next(filter(None, known), Transport)(filesystem, path, host_of(url), idle_seconds)


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        # A remembered listing would hide that a file was rewritten.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UnknownProtocol(redact(f"{url} cannot be opened: {error}")) from None
