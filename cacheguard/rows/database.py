"""One connection to the site's database, as an ORM's adapter describes it, and the few questions that we put to it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, TypeVar

from cacheguard.rows.catalog import Catalog, Key
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.threads import ThrottledLog

T = TypeVar("T")

MAX_ROWS = 1000  # a write to more ends all that rests on its table
_CATALOG_LIFE = 300.0  # seconds, for changes to the schema that are made from outside the site
_catalogs: dict[Hashable, Catalog] = {}
log = ThrottledLog()


class Database(ABC):
    vendor: str  # "postgresql", "sqlite", "mysql", or any other
    style: str  # of its placeholders, as in PEP 249
    snapshot_at: float | None = None  # when the open transaction first read or wrote

    @abstractmethod
    def identity(self) -> Hashable:
        """The same for all connections to one database."""

    @abstractmethod
    def cursor(self) -> Any:
        """A new cursor of the driver's, which nothing else sees."""

    @abstractmethod
    def driver(self) -> Any:
        """The driver's connection."""

    @abstractmethod
    def autocommits(self) -> bool:
        """Whether the driver is set to commit each statement."""

    def wait(self, work: Callable[[IO], Awaitable[T]]) -> T:
        """Run our own I/O from inside the ORM's synchronous code."""
        coroutine: Coroutine[Any, Any, T] = work(SYNC)  # type: ignore[assignment]
        return run(coroutine)

    def ask(self, sql: str, params: Sequence[object] | None = None) -> list[Sequence[Any]]:
        with contextlib.closing(self.cursor()) as cursor:
            cursor.execute(sql) if params is None else cursor.execute(sql, params)
            rows = cursor.fetchall() if cursor.description else []
        return [tuple(row.values()) if isinstance(row, Mapping) else row for row in rows]

    def known_catalog(self, newer_than: float = 0.0) -> Catalog | None:
        found = _catalogs.get(self.identity())
        return found if found and found.read_at > max(newer_than, monotonic() - _CATALOG_LIFE) else None

    def catalog(self, newer_than: float = 0.0) -> Catalog:
        if found := self.known_catalog(newer_than):
            return found
        self.snapshot_at = self.snapshot_at or monotonic()
        try:
            if len(_catalogs) > 1000:
                _catalogs.clear()
            found = _catalogs[self.identity()] = Catalog(self.vendor, self.ask)
        except Exception as error:  # as in a transaction that has failed, where the site's own statement will too
            reraise_interruption(error)
            log.warn("catalog", "The database's catalog cannot be read, so rows are followed coarsely: %r", error)
            return Catalog("", self.ask)
        return found

    @staticmethod
    def forget_catalogs() -> None:
        _catalogs.clear()

    def select(
        self, table: str, where: Sequence[tuple[Key, Sequence[Any]]], columns: Sequence[str], lock: str = ""
    ) -> list[Sequence[Any]] | None:
        """Some columns of the rows that have these keys. None if they are too many, or cannot be read."""
        params: list[object] = []
        conditions = []
        for key, given in where:
            if key.texts(given) is None or len(values := set(given) - {None}) > MAX_ROWS:
                return None
            if not values:
                return []
            listed = [self._literal(key, value, params) for value in values]
            conditions.append(f'cg."{key.name}" IN ({", ".join(listed)})')
        if self.vendor == "postgresql":  # by way of JSON, since an error for a dropped column would end the transaction
            wanted = ["to_jsonb(cg.*) ->> '{}'".format(name.replace("'", "''")) for name in columns]
        else:
            wanted, lock = ['cg."{}"'.format(name.replace('"', '""')) for name in columns], ""
        sql = f"SELECT {', '.join(wanted)} FROM {table} cg WHERE {' AND '.join(conditions) or '1 = 1'}"
        with self._forgiving():
            rows = self.ask(f"{sql} LIMIT {MAX_ROWS + 1} {lock}", params)
            return rows if len(rows) <= MAX_ROWS else None
        return None

    def lock_for_writing(self, table: str) -> None:
        """SQLite waits for a busy writer only if the transaction has read nothing yet. So we write before we read."""
        if self.vendor == "sqlite":
            with self._forgiving():
                self.ask(f"DELETE FROM {table} WHERE 0")

    @contextlib.contextmanager
    def own_transaction(self) -> Iterator[None]:
        try:
            self.ask("BEGIN IMMEDIATE" if self.vendor == "sqlite" else "BEGIN")
            yield
            self.ask("COMMIT")
        except BaseException:
            with contextlib.suppress(Exception):
                self.ask("ROLLBACK")
            raise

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
            if self.vendor != "sqlite":
                raise
