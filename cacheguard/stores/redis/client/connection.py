"""One connection, usable from any thread or event loop.

redis-py opens it (TLS, Unix sockets, authentication) and hiredis packs and parses. The socket is then used without
blocking, and all waiting goes through the caller's IO. So sync and async callers share connections, and none is tied
to a loop.
"""

import contextlib
import socket
import ssl
import struct
from collections.abc import Sequence
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.stores.keys import encode_key

# No numbers: hiredis can crash the process if a signal handler raises while it packs one.
Command = tuple[str | bytes, ...]

INCOMPLETE: Any = object()
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def pack(commands: Sequence[Command]) -> bytes:
    try:
        return b"".join(map(hiredis.pack_command, commands))
    except UnicodeEncodeError:
        return pack([tuple(encode_key(part) if isinstance(part, str) else part for part in each) for each in commands])


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.socket.settimeout(0)
        self.fd = self.socket.fileno()
        self.used_at = 0.0
        self.epoch = b""  # of the server behind it, if that would tell
        self._buffer = bytearray(65536)
        self._reader = hiredis.Reader(
            protocolError=redis.InvalidResponse, replyError=DefaultParser.parse_error, notEnoughData=INCOMPLETE
        )
        self.next_reply = self._reader.gets

    async def exchange(self, io: IO, commands: Sequence[Command], timeout: float) -> list[Any]:
        """Send the commands together and read their replies. An error reply is returned, not raised.

        A process that was busy fires its timers late, which is no fault of the server's. So after a timeout we look
        at the socket once more.
        """
        data = pack(commands)
        sent = self.send(data)
        while sent < len(data):
            ready = await io.ready(self.fd, timeout, write=True)
            self.receive()  # a server whose replies are not read may stop reading
            if not (more := self.send(memoryview(data)[sent:])) and not ready:
                raise redis.TimeoutError("Timeout writing to Redis")
            sent += more
        replies, next_reply = [], self.next_reply
        for _ in commands:
            while (reply := next_reply()) is INCOMPLETE:
                ready = True
                while not self.receive():
                    if not ready:
                        raise redis.TimeoutError("Timeout reading from Redis")
                    ready = await io.ready(self.fd, timeout)
            replies.append(reply)
        return replies

    def send(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except _NOT_READY:
            return 0
        except OSError as error:
            reraise_interruption(error)
            raise redis.ConnectionError(f"Error writing to Redis: {error}") from error

    def receive(self) -> bool:
        """Take in what has arrived. False if nothing has."""
        try:
            size = self.socket.recv_into(self._buffer)
        except _NOT_READY:
            return False
        except OSError as error:
            reraise_interruption(error)
            raise redis.ConnectionError(f"Error reading from Redis: {error}") from error
        if not size:
            raise redis.ConnectionError("Connection closed by server.")
        self._reader.feed(self._buffer, 0, size)
        return True

    def is_sound(self) -> bool:
        """False if the server has closed it while it was idle."""
        try:
            return not self.receive()
        except redis.ConnectionError:
            return False

    @property
    def is_open(self) -> bool:
        return self.socket.fileno() >= 0

    def close(self) -> None:
        self.socket.close()

    def abort(self) -> None:
        """Close it and discard what is unsent, or the kernel would go on retransmitting a write that we gave up on."""
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
