"""One connection, usable from any thread or event loop.

redis-py opens it (TLS, Unix sockets, authentication) and hiredis packs and parses. The socket is then used without
blocking, and all waiting goes through the caller's IO. So sync and async callers share connections, and none is tied
to a loop.
"""

import ssl
from collections.abc import Sequence
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

from ...waiting import IO

Command = tuple[Any, ...]

INCOMPLETE: Any = object()
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Line:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.socket = connection._sock
        self.socket.settimeout(0)
        self.fd = self.socket.fileno()
        self.used_at = 0.0
        self._buffer = bytearray(65536)
        self._reader = hiredis.Reader(
            protocolError=redis.InvalidResponse, replyError=DefaultParser.parse_error, notEnoughData=INCOMPLETE
        )
        self.next_reply = self._reader.gets

    async def exchange(self, io: IO, commands: Sequence[Command], timeout: float) -> list[Any]:
        """Send the commands together and read their replies. An error reply is returned, not raised."""
        data = b"".join(map(hiredis.pack_command, commands))
        sent = self.send(data)
        while sent < len(data):
            if not await io.ready(self.fd, timeout, write=True):
                raise redis.TimeoutError("Timeout writing to Redis")
            self.receive()  # a server whose replies are not read may stop reading
            sent += self.send(memoryview(data)[sent:])
        replies, next_reply = [], self.next_reply
        for _ in commands:
            while (reply := next_reply()) is INCOMPLETE:
                while not self.receive():
                    if not await io.ready(self.fd, timeout):
                        raise redis.TimeoutError("Timeout reading from Redis")
            replies.append(reply)
        return replies

    def send(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except _NOT_READY:
            return 0
        except OSError as error:
            raise redis.ConnectionError(f"Error writing to Redis: {error}") from error

    def receive(self) -> bool:
        """Take in what has arrived. False if nothing has."""
        try:
            size = self.socket.recv_into(self._buffer)
        except _NOT_READY:
            return False
        except OSError as error:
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
