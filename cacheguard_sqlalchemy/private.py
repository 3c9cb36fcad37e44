"""Every private name that we use, and every patch that we make, of SQLAlchemy.

A new release of it can break what is here, and nothing else in this package.
"""

import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import PassiveFlag, Session, attributes
from sqlalchemy.util import concurrency

from cacheguard.adapter import ASYNC, IO, SYNC, Answer, BufferedCursor, holding, run


def wait[T](work: Callable[[IO], Awaitable[T]]) -> T:
    """The async API runs the sync one in a greenlet, from which we can await too."""
    is_async = "greenlet" in sys.modules and concurrency.in_greenlet()
    coroutine: Any = work(ASYNC if is_async else SYNC)
    return concurrency.await_only(coroutine) if is_async else run(coroutine)


def is_set_to_autocommit(connection: Any) -> bool:
    return connection._is_autocommit_isolation()


def has_unsent(reference: Callable[[], Session | None]) -> bool:
    return (session := reference()) is not None and not session._is_clean()


def replace_cursor(context: Any, buffered: BufferedCursor) -> None:
    """A batch of inserts goes on with the real cursor, and asks the context for each statement's rows."""
    if context.execute_style.name != "INSERTMANYVALUES":
        context.cursor = buffered
        return

    def rows_once(cursor: object) -> list[Any]:
        del context.fetchall_for_returning
        return buffered.fetchall()

    context.fetchall_for_returning = rows_once


def streams(context: Any) -> bool:
    options = context.execution_options
    return bool(context._is_server_side or options.get("stream_results") or options.get("yield_per"))


def hooks_of(connection: Any) -> Iterator[tuple[Any, bool]]:
    """Those that run before a query, and whether each may replace it. SQLAlchemy wraps those that may not."""
    for hook in connection.dispatch.before_cursor_execute:
        is_wrapped = getattr(hook, "__name__", "") == "wrap_before_cursor_execute"
        yield hook.__closure__[0].cell_contents if is_wrapped else hook, not is_wrapped
    for hook in (*connection.dialect.dispatch.do_execute, *connection.engine.pool.dispatch.checkout):
        yield hook, False


def intercept_queries(connection_of: Callable[[Any], Any]) -> None:
    """Above the cursor's events, so that nothing that logs or counts queries sees a hit."""
    kind: Any = Connection
    original = kind._exec_single_context

    @functools.wraps(original)
    def execute(connection: Any, dialect: Any, context: Any, *rest: Any) -> object:
        ours, run = connection_of(connection), functools.partial(original, connection, dialect, context, *rest)
        if not ours.may_share() or context.executemany or streams(context):
            return run()

        def give(answer: Answer) -> object:
            context.cursor = BufferedCursor(context.cursor, answer.description, answer.rows, answer.rowcount)
            return context._setup_result_proxy()

        params = None if context.no_parameters and not context.parameters[0] else context.parameters[0]
        return ours.share(context.statement, params, run, give)

    kind._exec_single_context = execute


def around_transactions(ours: Callable[[Any], Any]) -> None:
    """The events `commit` and `rollback` come before the database has been asked."""

    def patch(name: str) -> None:
        original = getattr(Connection, name)

        @functools.wraps(original)
        def end(connection: Any, *args: object) -> None:
            if not (followed := ours(connection)):
                return original(connection, *args)
            if "commit" in name:
                with followed.committing():
                    return original(connection, *args)
            try:
                return original(connection, *args)
            finally:
                followed.end(False)

        setattr(Connection, name, end)

    for name in ("_commit_impl", "_commit_twophase_impl", "_rollback_impl", "_rollback_twophase_impl"):
        patch(name)


def watch_identity_maps(looked_up: Callable[[Any, object, object], None]) -> None:
    kind: Any = type(Session().identity_map)
    original = kind.get

    def get(identity_map: Any, key: object, default: object = None) -> object:
        found = original(identity_map, key)
        if holding.get():
            looked_up(identity_map, key, found)
        return default if found is None else found

    kind.get = get


def lend_sessions(lend: Callable[[], AbstractContextManager[Session | None]]) -> None:
    """An object from the cache loads what it lacks through a session that it does not join."""
    kind: Any = getattr(attributes, "AttributeImpl", None) or attributes._AttributeImpl
    original = kind._fire_loader_callables

    def fire(attribute: Any, state: Any, key: str, passive: PassiveFlag) -> object:
        if state.session_id or not (passive & PassiveFlag.SQL_OK and getattr(state, "cacheguard_may_borrow", False)):
            return original(attribute, state, key, passive)
        with lend() as session:
            try:
                state.session_id = session and state.key and session.hash_key
                return original(attribute, state, key, passive)
            finally:
                state.session_id = None

    kind._fire_loader_callables = fire
