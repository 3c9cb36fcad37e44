"""django-ninja checks keys and counts throttles inside its view. Here they are taken out, to run on every request."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction

from cacheguard import Unavailable
from cacheguard.adapter import refusal_page

from . import private


def around_operations(view: Any, cache: Callable[[Any], Any]) -> Any:
    """A copy of one of ninja's views, or of an operation's `run`, with the cache beneath its checks. Else None."""
    if not str(getattr(view, "__module__", "")).startswith("ninja.operation"):
        return None
    if hasattr(operation := getattr(view, "__self__", None), "view_func"):
        return _checked(operation, cache)
    if (path := private.ninja_path(view)) is None:
        return None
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
        page = refusal_page(error)
        response = api.on_exception(
            request, sys.modules["ninja.errors"].HttpError(page.status, page.body.decode().strip())
        )
        for name, value in page.headers[1:]:
            response[name] = value
        return response

    private.handle_in_ninja(Unavailable, answer)
