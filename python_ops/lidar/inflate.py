"""One deflate stream, inflated piece by piece outside the GIL."""

from isal import igzip_lib

from python_ops.errors import BadData
from python_ops.lidar import restarts
from python_ops.lidar.restarts import HISTORY_BYTES, SPACING_BYTES, Restart
from python_ops.storage.extents import Extent

_LEAST_INPUT_BYTES = 16 * 1024
_SEARCH_BYTES = 128 * 1024
_SEAM_BYTES = 2048  # of input: a block's header, and some of its content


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

    def _input(self, wanted: int) -> bytes | memoryview:
        count = min(max(_LEAST_INPUT_BYTES, wanted), self._size - self._taken)
        self._taken += count
        return self._extent.read(self._start + self._taken - count, count)


class Surveyor(Inflater):
    """Adds restarts to `found` and takes each, so that its output is right only if all are.

    It looks for them in the input on its way to ISA-L, until `until` bytes have come out.
    """

    def __init__(
        self, extent: Extent, start: int, size: int, found: list[Restart], until: int
    ) -> None:
        super().__init__(extent, start, size)
        self._found, self._until, self._history, self._position = found, until, b"", 0
        self._whole, self._due = size, SPACING_BYTES
        self._held = memoryview(b"")
        """Input that was read, but lies past the start of a block."""

    def read(self, most: int) -> bytes:
        while not (piece := super().read(most)) and self._size < self._whole:
            self._found.append(Restart(self._size, self._position, self._history))
            self._check_seam(self._found[-1])
            self.jump(self._found[-1])
            self._size, self._due = self._whole, self._size + SPACING_BYTES
        self._position += len(piece)
        self._history = (self._history + piece[-HISTORY_BYTES:])[-HISTORY_BYTES:]
        return piece

    def _input(self, wanted: int) -> bytes | memoryview:
        """Stops at the first block that is due. `_size` moves there, so the input seems to end."""
        first = self._taken
        if first == self._size:
            return b""
        data, self._held = self._held or memoryview(super()._input(wanted)), memoryview(b"")
        if self._position < self._until:
            for start in range(max(0, self._due - first), len(data), _SEARCH_BYTES):
                if (place := restarts.find_block(data[start : start + _SEARCH_BYTES])) is not None:
                    data, self._held = data[: start + place], data[start + place :]
                    self._size = first + len(data)
                    break
        self._taken = first + len(data)
        return data

    def _check_seam(self, restart: Restart) -> None:
        """The jump passes over the end of a block, which no CRC covers, but later reads go through.

        So going straight on must give what the jump does.
        """
        count = min(_SEAM_BYTES, self._whole - restart.taken)
        data = self._extent.read(self._start + restart.taken, count)
        straight = self._isal.decompress(data)
        if not straight or straight != restart.inflater().decompress(data):
            raise BadData("has no block where one seemed to begin")
