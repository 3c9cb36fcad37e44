"""A semaphore for threads, greenlets and tasks on any loop."""

from time import monotonic

from cacheguard.runtime.io import IO, Event

_RESERVE_AFTER = 0.05


class Semaphore:
    """The first `limit` tickets in the queue hold it.

    It takes no lock, and leaving twice does no harm. So a signal handler can neither deadlock on it nor lose a slot.
    """

    def __init__(self, limit: int, reserve: int = 0) -> None:
        """The `reserve` is further slots, for threads that have waited for a moment."""
        self.limit = limit
        self._tickets: list[object] = []
        self._waiting: dict[object, Event] = {}
        self._reserve = Semaphore(reserve) if reserve else None

    @property
    def queued(self) -> int:
        return max(len(self._tickets) - self.limit, 0)

    @property
    def is_empty(self) -> bool:
        return not self._tickets

    @property
    def is_full(self) -> bool:
        return len(self._tickets) >= self.limit

    def enter(self, ticket: object) -> bool:
        """Join the queue. True if that gave a slot. Either way, `leave` must follow."""
        self._tickets.append(ticket)
        return len(self._tickets) <= self.limit

    async def wait(self, io: IO, ticket: object, timeout: float) -> bool:
        deadline, turn, reserve = monotonic() + timeout, Event(), None if io.is_async else self._reserve
        try:
            self._waiting[ticket] = turn
            self._hand_over()
            if reserve and not await io.wait(turn, min(timeout, _RESERVE_AFTER)):
                reserve._waiting[ticket] = turn
                reserve.enter(ticket)
                reserve._hand_over()
            return await io.wait(turn, deadline - monotonic())
        finally:
            self._waiting.pop(ticket, None)
            if reserve:
                reserve._waiting.pop(ticket, None)

    def leave(self, ticket: object) -> None:
        try:  # noqa: SIM105 - every call to Redis passes here
            self._tickets.remove(ticket)
        except ValueError:
            pass
        if self._waiting:
            self._hand_over()
        if self._reserve and self._reserve._tickets:
            self._reserve.leave(ticket)

    def _hand_over(self) -> None:
        for ticket in self._waiting.keys() & self._tickets[: self.limit]:
            if turn := self._waiting.get(ticket):
                turn.fire()
                self._waiting.pop(ticket, None)
