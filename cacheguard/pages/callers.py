"""Tells from the call stack who is reading the request, and what for."""

import functools
import sys
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from cacheguard.pages.hooks import KNOWN
from cacheguard.runtime.code import LOG_METHODS, MONITORS, logging_calls

# These only hand a read on, so the reader is whoever called them.
_PLUMBING = (
    "cacheguard.", "cacheguard_", "django.http.", "django.forms.", "django.db.", "django.template.",
    "django.utils.", "django.core.handlers.wsgi.",
    "django.core.handlers.asgi.", "django.contrib.sessions.backends.", "rest_framework.request.", "werkzeug.",
    "flask.ctx.", "flask.wrappers.", "flask.sessions.", "collections.", "_collections_abc.", "functools.", "copy.",
    "json.",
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


def is_known_reader() -> bool:
    """Whether the reader is in a package whose reads before a view need not count. Every request asks this often."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (verdict := _is_known(frame.f_globals.get("__name__"))) is None:
        frame = frame.f_back
    return bool(verdict)


@functools.cache
def _is_known(module: str | None) -> bool | None:
    return None if f"{module}.".startswith(_PLUMBING) else f"{module}.".startswith(KNOWN)


def is_called_by(modules: tuple[str, ...]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and not f"{frame.f_globals.get('__name__')}.".startswith(modules):
        frame = frame.f_back
    return frame is not None


def _is_logging(frame: FrameType) -> bool:
    code = frame.f_code
    return not LOG_METHODS.isdisjoint(code.co_names) and any(frame.f_lasti in each for each in logging_calls(code))
