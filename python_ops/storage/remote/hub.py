"""Requests to the Hugging Face Hub.

huggingface_hub turns an hf:// path into a URL, and supplies the token. Its own files would read
5 MB at a time, and its listings are remembered for ever. A file's version is its Git `blob_id`.
"""

import hashlib
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from python_ops.storage.remote.http import Http
from python_ops.storage.remote.transport import Stamp, Transport
from python_ops.workers.lock import Lock

_HASH = re.compile(r'(?:W/)?"?([0-9a-f]{40}|[0-9a-f]{64})"?')
_resolving = Lock()


class Hub(Http):
    overwrites_in_place = False
    replies_describe = False  # A mirror may give the hash in its listings alone.

    def __init__(self, filesystem: Any, path: str, host: str, idle_seconds: float) -> None:
        import fsspec
        from huggingface_hub.utils import build_hf_headers

        self._library = Transport(filesystem, path, host, idle_seconds)
        self._forget_listings = filesystem.dircache.clear
        # Headers and logins that are configured for other HTTP servers are not the Hub's.
        client = fsspec.filesystem("https", client_kwargs={})
        super().__init__(client, _url_of(filesystem, path), host, idle_seconds)
        self._options["headers"] = build_hf_headers(token=filesystem.token)
        self._options.pop("auth", None)

    def describe(self) -> Stamp:
        stamp = super().describe()
        if stamp.etag:
            return stamp
        self._forget_listings()  # A mirror or a bucket may give no hash with the file.
        return self._library.describe()

    def find(self) -> list[str]:
        self._forget_listings()
        return self._library.find()

    def _stamp_of(self, response: Any) -> tuple[Stamp, int | None]:
        """The Hub's own reply has the hash. That of the CDN, to which it redirects, has another."""
        stamp, start = super()._stamp_of(response)
        hops = [*response.history, response]
        own = [hop.headers for hop in hops if hop.url.origin() == hops[0].url.origin()]
        tags = [headers.get("X-Linked-Etag", "") for headers in own]
        tags += [] if response.history else [stamp.etag]
        match = next(filter(None, map(_HASH.fullmatch, tags)), None)
        blob_id = _blob_id(match[1], stamp.size) if match else ""
        return stamp._replace(etag=blob_id, modified=""), start


def _blob_id(digest: str, size: int | None) -> str:
    """For a small file the Hub gives that. For a large one it gives the content's SHA-256, and the
    blob is the Git LFS pointer to that content."""
    if len(digest) == 40:
        return digest
    if size is None:
        return ""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {size}\n"
    blob = f"blob {len(pointer)}\0{pointer}".encode()
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def _url_of(filesystem: Any, path: str) -> str:
    from huggingface_hub import hf_hub_url

    with _resolving:
        resolver = _resolver(filesystem.endpoint, filesystem.token)
        try:
            found = resolver.resolve_path(path)
        except FileNotFoundError:
            resolver.invalidate_cache()  # The user may log in and try again.
            raise
    if hasattr(found, "bucket_id"):
        return f"{resolver.endpoint}/buckets/{found.bucket_id}/resolve/{quote(found.path)}"
    where = {"repo_type": found.repo_type, "revision": found.revision}
    return hf_hub_url(found.repo_id, found.path_in_repo, endpoint=resolver.endpoint, **where)


@lru_cache(16)
def _resolver(endpoint: str, token: str | bool | None) -> Any:
    """Each thread has a file system of its own, and each would ask whether the repository exists,
    which counts against the Hub's lowest rate limit. This one is for all threads."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=endpoint, token=token, skip_instance_cache=True)
