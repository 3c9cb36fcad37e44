"""One Redis server: its connections and its breaker.

The breaker remembers how long the server failed to answer. Calls that would wait no longer than that fail at once, so
a pause that is too long for a guarded read does not fail a plain call that has more patience.
"""

import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.maint_notifications import MaintNotificationsConfig
from redis.retry import Retry

from ...process import PerProcess, check_fork, unforked
from ...threads import log
from ...waiting import IO, SYNC, Slots, run
from .line import Command, Line
from .link import Link
from .scripts import TEXTS

GUARDED_TIMEOUT = 0.5
PLAIN_TIMEOUT = 2.0
MAX_CONNECTIONS = 50
_IDLE_CHECK = 0.05  # a connection idle for longer may have been closed by the server


def not_sent(error: redis.RedisError) -> redis.RedisError:
    """Mark a failure that came before anything went to the server. It keeps the type that callers know."""
    vars(error)["not_sent"] = True
    return error


class Node(PerProcess):
    def __init__(self, options: dict[str, Any], events: Any) -> None:
        """`options` are a redis-py pool's arguments."""
        self.options = options = dict(options)
        self.name = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.timeout = float(options.get("socket_timeout") or PLAIN_TIMEOUT)
        self._size = int(options.pop("max_connections", None) or MAX_CONNECTIONS)
        # A firewall forgets an idle connection without a word, and a call on it would hang.
        self._max_idle = float(options.get("health_check_interval") or 60)
        self._events = events
        super().__init__()

    def _start_afresh(self) -> None:
        self._pools: dict[float, redis.ConnectionPool] = {}
        self._idle: list[tuple[Line, redis.ConnectionPool]] = []  # stay checked out: the pool costs a third of a call
        self._slots = Slots(self._size)
        self.link = Link(self.name, partial(self.connect_apart, protocol=3), self._answers, self._events)
        self.silent_for = 0.0  # above 0 while the breaker is open
        self.error: tuple[Any, str] | None = None

    async def call(self, io: IO, commands: Sequence[Command], timeout: float, repeatable: bool = False) -> list[Any]:
        """Run the commands in one round trip. Error replies are returned; a failure of the server is raised."""
        if not unforked[0]:
            check_fork()
        if self.silent_for:
            self.check(timeout)
        slots = self._slots
        if not slots.take_now() and not await slots.take(io, timeout):
            raise not_sent(redis.ConnectionError(f"All {self._size} connections to {self.name} are busy."))
        try:
            while True:
                if self.silent_for:  # it may have opened while we queued
                    self.check(timeout)
                try:
                    line, pool = held = self._idle.pop()
                except IndexError:
                    await io.blocking(partial(self._open, timeout))
                    repeatable = False
                    continue
                now = monotonic()
                if (idle := now - line.used_at) > _IDLE_CHECK and (idle > self._max_idle or not line.is_sound()):
                    self._discard(held)
                    continue
                try:
                    replies = await line.exchange(io, commands, timeout)
                    for reply in replies:
                        if isinstance(reply, Exception):
                            await self._handle_errors(io, line, commands, replies, timeout)
                            break
                except BaseException as error:
                    # Also on cancellation: a reply may be on its way, and must not reach the next caller.
                    self._discard(held)
                    if isinstance(error, redis.TimeoutError):
                        self.trip(error, timeout)
                    elif isinstance(error, redis.BusyLoadingError | redis.AuthenticationError):
                        self.trip(error, math.inf)
                    elif repeatable and isinstance(error, redis.ConnectionError):
                        continue
                    raise
                line.used_at = now
                self._idle.append(held)
                return replies
        finally:
            slots.give()

    def check(self, timeout: float) -> None:
        """Raise what the server last failed with, if a call with this timeout would fail too."""
        error = self.error
        if error and self.silent_for >= timeout:
            raise not_sent(error[0](f"Redis at {self.name} is unavailable: {error[1]}"))

    def trip(self, error: Exception, silent_for: float) -> None:
        was_up = not self.silent_for
        known = isinstance(error, redis.TimeoutError | redis.ConnectionError)
        self.error = (type(error) if known else redis.ConnectionError, str(error))
        self.silent_for = max(self.silent_for, silent_for)
        if was_up:
            what = "refused the password" if isinstance(error, redis.AuthenticationError) else "is unavailable"
            log.error("Redis at %s %s (%s). Loaded values come from the source meanwhile.", self.name, what, error)
            self.drop_connections()
            self._events.on_trouble()
            self._events.on_wake(None)

    def probe(self) -> bool:
        """Try a new connection, with a plain call's patience."""
        try:
            self._ping(self.timeout)
        except redis.RedisError as error:
            self.trip(error, self.timeout if isinstance(error, redis.TimeoutError) else math.inf)
            return False
        return True

    def restore(self) -> None:
        self.silent_for = 0.0
        log.warning("Redis at %s is back.", self.name)

    def drop_connections(self) -> None:
        while self._idle:
            try:
                self._discard(self._idle.pop())
            except IndexError:
                return

    def close(self) -> None:
        self.link.close()
        self.drop_connections()

    def connect_apart(self, timeout: float = GUARDED_TIMEOUT, protocol: int = 2) -> Line:
        """A connection outside the pool, which the caller closes."""
        connection = self._pool(timeout, protocol).make_connection()
        connection.connect()
        return Line(connection)

    def _answers(self) -> bool:
        try:
            self._ping(GUARDED_TIMEOUT)
        except redis.RedisError:
            return False
        return True

    def _ping(self, timeout: float) -> None:
        line = self.connect_apart(timeout)
        try:
            # A proxy answers PING itself, whatever has become of the server behind it.
            (reply,) = run(line.exchange(SYNC, [("EXISTS", "~cg:probe")], timeout))
        finally:
            line.connection.disconnect()
        if isinstance(reply, redis.ConnectionError):
            raise reply

    def _pool(self, timeout: float, protocol: int = 2) -> redis.ConnectionPool:
        connect_timeout = self.options.get("socket_connect_timeout") or timeout
        ours: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": connect_timeout if timeout == self.timeout else min(connect_timeout, timeout),
            # Retries would repeat writes. HELLO and CLIENT SETINFO make twemproxy hang up.
            "retry": Retry(NoBackoff(), 0),
            "retry_on_timeout": False,
            "retry_on_error": [],
            "health_check_interval": 0,
            "protocol": protocol,
            "driver_info": None,
            "decode_responses": False,
            "maint_notifications_config": MaintNotificationsConfig(enabled=False),
            "max_connections": 2**31,  # the slots are the limit: the pool would refuse where we queue
        }
        return redis.ConnectionPool(**{**self.options, **ours})

    def _open(self, timeout: float) -> None:
        """Leaves the new connection among the idle ones, where it is not lost if the caller is cancelled."""
        if self.silent_for:
            self.check(timeout)
        timeout = timeout if timeout == self.timeout else GUARDED_TIMEOUT
        pool = self._pools.get(timeout) or self._pools.setdefault(timeout, self._pool(timeout))
        try:
            line = Line(pool.get_connection())
        except redis.RedisError as error:
            self.trip(error, timeout if isinstance(error, redis.TimeoutError) else math.inf)
            not_sent(error)
            raise
        line.used_at = monotonic()
        self._idle.append((line, pool))

    @staticmethod
    def _discard(held: tuple[Line, redis.ConnectionPool]) -> None:
        line, pool = held
        line.connection.disconnect()
        pool.release(line.connection)

    @staticmethod
    async def _handle_errors(
        io: IO, line: Line, commands: Sequence[Command], replies: list[Any], timeout: float
    ) -> None:
        for index, reply in enumerate(replies):
            if isinstance(reply, redis.exceptions.NoScriptError):
                _, sha, *rest = commands[index]
                (replies[index],) = await line.exchange(io, [("EVAL", TEXTS[sha], *rest)], timeout)
            elif isinstance(reply, redis.ReadOnlyError):
                # The name that we connected to may point at a new primary by now.
                raise redis.ConnectionError(f"The server has become a replica: {reply}")
            elif isinstance(reply, redis.ConnectionError):
                raise reply
