"""`@cached_view`, and the wrapper that it shares with the middleware."""

import functools
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction

from cacheguard import Policy
from cacheguard.adapter import ASYNC, IO, SYNC, run

from .class_views import handler_visit, hook_dispatch, instance_of, is_rest_framework
from .scope import current_request
from .shared import default_guard, ties
from .visit import DjangoVisit


def cached_view(policy: Any = None, *, models: Any = (), **fields: Any) -> Any:
    """Cache a view's pages. Takes a policy's name, a ttl or a Policy, and Policy fields as keywords.

    It goes on a function, on the result of as_view(), on a view class, or on a class's `get`.
    """
    if callable(policy):
        return cached_view()(policy)
    Policy(**fields)  # a wrong field fails at import
    model_tags = ties.declare(models)

    def decorate(target: Any) -> Any:
        if not hasattr(target, "as_view"):
            return wrap(target, policy, fields, model_tags)
        as_view = target.as_view.__func__
        target.as_view = classmethod(lambda cls, *args, **kwargs: decorate(as_view(cls, *args, **kwargs)))
        return target

    return decorate


def wrap(view: Any, spec: Any = None, fields: dict[str, Any] | None = None, model_tags: tuple[str, ...] = ()) -> Any:
    """`fields` is None for a view without a decorator, which only VIEWS can give a policy."""
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    bound_to = instance_of(view)

    async def serve(io: IO, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_method = not hasattr(args[0], "META")
        request = args[is_method]
        django_request = getattr(request, "_request", request)
        own, match = vars(django_request), django_request.resolver_match
        name = match.view_name if match else f"{view.__module__}.{getattr(view, '__qualname__', '')}"
        pages = default_guard().pages
        # A view inside a cached view is part of that page.
        cached = None if "_cacheguard" in own else pages.view(name, spec, fields, model_tags)
        if cached is None:
            return await io.result(view(*args, **kwargs))
        instance = args[0] if is_method else bound_to
        dispatches = instance is not None and view.__name__ == "dispatch"
        cls = type(instance) if dispatches else view_class
        if cls and (cached.policy.scope == "user" or is_rest_framework(cls)):
            if dispatches:
                _wrap_handlers(instance, cached)
            else:
                hook_dispatch(cls, _wrap_handlers)
                own["_cacheguard_pending"] = cached
            return await io.result(view(*args, **kwargs))
        if instance is None and request is not django_request:
            instance = request.parser_context["view"]
        if instance is None:
            whole = DjangoVisit(request, view, args[1:], kwargs)
            whole.is_outermost = fields is None
            return await _serve(io, cached, whole)
        handler = functools.partial(view, instance) if is_method else view
        visit = handler_visit(instance, request, handler, args[1 + is_method :], kwargs)
        visit.is_dispatch = dispatches
        return await _serve(io, cached, visit)

    def sync_view(*args: Any, **kwargs: Any) -> Any:
        return run(serve(SYNC, args, kwargs))

    async def async_view(*args: Any, **kwargs: Any) -> Any:
        return await serve(ASYNC, args, kwargs)

    wrapper: Any = functools.wraps(view)(async_view if iscoroutinefunction(view) else sync_view)
    wrapper.cacheguard_policy = (spec, fields)
    # Outer decorators copy attributes, so this one names the function that it belongs to.
    wrapper.cacheguard_rewrap = (wrapper, lambda decorate: wrap(decorate(view), spec, fields, model_tags))
    return wrapper


async def _serve(io: IO, cached: Any, visit: DjangoVisit) -> Any:
    own, outer = vars(visit.request), current_request.set(visit.request)
    own["_cacheguard"] = True
    try:
        return await default_guard().pages.serve(io, cached, visit)
    finally:
        del own["_cacheguard"]
        current_request.reset(outer)


def _wrap_handlers(instance: Any, cached: Any) -> None:
    for method in ("get", "head"):
        if hasattr(instance, method):
            setattr(instance, method, _wrap_handler(instance, getattr(instance, method), cached))


def _wrap_handler(instance: Any, handler: Callable[..., Any], cached: Any) -> Callable[..., Any]:
    def sync_handler(request: Any, *args: Any, **kwargs: Any) -> Any:
        return run(_serve(SYNC, cached, handler_visit(instance, request, handler, args, kwargs)))

    async def async_handler(request: Any, *args: Any, **kwargs: Any) -> Any:
        return await _serve(ASYNC, cached, handler_visit(instance, request, handler, args, kwargs))

    wrapper: Any = functools.wraps(handler)(async_handler if iscoroutinefunction(handler) else sync_handler)
    wrapper.cacheguard_policy = cached
    return wrapper
