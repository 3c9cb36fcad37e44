"""Caches a class-based view at its handler, so that the checks in `dispatch` still run for every request.

REST framework views always take this way. Others take it for scope "user", where a hit must not skip a permission.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from cacheguard.adapter import IO, Declaration, Page, Recorder, key_text, watching

from . import private
from .visit import DjangoVisit, is_cache, is_the_sites, layers_of

_REST_ATTRIBUTES = frozenset({
    "parsers", "authenticators", "negotiator", "parser_context", "accepted_renderer", "accepted_media_type", "version",
    "versioning_scheme",
})  # fmt: skip


def is_rest_framework(cls: type) -> bool:
    return hasattr(cls, "perform_content_negotiation")


def policy_of(view: Any) -> Declaration | None:
    """What @cached_view was given, if it is on this view or on its class's handler for GET."""
    if policy := getattr(view, "cacheguard_policy", None):
        return policy
    if cls := getattr(view, "view_class", None) or getattr(view, "cls", None):
        return policy_of(getattr(cls, getattr(view, "actions", {}).get("get", "get"), None))
    if getattr(view, "__module__", "") == "rest_framework.decorators":  # api_view's handler, around the function
        return next(filter(None, (policy_of(cell.cell_contents) for cell in view.__closure__ or ())), None)
    return None


def instance_of(view: Any) -> Any:
    """The view instance, if method_decorator has bound this to one."""
    while view is not None and not isinstance(view, functools.partial):
        view = getattr(view, "__wrapped__", None)
    return getattr(getattr(view, "func", None), "__self__", None)


class HandlerVisit(DjangoVisit):
    """What `dispatch` has worked out and left on the view instance may come from the visitor, so it is in the key."""

    is_at_handler = True

    def __init__(self, instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__(request, handler, args, kwargs)
        self._instance = instance

    def context(self) -> str:
        view = getattr(self._own.get("resolver_match"), "func", None)
        given = getattr(view, "view_initkwargs", None) or getattr(view, "initkwargs", {})  # as_view's arguments
        left = {
            name: value
            for name, value in vars(self._instance).items()
            if name not in private.VIEW_OWN and not inspect.isroutine(value)
            if name not in given or given[name] is not value
        }
        return f"{super().context()} {type(self._instance)} {key_text(left)}"

    async def obstacle(self, io: IO, scope: str) -> str | None:
        handler = getattr(self._instance, self.method.lower(), None)
        if not self.is_dispatch and not policy_of(handler):
            return "is called by a handler that may still change it"
        return await super().obstacle(io, scope)

    def _may_still_change(self) -> bool:
        """A `dispatch` of the site's own gets the response after its handler, and may edit its context or data."""
        dispatches = (vars(base)["dispatch"] for base in type(self._instance).__mro__ if "dispatch" in vars(base))
        own = any(not inspect.unwrap(each).__module__.startswith(("django.", "rest_framework.")) for each in dispatches)
        return (own and not self.is_dispatch) or self._has_decorated_handler() or super()._may_still_change()

    def _has_decorated_handler(self) -> bool:
        """Whether a decorator on the handler stands outside the cache."""
        handler = getattr(self._instance, self.method.lower(), None)
        layers = list(layers_of(getattr(handler, "__func__", handler)))
        return any(map(is_cache, layers)) and any(map(is_the_sites, takewhile(lambda each: not is_cache(each), layers)))


class RestVisit(HandlerVisit):
    def __init__(self, instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._rest = request
        super().__init__(
            instance, private.django_request(request), lambda _, *a, **k: handler(request, *a, **k), args, kwargs
        )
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
        if scope == "user" and self.arguments and any(map(_checks_objects, self._instance.get_permissions())):
            return "has object permissions"
        return await super().obstacle(io, scope)

    def value(self, name: str) -> str:
        return key_text(self._rest.auth) if name == "auth" else super().value(name)

    @contextlib.contextmanager
    def _watch(self, recorder: Recorder) -> Iterator[None]:
        noted = {"user": (lambda: recorder.note("user"),), "auth": (lambda: recorder.note("auth"),)}
        with super()._watch(recorder), watching(self._rest, lambda name: None, noted):
            yield

    async def _finish(self, io: IO, response: Any) -> Any:
        if hasattr(response, "data"):
            response.accepted_renderer = self._rest.accepted_renderer
            response.accepted_media_type = self._rest.accepted_media_type
            response.renderer_context = self._instance.get_renderer_context()
        return response.render()

    def _not_found(self, error: Any) -> str:
        from rest_framework.exceptions import NotFound

        return "rest" if type(error) is NotFound and isinstance(error.detail, str) else super()._not_found(error)

    def is_refusal(self, error: Exception) -> bool:
        return getattr(error, "status_code", 500) < 500 or super().is_refusal(error)

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        from rest_framework.exceptions import NotFound

        if page.raised:
            self._instance.headers["Cache-Status"] = status
        if page.raised == "rest":
            raise NotFound(page.body.decode())
        return super().respond(page, status, age)

    def fall_back(self, fallback: Any) -> Any:
        return fallback(self._rest, *self._args, **self.arguments)


def _checks_objects(permission: Any) -> bool:
    return not type(permission).has_object_permission.__qualname__.startswith("BasePermission.")


def handler_visit(instance: Any, request: Any, handler: Callable[..., Any], args: Any, kwargs: Any) -> HandlerVisit:
    return (RestVisit if hasattr(request, "accepted_renderer") else HandlerVisit)(
        instance, request, handler, args, kwargs
    )
