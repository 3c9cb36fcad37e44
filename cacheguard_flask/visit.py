"""Tells the core what a Flask request holds, and what its view reads."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flask import Request, after_this_request
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.local import LocalProxy
from werkzeug.utils import cached_property

from cacheguard.adapter import (
    IO,
    Headers,
    Page,
    Recorder,
    Rendered,
    Visit,
    attribute_text,
    fingerprint,
    key_text,
    watching,
)

from . import private
from .host import current_user, describe_user

_FROM_THE_URL = frozenset(
    {"args", "base_url", "full_path", "host", "host_url", "root_url", "url", "url_root", "stream"}
)
_USERS = ("user", private.LOGIN_USER)  # in `g`


class FlaskVisit(Visit):
    def __init__(
        self, context: Any, view: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], identity: str
    ) -> None:
        self._context, self._view, self._args, self.arguments, self.identity = context, view, args, kwargs, identity
        self._app, self._session = context.app, private.session_of(context)
        self._request = request = context.request
        self.environ, self.method, self.scheme = request.environ, request.method, request.scheme
        self.host, self.path, self.query = (
            request.host,
            request.root_path + request.path,
            request.query_string.decode("latin-1"),
        )
        self._own, self._globals = vars(request), vars(private.app_context().g)  # reads of these escape the watch

    def context(self) -> str:
        if not self._args and not self.arguments:
            return ""
        args = self._args
        if args and hasattr(args[0], "dispatch_request"):  # a MethodView's self: what counts is what was left on it
            args = (vars(args[0]), *args[1:])
        # Hooks and decorators can add to what the URL gave, and nothing tells which is which.
        defaults = getattr(self._request.url_rule, "defaults", None) or {}
        given = [(name, value) for name, value in self.arguments.items() if defaults.get(name, self) is not value]
        return key_text((args, given))

    def is_identified(self) -> bool:
        return (
            bool(self._session and self._session.keys() - private.GUEST_SESSION)
            or current_user(self._app, self._globals) is not None
        )

    def has_inner_decorator(self) -> bool:
        return hasattr(self._view, "__wrapped__")

    async def user(self, io: IO) -> str | None:
        return describe_user(current_user(self._app, self._globals), self._session, self.environ)

    async def obstacle(self, io: IO, scope: str) -> str | None:
        if self._context.flashes:
            return "has flashed messages"
        self._is_public = scope == "public"
        # Flask-Login reads the address and the browser while it finds the user. Those reads are not the view's.
        current_user(self._app, self._globals)
        return None

    def value(self, name: str) -> str:
        kind, _, part = name.partition(":")
        if kind == "env":
            return key_text(self.environ.get(part))
        if kind == "cookie":
            return repr(self._cookies().getlist(part))
        if kind == "session":
            return key_text(dict(self._session))
        if kind == "user":
            return repr([fingerprint(self._globals.get(each)) for each in _USERS])
        if part == private.BABEL:  # Flask-Babel's choices so far
            return repr([str(getattr(self._globals.get(part), each, "")) for each in ("babel_locale", "babel_tzinfo")])
        return attribute_text(private.app_context().g if kind == "g" else self._request, part)

    def _cookies(self) -> Any:
        return self._own["cookies"] if "cookies" in self._own else self._request.cookies

    async def call_view(self, io: IO) -> Any:
        return self._to_caller(self._app.ensure_sync(self._view)(*self._args, **self.arguments))

    def _to_caller(self, returned: Any) -> Any:
        return self._app.make_response(returned)

    async def render(self, io: IO, recorder: Recorder, query: str) -> Rendered:
        with self._watch_session(recorder), self._watch_globals(recorder), self._watch_request(recorder, query):
            try:
                self.response = response = await self.call_view(io)
            except NotFound as error:
                plain = type(error) is NotFound and vars(error).keys() <= {"description", "response"}
                if not plain or error.response or not isinstance(error.description, str):
                    raise
                return Rendered(404, (), error.description.encode(errors="replace"), "404")
        return self._describe(response, recorder)

    def _describe(self, response: Any, recorder: Recorder) -> Rendered:
        streams = response.direct_passthrough or not response.is_sequence
        attributes = {name: value for name, value in vars(response).items() if name not in private.RESPONSE_OWN}
        body = None if streams else response.get_data()
        return Rendered(response.status_code, list(response.headers), body, attributes=attributes)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, HTTPException) and (error.code or 0) < 500

    @contextlib.contextmanager
    def _watch_session(self, recorder: Recorder) -> Iterator[None]:
        session, context = self._session, self._context
        accessed, modified, hooks = session.accessed, session.modified, private.after_request_hooks(context)
        before = dict(session)
        session.accessed = session.modified = False
        by_id = {"sid": (lambda: recorder.refuse("reads the session id"),)}  # of a server-side session
        try:
            with watching(session, lambda name: None, by_id) if hasattr(session, "sid") else contextlib.nullcontext():
                yield
        finally:
            if session.accessed:
                recorder.note("session")
                recorder.vary.append("Cookie")
            if session.modified or dict(session) != before:
                recorder.refuse("changes the session")
            if private.after_request_hooks(context) > hooks:
                recorder.refuse("uses after_this_request")
            session.accessed |= accessed
            session.modified |= modified

    @contextlib.contextmanager
    def _watch_globals(self, recorder: Recorder) -> Iterator[None]:
        """`g` carries what before_request hooks made of the request, such as a user found by an API key."""
        target, before = private.app_context().g, set(self._globals)

        def on_read(name: str) -> None:
            if name == private.LOGIN_USER and name in substitutes:
                return
            if name in _USERS:
                recorder.note("user")
            elif name in before or name not in self._globals:  # not what the view put there itself
                recorder.note_attribute("g", name)

        def keyed(method: Any) -> Any:
            def read(name: str, *args: Any, **kwargs: Any) -> Any:
                recorder.note("user") if name in _USERS else on_read(name)
                return method(name, *args, **kwargs)

            return read

        substitutes = {name: keyed(getattr(target, name)) for name in ("get", "pop", "setdefault")}
        if self._is_public and private.LOGIN_USER in before:
            # Flask-Login fetches the user for every template. Only a use of it should keep a public page out.
            def use() -> Any:
                recorder.note("user")
                return self._globals[private.LOGIN_USER]

            substitutes[private.LOGIN_USER] = LocalProxy(use)
        try:
            with watching(target, on_read, substitutes):
                yield
        finally:
            for name in self._globals.keys() - before:
                if "csrf" in name or "nonce" in name:
                    recorder.refuse("uses a CSRF token or a CSP nonce")

    @contextlib.contextmanager
    def _watch_request(self, recorder: Recorder, query: str) -> Iterator[None]:
        request, own, environ = self._request, self._own, self._own["environ"]
        substitutes = {
            "environ": recorder.environ(environ),
            "headers": recorder.headers(request.headers),
            "cookies": recorder.cookies(request.cookies),
        }
        # What was parsed earlier must be parsed again, under watch. The view must not see ignored parameters either.
        trimmed = query != self.query
        derived = _cached_properties(request.__class__) - {"cookies", "stream"} - (set() if trimmed else _FROM_THE_URL)
        earlier = {name: own.pop(name) for name in derived & own.keys()}
        if trimmed:
            earlier["query_string"], own["query_string"] = own["query_string"], query.encode("latin-1")
            environ["QUERY_STRING"] = query
        try:
            with watching(
                request, functools.partial(recorder.note_attribute, "request"), substitutes, private.KNOWN_ATTRIBUTES
            ):
                yield
        finally:
            for name in derived:
                own.pop(name, None)
            own.update(earlier)
            if trimmed:
                environ["QUERY_STRING"] = self.query

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        if page.raised:
            after_this_request(lambda response: FlaskVisit.label(self, response, [("Cache-Status", status)]))
            raise NotFound(page.body.decode() or None)
        return private.to_response(self._app, page, status, age)

    def label(self, response: Any, headers: Headers) -> Any:
        for name, value in headers:
            response.headers[name] = value
        return response

    def fall_back(self, fallback: Any) -> Any:
        return self._to_caller(self._app.ensure_sync(fallback)(**self.arguments))


@functools.cache
def _cached_properties(request_class: type) -> frozenset[str]:
    """Flask's own. A hook may have set one of the site's, so that is compared like any other attribute."""
    members = inspect.getmembers_static(Request, lambda member: isinstance(member, cached_property))
    return frozenset(name for name, member in members if inspect.getattr_static(request_class, name) is member)
