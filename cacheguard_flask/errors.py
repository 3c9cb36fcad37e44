"""`Unavailable` is a 503 or a 429, in the app's own format for errors if it has one."""

from typing import Any

from flask import Flask, after_this_request
from werkzeug.exceptions import default_exceptions

from cacheguard import Unavailable
from cacheguard.adapter import refusal_headers, refusal_page, refusal_text

from . import private


def refusal(app: Flask, error: Unavailable) -> Any:
    """An exception for the app to handle, or else a plain response."""
    http_error = default_exceptions[error.status](refusal_text(error))
    if not private.formats_error(app, http_error):
        return private.to_response(app, refusal_page(error))
    after_this_request(lambda response: response.headers.update(refusal_headers(error)) or response)
    return http_error


def answer(app: Flask, error: Unavailable) -> Any:
    found = refusal(app, error)
    return private.handle_http_exception(app, found) if isinstance(found, Exception) else found
