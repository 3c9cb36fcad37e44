"""Tells from the call stack who is reading the request, and what for."""

import sys
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from cacheguard.runtime.code import LOG_METHODS, MONITORS, logging_calls

# These only hand a read on, so the reader is whoever called them.
_PLUMBING = (
    "cacheguard.", "cacheguard_", "django.http.", "django.utils.", "django.core.handlers.wsgi.",
    "django.core.handlers.asgi.", "django.contrib.sessions.backends.", "rest_framework.request.", "werkzeug.",
    "flask.ctx.", "flask.wrappers.", "flask.sessions.", "collections.", "_collections_abc.", "functools.", "copy.",
    "json.", "ipware.",
)  # fmt: skip
_LOGGERS = ("logging.", "structlog.", "loguru.")
_HANDLERS = ("django.core.handlers.exception.", "flask.app.")  # what is beyond them serves the whole request


class Caller(NamedTuple):
    module: str  # with a dot at the end
    code: CodeType | None
    purpose: Literal["", "log", "locale"] = ""


def caller() -> Caller:
    module, code = "", None
    frame: FrameType | None = sys._getframe(1)
    while frame and not (name := f"{frame.f_globals.get('__name__')}.").startswith(_HANDLERS):
        if code is None and not name.startswith(_PLUMBING):
            module, code = name, frame.f_code
            if name.startswith(MONITORS):
                return Caller(module, code, "log")
        if name.startswith(_LOGGERS) or _is_logging(frame):
            return Caller(module, code, "log")
        if name == "flask_babel.":
            return Caller(module, code, "locale")
        frame = frame.f_back
    return Caller(module, code)


def reading_module() -> str:
    """The same as `caller().module`, at a fraction of the cost."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (name := f"{frame.f_globals.get('__name__')}.").startswith(_PLUMBING):
        frame = frame.f_back
    return name


def is_called_by(modules: tuple[str, ...]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and not f"{frame.f_globals.get('__name__')}.".startswith(modules):
        frame = frame.f_back
    return frame is not None


def _is_logging(frame: FrameType) -> bool:
    code = frame.f_code
    return not LOG_METHODS.isdisjoint(code.co_names) and any(frame.f_lasti in each for each in logging_calls(code))
