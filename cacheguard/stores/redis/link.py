"""The one connection on which a server tells this process of writes (client tracking) and of ended leases (pub/sub).

A key is watched by reading it again on this same connection, without waiting. Replies and notices then arrive in the
order in which things happened on the server:

    1. A caller reads v1 on a pooled connection.
    2. Someone writes v2.
    3. The link's own GET answers v2, which is not v1: the watch never comes alive.

A write after step 3 brings a notice instead. Whoever finds bytes on the socket applies them: a caller before a hit, or
the link's thread, which also sends the heartbeat.
"""

import contextlib
import math
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import hiredis
import redis

from ...local import Watch
from ...process import may_start_threads
from ...threads import log, spawn
from ...waiting import SYNC, Signal, run
from .line import INCOMPLETE, Line

CHANNEL = "~cg:wake"
TRUST = 0.95  # seconds from when an answered heartbeat was sent
_HEARTBEAT = 0.25
_DOZE = 0.125
_MAX_UNANSWERED = 1000
_PING = hiredis.pack_command(("PING",))


def _nothing_pending() -> bool:
    return False


class Link:
    def __init__(self, name: str, connect: Callable[[], Line], server_answers: Callable[[], bool], events: Any) -> None:
        self._name, self._events = name, events
        self._connect, self._server_answers = connect, server_answers
        self._lock = threading.RLock()
        self._line: Line | None = None
        self._watches: weakref.WeakValueDictionary[str, Watch] = weakref.WeakValueDictionary()
        self._asked: deque[Callable[[Any], None]] = deque()  # what to do with each reply that is still to come
        self._started = self._closed = self._told = False
        self.tracks = self.wakes = self.draining = False
        self._roused = Signal()
        self.trusted_until = 0.0
        self.pending: Callable[[], Any] = _nothing_pending

    def start(self) -> None:
        if not self._started and may_start_threads():
            with self._lock:
                first, self._started = not self._started, True
            if first:
                spawn("link", self._run)

    def listen(self) -> bool:
        """A caller is about to wait. Whether it will be woken."""
        self.start()
        self._roused.fire()
        return self.wakes

    def close(self) -> None:
        self._closed = True
        self.trusted_until = 0.0

    def watch(self, key: str, expected: bytes | None, shared: bool) -> Watch | None:
        """`shared` keys, such as tags, have one watch for all the copies that depend on them."""
        self.start()
        if self.pending():  # or replies would pile up in Redis while there are no hits
            self.drain()
        with self._lock:
            if not self.tracks or len(self._asked) > _MAX_UNANSWERED or len(key) > 4096:
                return None
            if old := self._watches.get(key):
                if shared and old.expected == expected and not 0 < old.until < monotonic():
                    return old
                old.kill()
            watch = self._watches[key] = Watch(self, expected)
            self._asked += (
                partial(self._confirm_value, key, watch, shared),
                partial(self._confirm_ttl, watch, monotonic()),
            )
            self._send(hiredis.pack_command(("GET", key)) + hiredis.pack_command(("PTTL", key)))
            return watch

    def forget(self, key: str) -> None:
        """This process has written the key, and need not wait for the notice."""
        if key in self._watches:
            with self._lock:
                if watch := self._watches.pop(key, None):
                    watch.kill()

    def drain(self) -> None:
        woken: list[str | None] = []
        with self._lock:
            line = self._line
            if line is None:
                return
            self.draining = True
            try:
                while line.receive():
                    while (reply := line.next_reply()) is not INCOMPLETE:
                        if type(reply) is not hiredis.PushNotification:
                            self._asked.popleft()(reply)
                        elif reply[0] == b"invalidate":
                            self._invalidate(reply[1])
                        elif reply[0] == b"message":
                            woken.append(reply[2].decode(errors="replace"))
                    if not self.pending():
                        break
            except redis.RedisError:
                self._distrust()
            except BaseException:  # interrupted with a notice in hand
                self._distrust()
                raise
            finally:
                self.draining = False
        for key in woken:
            self._events.on_wake(key)

    def _confirm_value(self, key: str, watch: Watch, shared: bool, value: Any) -> None:
        watch.answered = True
        if value != watch.expected:
            watch.kill()
            if self._watches.get(key) is watch:
                del self._watches[key]
        if not shared:
            watch.expected = None

    @staticmethod
    def _confirm_ttl(watch: Watch, asked_at: float, ttl: Any) -> None:
        if not watch.dead and isinstance(ttl, int):
            watch.until = math.inf if ttl < 0 else asked_at + ttl / 1000

    def _invalidate(self, keys: list[bytes] | None) -> None:
        if keys is None:
            self._flush()
            return
        for raw in keys:
            key = raw.decode(errors="replace")
            watch = self._watches.get(key)
            # While its GET is unanswered, a notice is of a write before that GET, which the answer will show.
            if watch and watch.answered:
                watch.kill()
                del self._watches[key]

    def _flush(self) -> None:
        for watch in list(self._watches.values()):
            watch.kill()
        self._watches.clear()
        self._events.on_flush()

    def _distrust(self) -> None:
        """Notices may have been lost. The thread closes the socket, since it may be waiting on it."""
        self.trusted_until = 0.0
        self.pending = _nothing_pending
        self._line = None
        self.tracks = self.wakes = False
        self._asked.clear()
        self._flush()

    def _send(self, data: bytes) -> None:
        try:
            if self._line and self._line.send(data) < len(data):
                self._distrust()
        except redis.RedisError:
            self._distrust()

    def _beat(self, sent_at: float, reply: Any) -> None:
        if not self._closed:
            self.trusted_until = sent_at + TRUST

    def _run(self) -> None:
        refusals = 0
        while not self._closed and self._events.alive:
            try:
                line = self._connect()
            except redis.RedisError as error:
                refusals = refusals + 1 if self._server_answers() else 0
                if refusals == 3:
                    self._say_unsupported(error)
                time.sleep(0.2 if refusals < 3 else 30)
                continue
            refusals = 0
            with contextlib.suppress(redis.RedisError):
                self._serve(line)
            with self._lock:
                self._distrust()
            line.connection.disconnect()
            self._events.on_wake(None)
            time.sleep(0.05)

    def _serve(self, line: Line) -> None:
        sent_at = monotonic()
        tracking, subscription = run(line.exchange(SYNC, [("CLIENT", "TRACKING", "ON"), ("SUBSCRIBE", CHANNEL)], 1))
        for reply in (tracking, subscription):
            if isinstance(reply, redis.ConnectionError):
                raise reply
        if isinstance(tracking, Exception):
            self._say_unsupported(tracking)
        with self._lock:
            self._line, self.pending = line, _readiness(line.fd)
            self.tracks, self.wakes = not isinstance(tracking, Exception), not isinstance(subscription, Exception)
            self._beat(sent_at, None)
        self._events.on_wake(None)
        unanswered = 0
        while self._line is line and not self._closed and self._events.alive and unanswered < 6:
            left = max(sent_at + _HEARTBEAT - monotonic(), 0)
            self._roused = roused = Signal()
            # Hits apply notices themselves. Waking for each one would only take the GIL from them.
            listening = self._events.has_waiters()
            run(SYNC.ready(line.fd, left) if listening else SYNC.wait(roused, min(left, _DOZE)))
            self.drain()
            if monotonic() >= sent_at + _HEARTBEAT:
                # Counted, not timed: a process that was too busy to run this thread has lost no notice.
                unanswered = 0 if self.trusted_until >= sent_at + TRUST else unanswered + 1
                if unanswered == 1:
                    self._events.on_wake(None)  # waiters find out for themselves whether the server is gone
                with self._lock:
                    sent_at = monotonic()
                    self._asked.append(partial(self._beat, sent_at))
                    self._send(_PING)

    def _say_unsupported(self, error: Exception) -> None:
        if not self._told:
            self._told = True
            log.warning("Redis at %s offers no client tracking (%s), so the local tier is off.", self._name, error)


def _readiness(fd: int) -> Callable[[], Any]:
    """The cheapest thread-safe way to ask whether bytes wait. It runs before every local hit."""
    if hasattr(select, "epoll"):
        poller = select.epoll(1)
        poller.register(fd, select.EPOLLIN)
        return partial(poller.poll, 0, 1)
    return lambda: True  # macOS, and gevent, which removes epoll: reading is the cheapest test there
