"""django-ninja checks keys and counts throttles inside its view. Here they are taken out, to run on every request."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction

from cacheguard import Unavailable
from cacheguard.adapter import refusal_headers, refusal_text, replacing

from . import private


def has_ninjas_checks(view: Any) -> bool:
    """Whether it is one of ninja's views, or an operation's `run`, beneath any decorators."""
    inner = inspect.unwrap(view)
    return hasattr(getattr(inner, "__self__", None), "view_func") or private.ninja_path(inner) is not None


def beneath_ninjas_checks(view: Any, cache: Callable[[Any], Any]) -> Any:
    return replacing(view, inspect.unwrap(view), functools.partial(_with_cache, cache=cache))


def _with_cache(view: Any, cache: Callable[[Any], Any]) -> Any:
    if (path := private.ninja_path(view)) is None:
        return _checked(view.__self__, cache)
    path = copy.copy(path)
    path.operations = list(map(copy.copy, path.operations))
    for operation in path.operations:
        operation.run = cache(vars(operation).get("run") or copy.copy(operation).run)
    return path.get_view()


def _checked(operation: Any, cache: Callable[[Any], Any]) -> Any:
    def unchecked() -> Any:
        twin = copy.copy(operation)  # each time, since a router hands its settings down after the decorators have run
        twin.auth_callbacks = twin.throttle_objects = ()
        return twin

    def run(request: Any, **arguments: object) -> object:
        return type(operation).run(unchecked(), request, **arguments)

    async def arun(request: Any, **arguments: object) -> object:
        return await type(operation).run(unchecked(), request, **arguments)

    def check(request: Any, **arguments: object) -> object:
        return private.run_ninja_checks(operation, request) or cached(request, **arguments)

    async def acheck(request: Any, **arguments: object) -> object:
        return await private.run_ninja_checks(operation, request) or await cached(request, **arguments)

    is_async = iscoroutinefunction(operation.view_func)
    inner: Any = arun if is_async else run
    inner.__wrapped__ = operation.view_func  # so that its decorators are judged
    inner.cacheguard_operation = operation
    cached = cache(inner)
    return acheck if is_async else check


@functools.cache
def answer_refusals() -> None:
    """Ninja would make a 500 of them under DEBUG, or with a handler for all exceptions."""

    def answer(api: Any, request: Any, error: Unavailable) -> Any:
        refusal = sys.modules["ninja.errors"].HttpError(error.status, refusal_text(error))
        response = api.on_exception(request, refusal)
        for name, value in refusal_headers(error):
            response[name] = value
        return response

    private.handle_in_ninja(Unavailable, answer)
