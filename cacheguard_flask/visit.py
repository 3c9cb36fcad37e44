"""Tells the core what a Flask request holds, and what its view reads."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from flask import Flask, after_this_request, request_finished, request_started, request_tearing_down
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.local import LocalProxy

from cacheguard import Unavailable
from cacheguard.adapter import (
    IO,
    Block,
    Headers,
    Page,
    Recorder,
    Rendered,
    Visit,
    describe,
    fingerprint,
    keeps_parameter,
    key_text,
    layers_of,
    own_dict,
)

from . import babel, private, wtf
from .errors import refusal
from .fragments import render_block
from .host import current_user, describe_token, describe_user
from .inputs import ROUTES, UNWATCHED, stop_watching, watch_inputs

_OF_THE_QUERY = ("url", "full_path", "values")  # cached properties of a request
_FOR_EACH_REQUEST = ("full_dispatch_request", "preprocess_request", "dispatch_request", "process_response")
_USERS = ("user", private.LOGIN_USER)  # in `g`


class FlaskVisit(Visit):
    _kept: Any = None  # the parameters that the view gets, as it has left them

    def __init__(
        self, context: Any, view: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], identity: str
    ) -> None:
        self.early = stop_watching(context)
        self._context, self._view, self._args, self.arguments, self.identity = context, view, args, kwargs, identity
        self._app, self._session = context.app, private.session_of(context)
        self._request = request = context.request
        self.environ, self.method, self.scheme = request.environ, request.method, request.scheme
        self.host, self.path = request.host, request.root_path + request.path
        self.query, self._g = request.query_string.decode("latin-1"), private.app_context().g
        self._own, self._globals = own_dict(request), own_dict(self._g)  # reads of these escape the watch

    def context(self) -> str:
        chosen = babel.chosen(self._globals) if private.BABEL in self._globals else ""
        if not self._args and not self.arguments:
            return chosen
        args = self._args
        if args and hasattr(args[0], "dispatch_request"):  # a MethodView's self: what counts is what was left on it
            args = ({name: value for name, value in vars(args[0]).items() if name != "api"}, *args[1:])
        # Hooks and decorators can add to what the URL gave, and nothing tells which is which.
        defaults = getattr(self._request.url_rule, "defaults", None) or {}
        given = [(name, value) for name, value in self.arguments.items() if defaults.get(name, self) is not value]
        return f"{chosen} {key_text((args, given))}"

    def current_user(self) -> Any:
        return current_user(self._app, self._globals)

    def has_token(self) -> bool:
        return bool(self._globals.get(private.JWT))

    def session_names_a_user(self) -> bool:
        return bool(self._session) and super().session_names_a_user()

    def user(self) -> str | None:
        user = describe_user(current_user(self._app, self._globals), self._session, self.environ)
        return f"{user} {token}" if (token := describe_token(self._globals)) else user

    def obstacle(self) -> str | None:
        if getattr(self._context, private.FLASHES):
            return "has flashed messages"
        if UNWATCHED in vars(self._context):
            return self._app.extensions[ROUTES].note_surprise(self._request.endpoint)
        # Flask-Login reads the address and the browser while it finds the user. Those reads are not the view's.
        current_user(self._app, self._globals)
        return None

    def mapping(self, kind: str) -> Any:
        if kind == "session":
            return self._session
        name = "args" if kind == "query" else "cookies"
        return self._own[name] if name in self._own else getattr(self._request, name)

    def holders(self) -> Mapping[str, Any]:
        return {"request": self._request, "g": self._g}

    def other_value(self, name: str) -> str:
        if name in private.CHOICES:
            return babel.choice(name, self._globals)
        if name == "auth":
            return describe([self._globals.get(each) for each in (private.JWT, private.JWT_USER)])
        return repr([fingerprint(self._globals.get(each)) for each in _USERS])

    def csrf_token(self) -> str:
        return wtf.token()

    def holds_token(self, owner: str, name: str, tokens: Any) -> bool:
        return name == wtf.field(self._app) or super().holds_token(owner, name, tokens)

    def render_block(self, block: Block) -> str:
        return render_block(block)

    async def call_view(self, io: IO) -> Any:
        return self._to_caller(self._app.ensure_sync(self._view)(*self._args, **self.arguments))

    def _to_caller(self, returned: Any) -> Any:
        return self._app.make_response(returned)

    async def render(self, io: IO, recorder: Recorder) -> Rendered:
        with self.for_the_page(recorder):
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

    def hooks(self, after: bool) -> Iterable[Any]:
        app, names = self._app, (None, *self._request.blueprints)
        kinds = [app.after_request_funcs] if after else [app.before_request_funcs, app.url_value_preprocessors]
        own = [hook for hooks in kinds for name in names for hook in hooks.get(name, ())]
        own += (request_finished if after else request_started).receivers_for(app)
        routed, within = self._app.view_functions.get(self._request.endpoint), list(layers_of(self._view))
        handler = getattr(getattr(routed, "view_class", None), "get", None) if self._args else None
        outside = (takewhile(lambda layer: layer not in within, layers_of(each)) for each in (routed, handler))
        return [*own, *(layer for layers in outside for layer in layers)]

    def all_hooks(self) -> Iterable[Any]:
        app, names = self._app, (None, *self._request.blueprints)
        subclasses = takewhile(lambda kind: kind is not Flask, type(app).__mro__)
        overrides = [member for kind in subclasses for name, member in vars(kind).items() if name in _FOR_EACH_REQUEST]
        teardown = [hook for name in names for hook in app.teardown_request_funcs.get(name, ())]
        return [
            *super().all_hooks(),
            *overrides,
            *teardown,
            *app.teardown_appcontext_funcs,
            *request_tearing_down.receivers_for(app),
        ]

    @contextlib.contextmanager
    def trimmed(self) -> Iterator[None]:
        own, environ = self._own, self._own["environ"]
        given, query = (
            {name: own[name] for name in ("query_string", *_OF_THE_QUERY) if name in own},
            environ.get("QUERY_STRING", ""),
        )
        parameters = self._request.args
        kept = [pair for pair in parameters.items(multi=True) if keeps_parameter(pair[0], self.policy.vary)]
        for name in _OF_THE_QUERY:
            own.pop(name, None)
        own["args"], own["query_string"] = self._kept or type(parameters)(kept), self.query.encode("latin-1")
        environ["QUERY_STRING"] = self.query
        try:
            yield
        finally:
            self._kept = own["args"]
            own.update(given, args=parameters)
            environ["QUERY_STRING"] = query

    @contextlib.contextmanager
    def watch(self, recorder: Recorder) -> Iterator[None]:
        ids = self.watched_ids()
        with (
            self._watch_session(recorder),
            babel.watching(recorder, self._globals),
            contextlib.ExitStack() as undo,
        ):
            for stop in watch_inputs(self._context, recorder):
                undo.callback(stop)
            undo.enter_context(recorder.attributes_of(self._request, "request", private.KNOWN_ATTRIBUTES, {}, {}, ids))
            undo.enter_context(self._watch_globals(recorder, ids))
            yield

    @contextlib.contextmanager
    def _watch_session(self, recorder: Recorder) -> Iterator[None]:
        session, context, field = self._session, self._context, wtf.field(self._app)
        accessed, hooks, before = session.accessed, private.after_request_hooks(context), dict(session)
        session.accessed = False
        try:
            yield
        finally:
            if session.accessed:
                recorder.vary.append("Cookie")
            was_written = any(name.startswith("session:") for name in recorder.written)
            if was_written or {**session, field: None} != {**before, field: None}:
                recorder.refuse(
                    "changes the session",
                    recorder.places["session="] or recorder.places[f"session:{private.FLASHES_KEY}"],
                )
            if private.after_request_hooks(context) > hooks:
                recorder.refuse("uses after_this_request")
            session.accessed |= accessed

    def _watch_globals(self, recorder: Recorder, ids: set[int]) -> contextlib.AbstractContextManager[None]:
        """`g` carries what before_request hooks made of the request, such as a user found by an API key."""
        renamed = {**dict.fromkeys(_USERS, "user"), private.JWT: "auth", private.JWT_USER: "auth"}
        replacers: dict[str, Callable[[Any], Any]] = wtf.replacers(self._app, recorder, self._globals)
        if self.policy.scope == "public" and private.LOGIN_USER in self._globals:
            # Flask-Login fetches the user for every template. Only a use of it should keep a public page out.
            replacers[private.LOGIN_USER] = lambda user: LocalProxy(lambda: recorder.noting("user", user))
        known, replaced = {private.BABEL, *replacers}, set(replacers)
        replacers["get"] = lambda get: (
            lambda name, default=None: getattr(self._g, name, default) if name in replaced else get(name, default)
        )
        return recorder.attributes_of(self._g, "g", known, replacers, renamed, ids)

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        if page.raised:
            after_this_request(lambda response: FlaskVisit.label(self, response, [("Cache-Status", status)]))
            raise NotFound(page.body.decode() or None)
        return private.to_response(self._app, page, status, age)

    def label(self, response: Any, headers: Headers) -> Any:
        for name, value in headers:
            if value:
                response.headers[name] = value
            else:
                response.headers.remove(name)
        return response

    def refuse(self, error: Unavailable, status: str) -> Any:
        after_this_request(lambda response: FlaskVisit.label(self, response, [("Cache-Status", status)]))
        if isinstance(answer := refusal(self._app, error), Exception):
            raise answer from error
        return answer

    def fall_back(self, fallback: Any) -> Any:
        return self._to_caller(self._app.ensure_sync(fallback)(**self.arguments))
