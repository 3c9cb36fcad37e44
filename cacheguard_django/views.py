"""`@cached_view`, and the wrapper that it shares with the middleware."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Unpack, overload

from asgiref.sync import iscoroutinefunction
from django.conf import settings

from cacheguard.adapter import (
    ASYNC,
    IO,
    SYNC,
    CachedView,
    Declaration,
    Inside,
    PolicyFields,
    PolicySpec,
    beneath_checks,
    by_identity,
    inside,
    is_bare,
    run,
    view_identity,
)

from . import private
from .class_views import class_of, handler_visit, has_checks, instance_of, policy_of
from .ninja import answer_refusals, beneath_ninjas_checks, has_ninjas_checks
from .orm import Models
from .queries import label, sharing_queries
from .scope import current_request
from .served import routes, served
from .shared import default_site, rules
from .visit import DjangoVisit

_BY_NAME = Declaration(None, {})


@overload
def cached_view[View: Callable[..., Any]](view: View, /) -> View: ...
@overload
def cached_view[View: Callable[..., Any]](
    policy: PolicySpec = None, *, models: Models = (), **fields: Unpack[PolicyFields]
) -> Callable[[View], View]: ...
def cached_view(policy: Any = None, *, models: Models = (), **fields: Any) -> Any:
    """Cache a view's pages. Takes a policy's name, a ttl or a Policy, and Policy fields as keywords.

    It goes on a function, on the result of as_view(), on a view class, or on a class's `get`.
    """
    declaration = Declaration(None if callable(policy) else policy, fields, rules.declare(models))

    def decorate(target: Any) -> object:
        if not hasattr(target, "as_view"):
            return wrap(target, declaration)
        as_view = target.as_view.__func__
        target.as_view = classmethod(lambda cls, *args, **kwargs: decorate(as_view(cls, *args, **kwargs)))
        return target

    return decorate(policy) if callable(policy) else decorate


def wrap(view: Any, declaration: Declaration | None = None) -> Any:
    """A view without a declaration gets its policy from VIEWS."""
    is_ninjas = has_ninjas_checks(view)
    if copy := (beneath_ninjas_checks if is_ninjas else beneath_checks)(
        view, functools.partial(wrap, declaration=declaration)
    ):
        copy.cacheguard_policy = declaration or _BY_NAME
        return copy
    within = Inside("django-ninja", True) if is_ninjas else inside(view)
    view_class, bound_to = class_of(view), instance_of(view)
    identity = view_identity(view) if declaration and bound_to is None else ""

    async def serve(io: IO, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        is_method = not hasattr(args[0], "META")
        request = args[is_method]
        own = private.django_request(request)
        name = (
            own.resolver_match.view_name
            if own.resolver_match
            else f"{view.__module__}.{getattr(view, '__qualname__', '')}"
        )
        if (cached := default_site().pages.view(name, declaration)) is None:
            return await io.result(view(*args, **kwargs))
        instance = args[0] if is_method else bound_to
        dispatches = instance is not None and view.__name__ == "dispatch"
        cls: Any = type(instance) if dispatches else view_class
        if cls and (cached.policy.scope == "user" or has_checks(cls)):
            if dispatches:
                _wrap_handlers(instance, cached)
            else:
                private.hook_dispatch(cls, _wrap_handlers)
                own.cacheguard_pending = cached
            return await io.result(view(*args, **kwargs))
        if instance is None and request is not own:
            instance = request.parser_context["view"]
        visit: DjangoVisit
        if instance is None:
            visit = DjangoVisit(request, view, args[1:], kwargs)
        else:
            handler = functools.partial(view, instance) if is_method else view
            visit = handler_visit(instance, request, handler, args[1 + is_method :], kwargs)
            visit.is_dispatch = dispatches
        visit.identity, visit.inside = identity, within
        return await _serve(io, cached, visit)

    def sync_view(*args: object, **kwargs: object) -> object:
        return run(serve(SYNC, args, kwargs))

    async def async_view(*args: object, **kwargs: object) -> object:
        return await serve(ASYNC, args, kwargs)

    wrapper: Any = functools.wraps(view)(async_view if iscoroutinefunction(view) else sync_view)
    wrapper.cacheguard_policy = declaration or _BY_NAME
    # Outer decorators copy attributes, so this one names the function that it belongs to.
    wrapper.cacheguard_rewrap = (wrapper, lambda decorate: wrap(decorate(view), declaration))
    return wrapper


async def _serve(io: IO, cached: CachedView, visit: DjangoVisit) -> Any:
    outer = current_request.set(visit.request)
    try:
        if not cached.shares_queries:
            return await default_site().pages.serve(io, cached, visit)
        with sharing_queries(cached, visit.request, visit.arguments) as queries:
            response = await default_site().pages.serve(io, cached, visit)
        if queries and (queries.spared or queries.sent or not getattr(response, "is_rendered", True)):
            label(response, queries)
        return response
    finally:
        current_request.reset(outer)
        if visit.early and (whole := served.get()) and whole.calls_caches:  # it may call another
            whole.watch()


def _wrap_handlers(instance: Any, cached: CachedView) -> None:
    for method in ("get", "head"):
        if handler := getattr(instance, method, None):
            if getattr(handler, "__self__", None) is instance:
                setattr(instance, method, types.MethodType(_cached_method(handler.__func__, cached), instance))
            else:
                setattr(instance, method, types.MethodType(_wrap_method(_as_method(handler), cached), instance))


def _as_method(handler: Callable[..., Any]) -> Any:
    return functools.wraps(handler)(lambda instance, *args, **kwargs: handler(*args, **kwargs))


@functools.lru_cache(4096)
def _cached_method(method: Any, cached: CachedView) -> Any:
    if copy := beneath_checks(method, functools.partial(_wrap_method, cached=cached)):
        copy.cacheguard_policy = cached
    return copy or _wrap_method(method, cached)


def _wrap_method(method: Any, cached: CachedView) -> Any:
    within = inside(method)

    def visit(instance: Any, request: Any, args: Any, kwargs: Any) -> DjangoVisit:
        made = handler_visit(instance, request, functools.partial(method, instance), args, kwargs)
        made.inside = within
        return made

    def sync_method(instance: Any, request: Any, *args: object, **kwargs: object) -> object:
        return run(_serve(SYNC, cached, visit(instance, request, args, kwargs)))

    async def async_method(instance: Any, request: Any, *args: object, **kwargs: object) -> object:
        return await _serve(ASYNC, cached, visit(instance, request, args, kwargs))

    wrapper: Any = functools.wraps(method)(async_method if iscoroutinefunction(method) else sync_method)
    wrapper.cacheguard_policy, wrapper.cacheguard_rewrap = cached, (wrapper, None)
    return wrapper


def _on_routed(match: Any) -> None:
    """What runs between here and the cache is watched as middleware is. A view that has no cache runs unwatched."""
    if (whole := served.get()) is None:
        return
    if "ninja.main" in sys.modules:
        answer_refusals()
    declaration, needs_no_watch = _route(match.func)
    is_configured = not declaration and getattr(settings, "CACHEGUARD", None)  # or it may be on another backend
    if declaration or (is_configured and default_site().pages.routed_view(match.view_name, None)):
        if not needs_no_watch:
            whole.watch()
    elif routes.has_cache(match.route):
        whole.calls_caches = True
        whole.watch()
    else:
        whole.is_watched = False
        if whole.stop_watching():
            routes.note_none(whole.path)


@by_identity
def _route(view: Any) -> tuple[Declaration | None, bool]:
    """Its policy, and whether nothing but Django's own code would run outside a cache on it."""
    return policy_of(view), not class_of(view) and not has_ninjas_checks(view) and is_bare(view)


private.when_routed(_on_routed)
