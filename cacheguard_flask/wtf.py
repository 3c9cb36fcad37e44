"""Flask-WTF's CSRF token, as a gap."""

import json
import secrets
import sys
from collections.abc import Callable, Mapping
from typing import Any

from flask import Flask
from itsdangerous import BadData, base64_encode

from cacheguard.adapter import CSRF, Recorder, rendering

from . import private


def field(app: Flask) -> str | None:
    """Its name in `g` and in the session. None if Flask-WTF is not in use."""
    return app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token") if "flask_wtf.csrf" in sys.modules else None


def token() -> str:
    from flask_wtf.csrf import generate_csrf

    return generate_csrf()


def replacers(app: Flask, recorder: Recorder, globals_: Mapping[str, Any]) -> dict[str, Callable[[Any], Any]]:
    """A session's token stays the same for a second. So its owner could put it into a comment, have that page rendered,
    and get other visitors' tokens filled in there. The render is therefore given one that is as valid, but random.
    """
    if (name := field(app)) is None or recorder is not rendering.get():
        return {}
    gaps, twins = recorder.gaps, dict[str, str]()
    gaps.forbidden.update([globals_[name]] if type(globals_.get(name)) is str else ())

    def twin(real: Any) -> Any:
        if real not in twins:
            try:
                secret = (signer := private.csrf_signer(app)).loads(real)
            except BadData, TypeError:  # a form with a key of its own, or not Flask-WTF's at all
                recorder.refuse("has a CSRF token that is not the app's own")
                return real
            blanks = "".join(secrets.choice(" \t\r\n") for _ in range(36))  # JSON allows them after a value
            twins[real] = signer.make_signer().sign(base64_encode(json.dumps(secret) + blanks)).decode()
            gaps.tokens[twins[real]] = CSRF
            gaps.forbidden.add(real)
        return twins[real]

    return {name: twin}
