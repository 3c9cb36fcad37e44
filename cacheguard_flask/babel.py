"""Flask-Babel chooses a locale at its first use. Pages differ by that choice, not by all that was read for it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from cacheguard.adapter import Recorder, rendering

from . import private


def chosen(globals_: dict[str, Any]) -> str:
    return " ".join(_chosen(globals_).values())


def _chosen(globals_: dict[str, Any]) -> dict[str, str]:
    choices = {name: getattr(globals_.get(private.BABEL), kept, None) for name, kept in private.CHOICES.items()}
    return {name: f"{name} {value}" for name, value in choices.items() if value is not None}


def _domain(globals_: dict[str, Any]) -> object:
    return getattr(globals_.get(private.BABEL), private.BABEL_DOMAIN, None)


def choice(name: str, globals_: dict[str, Any]) -> str:
    """It is not kept, since the view may yet change what the site's selector goes by."""
    kept = globals_.pop(private.BABEL, None)
    try:
        return f"{name} {getattr(sys.modules['flask_babel'], f'get_{name}')()}"
    except Exception as error:
        raise TypeError("the selector needs the view") from error
    finally:
        globals_.pop(private.BABEL, None)
        globals_.update({private.BABEL: kept} if kept else {})


@contextlib.contextmanager
def watching(recorder: Recorder, globals_: dict[str, Any]) -> Iterator[None]:
    before, had_chosen, had_read = dict(globals_), _chosen(globals_), set(recorder.for_locale)
    domain = _domain(globals_)
    try:
        yield
    finally:
        if _domain(globals_) not in (domain, None):  # the default one, at its first use, or the view's own
            own = {"domain": f"domain {_domain(globals_)}"}
            recorder.has_own_locale |= _choices_from(before, own, globals_) != own
        new = dict(_chosen(globals_).items() - had_chosen.items())
        if recorder is not rendering.get():  # a block's choice: the page must be seen to make its own
            for name in new:
                setattr(globals_[private.BABEL], private.CHOICES[name], None)
        elif new and not new.keys() & had_chosen.keys() and _choices_from(before, new, globals_) == new:
            recorder.values.update(new)
        elif new or recorder.for_locale != had_read:
            recorder.has_own_locale |= bool(new)
            for name in recorder.for_locale:
                recorder.count(name)


def _choices_from(before: dict[str, Any], names: dict[str, str], globals_: dict[str, Any]) -> dict[str, str]:
    """What a hit would choose, where the view has put nothing on `g`."""
    after = dict(globals_)
    globals_.clear()
    globals_.update(before)
    try:
        return {name: choice(name, globals_) for name in names}
    except TypeError:
        return {}
    finally:
        globals_.clear()
        globals_.update(after)
