"""Every statement of the site passes through here.

    a read, inside a live load   its tables are followed, and its marks join the load's dependencies
    a write                      its marks and tags are sent at the commit, before any hook of the site's runs

An ORM's adapter subclasses `Connection`, calls `execute` for each statement, and says when a transaction ends.
"""

import contextlib
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, TypeVar

from cacheguard.read.dependencies import MAX_PINS
from cacheguard.read.leases import Lease, holding, running_loads
from cacheguard.read.transactions import Transaction
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.changes import Change, Observation, Wanted
from cacheguard.rows.database import MAX_ROWS, Database
from cacheguard.rows.follower import Follower
from cacheguard.rows.queries import Rows, rows_read, rows_with_keys
from cacheguard.rows.statements import UNKNOWN, Kind, Statement, classify
from cacheguard.stores.marks import ANY_TABLE, EVERYTHING

T = TypeVar("T")

_MAX_KEYS = 10 * MAX_ROWS  # of one transaction. Further writes end their whole tables
_REFUSALS = {"IntegrityError", "DataError", "ProgrammingError"}  # after these of PEP 249, nothing has been written


class Replay:
    """Stands in for a cursor whose rows we have read."""

    def __init__(self, cursor: Any) -> None:
        self.cursor, self.description, self.rows = cursor, cursor.description, cursor.fetchall()
        self._rest = iter(self.rows)

    def fetchone(self) -> Any:
        return next(self._rest, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return [row for _, row in zip(range(size or self.cursor.arraysize), self._rest, strict=False)]

    def fetchall(self) -> list[Any]:
        return list(self._rest)

    def __iter__(self) -> Iterator[Any]:
        return self._rest

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cursor, name)


class Connection(Database):
    transaction: Transaction | None = None
    _begun_in_sql = False  # by a BEGIN, while the driver is set to autocommit
    _reads_committed: bool | None = None  # whether each statement of the open transaction has a new snapshot

    @abstractmethod
    def followers(self) -> Sequence[Follower]: ...

    @abstractmethod
    def may_lag(self, table: str) -> bool:
        """Whether this may be a replica of the database where the table is written."""

    def commits_at_once(self) -> bool:
        """Whether a write that is sent now is final."""
        return self.autocommits() and not self._begun_in_sql

    def begin(self) -> Transaction:
        if self.transaction is None:
            self.transaction, self.snapshot_at, self._reads_committed = Transaction(), None, None
            self.transaction.join()
        return self.transaction

    def end(self, committed: bool) -> None:
        """A commit that failed counts as one, since it may have gone through."""
        transaction, self.transaction, self._begun_in_sql = self.transaction, None, False
        if transaction:
            self.wait(lambda io: transaction.end(io, committed))

    def execute(
        self, sql: str, params: Any, many: bool, cursor: Any, run: Callable[[Any], T], replace: Callable[[Replay], None]
    ) -> T:
        """`run` takes the parameters and runs the statement on `cursor`. `replace` puts a stand-in in its place."""
        statement = classify(sql)
        if self.transaction is None and not self.commits_at_once():
            self.begin()
        if statement.calls and self.vendor == "postgresql" and statement.calls & self.catalog().writing_functions:
            statement = UNKNOWN
        kind = statement.kind
        if kind is Kind.READ:
            if holding.get():
                self._note_read(statement, sql, params)
            self.snapshot_at = self.snapshot_at or monotonic()
            return run(params)
        if kind is Kind.WRITE:
            return self._write(statement, sql, params, many, cursor, run, replace)
        if kind is Kind.UNKNOWN:
            with self.changing(None):
                result = run(params)
                self._finish(cursor, replace)
                return result
        return self._control(statement, lambda: run(params))

    @contextlib.contextmanager
    def changing(self, tables: Iterable[str] | None) -> Iterator[None]:
        """Around a write of which nothing is known but its tables. None stands for all, and for the schema."""
        if tables is None and (loads := self._loads(live_only=True)):
            self._note_rows(loads, self._catalog_for(loads[-1][1]), None)
        try:
            yield
        finally:
            if tables is not None:
                self._changed([Change(table) for table in tables], None)
            else:
                self.end_everything()

    def end_everything(self) -> None:
        self.forget_catalogs()
        if self.transaction:
            self.transaction.at_end.append(self.forget_catalogs)
        for follower in self.followers():
            keys = follower.keys_of_everything()
            if self.vendor == "mysql" and self.transaction:  # its DDL commits at once
                self.wait(functools.partial(follower.send, keys=keys))
            self._end_keys(follower, keys, keys)

    # Reads

    def note_held(self, keys: Iterable[tuple[str, object]], since: float) -> None:
        """The running loads use rows that were read before they began: each is a table and a primary key, or None.

        Even a load that is not live must not store them if they have changed since.
        """
        if loads := self._loads(live_only=False):
            catalog = self._catalog_for(loads[-1][1])
            self._note_rows(loads, catalog, rows_with_keys(catalog, keys), since)

    def _note_rows(
        self, loads: Sequence[tuple[Lease, Follower]], catalog: Catalog, rows: Sequence[Rows] | None,
        since: float = math.inf,
    ) -> None:  # fmt: skip
        """None stands for any rows at all."""
        for lease, follower in loads:
            made_from = lease.dependencies()
            marks, columns = (set(), set()) if rows is not None else ({ANY_TABLE}, {(ANY_TABLE, "")})
            for each in rows or ():
                made_from.pins[each.table] += sum(map(len, (each.pins or {}).values()))
                more = (each if made_from.pins[each.table] <= MAX_PINS else Rows(each.table, None)).marks(catalog)
                marks, columns = marks | more[0], columns | more[1]
            followed = follower.engine.followed
            self.wait(functools.partial(followed.follow, columns=columns))
            lags = any(self.may_lag(table) for table, _ in columns)
            at = min(self._snapshot_time(), since)
            made_from.add_rows(marks, columns, followed.moment(at, follower.engine.replica_lag if lags else 0.0))
            # A migration since the catalog was read may have made these marks wrong.
            lag = max(at - catalog.read_at, follower.engine.replica_lag if lags else 0.0)
            made_from.add_rows([EVERYTHING], (), followed.moment(at, lag))

    def _snapshot_time(self) -> float:
        """From when the data is that a query would see now."""
        if self.transaction is None or self.snapshot_at is None:
            return monotonic()
        if self._reads_committed is None and self.vendor == "postgresql":
            self._reads_committed = False
            with contextlib.suppress(Exception):  # the transaction has failed, as the site's query will say
                self._reads_committed = self.ask("SHOW transaction_isolation")[0][0].startswith("read ")
        is_new = not self.driver().in_transaction if self.vendor == "sqlite" else self._reads_committed
        return monotonic() if is_new else self.snapshot_at

    def _note_read(self, statement: Statement, sql: str, params: Any) -> None:
        if self.transaction and self.transaction.has_changes:
            self._note_uncommitted(self.transaction)
        if loads := self._loads(live_only=True):
            catalog = self._catalog_for(loads[-1][1])
            self._note_rows(loads, catalog, rows_read(self, catalog, statement, sql, params))

    def _loads(self, live_only: bool) -> list[tuple[Lease, Follower]]:
        leases = [lease for lease in running_loads() if lease.token and (lease.live or not live_only)]
        return [(lease, each) for lease in leases for each in self.followers() if lease.store is each.engine.store]

    def _catalog_for(self, follower: Follower) -> Catalog:
        return self.catalog(follower.engine.followed.migrated_at)

    @staticmethod
    def _note_uncommitted(transaction: Transaction) -> None:
        transaction.join()
        for lease in running_loads():
            lease.dependencies().transactions.setdefault(transaction, transaction.undos)

    # Writes

    def _write(
        self, statement: Statement, sql: str, params: Any, many: bool, cursor: Any, run: Callable[[Any], T],
        replace: Callable[[Replay], None],
    ) -> T:  # fmt: skip
        table, followers = statement.tables[0], self.followers()
        wanted = _merged([self.wait(functools.partial(each.wanted, table=table)) for each in followers])
        has_rules = any(each.rules() for each in followers)
        alone = self.autocommits() and not self._begun_in_sql
        catalog = observation = None
        if wanted or has_rules:
            if not alone and not self.known_catalog():
                self.lock_for_writing(statement.name or table)
            catalog = self.catalog()
        self.snapshot_at = self.snapshot_at or monotonic()
        if wanted and catalog and (each := list(params) if many else [params]):
            params = each if many else params
            observation = Observation(self, catalog, statement, sql, each, wanted)
        reads_first = bool(observation and observation.must_read_first and not (alone and many))
        tells_filters = any(each.rules().has_filters(table) for each in followers)
        wraps = alone and not many and (reads_first or tells_filters) and self.vendor in _CAN_WRAP and statement.verb
        changes, missed = [Change(name) for name in statement.tables], {}
        try:
            with self.own_transaction() if wraps else contextlib.nullcontext():
                if observation and reads_first:
                    self.lock_for_writing(statement.name)
                    observation.before()
                result = run(params)
                returned = functools.cache(lambda: self._read_rows(cursor, replace))
                if self.vendor == "sqlite" and cursor.description:
                    returned()
                if observation and len(changes) == 1:
                    changes = [change] if (change := observation.after(cursor, returned)) else []
                missed = self._tell_filters(changes)
        except BaseException as error:
            if many or not _REFUSALS & {kind.__name__ for kind in type(error).__mro__}:
                self._changed(changes, None)
            raise
        self._changed(changes, catalog, missed)
        return result

    def _tell_filters(self, changes: Sequence[Change]) -> dict[Follower, set[str]]:
        return {
            follower: self.wait(functools.partial(follower.tell_filters, change=change))
            for change in changes
            for follower in self.followers()
            if follower.rules().has_filters(change.table)
        }

    def _changed(
        self, changes: Sequence[Change], catalog: Catalog | None, missed: dict[Follower, set[str]] | None = None
    ) -> None:
        missed = self._tell_filters(changes) if missed is None else missed
        for follower in self.followers() if changes else ():
            is_full = self.transaction and len(self.transaction.keys_for(follower.send)) > _MAX_KEYS
            keys, hidden = missed.get(follower, set()), set[str]()
            for change in changes:
                keys |= follower.keys(Change(change.table) if is_full else change, self, catalog or _NO_CATALOG)
                hidden.update(follower.hidden(change))
            self._end_keys(follower, keys, hidden | keys)

    def _end_keys(self, follower: Follower, keys: set[str], hidden: set[str]) -> None:
        # SQLite's driver begins a transaction for some statements only.
        if self.commits_at_once() or (self.vendor == "sqlite" and not self._is_open_in_sqlite()):
            self.wait(functools.partial(follower.send, keys=keys))
            return
        transaction = self.begin()
        transaction.keys_for(follower.send).update(keys)
        transaction.hide(hidden)
        self._note_uncommitted(transaction)

    def _is_open_in_sqlite(self) -> bool:
        with contextlib.suppress(Exception):  # the connection is gone
            return self.driver().in_transaction
        return False

    def _finish(self, cursor: Any, replace: Callable[[Replay], None]) -> None:
        """SQLite commits a statement only when its last row has been read."""
        if self.vendor == "sqlite" and cursor.description:
            self._read_rows(cursor, replace)

    @staticmethod
    def _read_rows(cursor: Any, replace: Callable[[Replay], None]) -> Sequence[Sequence[Any]]:
        replace(replay := Replay(cursor))
        return [tuple(row.values()) if isinstance(row, dict) else row for row in replay.rows]

    # Transactions

    def _control(self, statement: Statement, run: Callable[[], T]) -> T:
        kind = statement.kind
        if kind is Kind.COMMIT:
            try:
                return run()
            finally:
                self.end(committed=True)
        begins = kind is Kind.SAVEPOINT and self.vendor == "sqlite" and not self._is_open_in_sqlite()
        result = run()
        if kind is Kind.BEGIN or begins:
            self._begun_in_sql = True
            self.begin()
        if kind is Kind.ROLLBACK:
            self.end(committed=False)
        elif self.transaction and kind is Kind.SAVEPOINT:
            self.transaction.savepoint(statement.name)
        elif self.transaction and kind in (Kind.RELEASE, Kind.ROLLBACK_TO):
            self._leave_savepoint(self.transaction, statement.name, kind is Kind.RELEASE)
        return result

    def _leave_savepoint(self, transaction: Transaction, name: str, kept: bool) -> None:
        transaction.release(name) if kept else transaction.roll_back_to(name)
        # In SQLite the outermost savepoint is the transaction. In a test that never commits, it stands for one.
        if self.commits_at_once() or (self.vendor == "sqlite" and not self._is_open_in_sqlite()):
            self.end(committed=kept)


_CAN_WRAP = ("sqlite", "postgresql", "mysql")
_NO_CATALOG = Catalog("", lambda sql: [])


def _merged(wishes: Sequence[Wanted | None]) -> Wanted | None:
    given = [each for each in wishes if each]
    if len(given) < 2:
        return given[0] if given else None
    columns = {name: spelled for each in given for name, spelled in each.columns.items()}
    return Wanted(columns, next((each.counter for each in given if each.counter), None))
