"""`@cached_view`, and the caching of views that only CACHEGUARD_VIEWS names."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple, Unpack, overload

from flask import Flask
from flask.views import MethodView

from cacheguard import Unavailable
from cacheguard.adapter import (
    SYNC,
    CachedView,
    Declaration,
    PolicyFields,
    PolicySpec,
    Routes,
    Site,
    beneath_checks,
    by_identity,
    hands_result_on,
    inside,
    is_harmless,
    layers_of,
    run,
    view_identity,
)

from . import private
from .errors import refusal
from .host import current_site
from .inner import InnerVisit
from .inputs import ROUTES, UNWATCHED, runs_code_before_view, stop_watching, watch_early
from .queries import declaration_of, sharing_queries
from .visit import FlaskVisit

_PENDING = "cacheguard_pending"  # on the request's context


@overload
def cached_view[View: Callable[..., Any]](view: View, /) -> View: ...
@overload
def cached_view[View: Callable[..., Any]](
    policy: PolicySpec = None, **fields: Unpack[PolicyFields]
) -> Callable[[View], View]: ...
def cached_view(policy: Any = None, **fields: Any) -> Any:
    """Cache a view's pages. Takes a policy's name, a ttl or a Policy, and Policy fields as keywords.

    It goes under the route decorator, on a view class or its `get`, or in a class's `decorators`.
    """
    declaration = Declaration(None if callable(policy) else policy, fields)

    def decorate(view: Any) -> object:
        if isinstance(view, type):
            view.decorators = [decorate, *view.decorators]  # type: ignore[attr-defined]  # inside its other decorators
            return view
        return _wrap(view, declaration)

    return decorate(policy) if callable(policy) else decorate


def _wrap(view: Any, declaration: Declaration | None = None) -> Any:
    """A view without a declaration gets its policy from VIEWS."""
    if copy := beneath_checks(view, functools.partial(_wrap, declaration=declaration)):
        copy.cacheguard_policy = declaration
        return copy
    identity, within = view_identity(view) if declaration else "", inside(view)

    way_from = by_identity(lambda routed: _way_to(routed, wrapper))

    @functools.wraps(view)
    def wrapper(*args: object, **kwargs: object) -> object:
        context = private.request_context()
        app, endpoint = context.app, context.request.endpoint
        if (cached := current_site().pages.view(endpoint or view.__qualname__, declaration)) is None:
            return app.ensure_sync(view)(*args, **kwargs)
        routed = app.view_functions.get(endpoint or "")
        way = _DIRECT if routed is wrapper and not hasattr(routed, "view_class") else way_from(routed)
        if way.has_checks_in_class:
            vars(context)[_PENDING] = cached
            return app.ensure_sync(view)(*args, **kwargs)
        visit = way.visit(context, view, args, kwargs, identity)
        visit.inside = within
        if way.is_routed:
            return _serve(context, cached, visit)
        visit.is_routed = bool(visit.early)
        try:
            return _serve(context, cached, visit)
        finally:
            if visit.early:  # its caller may call another
                watch_early(context)

    wrapper.cacheguard_policy = declaration  # type: ignore[attr-defined]
    return wrapper


def _serve(context: Any, cached: CachedView, visit: FlaskVisit) -> object:
    pages = context.app.extensions["cacheguard"].pages
    if not cached.shares_queries:
        return run(pages.serve(SYNC, cached, visit))
    with sharing_queries(context, cached):
        return run(pages.serve(SYNC, cached, visit))


class _Way(NamedTuple):
    """From a route to a cache."""

    visit: type[FlaskVisit]
    is_routed: bool = True  # through decorators only, and not through a function that calls the cached view
    has_checks_in_class: bool = False  # so the cache belongs on the class's handler instead


_DIRECT = _Way(FlaskVisit)


def _way_to(routed: Any, cache: Any) -> _Way:
    cls, view = getattr(routed, "view_class", None), cache.__wrapped__
    layers = list(layers_of(routed))
    if view in layers and cls and _has_checks(cls):
        _hook_handlers(cls)
        return _Way(InnerVisit, has_checks_in_class=True)
    if view not in layers:  # it may be on the class's handler, around which Flask's own dispatch does nothing
        if view not in (handler := list(layers_of(getattr(cls, "get", None)))):
            return _Way(InnerVisit, is_routed=False)
        if cls and cls.dispatch_request is not MethodView.dispatch_request:
            return _Way(InnerVisit)
        layers = [*layers[:-1], *handler]
    outside = takewhile(lambda layer: layer is not view and layer is not cache, layers)
    return _Way(FlaskVisit if all(map(hands_result_on, outside)) else InnerVisit)


def _has_checks(cls: Any) -> bool:
    """Whether a MethodView runs more for a GET than its handler."""
    has_own = hasattr(cls, "get") and not is_harmless(cls.dispatch_request)
    return has_own or bool(getattr(cls, "method_decorators", None)) or bool(inside(getattr(cls, "get", None)))


def _hook_handlers(cls: Any) -> None:
    """Make a class cache beneath the checks on its handlers, for each request that carries a pending policy."""

    def hook(method: Any) -> Any:
        within = inside(method)

        @functools.wraps(method)
        def handler(*args: object, **kwargs: object) -> object:
            context = private.request_context(None)
            if not context or not (cached := vars(context).pop(_PENDING, None)):
                return (context.app.ensure_sync(method) if context else method)(*args, **kwargs)
            visit = InnerVisit(context, method, args, kwargs, "")
            visit.inside = within
            return _serve(context, cached, visit)

        return handler

    if "cacheguard_hooked" not in vars(cls):
        cls.cacheguard_hooked = True
        for name in ("get", "head"):
            if method := getattr(cls, name, None):
                setattr(cls, name, beneath_checks(method, hook) or hook(method))


def _decorated_too_late(app: Flask) -> Iterator[str]:
    for endpoint, routed in app.view_functions.items():
        function = inspect.unwrap(routed)
        named = getattr(function, "__globals__", {}).get(getattr(function, "__name__", ""))
        if inspect.isfunction(named) and declaration_of(named) and not declaration_of(routed):
            if named not in app.view_functions.values():
                yield f"The view {endpoint} is not cached: put @cached_view below its route decorator."


def intercept(app: Flask, site: Site) -> None:
    """Count each request, watch its hooks, cache the views that VIEWS names, and answer refusals."""
    routes = app.extensions[ROUTES] = Routes()
    named = by_identity(_wrap)

    @functools.cache
    def check_once() -> None:
        unmatched = [f"CACHEGUARD_{each}" for each in site.pages.unmatched_rules()] if site.names_views else []
        for message in [*unmatched, *_decorated_too_late(app)]:
            logging.getLogger("cacheguard").warning("%s", message)

    def handle(original: Callable[..., object], *given: object) -> object:
        context, begun, status, on_close = private.request_context(), site.costs.begin(), 500, None
        try:
            response: Any = watch_hooks(context, original, given)
            status, on_close = (
                response.status_code,
                None if response.is_sequence or response.direct_passthrough else response.call_on_close,
            )
            return response
        finally:
            site.costs.end(begun, context.request.endpoint, context.request.environ, status, on_close)

    def watch_hooks(context: Any, original: Callable[..., object], given: tuple[object, ...]) -> object:
        has_cache = routes.has_cache(context.request.endpoint)
        if has_cache is False:
            vars(context)[UNWATCHED] = True
        if has_cache is False or not (has_cache or runs_code_before_view(context)):
            return original(*given)
        watch_early(context)
        try:
            return original(*given)
        finally:
            stop_watching(context)

    def dispatch(original: Callable[..., object], *given: object) -> object:
        context = private.request_context()
        request = context.request
        try:
            if request.routing_exception or request.method not in ("GET", "HEAD"):
                return original(*given)
            view = app.view_functions[request.endpoint or ""]
            check_once()
            if declaration_of(view):
                return original(*given)
            if site.names_views and site.pages.view(request.endpoint or ""):
                return app.ensure_sync(named(view))(**request.view_args or {})
            if not routes.has_cache(request.endpoint):
                stop_watching(context)
                routes.note_none(request.endpoint)
                vars(context)[UNWATCHED] = True
            return original(*given)
        except Unavailable as error:
            if "handle_user_exception" in vars(app) and isinstance(answer := refusal(app, error), Exception):
                raise answer from error  # Flask-RESTX would make a 500 of it before Flask's handlers see it
            raise

    private.intercept_requests(app, handle)
    private.intercept_dispatch(app, dispatch)
