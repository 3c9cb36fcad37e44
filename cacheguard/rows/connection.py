"""Every statement of the site passes through here, on its way to reads.py, writes.py or commits.py.

An ORM's adapter subclasses `Connection`, calls `execute` for each statement, and says when a transaction ends.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from cacheguard.read.leases import holding
from cacheguard.rows.changes import Change
from cacheguard.rows.commits import Transactional
from cacheguard.rows.cursors import Call
from cacheguard.rows.queries import rows_read, rows_with_keys
from cacheguard.rows.reads import note_rows
from cacheguard.rows.statements import UNKNOWN, Kind, Statement, classify
from cacheguard.rows.writes import end_everything, report, run_write


class Connection(Transactional):
    def execute(self, call: Call) -> Any:
        statement = classify(call.sql)
        self.catch_up()
        if statement.calls and self.vendor == "postgresql" and statement.calls & self.functions().writing:
            statement = UNKNOWN
        if statement.kind is Kind.READ:
            if holding.get():
                self.note_uncommitted()
                note_rows(self, functools.partial(rows_read, self, statement, call.sql, call.params))
            self.snapshot_at = self.snapshot_at or monotonic()
            return call.run(call.params)
        if statement.kind is Kind.WRITE:
            return run_write(self, statement, call)
        if statement.kind is not Kind.UNKNOWN:
            return self.control(statement, call)
        with self.around(statement):
            result = call.run(call.params)
            if self.vendor == "sqlite" and call.cursor.description:  # it is done only after its last row
                call.read_rows()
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

    def note_held(self, keys: Iterable[tuple[str, object]], since: float) -> None:
        """The running loads use rows that were read before they began: each is a table and a primary key, or None."""
        note_rows(self, functools.partial(rows_with_keys, keys), since)
