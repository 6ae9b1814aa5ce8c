"""What a failed request means: a missing file, a refusal, or trouble that may pass."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from python_ops.errors import summary

Verdict = Literal["missing", "refused", "passing"]

_PASSING = {408, 425, 429, *range(500, 600)} - {501, 505, 511}
_BUSY = re.compile(r"\b(RequestTimeout|SlowDown|Throttling\w*|RequestLimitExceeded)\b")
# With these a 404 is not one sample's: every file of the bucket or repository would be skipped.
_ALL_MISSING = re.compile(r"NoSuchBucket|bucket does not exist|(Repo|Revision|Container)NotFound")
_NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_NETWORK = ("aiohttp", "asyncio", "fsspec")
# No wait mends a login, a certificate (a ValueError), a loop of redirects or a bug.
_LASTING_NAMES = re.compile(r"Credential|Token|Authenticat|Refresh|NonRetryable|Redirect")
_LASTING_TYPES = (PermissionError, ValueError, TypeError, LookupError, AttributeError, ImportError)
_RATE_LIMIT = re.compile(r";\s*r=0\s*;\s*t=(\d+)")  # No requests remain, for t seconds.
_MOST_CHARACTERS = 300


class Failure(NamedTuple):
    verdict: Verdict
    reason: str
    status: int | None = None
    """Of the server's reply, if there was one."""
    retry_after: float = 0.0
    """The seconds for which the server has asked to be left alone."""


class ErrorReply(Exception):
    """A reply whose status says that it is not the file. The message is the server's reason."""

    def __init__(self, status: int, headers: Mapping[str, str], reason: str) -> None:
        super().__init__(reason)
        self.status, self.headers = status, headers


def diagnose(error: BaseException) -> Failure:
    """Each file system has exception types of its own, and wraps those of its HTTP client."""
    cause = error.__cause__
    if reply := _reply_in(error) or _reply_in(cause):
        return _judge(*reply)
    if isinstance(error, _NO_FILE):
        # fsspec also reports a failure to reach an HTTP server as a missing file.
        is_network = isinstance(cause, OSError) or type(cause).__module__.startswith(_NETWORK)
        if cause is None or isinstance(cause, _NO_FILE) or not is_network:
            return Failure("missing", "no such file")
        error = cause
    name, reason = type(error).__name__, summary(error).rstrip(": ")
    if name in ("InvalidURL", "InvalidUrlClientError"):
        return Failure("missing", "it is no valid URL")
    if isinstance(error, _LASTING_TYPES) or _LASTING_NAMES.search(name):
        return Failure("refused", reason)
    return Failure("passing", reason)


def reason_in(body: bytes | bytearray, headers: Mapping[str, str]) -> str:
    """The cause that an error reply gives. Its other parts may repeat the request's credentials."""
    text = body.decode(errors="replace")
    parts = [headers.get("x-error-code"), headers.get("x-error-message")]
    if not any(parts) and text.lstrip().startswith("<"):
        parts = re.findall(r"<(?:Code|Message|Details|title)>([^<]*)", text)
    elif not any(parts):
        with suppress(ValueError, AttributeError):
            found = json.loads(text)
            found = found.get("error", found)
            text = str(found.get("message", text) if isinstance(found, dict) else found)
        parts = [text]
    return ": ".join(filter(None, parts))


def retry_after(headers: Mapping[str, str]) -> float:
    """`Retry-After` is seconds or a date. The Hugging Face Hub gives `RateLimit` in its place."""
    from email.utils import parsedate_to_datetime

    given = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", given):
        return float(given)
    with suppress(ValueError, OverflowError):
        until, now = parsedate_to_datetime(given).timestamp(), time.time()
        with suppress(ValueError, OverflowError):  # The server's clock may differ from ours.
            now = parsedate_to_datetime(headers.get("date", "")).timestamp()
        return max(0.0, until - now)
    return float(match[1]) if (match := _RATE_LIMIT.search(headers.get("ratelimit", ""))) else 0.0


def _judge(status: int, headers: Mapping[str, str], said: str) -> Failure:
    said = re.sub(r"\?\S+=\S+", "", " ".join(said.split()))[:_MOST_CHARACTERS]
    reason, seconds = f"HTTP status {status}" + f" ({said})" * bool(said), retry_after(headers)
    if status in (404, 410) and not _ALL_MISSING.search(said):
        return Failure("missing", f"no such file (HTTP status {status})", status)
    is_put_off = status in (202, 403) and "retry-after" in headers  # Some servers throttle so.
    if status in _PASSING or _BUSY.search(said) or is_put_off:
        return Failure("passing", reason, status, seconds)
    return Failure("refused", reason, status)


def _reply_in(error: Any) -> tuple[int, Mapping[str, str], str] | None:
    """The status, headers and reason of the reply that a client library has raised."""
    if isinstance(error, ErrorReply):
        return error.status, error.headers, str(error)
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "ResponseMetadata" in response:  # botocore
        facts, said = response["ResponseMetadata"], response.get("Error", {})
        reason = ": ".join(str(said[part]) for part in ("Code", "Message") if said.get(part))
        return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {}), reason
    if isinstance(status := getattr(response, "status_code", None), int):  # httpx, requests, Azure
        headers: Any = getattr(response, "headers", {})
        return status, headers, reason_in(b"", headers) or headers.get("x-ms-error-code", "")
    if type(error).__name__ == "HttpError" and getattr(error, "code", None):  # gcsfs
        return int(error.code), {}, str(error)
    # aiohttp's. It makes up a status of 400 for a reply which it cannot parse.
    status = getattr(error, "status", None)
    if isinstance(status, int) and status >= 400 and error.__cause__ is None:
        return status, getattr(error, "headers", None) or {}, str(getattr(error, "message", error))
    return None
