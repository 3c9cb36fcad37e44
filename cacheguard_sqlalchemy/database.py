"""SQLAlchemy's connections, as the core's."""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.util import greenlet_spawn

from cacheguard.adapter import (
    IO,
    Call,
    Connection,
    Follower,
    Kind,
    Settings,
    SharedQueries,
    classify,
    only_watches,
    reraise_interruption,
)

from . import private

_ADDRESS = """SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), current_user,
    current_setting('search_path'), current_setting('TimeZone'))"""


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

    def address(self) -> str | None:
        """The URL may say nothing, as with a `creator`. So each of the driver's connections is asked once."""
        known = self._connection.info
        if "cacheguard.address" not in known:
            self.catch_up()
            try:
                found = self.query("PRAGMA database_list" if self.vendor == "sqlite" else _ADDRESS)[0][-1]
            except Exception as error:  # the site's own query meets it next, and SQLAlchemy then handles it
                reraise_interruption(error)
                return None
            known["cacheguard.address"] = f"{self._connection.dialect.driver} {found or uuid.uuid4()}"  # or in memory
        return known["cacheguard.address"]

    def settings(self) -> Settings:
        if (known := self._info()) is None:
            return Settings()
        return known.get("cacheguard.settings") or known.setdefault("cacheguard.settings", Settings())

    def _info(self) -> dict[str, Any] | None:
        """The pool's notes on the driver's connection. None if that is gone, or the dialect is still trying it out."""
        with contextlib.suppress(NotImplementedError):
            return None if self._connection.invalidated or self._connection.closed else self._connection.info
        return None

    def hooks_only_watch(self) -> bool:
        hooks = private.hooks_of(self._connection)
        return all(only_watches(hook, _never if may_replace else None) for hook, may_replace in hooks)

    def request_queries(self) -> SharedQueries | None:
        queries = next(filter(None, (each.request_queries() for each in self.followers())), None)
        return queries if queries and self._info() is not None else None

    def isolation_setting(self) -> object:
        return getattr(self._connection.connection.dbapi_connection, "isolation_level", None)

    async def resume[T](self, io: IO, function: Callable[[], T]) -> T:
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

    def wait[T](self, work: Callable[[IO], Awaitable[T]]) -> T:
        return private.wait(work)


def connection_of(connection: Any) -> AlchemyConnection:
    own = vars(connection)
    return own.get("cacheguard") or own.setdefault("cacheguard", AlchemyConnection(connection))


def _never(code: object, first: int) -> bool:
    return False


def _place(engine: Engine) -> object:
    url = engine.url
    return url.host, url.port, url.database, *(url.query.get(name) for name in ("host", "port", "options"))


def install(
    followers: Callable[[], Sequence[Follower]], primaries: Callable[[], Sequence[Callable[[], Iterable[Engine]]]]
) -> None:
    AlchemyConnection.all_followers, AlchemyConnection.all_primaries = followers, primaries
    for name in ("do_execute", "do_executemany", "do_execute_no_params"):
        _intercept(name)
    private.intercept_queries(connection_of)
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
