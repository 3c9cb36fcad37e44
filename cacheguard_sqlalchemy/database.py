"""SQLAlchemy's connections, as the core's."""

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Engine, event
from sqlalchemy.util import greenlet_spawn

from cacheguard.adapter import IO, Call, Connection, Follower, Kind, SharedQueries, classify

from . import private

T = TypeVar("T")


class AlchemyConnection(Connection):
    all_followers: Callable[[], Sequence[Follower]] = list
    all_primaries: Callable[[], Sequence[Callable[[], Iterable[Engine]]]] = list
    written: set[object] = set()  # the databases that this process has written to, and that are no replicas therefore

    def __init__(self, connection: Any) -> None:
        self._connection, dialect = weakref.proxy(connection), connection.dialect
        self.vendor, self.style = "mysql" if dialect.name == "mariadb" else dialect.name, dialect.paramstyle
        self.place = _place(connection.engine)

    def identity(self) -> object:
        return self._connection.dialect

    def address(self) -> str:
        return f"{self.place} {self._connection.engine.url.username} {self._connection.dialect.driver}"

    def request_queries(self) -> SharedQueries | None:
        return next(filter(None, (each.request_queries() for each in self.followers())), None)

    def isolation_setting(self) -> object:
        return getattr(self._connection.connection.dbapi_connection, "isolation_level", None)

    async def resume(self, io: IO, function: Callable[[], T]) -> T:
        return await greenlet_spawn(function) if io.is_async else function()

    def cursor(self) -> Any:
        return self._connection.connection.cursor()

    def driver(self) -> Any:
        return None if self._connection.invalidated else self._connection.connection.driver_connection

    def autocommits(self) -> bool:
        if self._connection.invalidated:
            return True
        raw = self._connection.connection.dbapi_connection
        if self.vendor == "sqlite":
            mode = getattr(raw, "autocommit", None)
            return mode is True or (mode is not False and raw.isolation_level is None)
        return getattr(raw, "autocommit", None) is True or private.is_set_to_autocommit(self._connection)

    def followers(self) -> Sequence[Follower]:
        return AlchemyConnection.all_followers()

    def may_lag(self, table: str) -> bool:
        if self.place in self.written:
            return False
        for primaries in AlchemyConnection.all_primaries():
            with contextlib.suppress(RuntimeError):  # Flask-SQLAlchemy's, outside its own app's context
                if self.place in map(_place, primaries()):
                    return False
        return True

    def wait(self, work: Callable[[IO], Awaitable[T]]) -> T:
        return private.wait(work)


def connection_of(connection: Any) -> AlchemyConnection:
    own = vars(connection)
    return own.get("cacheguard") or own.setdefault("cacheguard", AlchemyConnection(connection))


def _place(engine: Engine) -> object:
    url = engine.url
    return url.host, url.port, url.database, *(url.query.get(name) for name in ("host", "port", "options"))


def install(
    followers: Callable[[], Sequence[Follower]], primaries: Callable[[], Sequence[Callable[[], Iterable[Engine]]]]
) -> None:
    AlchemyConnection.all_followers, AlchemyConnection.all_primaries = followers, primaries
    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        _intercept(name)
    private.share_queries(connection_of)
    private.around_transactions(lambda connection: vars(connection).get("cacheguard"))


def _intercept(name: str) -> None:
    def listener(cursor: Any, sql: str, *rest: Any) -> bool:
        *given, context = rest
        if context is None or not AlchemyConnection.all_followers():
            return False

        def run(params: Any) -> None:
            """Our answer stops the event, so the other listeners are called from here."""
            arguments = (cursor, sql, *([params] if given else []), context)
            others = [each for each in getattr(context.dialect.dispatch, name) if each is not listener]
            if not any(each(*arguments) for each in others):
                getattr(context.dialect, name)(*arguments)

        connection, replace = connection_of(context.root_connection), functools.partial(private.replace_cursor, context)
        connection.execute(Call(sql, given[0] if given else None, name == "do_executemany", cursor, run, replace))
        if private.streams(context):
            connection.note_stream(cursor)
        if classify(sql).kind is Kind.WRITE:
            connection.written.add(connection.place)
        return True

    event.listen(Engine, name, listener, insert=True)
