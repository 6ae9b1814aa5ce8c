"""Requests to S3, made with the client that s3fs has configured."""

from typing import Any

from python_ops.storage.remote.failures import diagnose
from python_ops.storage.remote.transport import (
    MOST_CONNECTIONS,
    Reply,
    Stamp,
    Transport,
    parse_content_range,
    range_header,
)


class S3(Transport):
    overwrites_in_place, replies_describe = False, True

    def __init__(self, filesystem: Any, path: str, host: str, idle_seconds: float) -> None:
        super().__init__(_without_retries(filesystem), path, host, idle_seconds)
        self._as_configured = filesystem

    def describe(self) -> Stamp:
        try:
            return super().describe()
        except OSError as error:
            if diagnose(error).status not in (400, 401, 403):
                raise
        with self.get(0, 1) as reply:  # Unlike the reply to HEAD, this one says why it refuses.
            return reply.stamp

    def find(self) -> list[str]:
        """With s3fs's retries, as ours would begin a long listing again at its first page."""
        return self._below(self._as_configured.find(self._path))

    def get(self, start: int, stop: int | None, whole: bool = False, etag: str = "") -> Reply:
        filesystem = self._filesystem
        bucket, key, version = filesystem.split_path(self._path)
        request = {"Bucket": bucket, "Key": key, **filesystem.req_kw}
        request |= {"VersionId": version} if version else {}
        request |= {} if whole else {"Range": range_header(start, stop)}

        async def ask() -> Reply:
            got = await self._unless_idle(filesystem._call_s3("get_object", **request))
            part = parse_content_range(got.get("ContentRange"))
            first, size = part or (None, got.get("ContentLength"))
            stamp = Stamp(size, got.get("ETag") or "", str(got.get("LastModified") or ""))
            return await self._reply(stamp, first, stop, got["Body"], got["Body"].close)

        return self._run(ask)


def _without_retries(filesystem: Any) -> Any:
    """Those of botocore and s3fs ignore `Retry-After`. botocore would also make all but ten
    requests wait."""
    if type(filesystem).__name__ != "S3FileSystem":  # A subclass may take other arguments.
        return filesystem
    ours = {"max_pool_connections": MOST_CONNECTIONS, "retries": {"total_max_attempts": 1}}
    config = ours | filesystem.config_kwargs
    copy = type(filesystem)(**filesystem.storage_options | {"config_kwargs": config})
    copy.retries = 1
    return copy
