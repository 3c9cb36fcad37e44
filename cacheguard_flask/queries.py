"""Finds the policy under which a request's queries are shared."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from flask import Flask, after_this_request

from cacheguard import Guard
from cacheguard.adapter import CachedView, Declaration, SharedQueries, by_identity, layers_of

from . import private

_QUERIES = "cacheguard_queries"  # on the request's context


@by_identity
def declaration_of(view: Any) -> Declaration | None:
    """What @cached_view was given, if it is on this view or on its class's `get`."""
    handler = getattr(getattr(view, "view_class", None), "get", None)
    layers = itertools.chain(layers_of(view), layers_of(handler))
    return next(filter(None, (getattr(layer, "cacheguard_policy", None) for layer in layers)), None)


def request_queries(app: Flask, guard: Guard) -> SharedQueries | None:
    """They are shared from the moment that the URL is matched, so in `before_request` hooks too."""
    context = private.request_context(None)
    if (
        context is None
        or context.app is not app
        or getattr(app.extensions.get("cacheguard"), "guard", None) is not guard
    ):
        return None
    if _QUERIES not in vars(context) and (endpoint := context.request.endpoint):
        declaration = declaration_of(app.view_functions.get(endpoint))
        _start(context, app.extensions["cacheguard"].pages.routed_view(endpoint, declaration))
    return vars(context).get(_QUERIES)


@contextlib.contextmanager
def sharing_queries(context: Any, view: CachedView) -> Iterator[None]:
    """Around a view with a live policy, which the route may not have shown."""
    if not (queries := vars(context).get(_QUERIES) or _start(context, view)):
        yield
        return
    try:
        queries.in_view = True
        yield
    finally:
        queries.in_view = False
        if queries.spared or queries.sent:
            after_this_request(functools.partial(_label, queries))


def _label(queries: SharedQueries, response: Any) -> Any:
    if status := response.headers.get("Cache-Status"):
        response.headers["Cache-Status"] = queries.in_status(status)
    return response


def _start(context: Any, view: CachedView | None) -> SharedQueries | None:
    pages, request = context.app.extensions["cacheguard"].pages, context.request
    vars(context)[_QUERIES] = queries = pages.queries(view, request.environ, request.view_args or {})
    return queries
