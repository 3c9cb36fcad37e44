"""The tables that live entries follow, and this process's side of the marks in stores/marks.py.

A reader has a table followed before it queries it. A writer sends nothing for a table that its copy of the list lacks.
That copy is watched, but the notice of a change can be late:

    1. A reader has the table followed, and loads a row.
    2. A writer changes the row. It has no notice yet, and sends nothing.
    3. Within a second, or as it exits, the writer asks again. The table was followed before its write, so it ends it.
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from time import monotonic

from cacheguard.errors import StoreDown
from cacheguard.read.dependencies import Dependencies, Moment
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import PerProcess, at_exit, check_fork
from cacheguard.runtime.threads import Ticker
from cacheguard.stores.base import Store
from cacheguard.stores.marks import ANY_TABLE, EVERYTHING, Tables, deletion, notice_key, space_of, unnamed
from cacheguard.stores.watch import Watch

_ASK_AGAIN, _ASK_AGAIN_UNWATCHED = 60.0, 1.0  # seconds
_BUSY_FOR = 3600.0
_DRIFT = 2e-4  # by which two clocks' speeds may differ
_FOLLOW_MS = 600_000  # until a load has ended, and says how long its entry needs


class FollowedTables(PerProcess):
    def __init__(self, store: Store, namespace: str) -> None:
        self._store, self.space = store, space_of(namespace)
        self._ticker = Ticker("rows", 0.7, self._check_skipped)
        super().__init__()

    def _start_afresh(self) -> None:
        self._copy: tuple[Tables, Watch | None, float] = ({}, None, 0.0)  # and when it is due
        self._skipped: dict[str, float] = {}  # when each table was last written without telling the store
        self._written_at: dict[str, int] = {}  # by the store's clock
        self._heard = (0, 0.0)  # a time by the store's clock, and when it had reached this process
        self.migrated_at = 0.0  # when a load last found that the schema may have changed

    def moment(self, at: float, lag: float) -> Moment:
        return Moment(at, lag, self._store_time(at - lag))

    def _store_time(self, at: float) -> float:
        """The store's clock showed at least this at that moment. No two hosts' clocks are compared, only durations."""
        time, heard_at = self._heard
        return time and time + ((at - heard_at) - abs(at - heard_at) * _DRIFT) * 1e6

    def _hear(self, time: int, asked_at: float) -> None:
        """The quickest answer says most. An earlier one is dropped too if the store's clock has been set back."""
        now = monotonic()
        if not time <= self._store_time(now) <= time + (now - asked_at) * 1e6:
            self._heard = (time, now)

    async def tables(self, io: IO) -> Tables:
        """As last heard. A write that relies on an old answer ends more than it had to, and never less."""
        check_fork()
        _, watch, due = self._copy
        if monotonic() > due or (watch and not watch.holds() and watch.dead):
            await self._ask(io, ())
        return self._copy[0]

    async def follow(self, io: IO, columns: Collection[tuple[str, str]]) -> None:
        """Each is a table and its column, or "" for the table alone."""
        tables = await self.tables(io)
        if missing := [(table, column) for table, column in columns if column not in tables.get(table, ())]:
            await self._ask(io, missing)

    @property
    def follows_any(self) -> bool:
        return bool(self._copy[0])

    def is_busy(self, table: str) -> bool:
        """Whether a load of this process has found that the table was written within the last hour."""
        return table in self._written_at and self._written_at[table] > self._store_time(monotonic() - _BUSY_FOR)

    def may_skip(self, table: str) -> bool:
        """For a write that has been committed. True if the store need not hear of it."""
        tables, watch, _ = self._copy
        if table in tables or ANY_TABLE in tables or not (watch and watch.holds()):
            return False
        is_first, self._skipped[table] = not self._skipped, monotonic()
        if is_first:
            at_exit.add(self._check_skipped)
            self._ticker.start()
        return True

    async def stamps(self, io: IO, read: Dependencies, ms: int) -> dict[str, str] | None:
        """The stamps of the rows that a load read. None if one of them has been written since."""
        marks, asked_at = list({EVERYTHING, *read.marks}), monotonic()
        found = await self._store.stamp_rows(io, self.space, marks, {table for table, _ in read.columns}, ms)
        self._hear(found.now, asked_at)

        def is_after(time: float, moment: Moment) -> bool:
            return time > max(min(moment.after, found.now - 1), self._store_time(moment.at - moment.lag))

        written = dict(zip(marks, found.written, strict=True))
        missed = [mark for mark, moment in read.marks.items() if is_after(written[mark], moment)]
        self._written_at |= {table: written[table] for table, _ in read.columns if written.get(table)}
        if EVERYTHING in missed:
            self.migrated_at = monotonic()
        for (table, column), moment in read.columns.items():
            if is_after(found.tables.get(table, {}).get(column, math.inf), moment):
                self._copy = (self._copy[0], None, 0.0)  # it may have said that the column was followed
                return None
        if missed:
            return None
        return {self.space + mark: stamp.decode() for mark, stamp in zip(marks, found.stamps, strict=True)}

    def keys_of_table(self, table: str) -> list[str]:
        """What ends every entry that has read the table."""
        return [self.space + mark for mark in (table, unnamed(table), deletion(table), ANY_TABLE)]

    def close(self) -> None:
        self._ticker.stop()
        at_exit.discard(self._check_skipped)
        self._check_skipped()

    def _check_skipped(self) -> None:
        if self._skipped:
            run(self._ask(SYNC, ()))

    async def _ask(self, io: IO, columns: Collection[tuple[str, str]]) -> None:
        skipped = self._skipped.copy()
        missed: Collection[str] = skipped
        asked_at, self._copy = monotonic(), (self._copy[0], None, monotonic() + _ASK_AGAIN_UNWATCHED)
        with contextlib.suppress(StoreDown):
            found = await self._store.follow(io, self.space, columns, _FOLLOW_MS)
            watch = self._store.watch(notice_key(self.space), found.notice, shared=True)
            self._hear(found.now, asked_at)
            self._copy = (found.tables, watch, asked_at + (_ASK_AGAIN if watch else _ASK_AGAIN_UNWATCHED))
            missed = [
                table
                for table, at in skipped.items()
                if _is_followed_by(found.tables, table, found.now - (asked_at - at) * 1e6)
            ]
        if missed:
            await self._store.invalidate(io, [key for table in missed for key in self.keys_of_table(table)])
        for table, at in skipped.items():
            if self._skipped.get(table) == at:
                self._skipped.pop(table, None)


def _is_followed_by(tables: Mapping[str, Mapping[str, int]], table: str, time: float) -> bool:
    return any(tables[name][""] < time for name in (table, ANY_TABLE) if name in tables)
