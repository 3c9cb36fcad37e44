"""Lets the callers in one process share one wait for a key.

A flight belongs to a lease, not just to a key. A caller joins only after the store has told it that this lease stands,
so it cannot be handed the result of a load that was invalidated before it arrived.
"""

import threading
from typing import NamedTuple, Protocol

from cacheguard.read.request import Request
from cacheguard.runtime.io import IO, Event
from cacheguard.runtime.process import PerProcess
from cacheguard.stores.base import Mode, Store
from cacheguard.stores.entry import LEASED, Entry, Found


class Loaded(NamedTuple):
    """A result on its way into the store."""

    entry: Entry
    meta: bytes
    ms: int | None


FlightResult = Loaded | Found | Exception | None  # None: ask the store again


class Flight:
    __slots__ = ("key", "token", "done", "awaited", "loading", "woken", "result", "leader", "thread")

    def __init__(self, key: str, token: bytes, leader: object) -> None:
        self.key, self.token, self.leader = key, token, leader
        self.done = Event()
        self.awaited = False
        self.loading = False  # its leader runs the load, and is not yet storing the result
        self.woken: Event | None = None  # its leader waits for another process's load
        self.result: FlightResult = None
        self.thread: int | None = threading.get_ident()  # its leader's, which must not block on it


class Flights(PerProcess):
    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[str, dict[bytes, Flight]] = {}

    def join(self, key: str, token: bytes, leader: object) -> tuple[Flight, bool]:
        """The flight for this lease, and whether the caller leads it."""
        with self._lock:
            flights = self._open.setdefault(key, {})
            if token in flights:
                return flights[token], False
            flight = flights[token] = Flight(key, token, leader)
            return flight, True

    def finish(self, flight: Flight, result: FlightResult) -> None:
        with self._lock:
            flights = self._open.get(flight.key, {})
            if flights.get(flight.token) is flight:
                flights.pop(flight.token, None)
                if not flights:
                    self._open.pop(flight.key, None)
        if not flight.done.fired:
            flight.result = result
        flight.done.fire()
        if flight.woken:
            flight.woken.fire()

    def abandon(self, key: str, leader: object) -> None:
        for flight in list(self._open.get(key, {}).values()):
            if flight.leader is leader:
                self.finish(flight, None)
        with self._lock:
            if self._open.get(key) == {}:  # a signal handler raised in the middle of `join` or `finish`
                self._open.pop(key, None)

    def has_waiters(self) -> bool:
        with self._lock:
            return any(flight.awaited for flights in self._open.values() for flight in flights.values())

    def wake(self, key: str | None) -> None:
        """The key's lease has ended. None stands for every key, after wake-ups may have been lost."""
        if key is not None and key not in self._open:
            return
        with self._lock:
            groups = list(self._open.values()) if key is None else [self._open.get(key, {})]
            flights = [flight for group in groups for flight in list(group.values())]
        for flight in flights:
            if flight.woken:
                flight.woken.fire()
            elif flight.loading and key is not None:
                self.finish(flight, None)  # the load was invalidated, so its waiters need not sit it out


class Caller(Protocol):
    request: Request
    store: Store
    token: bytes
    began: float

    async def ask(self, mode: Mode, over: bytes) -> Found: ...


class _Batch(Event):
    __slots__ = ("found", "following", "thread")

    def __init__(self) -> None:
        self.fired, self.waiters = False, {}
        self.found: Found | None = None
        self.following: list[_Batch] = []  # the first of these asks next, for all of them
        self.thread = threading.get_ident()


class ReadBatcher(PerProcess):
    """Lets a crowd on one key ask the store twice instead of once each.

    A caller that arrives while a read is under way cannot use its answer, which may be older than an invalidation that
    the caller has seen. So all such callers queue, and then one of them reads for the rest.
    """

    def _start_afresh(self) -> None:
        # Threads and tasks queue apart: a blocked thread may be the very loop that another's read needs.
        self._asking: tuple[dict[str, _Batch], ...] = ({}, {})

    async def ask(self, io: IO, key: str, caller: Caller) -> Found:
        asking, ours = self._asking[io.is_async], _Batch()
        try:
            try:
                running = asking.setdefault(key, ours)
                if running is not ours:
                    running.following.append(ours)
                    first = running.following[0]
                    awaited = running if first is ours else first
                    if not io.is_async and ours.thread in (running.thread, awaited.thread):
                        # A signal handler cannot wait for the call that it interrupted.
                        return await caller.ask("need", b"")
                    await io.wait(awaited, 1.0)
                    if first is not ours:
                        return first.found or await caller.ask("need", b"")
                    asking[key] = ours
                found = await caller.ask("need", b"")
                if running is not ours:  # others may wait for this answer
                    ours.found = found._replace(granted=False, lease=LEASED + caller.token) if found.granted else found
                return found
            finally:
                _end(asking, key, ours)
        except BaseException:
            _end(asking, key, ours)  # again, in case a signal handler raised in the middle of that
            raise


def _end(asking: dict[str, _Batch], key: str, batch: _Batch) -> None:
    if asking.get(key) is batch:
        asking.pop(key, None)
    batch.fire()
