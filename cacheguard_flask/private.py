"""Every private name that we use, and every patch that we make, of Flask, Werkzeug and the extensions beside them.

A new release of one of them can break what is here, and nothing else in this package.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import werkzeug
from flask import Flask, Response
from flask import globals as flask_globals
from itsdangerous import URLSafeTimedSerializer

from cacheguard.adapter import DESCRIBERS, MONITORS, Page, key_text


def _with_request(*default: None) -> Any:
    context = app_context(*default)
    if context and context.has_request:
        return context
    if not default:
        raise LookupError("There is no request.")
    return None


# What the proxies read, without their cost. From Flask 3.2 one context serves as both, and its methods take it.
_IS_ONE_CONTEXT = "_cv_request" not in vars(flask_globals)
app_context: Callable[..., Any] = flask_globals._cv_app.get
request_context: Callable[..., Any] = _with_request if _IS_ONE_CONTEXT else flask_globals._cv_request.get
FLASHES_KEY = "_flashes"  # in the session
FLASHES = "_flashes" if _IS_ONE_CONTEXT else "flashes"

# Attributes of a request that the key covers, or that say nothing of the visitor.
KNOWN_ATTRIBUTES = frozenset({
    "method", "scheme", "server", "root_path", "path", "query_string", "shallow", "_cached_data", "url_rule",
    "view_args", "routing_exception", "parameter_storage_class", "dict_storage_class", "list_storage_class",
    "user_agent_class", "trusted_hosts", "_max_content_length", "environ", "headers", "cookies", "args", "host",
    "form", "files", "data", "stream", "_parsed_content_type", "_cached_json",
})  # fmt: skip
GUEST_SESSION = frozenset({"_permanent", "_fresh", "csrf_token"})  # from Flask, Flask-Login and Flask-WTF
RESPONSE_OWN = frozenset({"headers", "response", "direct_passthrough", "_status", "_status_code", "_on_close"})
# In `g`: Flask-Login's user, Flask-Babel's choices, and Flask-JWT-Extended's claims and user.
LOGIN_USER, BABEL, JWT, JWT_USER = "_login_user", "_flask_babel", "_jwt_extended_jwt", "_jwt_extended_jwt_user"
LOGIN_FINGERPRINT = ("flask_login.utils._create_identifier", "flask_login.utils._get_remote_addr")
BABEL_DOMAIN = "babel_domain"
CHOICES = {"locale": "babel_locale", "timezone": "babel_tzinfo"}  # in Flask-Babel's namespace


def login_user() -> Any:
    return sys.modules["flask_login"].current_user._get_current_object()


def session_of(context: Any) -> Any:
    """`context.session` would mark it as accessed."""
    return context._session


def replace_session(context: Any, session: object) -> None:
    context._session = session


def csrf_signer(app: Flask) -> Any:
    """Flask-WTF's."""
    return URLSafeTimedSerializer(app.config.get("WTF_CSRF_SECRET_KEY", app.secret_key) or "", salt="wtf-csrf-token")


def formats_error(app: Flask, error: Exception) -> bool:
    """Whether the app has a handler for it, or an extension such as Flask-RESTX has taken over the handling."""
    return "handle_user_exception" in vars(app) or bool(
        app._find_error_handler(error, request_context().request.blueprints)
    )


def handle_http_exception(app: Any, error: Exception) -> Any:
    return app.handle_http_exception(*([app_context()] if _IS_ONE_CONTEXT else []), error)


def after_request_hooks(context: Any) -> int:
    return len(context._after_request_functions)


def to_response(app: Flask, page: Page, status: str = "", age: str = "") -> Response:
    response = app.response_class(status=page.status, content_type="text/html")
    response.response = [page.body]
    # These headers came out of a response or from the core, so they need not be checked again.
    response.headers._list = [*page.headers, ("Cache-Status", status)] if status else list(page.headers)
    if age:
        response.headers._list.append(("Age", age))
    if page.attributes:
        page.restore_attributes(response)
    return response


def intercept_dispatch(app: Flask, intercept: Callable[..., object]) -> None:
    """It runs after every before_request hook, and also for routes that are added later."""
    app.dispatch_request = functools.partial(intercept, app.dispatch_request)  # type: ignore[method-assign,assignment]


def intercept_requests(app: Flask, intercept: Callable[..., object]) -> None:
    """It runs around every hook, once the URL is matched."""
    app.full_dispatch_request = functools.partial(intercept, app.full_dispatch_request)  # type: ignore[method-assign,assignment]


def watch_bodies(note: Callable[[Any, object], None]) -> None:
    """`note(response, value)` is called for whatever text or bytes become a response's body."""
    original = werkzeug.Response.set_data

    @functools.wraps(original)
    def set_data(response: Any, value: Any) -> None:
        note(response, value)
        original(response, value)

    werkzeug.Response.set_data = set_data  # type: ignore[method-assign,assignment]
    werkzeug.Response.data = werkzeug.Response.data.setter(set_data)


def watch_locale(on_use: Callable[[], object]) -> None:
    """Everything in Flask-Babel that depends on the locale goes through one function."""
    babel: Any = sys.modules["flask_babel"]
    if not hasattr(original := babel._get_current_context, "__wrapped__"):
        babel._get_current_context = functools.wraps(original)(lambda: on_use() or original())


def _lazy_text(text: Any) -> str:
    """A translation counts as its message, so that one `invalidate` reaches every language."""
    is_translation = text._func.__module__ == "flask_babel"
    domain = [
        getattr(getattr(text._func, "__self__", None), name, 0) for name in ("domain", "_translation_directories")
    ]
    return key_text((text._func.__name__, domain, text._args, text._kwargs) if is_translation else str(text))


DESCRIBERS["babel.core.Locale"] = str
DESCRIBERS["flask_babel.speaklater.LazyString"] = _lazy_text


# Flask-Caching

VERSION = "_memver"  # ends the key of a memoized function's version
_DECORATORS = frozenset({"decorated_function", "_memoize_version", "_cache", "delete_memoized", "delete_cached"})


def decorator_calling(method: str) -> FrameType | None:
    """The frame of Flask-Caching's own code, if that and not the app has called this method of the backend."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (frame.f_code.co_name == method or frame.f_globals.get("__name__", "").startswith(MONITORS)):
        frame = frame.f_back  # `Cache` hands each call on under the same name, as a subclass would
    is_theirs = (
        frame and frame.f_code.co_name in _DECORATORS and frame.f_globals["__name__"].startswith("flask_caching")
    )
    return frame if is_theirs else None


def cached_name(frame: FrameType) -> str:
    function = frame.f_locals.get("f")
    return f"{function.__module__}.{getattr(function, '__qualname__', '')}" if function else "{% cache %}"


def resets_version(frame: FrameType) -> bool:
    return frame.f_locals["reset"]


class RedisClients:
    """What cachelib's Redis backend has, and apps use."""

    unguarded: Callable[[], Any]
    _read_client = property(lambda self: self.unguarded()._read_client)
    _write_client = property(lambda self: self.unguarded()._write_client)

    def seconds(self: Any, timeout: Any) -> float:
        return self._normalize_timeout(timeout)


def has_served(app: Flask) -> bool:
    """Flask then takes no more hooks."""
    return app._got_first_request
