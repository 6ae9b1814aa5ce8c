"""Reading a window that begins late in a compressed clip without inflating all before it."""

from collections.abc import Callable

from python_ops.errors import BadData, Unreachable, reading
from python_ops.lidar import restarts
from python_ops.lidar.clip import Mode, Window
from python_ops.lidar.npz import Npz
from python_ops.storage.cache import Cache
from python_ops.storage.extents import Extent

_WORTH_A_RESTART = 4  # sweeps before the latest window


def read_with_restarts(
    extent: Extent,
    cache: Cache,
    key: object,
    mode: Mode,
    verify: bool,
    read: Callable[[Npz], Window],
) -> tuple[Window, bool] | None:
    """The window, and whether the file's CRCs were checked. None if it must be read the plain way.

    The first read of a file finds its restarts, proves them by the CRCs, and caches them.
    """
    key = (key, mode.span)
    if saved := cache.get("restarts", key):
        npz = Npz(extent, False, mode.max_bytes)
        with saved, reading(cache.folder):
            npz.archive.restarts = restarts.load(saved.read())
        return read(npz), False
    if not (verify and cache.wants("restarts", key)):
        return None
    npz = Npz(extent, True, mode.max_bytes)
    try:
        shape = npz.array("range_m").shape
        if shape[:1] >= (mode.span + _WORTH_A_RESTART,):
            npz.archive.surveyed_share = 1 - mode.span / shape[0]  # No window starts later.
            large = (npz.members.get(name) for name in ("range_m", "valid_mask", "hdmap"))
            npz.archive.restarts = {restarts.key_of(info): [] for info in large if info}
        window, found = read(npz), restarts.dump(npz.archive.restarts)
    except Unreachable:
        raise
    except BadData:  # A wrong guess at a restart looks like damage.
        window, found = read(Npz(extent, True, mode.max_bytes)), b""
    cache.offer("restarts", key, lambda out: out.write(found))
    return window, True
