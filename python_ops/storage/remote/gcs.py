"""Requests to Google Cloud Storage, made with the session and the credentials of gcsfs.

A file's version is its generation. Each read asks for that generation, so it cannot get another.
"""

import json
import sys
from typing import Any
from urllib.parse import quote

from python_ops.storage.remote.http import OverHttp, no_total_timeout
from python_ops.storage.remote.transport import Reply, Stamp, range_header


class Gcs(OverHttp):
    overwrites_in_place = False

    def describe(self) -> Stamp:
        bucket, key, generation = self._filesystem.split_path(self._path)
        found = self._json(f"b/{bucket}/o/{quote(key, safe='')}", generation=generation)
        # Such an object is inflated on its way here, so its stored size is not the file's.
        size = None if found.get("contentEncoding") == "gzip" else int(found["size"])
        return Stamp(size, str(found["generation"]))

    def find(self) -> list[str]:
        bucket, key, _ = self._filesystem.split_path(self._path)
        # gcsfs would try a refused login or a dead host for half a minute, and lose the status.
        self._json(f"b/{bucket}/o", prefix=key, maxResults="1")
        return super().find()

    def get(self, start: int, stop: int | None, whole: bool = False, etag: str = "") -> Reply:
        bucket, key, _ = self._filesystem.split_path(self._path)
        root = self._filesystem.base.removesuffix("storage/v1/")
        url = f"{root}download/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
        headers = {} if whole else {"Range": range_header(start, stop)}
        reply = self._ask(url, headers, stop, alt="media", generation=etag or None)
        reply.stamp = reply.stamp._replace(etag=reply.stamp.etag or etag)
        return reply

    async def _session(self) -> Any:
        return await self._filesystem._set_session()

    def _stamp_of(self, response: Any) -> tuple[Stamp, int | None]:
        stamp, start = super()._stamp_of(response)
        generation = response.headers.get("x-goog-generation", "")
        return stamp._replace(etag=generation, modified=""), start

    def _json(self, resource: str, **query: str | None) -> Any:
        with self._ask(self._filesystem.base + resource, {}, None, **query) as reply:
            reply.pour((body := bytearray()).extend, sys.maxsize)
        return json.loads(body)

    def _ask(self, url: str, headers: dict, stop: int | None, **query: str | None) -> Reply:
        filesystem = self._filesystem
        options = {
            "headers": filesystem._get_headers(headers),  # It renews a token that is running out.
            "params": filesystem._get_params(query),
            "timeout": no_total_timeout(),
        }
        return self._request("GET", url, options, stop)
