"""One connection to the site's database, as an ORM's adapter describes it, and the few queries that we put to it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from time import monotonic
from typing import Any

from cacheguard.rows.catalog import Catalog, Key
from cacheguard.rows.cursors import Row, as_tuples
from cacheguard.rows.functions import Functions
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.threads import ThrottledLog

MAX_ROWS = 1000  # a write to more ends all that rests on its table
_SCHEMA_LIFE = 300.0  # seconds, for changes to the schema that are made from outside the site
_ACTIVE, _OPEN, _FAILED = 1, 2, 3  # libpq's states of a transaction
_schemas: dict[tuple[Hashable, object], tuple[float, Any]] = {}  # when each was read
log = ThrottledLog()


class Database(ABC):
    vendor: str  # "postgresql", "sqlite", "mysql", or any other
    style: str  # of its placeholders, as in PEP 249
    snapshot_at: float | None = None  # when the open transaction first read or wrote
    begun_in_sql = False  # we have seen a BEGIN, and not yet its end

    @abstractmethod
    def identity(self) -> Hashable:
        """The same for all connections to one database."""

    @abstractmethod
    def cursor(self) -> Any:
        """A new cursor of the driver's, which nothing else sees."""

    @abstractmethod
    def driver(self) -> Any:
        """The driver's connection, or None."""

    @abstractmethod
    def autocommits(self) -> bool:
        """Whether the driver is set to commit each statement."""

    @abstractmethod
    def address(self) -> str | None:
        """Names the database, the user and the tenant alike in every process. None if the connection has failed."""

    @abstractmethod
    def hooks_only_watch(self) -> bool:
        """Of those that the site has installed around its statements: see hooks.py."""

    def tenant(self) -> str | None:
        """If the connection itself knows whose schema it is in."""
        return None

    def reserve(self) -> None:
        """Before a query may take a lease. Its waiters could otherwise hold all of a pool that it then waits for."""
        return

    def holds_sessions(self, table: str) -> bool:
        return table == "sessions"  # Flask-Session's

    def in_transaction(self) -> bool:
        """Whether one is open just now, whoever began it. Only the drivers of PostgreSQL and SQLite can say."""
        if self.vendor not in ("postgresql", "sqlite"):
            return self.begun_in_sql or not self.autocommits()
        try:
            driver = self.driver()
            if self.vendor == "sqlite":
                return driver.in_transaction
            if hasattr(driver, "is_in_transaction"):  # asyncpg
                return driver.is_in_transaction()
            if hasattr(driver, "info"):
                return driver.info.transaction_status in (_ACTIVE, _OPEN, _FAILED)
            return driver is not None and (self.begun_in_sql or not self.autocommits())
        except Exception as error:  # the connection is gone
            reraise_interruption(error)
            return False

    def has_failed(self) -> bool:
        """PostgreSQL answers the COMMIT of such a transaction with a rollback, and no error."""
        with contextlib.suppress(Exception):
            return self.vendor == "postgresql" and self.driver().info.transaction_status == _FAILED
        return False

    def wait[T](self, work: Callable[[IO], Awaitable[T]]) -> T:
        """Run our own I/O from inside the ORM's synchronous code."""
        coroutine: Coroutine[Any, Any, T] = work(SYNC)  # type: ignore[assignment]
        return run(coroutine)

    async def resume[T](self, io: IO, function: Callable[[], T]) -> T:
        """Run the ORM's synchronous code from inside `wait`."""
        return function()

    def query(self, sql: str, params: Sequence[object] | None = None) -> list[Row]:
        with contextlib.closing(self.cursor()) as cursor:
            cursor.execute(sql) if params is None else cursor.execute(sql, params)
            return as_tuples(cursor.fetchall()) if cursor.description else []

    # The schema

    def functions(self) -> Functions:
        """Every site needs these, and they are much quicker to read than the whole catalog."""
        return self._schema(Functions, 0.0)

    def catalog(self, newer_than: float = 0.0) -> Catalog:
        return self._schema(Catalog, newer_than)

    def knows_catalog(self) -> bool:
        return _schemas.get((self.identity(), Catalog), (-_SCHEMA_LIFE,))[0] > monotonic() - _SCHEMA_LIFE

    @staticmethod
    def forget_schemas() -> None:
        _schemas.clear()

    def _schema[T](self, read: Callable[[str, Any], T], newer_than: float) -> T:
        known, now = _schemas.get(key := (self.identity(), read)), monotonic()
        if known and known[0] > max(newer_than, now - _SCHEMA_LIFE):
            return known[1]
        if self.has_failed():  # the site's own statement will say so
            return read("", self.query)
        self.snapshot_at = self.snapshot_at or now
        try:
            with self._savepoint():
                found = read(self.vendor, self.query)
        except Exception as error:
            reraise_interruption(error)
            log.warn("catalog", "The database's catalog cannot be read, so rows are followed coarsely: %r", error)
            now, found = now - _SCHEMA_LIFE + 1, read("", self.query)
        if len(_schemas) > 2000:
            _schemas.clear()
        _schemas[key] = (now, found)
        return found

    @contextlib.contextmanager
    def _savepoint(self) -> Iterator[None]:
        """On PostgreSQL, an error of ours would otherwise end the site's transaction."""
        if self.vendor != "postgresql" or (self.autocommits() and not self.in_transaction()):
            yield
            return
        self.query("SAVEPOINT cacheguard")
        try:
            yield
        finally:
            self.query("ROLLBACK TO cacheguard")
            self.query("RELEASE cacheguard")

    # The rows of a write

    def select(
        self, table: str, where: Sequence[tuple[Key, Sequence[Any]]], columns: Sequence[str], lock: str = ""
    ) -> list[list[Any]] | None:
        """Each column's values in the rows that have these keys. None if they are too many, or cannot be read."""
        params: list[object] = []
        conditions = []
        for key, given in where:
            if key.texts(given) is None or len(values := set(given) - {None}) > MAX_ROWS:
                return None
            if not values:
                return [[] for _ in columns]
            conditions.append(f'cg."{key.name}" IN ({", ".join(self._literal(key, each, params) for each in values)})')
        names = ['"{}"'.format(name.replace('"', '""')) for name in columns]
        rest = f"FROM {table} cg WHERE {' AND '.join(conditions) or '1 = 1'}"
        sql = f"SELECT {', '.join(f'cg.{name}' for name in names)} {rest} LIMIT {MAX_ROWS + 1}"
        if self.vendor == "postgresql":
            # A column that has been dropped is found in `dropped`, since an error would end the transaction.
            order = f'ORDER BY cg."{where[0][0].name}"' if lock and where else ""
            sql = f"SELECT {', '.join(names)} {rest} {order} LIMIT {MAX_ROWS + 1} {lock}"
            nulls = ", ".join(f"NULL AS {name}" for name in names)
            sql = f"SELECT found.* FROM (SELECT {nulls}) dropped, LATERAL ({sql}) found"
        with self._forgiving():
            rows = self.query(sql, params)
            if len(rows) <= MAX_ROWS:
                return [[row[index] for row in rows] for index in range(len(columns))]
        return None

    def lock_for_writing(self, table: str) -> None:
        """SQLite waits for a busy writer only if the transaction has read nothing yet. So we write before we read."""
        if self.vendor == "sqlite":
            with self._forgiving():
                self.query(f"DELETE FROM {table} WHERE 0")

    def _literal(self, key: Key, value: Any, params: list[object]) -> str:
        if key.kind != "text":
            return key.normal(value) if key.kind == "integer" else f"'{key.normal(value)}'"
        params.append(value[:] if isinstance(value, str) else str(value))
        return "%s" if "format" in self.style else f"${len(params)}" if self.vendor == "postgresql" else "?"

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        """On PostgreSQL an error has ended the transaction. The write would have met it too, as with a deadlock."""
        try:
            yield
        except Exception as error:
            reraise_interruption(error)
            if self.vendor == "postgresql" and self.in_transaction():
                raise
