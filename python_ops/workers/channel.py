"""Messages between the training process and a worker process, over a socket."""

import array
import socket

_HEADER_BYTES = 8
_BUFFER_BYTES = 256 * 1024
MOST_DESCRIPTORS = 253
"""What Linux takes in one message."""


class Channel:
    """The two ends take turns. So a read cannot run on into the next message, and one usually
    takes a whole message, which spares the training process's GIL."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The program may have set a default.
        self._socket, self._buffer = connection, memoryview(bytearray(_BUFFER_BYTES))

    def send(self, message: bytes) -> None:
        header = len(message).to_bytes(_HEADER_BYTES, "little")
        self._socket.sendall(header + message, socket.MSG_NOSIGNAL)

    def receive(self) -> memoryview:
        """The next message, valid until the next call. `EOFError` if the other end is gone."""
        buffer, done, size = self._buffer, 0, _HEADER_BYTES
        while done < size:
            if not (count := self._socket.recv_into(buffer[done:])):
                raise EOFError
            done += count
            if done >= _HEADER_BYTES:
                size = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if size > len(buffer):
                buffer = memoryview(bytearray(buffer[:done]) + bytes(size - done))
        return buffer[_HEADER_BYTES:size]

    def send_descriptors(self, descriptors: list[int]) -> None:
        numbers = array.array("i", descriptors)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers
        self._socket.sendmsg([numbers], [rights], socket.MSG_NOSIGNAL)

    def receive_descriptors(self) -> list[tuple[int, int]]:
        """Each one's number at the other end, with its number here."""
        numbers, descriptors, *_ = socket.recv_fds(self._socket, _BUFFER_BYTES, MOST_DESCRIPTORS)
        if not numbers:
            raise EOFError
        return list(zip(array.array("i", numbers), descriptors, strict=True))

    def close(self) -> None:
        self._socket.close()
