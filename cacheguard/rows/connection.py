"""Every statement of the site passes through here, on its way to reads.py, writes.py or commits.py.

An ORM's adapter subclasses `Connection`, calls `execute` for each statement, and says when a transaction ends. Further
out, above whatever logs or counts queries, it lets `share` answer them: see sharing.py.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from time import monotonic
from typing import Any

from cacheguard.read.leases import holding
from cacheguard.rows.answers import Answer
from cacheguard.rows.changes import Change
from cacheguard.rows.commits import Transactional
from cacheguard.rows.cursors import Call
from cacheguard.rows.queries import rows_read, rows_with_keys
from cacheguard.rows.reads import note_rows
from cacheguard.rows.sharing import SharedQueries
from cacheguard.rows.statements import UNKNOWN, Kind, Statement, classify
from cacheguard.rows.writes import end_everything, report, run_write
from cacheguard.runtime.counters import request_cost

_QUERIES = (Kind.READ, Kind.WRITE, Kind.UNKNOWN)
_asks_database = ContextVar("cacheguard.asks_database", default=False)


def from_database[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call it, and let its queries go to the database."""
    with _asks_database.set(True):
        return function(*args, **kwargs)


class Connection(Transactional):
    @abstractmethod
    def request_queries(self) -> SharedQueries | None:
        """Those of the request that is being served, if its policy shares them."""

    def may_share(self) -> bool:
        return self.request_queries() is not None and not _asks_database.get()

    def share[T](self, sql: str, params: Any, run: Callable[[], T], give: Callable[[Answer], T]) -> T:
        """`run` asks the database in the ORM's own way. `give` makes the same result of a stored answer."""
        queries, run_alone = self.request_queries(), functools.partial(from_database, run)
        return queries.serve(self, sql, params, run_alone, give) if queries else run()

    def execute(self, call: Call) -> Any:
        statement = classify(call.sql)
        self.catch_up()
        if (cost := request_cost.get()) and statement.kind in _QUERIES:
            call = Call(*call[:4], functools.partial(cost.query, call.run), call.replace)
            cost.has_written |= statement.kind is not Kind.READ
        if statement.calls and self.vendor == "postgresql" and statement.calls & self.functions().writing:
            statement = UNKNOWN
        if statement.kind in (Kind.HARMLESS, Kind.BEGIN) or "set_config" in statement.calls or statement.is_several:
            self.settings().note(call.sql, call.params, self.transaction is not None)
        if statement.locks and (self.transaction or statement.kind is Kind.BEGIN):
            self.holds_locks = True
        if statement.kind is Kind.READ:
            return self._read(statement, call)
        if statement.kind is Kind.WRITE:
            return run_write(self, statement, call)
        if statement.kind is not Kind.UNKNOWN:
            return self.control(statement, call)
        with self.around(statement):
            result = call.run(call.params)
            if self.vendor == "sqlite" and call.cursor.description:  # it is done only after its last row
                call.read_rows()
            return result

    def _read(self, statement: Statement, call: Call) -> Any:
        if holding.get():
            self.note_uncommitted()
            note_rows(self, functools.partial(rows_read, self, statement, call.sql, call.params))
        if queries := self.request_queries():
            queries.note_sent(by_load=bool(self.on_read))
        self.snapshot_at = self.snapshot_at or monotonic()
        result = call.run(call.params)
        if self.on_read:
            self.on_read(call)
        return result

    @contextlib.contextmanager
    def around(self, statement: Statement) -> Iterator[None]:
        """For a statement of which nothing is known but its kind, and the tables that it writes."""
        self.catch_up()
        if statement.kind in (Kind.READ, Kind.UNKNOWN):
            self.note_uncommitted()
            note_rows(self, lambda catalog: None)
        try:
            yield
        finally:
            if statement.kind is Kind.UNKNOWN:
                end_everything(self)
            else:
                report(self, [Change(table) for table in statement.tables])

    def migrated(self) -> None:
        end_everything(self)

    def undone(self) -> None:
        """A test has rolled back what counted as committed."""
        for follower in self.followers():
            if follower.rules().has_tags or follower.engine.followed.follows_any:
                self.wait(functools.partial(follower.send, keys=follower.keys_of_everything()))

    def note_held(self, keys: Iterable[tuple[str, object]], since: float) -> None:
        """The running loads use rows that were read before they began: each is a table and a primary key, or None."""
        note_rows(self, functools.partial(rows_with_keys, keys), since)
