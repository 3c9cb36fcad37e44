"""Tells the core what a Django request holds, and what its view reads."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.http import Http404, HttpResponse, QueryDict
from django.http.request import HttpHeaders
from django.utils.functional import LazyObject, SimpleLazyObject
from django.utils.module_loading import import_string
from django.utils.translation import get_language

from cacheguard.adapter import (
    IO,
    Headers,
    Page,
    Recorder,
    Rendered,
    Visit,
    Watched,
    attribute_text,
    fingerprint,
    key_text,
    watching,
)

from . import private
from .host import current_locale

_HARMLESS_DECORATORS = (private.AUTH_DECORATORS, "django.views.decorators.", "django.utils.", "contextlib")
_DERIVED_FROM_HEADERS = ("accepted_types", "accepted_types_by_precedence")


class DjangoVisit(Visit):
    is_outermost = False  # the middleware has put the cache around the routed view and all its decorators
    is_at_handler = False
    is_dispatch = False  # the cache is around the whole of a class's `dispatch`, not around one handler

    def __init__(self, request: Any, view: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.request, self._view, self._args, self.arguments = request, view, args, kwargs
        self.environ = meta = request.META
        self.method, self.path, self.query = request.method, request.path, meta.get("QUERY_STRING", "")
        self.scheme, self.host = request.scheme, private.raw_host(request)
        self._own = vars(request)  # reading through this is not seen by the watch

    def context(self) -> str:
        text, match = current_locale(), self._own.get("resolver_match")
        if not self._args and not self.arguments:
            return text
        # Decorators and process_view hooks can add to what the URL gave.
        given = {**match.captured_kwargs, **match.extra_kwargs} if match else {}
        added = {name: value for name, value in self.arguments.items() if name not in given or given[name] is not value}
        return f"{text} {key_text((self._args, added))}" if self._args or added else text

    def language(self) -> str | None:
        return get_language()

    def is_identified(self) -> bool:
        has_cookie = "HTTP_COOKIE" in self.environ and settings.SESSION_COOKIE_NAME in self.request.COOKIES
        return has_cookie or self._has_session() or self._user() is not None

    def _has_session(self) -> bool:
        return getattr(self._own.get("session"), "session_key", None) is not None

    def _user(self) -> Any:
        """The authenticated user, or None."""
        user = self._own.get("user")
        if user is None or (private.is_from_session(user) and not self._has_session()):
            return None
        return user if getattr(user, "is_authenticated", True) else None

    async def user(self, io: IO) -> str | None:
        def describe() -> str | None:
            user = self._user()
            return None if user is None else fingerprint(private.unwrapped(user))

        return await sync_to_async(describe)() if io.is_async and self._has_session() else describe()

    async def obstacle(self, io: IO, scope: str) -> str | None:
        if scope != "user":
            return None
        passes = await sync_to_async(self._passes_checks)() if io.is_async else self._passes_checks()
        return None if passes else "fails a check inside the cache"

    def _inner_decorators(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The module and the closure of each wrapper between us and the view."""
        view: Any = getattr(self._view, "func", self._view)
        while hasattr(view, "__wrapped__"):
            if code := getattr(view, "__code__", None):
                yield view.__globals__["__name__"], dict(zip(code.co_freevars, view.__closure__ or (), strict=True))
            elif not isinstance(view, functools.partial):
                yield type(view).__module__, {}
            view = view.__wrapped__

    def has_inner_decorator(self) -> bool:
        # method_decorator's wrapper, which holds "decorators", hides what it applies.
        return any(
            not module.startswith(_HARMLESS_DECORATORS) or private.METHOD_DECORATORS in closure
            for module, closure in self._inner_decorators()
        )

    def _passes_checks(self) -> bool:
        """A hit would skip login_required and its kin, so their tests are run from here."""
        for module, closure in self._inner_decorators():
            if module == private.AUTH_DECORATORS and private.AUTH_TEST in closure:
                test = closure[private.AUTH_TEST].cell_contents
                if not (async_to_sync(test) if iscoroutinefunction(test) else test)(self.request.user):
                    return False
        return True

    def value(self, name: str) -> str:
        kind, _, part = name.partition(":")
        if kind == "env":
            return key_text(self.environ.get(part))
        if kind == "request":
            return attribute_text(self.request, part)
        if kind == "cookie":
            return repr(self._cookies().get(part))
        if kind == "session":
            session = self._own.get("session")
            if session is None or not (self._has_session() or session.modified):
                return ""
            return f"{session.session_key} {key_text(dict(session.items()))}"
        if kind == "messages":
            return str(len(self._own.get(private.MESSAGES, ())))
        user = self._user()
        if user is None:
            return "anonymous"
        return (
            repr(sorted(user.get_all_permissions())) if kind == "permissions" else fingerprint(private.unwrapped(user))
        )

    def _cookies(self) -> Any:
        return self._own["COOKIES"] if "COOKIES" in self._own else self.request.COOKIES

    async def values(self, io: IO, names: tuple[str, ...]) -> list[str]:
        if io.is_async and self._has_session():  # the session and the permissions are in the database
            return await sync_to_async(lambda: [self.value(name) for name in names])()
        return [self.value(name) for name in names]

    async def call_view(self, io: IO) -> Any:
        return await io.result(self._view(self.request, *self._args, **self.arguments))

    async def render(self, io: IO, recorder: Recorder, query: str) -> Rendered:
        if io.is_async and self._has_session():  # reads are noted from the loop, where no query may run
            await sync_to_async(lambda: (self.value("session"), self.value("messages"), self._user()))()
        with self._query(query), self._watch(recorder):
            try:
                response = await self.call_view(io)
                if not getattr(response, "is_rendered", True):
                    if self._may_still_change():
                        recorder.refuse("is not rendered yet, and code outside the cache may still change it")
                    else:
                        response = await self._finish(io, response)
            except Exception as error:
                if not (kind := self._not_found(error)):
                    raise
                return Rendered(404, (), str(error).encode(errors="replace"), kind)
        self.response = response
        if not isinstance(response, HttpResponse) or not getattr(response, "is_rendered", True):
            return Rendered(getattr(response, "status_code", 500), (), b"" if recorder.refusal else None)
        if response.cookies:
            recorder.refuse("sets a cookie")
        attributes = {name: value for name, value in vars(response).items() if name not in private.RESPONSE_OWN}
        return Rendered(response.status_code, list(response.items()), response.content, attributes=attributes)

    def _may_still_change(self) -> bool:
        return _template_middleware(tuple(settings.MIDDLEWARE)) or self._has_outer_decorator()

    def _has_outer_decorator(self) -> bool:
        """Whether code of the site's own stands between the URL and the cache, and so gets the response next."""
        view = getattr(self._own.get("resolver_match"), "func", None)
        if view is None or self.is_outermost:
            return False
        outside = takewhile(lambda layer: self.is_at_handler or not is_cache(layer), layers_of(view))
        return any(map(is_the_sites, outside))

    async def _finish(self, io: IO, response: Any) -> Any:
        return await sync_to_async(response.render)() if io.is_async else response.render()

    def _not_found(self, error: Exception) -> str:
        return "404" if type(error) is Http404 else ""

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, Http404 | PermissionDenied | BadRequest | SuspiciousOperation)

    @contextlib.contextmanager
    def _query(self, query: str) -> Iterator[None]:
        """The view must not see the parameters that the key ignores."""
        if query == self.query:
            yield
            return
        given, self.environ["QUERY_STRING"], self.request.GET = self.request.GET, query, QueryDict(query)  # type: ignore[index]
        try:
            yield
        finally:
            self.environ["QUERY_STRING"], self.request.GET = self.query, given  # type: ignore[index]

    @contextlib.contextmanager
    def _watch(self, recorder: Recorder) -> Iterator[None]:
        request, own = self.request, self._own
        covered = {(settings.SECURE_PROXY_SSL_HEADER or ("",))[0]}
        covered |= {"HTTP_X_FORWARDED_HOST"} if settings.USE_X_FORWARDED_HOST else set()
        covered |= {"HTTP_X_FORWARDED_PORT"} if settings.USE_X_FORWARDED_PORT else set()

        def written(name: str) -> None:
            if name == "CSRF_COOKIE_NEEDS_UPDATE":
                recorder.refuse("uses a CSRF token")

        def on_use(name: str, thing: Any) -> Any:
            def use() -> Any:
                recorder.note(name)
                if name != "messages":
                    recorder.vary.append("Cookie")
                return private.unwrapped(thing)

            return SimpleLazyObject(use)  # context processors fetch these for every template, used or not

        async def auser() -> Any:
            user = substitutes["user"]
            return await sync_to_async(private.unwrapped)(user) if self._has_session() else private.unwrapped(user)

        meta = recorder.environ(self.environ, covered, written)
        substitutes: dict[str, Any] = {
            "META": meta,
            "environ": meta,
            "headers": recorder.headers(HttpHeaders(self.environ), covered),
            "COOKIES": recorder.cookies(request.COOKIES),
            "content_type": (lambda: recorder.note("env:CONTENT_TYPE"),),
            "content_params": (lambda: recorder.note("env:CONTENT_TYPE"),),
        }
        for attribute, name in (("user", "user"), ("session", "session"), (private.MESSAGES, "messages")):
            if attribute in own:
                substitutes[attribute] = on_use(name, own[attribute])
        if "auser" in own and "user" in own:
            substitutes["auser"] = auser
        if "scope" in own:
            refuse = functools.partial(recorder.refuse, "reads the ASGI scope")
            substitutes["scope"] = Watched(own["scope"], lambda key: key == "scheme" or refuse(), refuse)
        lazy = {name for name, thing in own.items() if isinstance(thing, LazyObject)} - substitutes.keys()
        fetched: set[str] = set()
        for name in _DERIVED_FROM_HEADERS:
            own.pop(name, None)
        session, messages = own.get("session"), own.get(private.MESSAGES)
        was_modified, queued = getattr(session, "modified", False), len(getattr(messages, private.QUEUED_MESSAGES, ()))

        def on_read(name: str) -> None:
            if name in lazy:
                fetched.add(name)
            elif name in own or "nonce" not in name:
                recorder.note_attribute("request", name)

        if session is not None:
            session.modified = False
        try:
            with watching(request, on_read, substitutes, private.KNOWN_ATTRIBUTES) as set_by_view:
                yield
        finally:
            if session is not None:
                if session.modified:
                    recorder.refuse("changes the session")
                session.modified |= was_modified
            for name in fetched:
                if private.is_evaluated(own.get(name)):
                    recorder.note_attribute("request", name)
            if any("nonce" in name for name in set_by_view):
                recorder.refuse("uses a CSP nonce")
            if set_by_view & {"user", "session"}:
                recorder.refuse("replaces the user or the session")
            if (
                recorder.values.get("messages", "0") != "0"
                or len(getattr(messages, private.QUEUED_MESSAGES, ())) != queued
            ):
                recorder.refuse("shows or adds messages")
            if "user" in recorder.values and hasattr(self._user(), private.PERMISSIONS_CACHE):
                recorder.note("permissions")

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        if page.raised:
            self._own["cacheguard_status"] = status  # for the middleware: the site's handler makes the response
            raise Http404(page.body.decode()) if page.body else Http404()
        return private.to_response(page, status, age)

    def label(self, response: Any, headers: Headers) -> Any:
        if hasattr(response, "headers"):
            for name, value in headers:
                response[name] = value
        return response

    def fall_back(self, fallback: Any) -> Any:
        return fallback(self.request, *self._args, **self.arguments)


def layers_of(view: Any) -> Iterator[Any]:
    """A view's decorators from the outside in, and then the view."""
    while view is not None:
        yield view
        view = getattr(view, "__wrapped__", None)


def is_cache(layer: Any) -> bool:
    return getattr(layer, "cacheguard_rewrap", (None,))[0] is layer


def is_the_sites(layer: Any) -> bool:
    module = getattr(layer, "__globals__", {}).get("__name__", "")
    return not module.startswith(("django.", "rest_framework.", "cacheguard_django.", "contextlib"))


@functools.cache
def _template_middleware(paths: tuple[str, ...]) -> bool:
    return any(hasattr(import_string(path), "process_template_response") for path in paths)
