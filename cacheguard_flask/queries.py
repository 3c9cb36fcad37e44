"""Finds the policy under which a request's queries are shared."""

from typing import Any

from flask import Flask

from cacheguard.adapter import CachedView, SharedQueries

from . import private

_QUERIES = "cacheguard_queries"  # on the request's context


def request_queries(app: Flask) -> SharedQueries | None:
    """They are shared from the moment that the URL is matched, so in `before_request` hooks too."""
    context = private.request_context(None)
    if context is None or context.app is not app:
        return None
    if _QUERIES not in vars(context) and (endpoint := context.request.endpoint):
        view = app.view_functions.get(endpoint)
        handler = getattr(getattr(view, "view_class", None), "get", None)
        declaration = getattr(view, "cacheguard_policy", None) or getattr(handler, "cacheguard_policy", None)
        _start(context, app.extensions["cacheguard"].pages.routed_view(endpoint, declaration))
    return vars(context).get(_QUERIES)


def share_queries(context: Any, view: CachedView) -> SharedQueries | None:
    """Before a view with a live policy, which the route may not have shown."""
    return vars(context).get(_QUERIES) or _start(context, view)


def label(queries: SharedQueries, response: Any) -> Any:
    if status := response.headers.get("Cache-Status"):
        response.headers["Cache-Status"] = queries.in_status(status)
    return response


def _start(context: Any, view: CachedView | None) -> SharedQueries | None:
    pages, request = context.app.extensions["cacheguard"].pages, context.request
    vars(context)[_QUERIES] = queries = pages.queries(view, request.environ, request.view_args or {}) if view else None
    return queries
