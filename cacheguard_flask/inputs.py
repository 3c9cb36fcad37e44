"""Watches the headers, cookies, query and session of a Flask request."""

import functools
from collections.abc import Callable
from typing import Any

from cacheguard.adapter import EarlyReads, Listener, StandIns

from . import private

_EARLY = "cacheguard_early"  # on the request's context


def _as_in_environ(name: str) -> Callable[[Listener, Any], Any]:
    """For an attribute that Werkzeug has copied out of the environ."""

    def read(listener: Listener, value: Any) -> Any:
        listener.heard(name, {name: value} if value else {}, name)
        return value

    return read


_STAND_INS = {
    "environ": Listener.environ, "headers": Listener.headers, "cookies": Listener.cookies, "args": Listener.query,
    "query_string": _as_in_environ("query"), "remote_addr": _as_in_environ("env:REMOTE_ADDR"),
}  # fmt: skip
_DERIVED = (
    "accept_charsets", "accept_encodings", "accept_languages", "accept_mimetypes", "access_route", "authorization",
    "cache_control", "full_path", "if_match", "if_modified_since", "if_none_match", "if_range", "if_unmodified_since",
    "pragma", "range", "url", "user_agent", "values",
)  # fmt: skip


def watch_inputs(context: Any, listener: Listener) -> list[Callable[[], object]]:
    """Returns the calls that end the watch."""
    session = private.session_of(context)
    private.replace_session(context, listener.session(session))
    stand_ins = StandIns(context.request, listener, _STAND_INS, _DERIVED)
    return [functools.partial(private.replace_session, context, session), stand_ins.stop]


def watch_early(context: Any) -> None:
    vars(context)[_EARLY] = early = EarlyReads()
    early.undo += watch_inputs(context, early)


def stop_watching(context: Any) -> EarlyReads | None:
    early = vars(context).get(_EARLY)
    return early and early.stop()
