"""Tells the core what a Django request holds, and what its view reads."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.core.signals import request_finished, request_started
from django.http import Http404, HttpResponse, QueryDict
from django.middleware.csrf import CsrfViewMiddleware, get_token
from django.utils.functional import LazyObject, SimpleLazyObject
from django.utils.translation import get_language

from cacheguard.adapter import (
    CSRF,
    IO,
    Block,
    Headers,
    Page,
    Recorder,
    Rendered,
    Visit,
    describe,
    fingerprint,
    hands_result_on,
    is_harmless,
    keeps_parameter,
    key_text,
    layers_of,
    own_dict,
    rendering,
)

from . import private
from .blocks import render_block
from .host import current_locale
from .served import has_other_middleware, middleware, routes, served, watch_inputs

_NOTHING = QueryDict()


class DjangoVisit(Visit):
    _kept: Any = None  # the parameters that the view gets, as it has left them
    is_at_handler = False
    is_dispatch = False  # the cache is around the whole of a class's `dispatch`, not around one handler

    def __init__(self, request: Any, view: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._served = whole = served.get()
        if not whole:
            self.is_routed = False
        elif whole.early:
            self.early = whole.early.stop()
        self.request, self._view, self._args, self.arguments = request, view, args, kwargs
        self.environ = meta = request.META
        self.method, self.path, self.query = request.method, request.path, meta.get("QUERY_STRING", "")
        self.scheme, self.host = request.scheme, private.raw_host(request)
        self._own = own_dict(request)  # reading through this is not seen by the watch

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

    def _has_session(self) -> bool:
        session = self._own.get("session")
        return session is not None and (session.session_key is not None or session.modified)

    def current_user(self) -> Any:
        user = self._own.get("user")
        if user is None or (not self._has_session() and private.is_from_session(user)):
            return None
        return private.unwrapped(user) if getattr(user, "is_authenticated", True) else None

    def has_token(self) -> bool:
        return self._own.get("auth") is not None

    def session_names_a_user(self) -> bool:
        return self._has_session() and super().session_names_a_user()

    def user(self) -> str | None:
        if (key := self._own.get("auth")) is not None and not self.is_at_handler:  # ninja's, which may be the user
            return describe(key)
        return None if (user := self.current_user()) is None else fingerprint(user)

    def obstacle(self) -> str | None:
        whole, match = self._served, self._own.get("resolver_match")
        if whole and not whole.is_watched:
            return routes.note_surprise(whole.path, match and match.route)
        if not whole and match and (has_other_middleware() or not is_cache(match.func)):
            return "began before its view was imported"
        return None

    async def blocking(self, io: IO, function: Callable[..., Any], *args: Any, surely: bool = False) -> Any:
        if io.is_async and (surely or self._has_session() or not private.is_from_session(self._own.get("user"), True)):
            return await sync_to_async(function)(*args)
        return function(*args)

    def mapping(self, kind: str) -> Any:
        if kind == "session":
            return self._own["session"] if self._has_session() else _NOTHING
        name = "GET" if kind == "query" else "COOKIES"
        if name in self._own:
            return self._own[name]
        return getattr(self.request, name) if self.query or kind == "cookie" else _NOTHING

    def holders(self) -> Mapping[str, Any]:
        return {"request": self.request}

    def watched_ids(self) -> set[int]:
        return {id(self.request), *map(id, self._lazy_attributes().values())}

    def _lazy_attributes(self) -> dict[str, Any]:
        return {name: thing for name, thing in self._own.items() if issubclass(type(thing), LazyObject)}

    def other_value(self, name: str) -> str:
        if name == "messages":
            return str(len(self._own.get(private.MESSAGES, ())))
        if name == "auth":
            return describe(self._own.get("auth"))
        if (user := self.current_user()) is None:
            return "anonymous"
        return repr(sorted(user.get_all_permissions())) if name == "permissions" else fingerprint(user)

    def is_nonce(self, name: str, value: Any) -> bool:
        return ("nonce" in name and issubclass(type(value), LazyObject)) or super().is_nonce(name, value)

    def made_nonce(self, nonce: Any) -> str | None:
        return str(nonce) if private.is_evaluated(nonce) else None

    def csrf_token(self) -> str:
        return get_token(self.request)

    def render_block(self, block: Block) -> str:
        return render_block(block, self.request)

    async def call_view(self, io: IO) -> Any:
        return await io.result(self._view(self.request, *self._args, **self.arguments))

    async def render(self, io: IO, recorder: Recorder) -> Rendered:
        if io.is_async:  # reads are noted from the loop, where no query may run
            await self.blocking(io, lambda: (self.value("session"), self.value("messages"), self.current_user()))
        recorder.locale = current_locale()
        with self.for_the_page(recorder):
            try:
                response = await self.call_view(io)
                if not getattr(response, "is_rendered", True):
                    if changer := next(filter(self._may_change_it, self._outside()), None):
                        name = getattr(getattr(changer, "__code__", None), "co_qualname", type(changer).__name__)
                        recorder.refuse(f"is not rendered yet and {name.replace('.<locals>', '')} may still change it")
                    else:
                        response = await self._finish(io, response)
            except Exception as error:
                if not (kind := self._not_found(error)):
                    raise
                return Rendered(404, (), str(error).encode(errors="replace"), kind)
        self.response = response
        if current_locale() != recorder.locale:  # LocaleMiddleware would put it into Content-Language
            recorder.refuse("leaves another language or time zone active")
        if not isinstance(response, HttpResponse) or not getattr(response, "is_rendered", True):
            return Rendered(getattr(response, "status_code", 500), (), b"" if recorder.refusal else None)
        attributes = {name: value for name, value in vars(response).items() if name not in private.RESPONSE_OWN}
        return Rendered(
            response.status_code, self._headers(response, recorder), response.content, attributes=attributes
        )

    def _headers(self, response: Any, recorder: Recorder) -> Headers:
        """`csrf_protect` inside the cache sets the cookie, and Vary. On a hit the middleware does."""
        if not response.cookies:
            return list(response.items())
        has_middleware = any(isinstance(each, type) and issubclass(each, CsrfViewMiddleware) for each in middleware())
        if [*response.cookies] != [settings.CSRF_COOKIE_NAME] or not has_middleware or not recorder.gaps.tokens:
            recorder.refuse("sets a cookie", f"the cookie {', '.join(response.cookies)}")
        recorder.vary += response.get("Vary", "").replace(" ", "").split(",")
        others = ", ".join(each for each in recorder.vary if each != "Cookie")
        return [(name, others if name.lower() == "vary" else value) for name, value in response.items()]

    def _route(self) -> list[Any]:
        return list(layers_of(getattr(self._own.get("resolver_match"), "func", None)))

    def _outside(self) -> list[Any]:
        """The functions between the URL and the cache, which get the response next."""
        within = [] if self.is_at_handler else list(layers_of(self._view))
        return list(
            takewhile(lambda layer: layer not in within and (self.is_at_handler or not is_cache(layer)), self._route())
        )

    def _may_change_it(self, layer: Any) -> bool:
        return not is_harmless(layer) and not hands_result_on(layer)

    def hooks(self, after: bool) -> Iterable[Any]:
        return [*middleware(), *self._outside()]

    def all_hooks(self) -> Iterable[Any]:
        return [*super().all_hooks(), *private.receivers_of(request_started, request_finished)]

    async def _finish(self, io: IO, response: Any) -> Any:
        """As Django would after the view, so that what the middleware adds is watched too."""
        whole = self._served
        for hook in private.template_hooks(whole.handler, _is_finished) if whole and whole.handler else ():
            if iscoroutinefunction(hook) and not io.is_async:
                hook = async_to_sync(hook)
            elif io.is_async and not iscoroutinefunction(hook):
                hook = sync_to_async(hook)
            response = await io.result(hook(self.request, response))
        response = await sync_to_async(response.render)() if io.is_async else response.render()
        if whole:
            whole.finished = response
        return response

    def _not_found(self, error: Exception) -> str:
        return "404" if type(error) is Http404 else ""

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, Http404 | PermissionDenied | BadRequest | SuspiciousOperation)

    @contextlib.contextmanager
    def trimmed(self) -> Iterator[None]:
        environ: Any = self.environ
        given, parameters = environ.get("QUERY_STRING", ""), self.request.GET
        if self._kept is None:
            self._kept = parameters.copy()
            for name in [name for name in parameters if not keeps_parameter(name, self.policy.vary)]:
                del self._kept[name]
        environ["QUERY_STRING"], self.request.GET = self.query, self._kept
        try:
            yield
        finally:
            self._kept = self._own["GET"]
            environ["QUERY_STRING"], self.request.GET = given, parameters

    @contextlib.contextmanager
    def watch(self, recorder: Recorder) -> Iterator[None]:
        request, own = self.request, self._own
        lazy = {name: thing for name, thing in self._lazy_attributes().items() if not self.is_nonce(name, thing)}
        user, session, messages = own.get("user"), own.get("session"), own.get(private.MESSAGES)
        was_modified, queued = getattr(session, "modified", False), len(getattr(messages, private.QUEUED_MESSAGES, ()))
        secret, had_asked = self.environ.get("CSRF_COOKIE"), self.environ.get("CSRF_COOKIE_NEEDS_UPDATE")

        def noted_on_use(name: str) -> Callable[[Any], Any]:
            """Context processors fetch these for every template, used or not."""
            return lambda thing: private.reporting(
                SimpleLazyObject(lambda: thing), functools.partial(recorder.note, name)
            )

        async def auser() -> Any:
            recorder.note("user")
            return await sync_to_async(private.unwrapped)(user) if self._has_session() else private.unwrapped(user)

        replacers: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("content_type", "content_params"), functools.partial(recorder.noting, "env:CONTENT_TYPE")),
            private.MESSAGES: noted_on_use("messages"),
        }
        if user is not None:
            replacers["auser"] = lambda _: auser
            if "user" not in lazy:
                replacers["user"] = noted_on_use("user")
        with contextlib.ExitStack() as undo:
            undo.callback(watch_inputs(request, recorder).stop)
            for name, thing in lazy.items():  # in place, since middleware may have handed it on
                private.reporting(
                    thing, functools.partial(recorder.note, "user" if name == "user" else f"request:{name}")
                )
                undo.callback(private.stop_reporting, thing)
            undo.enter_context(recorder.attributes_of(
                request, "request", private.KNOWN_ATTRIBUTES, replacers, dict.fromkeys(lazy), self.watched_ids()
            ))  # fmt: skip
            if session is not None:
                session.modified = False
            try:
                yield
            finally:
                if session is not None:
                    if session.modified:
                        recorder.refuse("changes the session", recorder.places["session="])
                    session.modified |= was_modified
        if own.get("user") is not user or own.get("session") is not session:
            recorder.refuse("replaces the user or the session")
        if recorder.values.get("messages", "0") != "0" or len(getattr(messages, private.QUEUED_MESSAGES, ())) != queued:
            recorder.refuse("shows or adds messages", recorder.places["messages"])
        if "user" in recorder.values and hasattr(self.current_user(), private.PERMISSIONS_CACHE):
            recorder.count("permissions")
        asked = self.environ.get("CSRF_COOKIE_NEEDS_UPDATE") and not had_asked
        if (asked and not recorder.gaps.tokens) or secret not in (None, self.environ.get("CSRF_COOKIE")):
            recorder.refuse("changes or hides a CSRF token")

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        if page.raised:
            self._own["cacheguard_status"] = status  # for the middleware: the site's handler makes the response
            raise Http404(page.body.decode()) if page.body else Http404()
        return private.to_response(page, status, age)

    def refuse(self, error: Any, status: str) -> Any:
        if (operation := getattr(self._view, "cacheguard_operation", None)) is not None:
            return self.label(operation.api.on_exception(self.request, error), [("Cache-Status", status)])
        return super().refuse(error, status)

    def label(self, response: Any, headers: Headers) -> Any:
        for name, value in headers if hasattr(response, "headers") else ():
            if value:
                response[name] = value
            else:
                del response[name]
        return response

    def fall_back(self, fallback: Any) -> Any:
        return fallback(self.request, *self._args, **self.arguments)


def is_cache(layer: Any) -> bool:
    return getattr(layer, "cacheguard_rewrap", (None,))[0] is layer


def _is_finished(response: object) -> bool:
    return (whole := served.get()) is not None and whole.finished is response


def _note_token(token: str, is_for_cookie: bool) -> None:
    if recorder := rendering.get():
        recorder.gaps.tokens[token] = CSRF
        if is_for_cookie:
            recorder.gaps.optional.add(token)
            recorder.gaps.unprinted.add(CSRF)


private.watch_csrf_tokens(_note_token)
