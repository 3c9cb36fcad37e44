"""Finds the policy under which a request's queries are shared."""

import contextlib
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.urls import Resolver404, resolve

from cacheguard.adapter import CachedView, SharedQueries

from .class_views import policy_of
from .served import Served
from .served import served as _served
from .shared import default_site


def request_queries() -> SharedQueries | None:
    if (served := _served.get()) is None:
        return None
    if served.match is not (match := served.request.resolver_match):
        served.match = match
        if getattr(settings, "CACHEGUARD", None):  # without it, the site may be on another backend
            pages = default_site().pages
            # Middleware queries before Django has resolved the URL. So we resolve it, and look again when Django has.
            if match := match or (pages.names_live_views and _resolve(served.request.path_info)):
                view = pages.routed_view(match.view_name, policy_of(match.func))
                served.queries = pages.queries(view, served.environ, match.kwargs, served.queries)
    return served.queries


def _resolve(path: str) -> Any:
    with contextlib.suppress(Resolver404):
        return resolve(path)


@contextlib.contextmanager
def sharing_queries(view: CachedView, request: Any, arguments: Any) -> Iterator[SharedQueries | None]:
    """Around a view with a live policy, which the route may not have shown. A test may also call it directly."""
    served = outer if (outer := _served.get()) and outer.request is request else Served(request)
    served.match = request.resolver_match
    served.queries = default_site().pages.queries(view, served.environ, arguments, served.queries)
    before = _served.set(served)
    queries = served.queries
    try:
        if queries:
            queries.in_view = True
        yield queries
    finally:
        if queries:
            queries.in_view = False
        _served.reset(before)


def label(response: Any, queries: SharedQueries) -> None:
    if status := getattr(response, "headers", {}).get("Cache-Status"):
        response["Cache-Status"] = queries.in_status(status)
    queries.in_view = not getattr(response, "is_rendered", True)  # the middleware answers a late render's refusal
    if queries.in_view:
        response.add_post_render_callback(lambda rendered: label(rendered, queries))
