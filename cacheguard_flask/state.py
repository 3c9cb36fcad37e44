"""One app's guard, and what Flask does for it."""

from collections.abc import Callable
from typing import Any

from blinker import Namespace
from flask import Flask, g, has_request_context, request
from flask.globals import _cv_app
from werkzeug.exceptions import NotFound

from cacheguard import Guard, Json, Pickle, Signed
from cacheguard.adapter import SETTINGS, Claims, Functions, Host, KeyValues, client_address, key_text, settings

alert = Namespace().signal(
    "cacheguard-alert"
)  # sent by the app with alert=cacheguard.Alert, in one worker of the fleet

FRAGMENT = "template.cache."
_PREFIX = "CACHEGUARD_"


def current_user(app: Flask) -> Any:
    """Flask-Login's authenticated user, or else `g.user`. None for a guest."""
    if hasattr(app, "login_manager"):
        import flask_login

        user = flask_login.current_user._get_current_object()
    else:
        user = vars(g._get_current_object()).get("user")  # type: ignore[attr-defined]
    return user if user is not None and getattr(user, "is_authenticated", True) else None


class FlaskHost(Host):
    missing = (NotFound,)
    trusted_proxies = 0

    def __init__(self, app: Flask) -> None:
        self._app = app

    def background(self) -> Any:
        return self._app.app_context()  # its teardown closes the app's database sessions

    def client(self, kind: str | Callable[..., Any]) -> Any:
        address = has_request_context() and client_address(request.environ, self.trusted_proxies)
        if not address:
            return None
        if callable(kind):
            return kind(request)
        user = current_user(self._app) if kind == "user" else None
        return address if user is None else f"user {user.get_id() if hasattr(user, 'get_id') else key_text(user)}"

    def wsgi_app(self) -> Any:
        return self._app

    def script_name(self) -> str:
        return self._app.config["APPLICATION_ROOT"]

    def view_names(self) -> set[str]:
        return set(self._app.view_functions)

    def in_production(self) -> bool:
        return not (self._app.debug or self._app.testing)

    def alert(self, incident: Any) -> None:
        alert.send(self._app, alert=incident)


class State:
    def __init__(self, app: Flask) -> None:
        given = {name.removeprefix(_PREFIX): value for name, value in app.config.items() if name.startswith(_PREFIX)}
        config = settings.fields(f"{_PREFIX} setting", given, (*SETTINGS, "URL", "PREFIX", "CODEC"))
        host, codec = FlaskHost(app), _codec(app, config.pop("CODEC", "pickle"))
        prefix = str(config.pop("PREFIX", f"cacheguard:{app.name}:"))
        self.guard = guard = Guard(prefix=prefix, codec=codec, host=host, **{n.lower(): v for n, v in config.items()})
        host.trusted_proxies = guard.trusted_proxies
        guard.functions.warmable, guard.functions.all = functions.warmable, functions.all
        # By endpoint: whether the decorators outside the cache have always handed the view's data on unchanged.
        self.hands_data_on: dict[str, bool] = {}
        self.values = KeyValues(guard.lookups, guard.policies, codec, claims, {}, None, None)


def _codec(app: Flask, name: Any) -> Any:
    if not isinstance(name, str):
        return name
    makers: dict[str, Any] = {"pickle": Pickle, "json": Json, "signed": lambda: Signed(app.secret_key or "")}
    if name.strip().lower() not in makers:
        raise settings.unknown(f"{_PREFIX}CODEC", name, makers)
    return makers[name.strip().lower()]()


def current_state() -> State:
    try:
        return _cv_app.get().app.extensions["cacheguard"]  # what current_app reads, without its proxy's cost
    except KeyError:
        raise RuntimeError("This app has no cache: call CacheGuard().init_app(app).") from None
    except LookupError:
        raise RuntimeError("The cache needs an app context: use `with app.app_context():`.") from None


def claims() -> Claims:
    context = _cv_app.get(None)
    if context is None:
        return Claims(in_request=False)
    return vars(context).get("cacheguard_claims") or vars(context).setdefault("cacheguard_claims", Claims(True))


functions = Functions(lambda: current_state().guard)
cached = functions.cached
