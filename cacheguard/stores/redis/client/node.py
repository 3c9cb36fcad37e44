"""One Redis server: its connections and its breaker.

While the breaker is open, guarded calls fail at once. Plain calls do so only if they would fail too: a pause that is
too long for a guarded read, or a server that only refuses writes, does not log anybody out.

Waiting for one of our own connections is no failure of the server's, and has no short timeout.
"""

import math
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, cast

import redis

from cacheguard.runtime import tracing
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import PerProcess, check_fork, unforked
from cacheguard.runtime.semaphore import Semaphore
from cacheguard.runtime.threads import ThrottledLog, log
from cacheguard.stores.keys import shown_key
from cacheguard.stores.redis.client import scripts
from cacheguard.stores.redis.client.connection import Command, Connection
from cacheguard.stores.redis.client.connector import Connector
from cacheguard.stores.redis.client.health import REDIRECTS, absent_key, health_check, is_failure, key_of
from cacheguard.stores.redis.client.tracker import Owner, Tracker

GUARDED_TIMEOUT = 0.5
PLAIN_TIMEOUT = 2.0
MAX_CONNECTIONS = 50
_QUEUE_TIMEOUT = 60.0
_RESERVE = 2  # further connections for threads, which must not wait behind a crowd of tasks or a blocked loop
_RETRY_GROWTH = 1.0  # seconds after a refused connection in which we make do with those that we have
_IDLE_CHECK = 0.05  # a connection idle for longer may have been closed by the server
_NAME_CHECK = 5.0


def not_sent(error: redis.RedisError) -> redis.RedisError:
    """Mark a failure that came before anything went to the server. It keeps the type that callers know."""
    vars(error)["not_sent"] = True
    return error


class Outage(NamedTuple):
    kind: type[redis.RedisError]
    message: str
    silent_for: float  # how long the server gave no answer; 0 if it answers with errors, inf if it refuses connections
    key: str  # that it failed on; behind a proxy, others may be fine


class Node(PerProcess):
    def __init__(self, options: dict[str, Any], events: Owner, replica: bool = False, direct: bool = False) -> None:
        """`options` are a redis-py pool's arguments."""
        self.options = options = dict(options)
        self.name = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.timeout = float(options.get("socket_timeout") or PLAIN_TIMEOUT)
        self._size = int(options.pop("max_connections", None) or MAX_CONNECTIONS)
        # A firewall forgets an idle connection without a word, and a call on it would hang.
        self._max_idle = float(options.get("health_check_interval") or 60)
        self._events, self._replica, self._log = events, replica, ThrottledLog()
        # A proxy needs a key to route by, and a Cluster node would redirect one. `direct` says that it is no proxy.
        self._ask_epoch = ("EVAL", scripts.TEXTS[scripts.EPOCH], *(["0"] if direct else ["1", absent_key("")]))
        super().__init__()

    def _start_afresh(self) -> None:
        self._connector = Connector(self.options, self.timeout)
        self._idle: list[Connection] = []
        self._connections: set[weakref.ref[Connection]] = set()  # the pool's, idle or not
        self._slots = Semaphore(self._size, _RESERVE)
        self._opened_at = self._grow_at = 0.0
        self.epoch, self._was_gone = b"", False
        self.may_be_replaced = False  # the sentinels are seldom asked
        self.tracker = Tracker(self, self._events)
        self.outage: Outage | None = None

    def _span(self, commands: Sequence[Command]) -> AbstractContextManager[object]:
        """It names the last command and its key. Values stay out of it."""
        name, key = str(commands[-1][0]), shown_key(str(key_of(commands[-1])))[:200]
        given = {"db.system.name": "redis", "db.operation.name": name, "db.query.text": f"{name} {key}".strip()}
        return tracing.span(
            name, {**given, "server.address": self.name, "db.operation.batch.size": len(commands)}, True
        )

    async def call(
        self,
        io: IO,
        commands: Sequence[Command],
        timeout: float | None,
        repeatable: bool = False,
        is_traced: bool = False,
    ) -> list[Any]:
        """Run the commands in one round trip. Error replies are returned; a failure of the connection is raised.

        A guarded call has a timeout. A plain one has None, which stands for the user's own.
        """
        if io.is_batch:
            return await cast(Any, io).exchange(self, commands, timeout, repeatable)
        if not is_traced and tracing.is_recording():
            with self._span(commands):
                return await self.call(io, commands, timeout, repeatable, is_traced=True)
        if not unforked[0]:
            check_fork()
        if self.outage:
            self.check(timeout)
        slots, ticket, connection = self._slots, object(), None
        try:
            try:
                if not slots.enter(ticket):
                    await self._queue(io, ticket, timeout)
                while True:
                    idle, now = self._idle, monotonic()
                    try:
                        connection = idle.pop()
                    except IndexError:
                        if await io.blocking(partial(self._grow, timeout)):
                            repeatable = False
                        else:
                            slots.leave(ticket)
                            slots.enter(ticket)
                            await self._queue(io, ticket, timeout)
                        continue
                    if (rest := now - connection.used_at) > _IDLE_CHECK and (
                        rest > self._max_idle or not connection.is_sound()
                    ):
                        connection.close()
                        continue
                    try:
                        replies = await connection.exchange(io, commands, timeout or self.timeout)
                        for reply in replies:
                            if isinstance(reply, Exception):
                                await self._handle_errors(io, connection, commands, replies, timeout or self.timeout)
                                break
                    except redis.RedisError as error:
                        connection.abort()
                        if isinstance(error, redis.TimeoutError):
                            self.trip(error, timeout or self.timeout, key_of(commands[-1]))
                        elif isinstance(error, redis.BusyLoadingError | redis.AuthenticationError):
                            self.trip(error, math.inf)
                        elif isinstance(error, redis.ConnectionError):
                            self._doubt_idle()
                            if repeatable:
                                continue
                        raise
                    if idle is self._idle:  # else all connections have been dropped meanwhile
                        connection.used_at, done, connection = now, connection, None
                        idle.append(done)
                    if self._grow_at and now > self._grow_at:
                        self._grow_at, slots.limit = 0.0, self._size
                    return replies
            finally:
                if connection:  # cancelled or interrupted: a late reply must not reach the next caller
                    connection.close()
                slots.leave(ticket)
        except BaseException:
            slots.leave(ticket)  # again, in case a signal handler raised in the middle of that
            raise

    def check(self, timeout: float | None) -> None:
        """Raise what the server last failed with, if this call would fail too."""
        outage = self.outage
        if outage and (timeout or outage.silent_for >= self.timeout):
            raise not_sent(outage.kind(f"Redis at {self.name} is unavailable: {outage.message}"))

    def trip(self, error: Exception, silent_for: float, key: str = "") -> None:
        before = self.outage
        kind = type(error) if isinstance(error, redis.TimeoutError | redis.ConnectionError) else redis.ConnectionError
        self._events.on_trouble()
        self.outage = Outage(kind, str(error), silent_for, key or (before.key if before else ""))
        if not before:
            what = "refused the password" if isinstance(error, redis.AuthenticationError) else "is unavailable"
            log.error("Redis at %s %s (%s). Loaded values come from the source meanwhile.", self.name, what, error)
            self.drop_connections()
            self._events.on_outage()
            self._events.on_wake(None)

    def has_recovered(self, timeout: float) -> bool:
        """Try a new connection, and a write on it."""
        key = self.outage.key if self.outage else ""
        try:
            connection = self.connect(timeout)
            try:
                (reply,) = run(connection.exchange(SYNC, [health_check(key, not self._replica)], timeout))
            finally:
                connection.close()
        except redis.RedisError as error:
            self.trip(error, timeout if isinstance(error, redis.TimeoutError) else math.inf)
            return False
        if is_failure(reply):
            self.trip(reply, 0)
        return not is_failure(reply)

    def restore(self) -> None:
        self.drop_connections()  # plain calls may have opened some to a server that the name has since left
        self.outage, self._grow_at, self._slots.limit = None, 0.0, self._size
        log.warning("Redis at %s is back.", self.name)

    @property
    def is_due_for_name_check(self) -> bool:
        """A name can move while the old server goes on as before. Only a new connection shows that, or a new epoch."""
        in_use = self.tracker.tracks or any(connection.used_at > self._opened_at for connection in self._idle[-1:])
        return in_use and monotonic() > self._opened_at + _NAME_CHECK

    @property
    def name_holds_until(self) -> float:
        return 0.0 if self.may_be_replaced else self._opened_at + _NAME_CHECK + 1

    @property
    def is_idle(self) -> bool:
        is_unused = self._slots.is_empty and all(each.used_at < monotonic() - 1 for each in self._idle[-1:])
        return is_unused and self.tracker.is_idle

    def answers(self) -> bool:
        try:
            self.connect(GUARDED_TIMEOUT).close()
        except redis.RedisError:
            return False
        return True

    def connect(self, timeout: float, protocol: int = 2) -> Connection:
        """A new connection. The first exchange shows whether the server took it, and which server that is."""
        self._opened_at, connection = monotonic(), None
        try:
            connection = self._connector.open(timeout, protocol)
            (reply,) = run(connection.exchange(SYNC, [self._ask_epoch], timeout))
            if isinstance(reply, redis.ConnectionError):
                raise reply
        except BaseException as error:
            if connection:
                connection.close()
            self._was_gone |= isinstance(error.__cause__, ConnectionRefusedError | FileNotFoundError)
            raise
        if isinstance(reply, bytes):
            before, was_gone = self.epoch, self._was_gone
            connection.epoch, self.epoch, self._was_gone = reply, reply, False
            if before and before != reply:
                self.drop_connections()
                self.tracker.reset()
                self._events.on_new_server(self.name, old_may_live=not was_gone)
        return connection

    def drop_connections(self) -> None:
        idle, self._idle = self._idle, []
        while idle:
            try:
                idle.pop().close()
            except IndexError:
                return

    def _doubt_idle(self) -> None:
        """Connections tend to break together. Have the idle ones checked, however lately they were used."""
        for connection in self._idle.copy():
            connection.used_at -= _IDLE_CHECK

    def close(self) -> None:
        self.tracker.close()
        self.drop_connections()

    async def _queue(self, io: IO, ticket: object, timeout: float | None) -> None:
        if not await self._slots.wait(io, ticket, _QUEUE_TIMEOUT):
            raise not_sent(redis.ConnectionError(f"All {self._size} connections to {self.name} are busy."))
        if self.outage:  # the breaker may have opened meanwhile
            self.check(timeout)

    def _grow(self, timeout: float | None) -> bool:
        """Add an idle connection, where it is not lost if the caller is cancelled. False: wait for one that is busy."""
        if self.outage:
            self.check(timeout)
        patience = GUARDED_TIMEOUT if timeout else self.timeout
        try:
            connection = self.connect(patience)
        except redis.RedisError as error:
            working = sum(bool((opened := each()) and opened.is_open) for each in self._connections.copy())
            if isinstance(error, redis.TimeoutError) or not working:
                self.trip(error, patience if isinstance(error, redis.TimeoutError) else math.inf)
                raise not_sent(error) from error.__cause__
            # Such as "max number of clients reached". If the server is really gone, the others will fail too.
            self._log.warn("grow", "Redis at %s takes no more connections (%s).", self.name, error)
            self._grow_at, self._slots.limit = monotonic() + _RETRY_GROWTH, min(working, self._size)
            return False
        connection.used_at = monotonic()
        self._connections.add(weakref.ref(connection, self._connections.discard))
        self._idle.append(connection)
        if connection.epoch and connection.epoch != self.epoch:  # the name moved while we connected
            self.drop_connections()
        self._events.on_connect()
        return True

    async def _handle_errors(
        self, io: IO, connection: Connection, commands: Sequence[Command], replies: list[Any], timeout: float
    ) -> None:
        refused = None
        for index, command in enumerate(commands):
            if isinstance(replies[index], redis.exceptions.NoScriptError):
                (replies[index],) = await connection.exchange(io, [scripts.with_text(command)], timeout)
            if isinstance(replies[index], redis.ConnectionError):
                raise replies[index]
            if isinstance(replies[index], Exception) and not isinstance(replies[index], REDIRECTS):
                refused = key_of(command)
        if refused is not None and not self.outage:
            (health,) = await connection.exchange(io, [health_check(refused, not self._replica)], timeout)
            if is_failure(health):
                self.trip(health, 0, refused)
