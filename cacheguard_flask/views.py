"""`@cached_view`, and the caching of views that only CACHEGUARD_VIEWS names."""

import functools
import logging
from typing import Any

from flask import Flask
from flask.globals import _cv_request
from flask.views import MethodView

from cacheguard import Guard, Policy
from cacheguard.adapter import SYNC, check_views, run

from .inner import InnerVisit
from .state import current_state
from .visit import FlaskVisit


def cached_view(policy: Any = None, **fields: Any) -> Any:
    """Cache a view's pages. Takes a policy's name, a ttl or a Policy, and Policy fields as keywords.

    It goes under the route decorator, on a view class or its `get`, or in a class's `decorators`.
    """
    if callable(policy):
        return cached_view()(policy)
    Policy(**fields)  # a wrong field fails at import

    def decorate(view: Any) -> Any:
        if isinstance(view, type):
            view.decorators = [decorate, *view.decorators]  # type: ignore[attr-defined]  # inside its other decorators
            return view

        @functools.wraps(view)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _serve(view, args, kwargs, policy, fields, wrapper)

        wrapper.cacheguard_policy = (policy, fields)  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _serve(
    view: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    spec: Any,
    fields: dict[str, Any] | None,
    wrapper: Any = None,
) -> Any:
    context, pages = _cv_request.get(), current_state().guard.pages
    own = vars(context)
    # A view inside a cached view is part of that page.
    cached = None if "cacheguard" in own else pages.view(context.request.endpoint or view.__qualname__, spec, fields)
    if cached is None:
        return context.app.ensure_sync(view)(*args, **kwargs)
    routed = context.app.view_functions.get(context.request.endpoint or "")
    kind = FlaskVisit if wrapper is None or wrapper is routed or _only_dispatches_to(routed, wrapper) else InnerVisit
    own["cacheguard"] = True
    try:
        return run(pages.serve(SYNC, cached, kind(context, view, args, kwargs)))
    finally:
        del own["cacheguard"]


def _only_dispatches_to(routed: Any, handler: Any) -> bool:
    """Whether the route is an undecorated MethodView with this as its `get`."""
    view_class = getattr(routed, "view_class", None)
    if view_class is None or hasattr(routed, "__wrapped__") or view_class.decorators:
        return False
    return view_class.dispatch_request is MethodView.dispatch_request and getattr(view_class, "get", None) is handler


def cache_named_views(app: Flask, guard: Guard) -> None:
    """Routes may be added after init_app, so the cache goes around dispatch_request: after every before_request."""
    dispatch, checked = app.dispatch_request, False

    def dispatch_request() -> Any:
        nonlocal checked
        if not checked:
            checked = True
            for message in check_views(guard.policies, set(app.view_functions)):
                logging.getLogger("cacheguard").warning("CACHEGUARD_%s", message)
        request = _cv_request.get().request
        if request.routing_exception or request.method not in ("GET", "HEAD"):
            return dispatch()
        view = app.view_functions[request.endpoint or ""]
        handler = getattr(getattr(view, "view_class", None), "get", None)
        if hasattr(view, "cacheguard_policy") or hasattr(handler, "cacheguard_policy"):
            return dispatch()
        return _serve(view, (), request.view_args or {}, None, None)

    app.dispatch_request = dispatch_request  # type: ignore[method-assign]
