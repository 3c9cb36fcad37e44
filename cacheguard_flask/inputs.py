"""Watches the headers, cookies, query and session of a Flask request."""

import functools
from collections.abc import Callable
from typing import Any

from flask import request_started

from cacheguard.adapter import EarlyReads, Listener, StandIns, by_identity, is_bare

from . import private

ROUTES = "cacheguard.routes"  # in the app's extensions
UNWATCHED = "cacheguard_unwatched"  # on the request's context, once code has run that no watch has seen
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
    if not (early := vars(context).setdefault(_EARLY, EarlyReads())).undo:
        early.undo += watch_inputs(context, early)


def stop_watching(context: Any) -> EarlyReads | None:
    early = vars(context).get(_EARLY)
    return early and early.stop()


def runs_code_before_view(context: Any) -> bool:
    app, request = context.app, context.request
    if request.method not in ("GET", "HEAD") or (view := app.view_functions.get(request.endpoint)) is None:
        return False
    has_hooks = any(app.before_request_funcs.values()) or any(app.url_value_preprocessors.values())
    return has_hooks or request_started.has_receivers_for(app) or not _is_bare(view)


@by_identity
def _is_bare(view: Any) -> bool:
    return not hasattr(view, "view_class") and is_bare(view)
