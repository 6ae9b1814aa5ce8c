"""Messages between the training process and one of its children, over a socket."""

import select
import socket

_HEADER_BYTES = 8
_READ_BYTES = 64 * 1024


class Channel:
    """One thread may send while another receives.

    Unlike `multiprocessing`'s connection, it usually takes a whole message with one read, and so
    waits for the training process's GIL once and not twice.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The program may have set a default.
        self._socket, self._unread = connection, bytearray()

    def send(self, message: bytes) -> None:
        header = len(message).to_bytes(_HEADER_BYTES, "little")
        self._socket.sendall(header + message, socket.MSG_NOSIGNAL)

    def receive(self) -> bytearray:
        """The next message. `EOFError` if the other end is gone."""
        unread = self._unread
        while len(unread) < (
            end := _HEADER_BYTES + int.from_bytes(unread[:_HEADER_BYTES], "little")
        ):
            if not (data := self._socket.recv(_READ_BYTES)):
                raise EOFError
            unread += data
        message = unread[_HEADER_BYTES:end]
        del unread[:end]
        return message

    def wait(self, seconds: float) -> bool:
        """Returns whether a message has begun to arrive, or the other end is gone."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(self._unread or poll.poll(1000 * seconds))

    def end_sending(self) -> None:
        """The other end gets `EOFError`, and can still answer."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
