"""One deflate stream, inflated piece by piece outside the GIL."""

from isal import igzip_lib

from python_ops.lidar import restarts
from python_ops.lidar.restarts import HISTORY_BYTES, SPACING_BYTES, Restart
from python_ops.storage.extents import Extent

_LEAST_INPUT_BYTES = 16 * 1024
_SEARCH_BYTES = 192 * 1024


class Inflater:
    def __init__(self, extent: Extent, start: int, size: int) -> None:
        self._extent, self._start, self._size = extent, start, size
        self._isal = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
        self._taken = 0

    def jump(self, restart: Restart) -> None:
        self._isal, self._taken = restart.inflater(), restart.taken

    def read(self, most: int) -> bytes:
        """Nothing only at the end of the input."""
        while not self._isal.eof:
            left = self._size - self._taken
            data = self._input(most) if self._isal.needs_input else b""
            if (piece := self._isal.decompress(data, most)) or not left:
                return piece
        return b""

    def _input(self, wanted: int) -> bytes:
        count = min(max(_LEAST_INPUT_BYTES, wanted), self._size - self._taken)
        self._taken += count
        return self._extent.read(self._start + self._taken - count, count)


class Surveyor(Inflater):
    """Adds restarts to `found` and takes each, so that its output is right only if all are."""

    def __init__(self, extent: Extent, start: int, size: int, found: list[Restart]) -> None:
        super().__init__(extent, start, size)
        self._found, self._history, self._position = found, b"", 0
        self._whole, self._size = size, 0
        """`_size` is moved on from one block to the next, and the input seems to end there."""

    def read(self, most: int) -> bytes:
        while not (piece := super().read(most)) and self._size < self._whole:
            if self._size:
                self._found.append(Restart(self._size, self._position, self._history))
                self.jump(self._found[-1])
            self._size = self._block_after(self._size + SPACING_BYTES)
        self._position += len(piece)
        self._history = (self._history + piece[-HISTORY_BYTES:])[-HISTORY_BYTES:]
        return piece

    def _block_after(self, first: int) -> int:
        for start in range(first, self._whole, _SEARCH_BYTES):
            count = min(_SEARCH_BYTES + restarts.TRIAL_BYTES, self._whole - start)
            place = restarts.find_block(self._extent.read(self._start + start, count))
            if place is not None:
                return start + place
        return self._whole
