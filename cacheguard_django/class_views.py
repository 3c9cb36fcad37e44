"""Caches a class-based view at its handler, so that the checks in `dispatch` still run for every request.

REST framework views always take this way. Others take it for scope "user", where a hit must not skip a permission.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cacheguard.adapter import IO, Page, Reads, key_text, watching

from .visit import DjangoVisit

_VIEW_ATTRIBUTES = frozenset({
    "args", "kwargs", "request", "headers", "format_kwarg", "action", "action_map", "_negotiator", "_paginator",
})  # fmt: skip
_REST_ATTRIBUTES = frozenset({
    "parsers", "authenticators", "negotiator", "parser_context", "accepted_renderer", "accepted_media_type", "version",
    "versioning_scheme",
})  # fmt: skip


def is_rest_framework(cls: type) -> bool:
    return hasattr(cls, "perform_content_negotiation")


class HandlerVisit(DjangoVisit):
    """What `dispatch` has worked out and left on the view instance may come from the visitor, so it is in the key."""

    def __init__(self, instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(request, handler, args, kwargs)
        self._instance = instance

    def context(self) -> str:
        given = getattr(self._instance, "_cacheguard_given", ())
        left = {
            name: value
            for name, value in vars(self._instance).items()
            if name not in _VIEW_ATTRIBUTES and name not in given and not callable(value) and "cacheguard" not in name
        }
        return f"{super().context()} {key_text(left)}"


class RestVisit(HandlerVisit):
    def __init__(self, instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._rest = request
        super().__init__(instance, request._request, lambda _, *a, **k: handler(request, *a, **k), args, kwargs)
        self._view.func = handler  # type: ignore[attr-defined]  # for the search for inner decorators

    def context(self) -> str:
        rest = self._rest
        left = {name: value for name, value in vars(rest).items() if name not in _REST_ATTRIBUTES and name[0] != "_"}
        return f"{super().context()} {rest.accepted_media_type} {rest.version} {key_text(left)}"

    def is_identified(self) -> bool:
        return self._rest.auth is not None or super().is_identified()

    async def obstacle(self, io: IO, scope: str) -> str | None:
        if self._rest.auth is not None and (scope != "user" or self._user() is None):
            return "has credentials"
        if type(self._instance).finalize_response.__module__ != "rest_framework.views":
            return "has a finalize_response that may still change it"
        return await super().obstacle(io, scope)

    def value(self, name: str) -> str:
        return key_text(self._rest.auth) if name == "auth" else super().value(name)

    @contextlib.contextmanager
    def _watch(self, reads: Reads) -> Iterator[None]:
        noted = {"user": (lambda: reads.note("user"),), "auth": (lambda: reads.note("auth"),)}
        with super()._watch(reads), watching(self._rest, lambda name: None, noted):
            yield

    async def _finish(self, io: IO, response: Any, reads: Reads) -> Any:
        if not hasattr(response, "data"):
            return await super()._finish(io, response, reads)
        response.accepted_renderer, response.accepted_media_type = (
            self._rest.accepted_renderer,
            self._rest.accepted_media_type,
        )
        response.renderer_context = self._instance.get_renderer_context()
        return response.render()

    def _not_found(self, error: Any) -> str:
        from rest_framework.exceptions import NotFound

        return "rest" if type(error) is NotFound and isinstance(error.detail, str) else super()._not_found(error)

    def is_refusal(self, error: Exception) -> bool:
        return getattr(error, "status_code", 500) < 500 or super().is_refusal(error)

    def respond(self, page: Page, status: str) -> Any:
        from rest_framework.exceptions import NotFound

        if page.raised:
            self._instance.headers["Cache-Status"] = status
        if page.raised == "rest":
            raise NotFound(page.body.decode())
        return super().respond(page, status)

    def fall_back(self, fallback: Any) -> Any:
        return fallback(self._rest, *self._args, **self.arguments)


def handler_visit(instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> DjangoVisit:
    return (RestVisit if hasattr(request, "accepted_renderer") else HandlerVisit)(
        instance, request, handler, args, kwargs
    )


def hook_handler(cls: Any, wrap: Callable[[Any, Callable[..., Any], Any], Callable[..., Any]]) -> None:
    """Make the class wrap its GET handler for each request that carries a pending policy. It is otherwise unchanged."""
    if "_cacheguard_hooked" in vars(cls):
        return
    original = cls.dispatch

    @functools.wraps(original)
    def dispatch(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if pending := vars(request).pop("_cacheguard_pending", None):
            cached, self._cacheguard_given = pending  # as_view's arguments are the same for every request
            for method in ("get", "head"):
                if hasattr(self, method):
                    setattr(self, method, wrap(self, getattr(self, method), cached))
        return original(self, request, *args, **kwargs)

    cls.dispatch, cls._cacheguard_hooked = dispatch, True
