"""Lets the callers in one process share one wait for a key.

A flight belongs to a lease, not just to a key. A caller joins only after the store has told it that this lease stands,
so it cannot be handed the result of a load that was invalidated before it arrived.
"""

import threading
from typing import Any

from .entry import Entry, Found
from .process import PerProcess
from .waiting import IO, Signal


class Flight:
    __slots__ = ("key", "token", "done", "awaited", "loading", "woken", "result", "thread")

    def __init__(self, key: str, token: bytes) -> None:
        self.key, self.token = key, token
        self.done = Signal()
        self.awaited = False
        self.loading = False  # its leader runs the load, and is not yet storing the result
        self.woken: Signal | None = None  # its leader waits for another process's load
        self.result: Entry | Exception | None = None  # None: ask the store again
        self.thread: Any = None  # set when a task leads it


class Flights(PerProcess):
    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, dict[bytes, Flight]] = {}

    def join(self, key: str, token: bytes) -> tuple[Flight, bool]:
        """The flight for this lease, and whether the caller leads it."""
        with self._lock:
            flights = self._open.setdefault(key, {})
            if token in flights:
                return flights[token], False
            flight = flights[token] = Flight(key, token)
            return flight, True

    def finish(self, flight: Flight, result: Entry | Exception | None) -> None:
        with self._lock:
            flights = self._open.get(flight.key, {})
            if flights.get(flight.token) is flight:
                del flights[flight.token]
                if not flights:
                    del self._open[flight.key]
        if not flight.done.fired:
            flight.result = result
            flight.done.fire()
            if flight.woken:
                flight.woken.fire()

    def has_waiters(self) -> bool:
        with self._lock:
            return any(flight.awaited for flights in self._open.values() for flight in flights.values())

    def wake(self, key: str | None) -> None:
        """The key's lease has ended. None stands for every key, after wake-ups may have been lost."""
        if key is not None and key not in self._open:
            return
        with self._lock:
            groups = list(self._open.values()) if key is None else [self._open.get(key, {})]
            flights = [flight for group in groups for flight in group.values()]
        for flight in flights:
            if flight.woken:
                flight.woken.fire()
            elif flight.loading and key is not None:
                self.finish(flight, None)  # the load was invalidated, so its waiters need not sit it out


class _Turn(Signal):
    __slots__ = ("found", "batch")

    def __init__(self) -> None:
        super().__init__()
        self.found: Found | None = None
        self.batch: list[_Turn] | None = None  # set if it is to ask, for itself and for these


class Questions(PerProcess):
    """Lets a crowd on one key ask the store twice instead of once each.

    A caller that arrives while a read is under way cannot use its answer, which may be older than an invalidation that
    the caller has seen. So all such callers queue, and then one of them reads for the rest.
    """

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        # Threads and tasks queue apart: a blocked thread may be the very loop that another's read needs.
        self._queues: tuple[dict[str, list[_Turn]], ...] = ({}, {})

    def begin(self, io: IO, key: str) -> _Turn | None:
        """None if the caller is to ask now, and then call `end`. Otherwise its place in the queue."""
        queues = self._queues[io.is_async]
        with self._lock:
            if key not in queues:
                queues[key] = []
                return None
            queues[key].append(turn := _Turn())
            return turn

    async def wait(self, io: IO, key: str, turn: _Turn) -> None:
        """Afterwards the turn has an answer, or a batch to ask for, or neither: then the caller asks alone."""
        try:
            await io.wait(turn, 1.0)
        except BaseException:
            if not self._withdraw(turn):
                self.end(io, key, turn.batch, None)
            raise
        self._withdraw(turn)

    def end(self, io: IO, key: str, batch: list[_Turn] | None, found: Found | None) -> None:
        queues, following = self._queues[io.is_async], None
        with self._lock:
            if queue := queues.pop(key, None):
                if queue := [turn for turn in queue if not turn.fired]:
                    queues[key], following = [], queue[0]
                    following.batch = queue[1:]
        if following:
            following.fire()
        for turn in batch or ():
            turn.found = found
            turn.fire()

    def _withdraw(self, turn: _Turn) -> bool:
        """False if it has been chosen to ask."""
        with self._lock:
            turn.fired = True
            return turn.batch is None
