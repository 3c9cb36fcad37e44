"""Tells the core what a Flask request holds, and what its view reads."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flask import Request, after_this_request
from flask.globals import _cv_app
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.local import LocalProxy
from werkzeug.utils import cached_property

from cacheguard.adapter import (
    IO,
    Headers,
    Page,
    Reads,
    Rendered,
    Visit,
    attribute_text,
    fingerprint,
    key_text,
    watching,
)

from .state import current_user

# Attributes of a request that the key covers, or that say nothing of the visitor.
_KNOWN = frozenset({
    "method", "scheme", "server", "root_path", "path", "query_string", "shallow", "_cached_data", "url_rule",
    "view_args", "routing_exception", "parameter_storage_class", "dict_storage_class", "list_storage_class",
    "user_agent_class", "trusted_hosts", "_max_content_length",
})  # fmt: skip
_FROM_THE_URL = frozenset(
    {"args", "base_url", "full_path", "host", "host_url", "root_url", "url", "url_root", "stream"}
)
_GUEST_SESSION = frozenset({"_permanent", "_fresh"})  # what Flask and Flask-Login leave in a guest's session
_RESPONSE_OWN = frozenset({"headers", "response", "direct_passthrough", "_status", "_status_code", "_on_close"})
_USERS = ("user", "_login_user")  # in `g`


class FlaskVisit(Visit):
    def __init__(self, context: Any, view: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._context, self._view, self._args, self.arguments = context, view, args, kwargs
        self._app, self._request = context.app, context.request
        request = self._request
        self.environ, self.method, self.scheme, self.host = (
            request.environ,
            request.method,
            request.scheme,
            request.host,
        )
        self.path, self.query = request.root_path + request.path, request.query_string.decode("latin-1")
        self._session = context._session  # `context.session` would mark it as accessed
        self._own, self._globals = (
            vars(request),
            vars(_cv_app.get().g),
        )  # reading through these is not seen by the watch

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
        return bool(self._session and self._session.keys() - _GUEST_SESSION) or self._user() is not None

    def has_inner_decorator(self) -> bool:
        return hasattr(self._view, "__wrapped__")

    def _user(self) -> Any:
        if hasattr(self._app, "login_manager") or "user" in self._globals:
            return current_user(self._app)
        return None

    async def user(self, io: IO) -> str | None:
        user = self._user()
        if user is not None:
            with contextlib.suppress(TypeError):
                return fingerprint(user)
        # No user object: the session is all that tells visitors apart, and it vouches for no Authorization header.
        return (
            None if "HTTP_AUTHORIZATION" in self.environ or not self._session else repr(sorted(self._session.items()))
        )

    async def obstacle(self, io: IO, scope: str) -> str | None:
        if self._context.flashes:
            return "has flashed messages"
        self._is_public = scope == "public"
        # Flask-Login reads the address and the browser while it finds the user. Those reads are not the view's.
        self._user()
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
        if part == "_flask_babel":  # Flask-Babel's choices so far
            return repr([str(getattr(self._globals.get(part), each, "")) for each in ("babel_locale", "babel_tzinfo")])
        return attribute_text(_cv_app.get().g if kind == "g" else self._request, part)

    def _cookies(self) -> Any:
        return self._own["cookies"] if "cookies" in self._own else self._request.cookies

    async def call_view(self, io: IO) -> Any:
        return self._to_caller(self._app.ensure_sync(self._view)(*self._args, **self.arguments))

    def _to_caller(self, returned: Any) -> Any:
        return self._app.make_response(returned)

    async def render(self, io: IO, reads: Reads, query: str) -> Rendered:
        with self._watch_session(reads), self._watch_globals(reads), self._watch_request(reads, query):
            try:
                self.response = response = await self.call_view(io)
            except NotFound as error:
                plain = type(error) is NotFound and vars(error).keys() <= {"description", "response"}
                if not plain or error.response or not isinstance(error.description, str):
                    raise
                return Rendered(404, (), error.description.encode(errors="replace"), "404")
        return self._describe(response, reads)

    def _describe(self, response: Any, reads: Reads) -> Rendered:
        streams = response.direct_passthrough or not response.is_sequence
        attributes = {name: value for name, value in vars(response).items() if name not in _RESPONSE_OWN}
        body = None if streams else response.get_data()
        return Rendered(response.status_code, list(response.headers), body, attributes=attributes)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, HTTPException) and (error.code or 0) < 500

    @contextlib.contextmanager
    def _watch_session(self, reads: Reads) -> Iterator[None]:
        session, context = self._session, self._context
        accessed, modified, hooks = session.accessed, session.modified, len(context._after_request_functions)
        before = dict(session)
        session.accessed = session.modified = False
        by_id = {"sid": (lambda: reads.refuse("reads the session id"),)}  # of a server-side session
        try:
            with watching(session, lambda name: None, by_id) if hasattr(session, "sid") else contextlib.nullcontext():
                yield
        finally:
            if session.accessed:
                reads.note("session")
                reads.vary.append("Cookie")
            if session.modified or dict(session) != before:
                reads.refuse("changes the session")
            if len(context._after_request_functions) > hooks:
                reads.refuse("uses after_this_request")
            session.accessed |= accessed
            session.modified |= modified

    @contextlib.contextmanager
    def _watch_globals(self, reads: Reads) -> Iterator[None]:
        """`g` carries what before_request hooks made of the request, such as a user found by an API key."""
        target, before = _cv_app.get().g, set(self._globals)

        def on_read(name: str) -> None:
            if name == "_login_user" and name in substitutes:
                return
            if name in _USERS:
                reads.note("user")
            elif name in before or name not in self._globals:  # not what the view put there itself
                reads.note_attribute("g", name)

        def keyed(method: Any) -> Any:
            def read(name: str, *args: Any, **kwargs: Any) -> Any:
                reads.note("user") if name in _USERS else on_read(name)
                return method(name, *args, **kwargs)

            return read

        substitutes = {name: keyed(getattr(target, name)) for name in ("get", "pop", "setdefault")}
        if self._is_public and "_login_user" in before:
            # Flask-Login fetches the user for every template. Only a use of it should keep a public page out.
            def use() -> Any:
                reads.note("user")
                return self._globals["_login_user"]

            substitutes["_login_user"] = LocalProxy(use)
        try:
            with watching(target, on_read, substitutes):
                yield
        finally:
            for name in self._globals.keys() - before:
                if "csrf" in name or "nonce" in name:
                    reads.refuse("uses a CSRF token or a CSP nonce")

    @contextlib.contextmanager
    def _watch_request(self, reads: Reads, query: str) -> Iterator[None]:
        request, own, environ = self._request, self._own, self._own["environ"]
        substitutes = {
            "environ": reads.environ(environ),
            "headers": reads.headers(request.headers),
            "cookies": reads.cookies(request.cookies),
        }
        # What was parsed earlier must be parsed again, under watch. The view must not see ignored parameters either.
        trimmed = query != self.query
        derived = _cached_properties(request.__class__) - {"cookies", "stream"} - (set() if trimmed else _FROM_THE_URL)
        earlier = {name: own.pop(name) for name in derived & own.keys()}
        if trimmed:
            earlier["query_string"], own["query_string"] = own["query_string"], query.encode("latin-1")
            environ["QUERY_STRING"] = query
        try:
            with watching(request, functools.partial(reads.note_attribute, "request"), substitutes, _KNOWN):
                yield
        finally:
            for name in derived:
                own.pop(name, None)
            own.update(earlier)
            if trimmed:
                environ["QUERY_STRING"] = self.query

    def respond(self, page: Page, status: str) -> Any:
        if page.raised:
            after_this_request(lambda response: FlaskVisit.label(self, response, [("Cache-Status", status)]))
            raise NotFound(page.body.decode() or None)
        return to_response(self._app, page, status)

    def label(self, response: Any, headers: Headers) -> Any:
        for name, value in headers:
            response.headers[name] = value
        return response

    def fall_back(self, fallback: Any) -> Any:
        return self._to_caller(self._app.ensure_sync(fallback)(**self.arguments))


def to_response(app: Any, page: Page, status: str = "") -> Any:
    response = app.response_class(status=page.status, content_type="text/html")
    response.response = [page.body]
    # These headers came out of a response or from the core, so they need not be checked again.
    response.headers._list = [*page.headers, ("Cache-Status", status)] if status else list(page.headers)
    if page.attributes:
        page.restore_attributes(response)
    return response


@functools.cache
def _cached_properties(request_class: type) -> frozenset[str]:
    """Flask's own. A hook may have set one of the site's, so that is compared like any other attribute."""
    members = inspect.getmembers_static(Request, lambda member: isinstance(member, cached_property))
    return frozenset(name for name, member in members if inspect.getattr_static(request_class, name) is member)
