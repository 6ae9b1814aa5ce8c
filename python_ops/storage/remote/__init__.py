"""Files on servers.

`transfers` reads one version of a file, through `retries`, which waits out what `failures` says
will pass. Each request is made by a `Transport`: `http`, `s3`, `gcs`, `hub`, or fsspec's own calls.

The network's libraries are imported when they are first used. They would cost each worker 5 MB and
slow its start, even if all files are local.
"""

from python_ops.storage.remote.cancellation import still_wanted, thread_pool
from python_ops.storage.remote.protocols import connections_for
from python_ops.storage.remote.retries import PATIENCE_SECONDS
from python_ops.storage.remote.transfers import (
    GZIP,
    Changed,
    Download,
    RangesIgnored,
    copy,
    describe,
    list_files,
    read,
    start_download,
)
from python_ops.storage.remote.transport import Reply, Stamp

__all__ = [
    "GZIP", "PATIENCE_SECONDS", "Changed", "Download", "RangesIgnored", "Reply", "Stamp",
    "connections_for", "copy", "describe", "list_files", "read", "start_download", "still_wanted",
    "thread_pool",
]  # fmt: skip
