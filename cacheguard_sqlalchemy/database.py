"""SQLAlchemy's connections, as the core's."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Engine, event

from cacheguard.adapter import IO, Connection, Follower, Kind, Replay, classify

from . import private

T = TypeVar("T")


class AlchemyConnection(Connection):
    all_followers: Callable[[], Sequence[Follower]] = list
    all_primaries: Callable[[], Sequence[Callable[[], Iterable[Engine]]]] = list
    written: set[object] = set()  # the databases that this process has written to, and that are no replicas therefore

    def __init__(self, connection: Any) -> None:
        self._connection, dialect = weakref.proxy(connection), connection.dialect
        self.vendor, self.style = "mysql" if dialect.name == "mariadb" else dialect.name, dialect.paramstyle
        self.address = _address(connection.engine)

    def identity(self) -> object:
        return self._connection.dialect

    def cursor(self) -> Any:
        return self._connection.connection.cursor()

    def driver(self) -> Any:
        return self._connection.connection.driver_connection

    def autocommits(self) -> bool:
        raw = self._connection.connection.dbapi_connection
        if self.vendor == "sqlite":
            mode = getattr(raw, "autocommit", None)
            return mode is True or (mode is not False and raw.isolation_level is None)
        return getattr(raw, "autocommit", None) is True or private.is_set_to_autocommit(self._connection)

    def followers(self) -> Sequence[Follower]:
        return AlchemyConnection.all_followers()

    def may_lag(self, table: str) -> bool:
        if self.address in self.written:
            return False
        for primaries in AlchemyConnection.all_primaries():
            with contextlib.suppress(RuntimeError):  # Flask-SQLAlchemy's, outside its own app's context
                if self.address in map(_address, primaries()):
                    return False
        return True

    def wait(self, work: Callable[[IO], Awaitable[T]]) -> T:
        return private.wait(work)


def connection_of(connection: Any) -> AlchemyConnection:
    own = vars(connection)
    return own.get("cacheguard") or own.setdefault("cacheguard", AlchemyConnection(connection))


def _address(engine: Engine) -> object:
    url = engine.url
    return url.host, url.port, url.database, url.query.get("host"), url.query.get("port")


def _execute(cursor: Any, sql: str, params: Any, many: bool, context: Any, run: Callable[[Any], None]) -> bool:
    if context is None or not AlchemyConnection.all_followers():
        return False
    connection = connection_of(context.root_connection)

    def replace(replay: Replay) -> None:
        private.replace_cursor(context, replay)

    connection.execute(sql, params, many, cursor, run, replace)
    if classify(sql).kind is Kind.WRITE:
        connection.written.add(connection.address)
    return True


def install(
    followers: Callable[[], Sequence[Follower]], primaries: Callable[[], Sequence[Callable[[], Iterable[Engine]]]]
) -> None:
    AlchemyConnection.all_followers, AlchemyConnection.all_primaries = followers, primaries

    @event.listens_for(Engine, "do_execute")
    def execute(cursor: Any, sql: str, params: Any, context: Any) -> bool:
        return _execute(
            cursor, sql, params, False, context, lambda each: context.dialect.do_execute(cursor, sql, each, context)
        )

    @event.listens_for(Engine, "do_executemany")
    def execute_many(cursor: Any, sql: str, params: Any, context: Any) -> bool:
        return _execute(
            cursor, sql, params, True, context, lambda each: context.dialect.do_executemany(cursor, sql, each, context)
        )

    @event.listens_for(Engine, "do_execute_no_params")
    def execute_plain(cursor: Any, sql: str, context: Any) -> bool:
        return _execute(
            cursor, sql, None, False, context, lambda _: context.dialect.do_execute_no_params(cursor, sql, context)
        )

    def ended(connection: Any, committed: bool) -> None:
        if ours := vars(connection).get("cacheguard"):
            ours.end(committed)

    private.after_transactions(ended)
