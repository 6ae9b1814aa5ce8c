"""Reading a window that begins late in a compressed clip without inflating all before it."""

from collections.abc import Callable

from python_ops.errors import BadData, Unreachable
from python_ops.lidar import restarts
from python_ops.lidar.clip import BY_SWEEP, Mode, Window
from python_ops.lidar.npz import Npz
from python_ops.storage.cache import Cache
from python_ops.storage.extents import Extent

_WORTH_A_RESTART = 4  # sweeps before the latest window


def saved_restarts(cache: Cache, key: object, mode: Mode) -> restarts.Restarts | None:
    return cache.load_kept("restarts", (key, mode.span), lambda file: restarts.load(file.read()))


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
    if (saved := saved_restarts(cache, key, mode)) is not None:
        npz = Npz(extent, False, mode.max_bytes)
        npz.archive.restarts = saved
        return read(npz), False
    key = (key, mode.span)
    if not (verify and cache.wants("restarts", key)):
        return None
    npz = Npz(extent, True, mode.max_bytes)
    try:
        shape = npz.array("range_m").shape
        if shape[:1] >= (mode.span + _WORTH_A_RESTART,):
            npz.archive.surveyed_share = 1 - mode.span / shape[0]  # No window starts later.
            large = (npz.members.get(name) for name in BY_SWEEP)
            npz.archive.restarts = {restarts.key_of(info): [] for info in large if info}
        window, found = read(npz), restarts.dump(npz.archive.restarts)
    except Unreachable:
        raise
    except BadData:  # A wrong guess at a restart looks like damage.
        window, found = read(Npz(extent, True, mode.max_bytes)), b""
    cache.offer("restarts", key, lambda out: out.write(found))
    return window, True
