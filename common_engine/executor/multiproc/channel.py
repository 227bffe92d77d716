"""Whole messages over a stream socket, which is a socket pair on one host and a TCP connection between two."""

import contextlib
import selectors
import socket
import struct
import threading
from typing import Any, NamedTuple

from common_engine.executor.multiproc.messages import decode, encode

_SIZE = struct.Struct("<Q")


class Channel:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()

    @classmethod
    def inherited(cls, fd: int) -> "Channel":
        connection = socket.socket(fileno=fd)
        connection.setblocking(True)
        return cls(connection)

    def send(self, message: object) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, data: bytes) -> None:
        """It drops the message if the other end is gone, which `receive` reports."""
        with self._send_lock, contextlib.suppress(OSError):
            self.socket.sendall(_SIZE.pack(len(data)) + data)

    def receive(self) -> Any:
        """Returns None once the connection has closed. Raises TimeoutError if the socket has a timeout."""
        size = self.receive_exactly(_SIZE.size)
        data = size and self.receive_exactly(*_SIZE.unpack(size))
        return decode(data) if data else None

    def is_readable(self, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def receive_exactly(self, size: int) -> bytearray | None:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            try:
                num_received = self.socket.recv_into(unfilled)
            except TimeoutError:
                if self.socket.gettimeout() is None:
                    return None  # TCP itself has given up.
                raise
            except OSError:
                return None
            if not num_received:
                return None
            unfilled = unfilled[num_received:]
        return data

    def shut_down(self) -> None:
        """Ends the connection for every process that holds it, and wakes the threads that wait on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class WorkerChannels(NamedTuple):
    """One end of the two connections to a worker. There are two so that no step waits behind a batch of KV blocks."""

    steps: Channel
    transfers: Channel

    @classmethod
    def inherited(cls, fds: tuple[int, int]) -> "WorkerChannels":
        return cls(*map(Channel.inherited, fds))

    @property
    def fds(self) -> tuple[int, int]:
        return self.steps.socket.fileno(), self.transfers.socket.fileno()

    def close(self) -> None:
        """Closes only this process's copies, after a child has inherited them."""
        for channel in self:
            channel.socket.close()
