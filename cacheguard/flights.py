"""Lets the callers in one process share one wait for a key.

A flight belongs to a lease, not just to a key. A caller joins only after the store has told it that this lease stands,
so it cannot be handed the result of a load that was invalidated before it arrived.
"""

import threading
from typing import Any

from .entry import Entry
from .threads import PerProcess
from .waiting import Signal


class Flight:
    __slots__ = ("key", "token", "done", "loading", "woken", "result", "thread")

    def __init__(self, key: str, token: bytes) -> None:
        self.key, self.token = key, token
        self.done = Signal()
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
