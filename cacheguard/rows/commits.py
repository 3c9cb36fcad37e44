"""Follows a connection's transactions, and holds back what its writes end until they are committed."""

import contextlib
import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import monotonic
from typing import Any

from cacheguard.read.leases import running_loads
from cacheguard.read.transactions import Transaction
from cacheguard.rows.cursors import Call
from cacheguard.rows.database import Database
from cacheguard.rows.follower import Follower
from cacheguard.rows.settings import Settings
from cacheguard.rows.statements import Kind, Statement

_usual_isolation: dict[Hashable, bool] = {}  # so that a request which is all hits need not ask


class Transactional(Database):
    transaction: Transaction | None = None
    on_read: Callable[[Call], None] | None = None  # called after each query, with its rows still to be fetched
    holds_locks = False  # that the open transaction has asked for
    _reads_committed: bool | None = None  # whether each statement of the open transaction has a new snapshot
    _streams: weakref.WeakKeyDictionary[Any, float] | None = None

    @abstractmethod
    def followers(self) -> Sequence[Follower]: ...

    @abstractmethod
    def may_lag(self, table: str) -> bool:
        """Whether this may be a replica of the database where the table is written."""

    @abstractmethod
    def settings(self) -> Settings:
        """Those of the driver's connection, which may outlive this object in a pool."""

    def commits_at_once(self) -> bool:
        """Whether a write that is sent now is final."""
        return self.autocommits() and not self.in_transaction()

    def begin(self) -> Transaction:
        if self.transaction is None:
            self.transaction, self.snapshot_at, self._reads_committed = Transaction(), None, None
            self.transaction.join()
        return self.transaction

    def end(self, committed: bool | None) -> None:
        """None: it may have gone either way."""
        transaction, self.transaction, self.begun_in_sql = self.transaction, None, False
        self.holds_locks = False
        if transaction:
            self.settings().transaction_ended(committed)
            self.wait(lambda io: transaction.end(io, committed))

    def catch_up(self) -> None:
        """A transaction can also begin and end on the driver's own connection."""
        if not self.commits_at_once():
            self.begin()
        elif self.transaction:
            self.end(None)

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        has_failed = self.has_failed()
        if self.transaction and self.transaction.early:
            self.wait(self.transaction.prepare)
        try:
            yield
        except BaseException:
            if self.vendor != "sqlite" or not self.in_transaction():  # there the site may try again
                self.end(None)
            raise
        self.end(not has_failed)

    @contextlib.contextmanager
    def own_transaction(self) -> Iterator[None]:
        try:
            self.query("BEGIN IMMEDIATE" if self.vendor == "sqlite" else "BEGIN")
            self.begun_in_sql = True
            self.begin()
            yield
            with self.committing():
                self.query("COMMIT")
        except BaseException:
            with contextlib.suppress(Exception):
                self.query("ROLLBACK")
            self.end(False)
            raise

    def control(self, statement: Statement, call: Call) -> Any:
        """Run a statement that neither reads nor writes."""
        kind = statement.kind
        if kind is Kind.COMMIT:
            with self.committing():
                return call.run(call.params)
        # In SQLite the outermost savepoint is the transaction.
        begins = kind is Kind.SAVEPOINT and self.vendor == "sqlite" and not self.in_transaction()
        result = call.run(call.params)
        if kind is Kind.BEGIN or begins:
            self.begun_in_sql = True
            self.begin()
        if kind is Kind.ROLLBACK:
            self.end(False)
        elif self.transaction and kind is Kind.SAVEPOINT:
            self.transaction.savepoint(statement.name)
        elif self.transaction and kind in (Kind.RELEASE, Kind.ROLLBACK_TO):
            (self.transaction.release if kind is Kind.RELEASE else self.transaction.roll_back_to)(statement.name)
            if kind is Kind.ROLLBACK_TO:
                self.settings().rolled_back_to_savepoint()
            if self.is_final():
                self.end(kind is Kind.RELEASE)
        return result

    def is_final(self) -> bool:
        """Whether what has been written is committed. SQLite's driver begins a transaction for some writes only."""
        return self.commits_at_once() or not self.in_transaction()

    def end_keys(self, follower: Follower, keys: set[str], hidden: set[str]) -> None:
        """For a write that has run: now, or at the commit."""
        is_final = self.is_final()
        # If the site has begun the transaction on the driver's connection, we learn of its end late or never.
        if is_final or (self.autocommits() and not self.begun_in_sql):
            self.wait(functools.partial(follower.send, keys=keys))
        if not is_final:
            transaction = self.begin()
            transaction.keys_for(follower.send).update(keys)
            transaction.hide(hidden)
            self.note_uncommitted()

    def note_uncommitted(self) -> None:
        if (transaction := self.transaction) and transaction.has_changes:
            transaction.join()
            for lease in running_loads():
                lease.dependencies().transactions.setdefault(transaction, transaction.undos)

    def note_stream(self, cursor: object) -> None:
        """In SQLite, a query that has not been read to its end keeps its snapshot for the whole connection."""
        if self.vendor == "sqlite":
            self._streams = self._streams or weakref.WeakKeyDictionary()
            self._streams[cursor] = self.snapshot_time()

    def snapshot_time(self) -> float:
        """From when the data is that a query would see now."""
        latest = min([monotonic(), *(self._streams or {}).values()])
        if self.transaction is None or self.snapshot_at is None:
            return latest
        is_new = not self.in_transaction() if self.vendor == "sqlite" else self._takes_new_snapshots()
        return latest if is_new else min(latest, self.snapshot_at)

    def accepts_shared_rows(self) -> bool:
        """A transaction that has asked for one snapshot must not be given newer rows.

        Nor must one that has taken a lock be given older ones: its last holder lets go before it has told Redis.
        """
        if self.holds_locks or self.vendor == "sqlite" or self.commits_at_once():
            return not self.holds_locks
        if self.settings().sets_isolation:
            return self._takes_new_snapshots() and not self.has_failed()
        kind = (self.identity(), self.isolation_setting())
        if kind not in _usual_isolation:
            self._takes_new_snapshots()
            if self._reads_committed is not None:
                _usual_isolation[kind] = self._reads_committed
        return not self.has_failed() and _usual_isolation.get(kind, False)

    def isolation_setting(self) -> Hashable:
        return getattr(self.driver(), "isolation_level", None)

    def _takes_new_snapshots(self) -> bool:
        self.catch_up()
        if self._reads_committed is None and self.vendor == "postgresql" and not self.has_failed():
            with contextlib.suppress(Exception):  # the site's own query will meet the error too
                self._reads_committed = self.query("SHOW transaction_isolation")[0][0].startswith("read ")
        return bool(self._reads_committed)
