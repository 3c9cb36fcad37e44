"""`@cached_view`, and the wrapper that it shares with the middleware."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from asgiref.sync import iscoroutinefunction

from cacheguard.adapter import ASYNC, IO, SYNC, CachedView, Declaration, PolicyFields, PolicySpec, run, view_identity

from . import private
from .class_views import handler_visit, instance_of, is_rest_framework
from .orm import Models
from .queries import label, sharing_queries
from .scope import current_request
from .shared import default_site, rules
from .visit import DjangoVisit

View = TypeVar("View", bound=Callable[..., Any])


@overload
def cached_view(view: View, /) -> View: ...
@overload
def cached_view(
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
    view_class, bound_to = getattr(view, "view_class", None) or getattr(view, "cls", None), instance_of(view)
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
        cls = type(instance) if dispatches else view_class
        if cls and (cached.policy.scope == "user" or is_rest_framework(cls)):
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
            visit.is_outermost = declaration is None
        else:
            handler = functools.partial(view, instance) if is_method else view
            visit = handler_visit(instance, request, handler, args[1 + is_method :], kwargs)
            visit.is_dispatch = dispatches
        visit.identity = identity
        return await _serve(io, cached, visit)

    def sync_view(*args: object, **kwargs: object) -> object:
        return run(serve(SYNC, args, kwargs))

    async def async_view(*args: object, **kwargs: object) -> object:
        return await serve(ASYNC, args, kwargs)

    wrapper: Any = functools.wraps(view)(async_view if iscoroutinefunction(view) else sync_view)
    wrapper.cacheguard_policy = declaration or Declaration(None, {})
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


def _wrap_handlers(instance: Any, cached: CachedView) -> None:
    for method in ("get", "head"):
        if hasattr(instance, method):
            setattr(instance, method, _wrap_handler(instance, getattr(instance, method), cached))


def _wrap_handler(instance: Any, handler: Callable[..., Any], cached: CachedView) -> Callable[..., Any]:
    def sync_handler(request: Any, *args: object, **kwargs: object) -> object:
        return run(_serve(SYNC, cached, handler_visit(instance, request, handler, args, kwargs)))

    async def async_handler(request: Any, *args: object, **kwargs: object) -> object:
        return await _serve(ASYNC, cached, handler_visit(instance, request, handler, args, kwargs))

    wrapper: Any = functools.wraps(handler)(async_handler if iscoroutinefunction(handler) else sync_handler)
    wrapper.cacheguard_policy = cached
    return wrapper
