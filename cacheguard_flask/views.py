"""`@cached_view`, and the caching of views that only CACHEGUARD_VIEWS names."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from flask import Flask
from flask.views import MethodView

from cacheguard.adapter import SYNC, Declaration, PolicyFields, PolicySpec, Site, run, view_identity

from . import private
from .host import current_site
from .inner import InnerVisit
from .queries import declaration_of, sharing_queries
from .visit import FlaskVisit

View = TypeVar("View", bound=Callable[..., Any])


@overload
def cached_view(view: View, /) -> View: ...
@overload
def cached_view(policy: PolicySpec = None, **fields: Unpack[PolicyFields]) -> Callable[[View], View]: ...
def cached_view(policy: Any = None, **fields: Any) -> Any:
    """Cache a view's pages. Takes a policy's name, a ttl or a Policy, and Policy fields as keywords.

    It goes under the route decorator, on a view class or its `get`, or in a class's `decorators`.
    """
    declaration = Declaration(None if callable(policy) else policy, fields)

    def decorate(view: Any) -> object:
        if isinstance(view, type):
            view.decorators = [decorate, *view.decorators]  # type: ignore[attr-defined]  # inside its other decorators
            return view
        identity = view_identity(view)

        @functools.wraps(view)
        def wrapper(*args: object, **kwargs: object) -> object:
            context = private.request_context()
            routed = context.app.view_functions.get(context.request.endpoint or "")
            kind = FlaskVisit if wrapper is routed or _only_dispatches_to(routed, wrapper) else InnerVisit
            return _serve(context, kind, view, args, kwargs, declaration, identity)

        wrapper.cacheguard_policy = declaration  # type: ignore[attr-defined]
        return wrapper

    return decorate(policy) if callable(policy) else decorate


def _serve(
    context: Any, kind: type[FlaskVisit], view: Any, args: tuple[object, ...], kwargs: dict[str, Any],
    declaration: Declaration | None = None, identity: str = "",
) -> object:  # fmt: skip
    pages = current_site().pages
    if (cached := pages.view(context.request.endpoint or view.__qualname__, declaration)) is None:
        return context.app.ensure_sync(view)(*args, **kwargs)
    if not cached.shares_queries:
        return run(pages.serve(SYNC, cached, kind(context, view, args, kwargs, identity)))
    with sharing_queries(context, cached):
        return run(pages.serve(SYNC, cached, kind(context, view, args, kwargs, identity)))


def _only_dispatches_to(routed: Any, handler: object) -> bool:
    """Whether the route is an undecorated MethodView with this as its `get`."""
    view_class = getattr(routed, "view_class", None)
    if view_class is None or hasattr(routed, "__wrapped__") or view_class.decorators:
        return False
    return view_class.dispatch_request is MethodView.dispatch_request and getattr(view_class, "get", None) is handler


def cache_named_views(app: Flask, site: Site) -> None:
    @functools.cache
    def check_once() -> None:
        for message in site.pages.unmatched_rules():
            logging.getLogger("cacheguard").warning("CACHEGUARD_%s", message)

    def dispatch(original: Callable[[], object]) -> object:
        check_once()
        context = private.request_context()
        if context.request.routing_exception or context.request.method not in ("GET", "HEAD"):
            return original()
        view = app.view_functions[context.request.endpoint or ""]
        if declaration_of(view):
            return original()
        return _serve(context, FlaskVisit, view, (), context.request.view_args or {})

    private.intercept_dispatch(app, dispatch)
