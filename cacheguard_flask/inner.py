"""A cached view that Flask does not call itself: a decorator, a dispatch method or another view does.

That caller may serialize, filter or wrap the result, so it gets what the view returned, on a hit too. Our headers and
the 304 wait for the final response.
"""

import ast
import contextlib
import json
from typing import Any

from flask import after_this_request

from cacheguard.adapter import Headers, Page, Reads, Rendered

from .state import current_state
from .visit import FlaskVisit, to_response

_TEXT, _BYTES, _DATA, _RESPONSE = "text", "bytes", "data", "response"


class InnerVisit(FlaskVisit):
    may_answer_304 = False
    _body: bytes | None = None  # the page's, to tell whether the caller changed it
    _is_data = False

    def _to_caller(self, returned: Any) -> Any:
        return returned

    def _describe(self, returned: Any, reads: Reads) -> Rendered:
        if isinstance(returned, self._app.response_class) and not returned.is_sequence:
            return super()._describe(returned, reads)
        record = self._record(returned)
        if record is None:
            reads.refuse("returns an object to a decorator outside the cache")
            return Rendered(200, (), b"")
        value, *rest = returned if type(returned) is tuple else [returned]
        if rest and isinstance(value, self._app.response_class):  # make_response would change the view's own
            value = self._app.response_class(value.get_data(), value.status, value.headers.copy())
        rendered = super()._describe(self._app.make_response((value, *rest) if rest else value), reads)
        self._body = rendered.body
        # A schema outside the cache may drop fields, such as a password hash, that must not be stored either.
        if self._is_data and not current_state().hands_data_on.get(self._request.endpoint):
            reads.refuse("returns data that a decorator outside the cache may filter")
        return rendered._replace(returned=record)

    def _record(self, returned: Any) -> str | None:
        """Text from which `_restore` makes an equal result. None if there is no such text."""
        value, *rest = returned if type(returned) is tuple and len(returned) in (2, 3) else [returned]
        with contextlib.suppress(TypeError, ValueError, SyntaxError, RecursionError):
            if rest and ast.literal_eval(repr(rest)) != rest:
                return None
            if type(value) in (dict, list) and repr(json.loads(json.dumps(value))) == repr(value):
                self._is_data = True
                return json.dumps([_DATA, repr(rest), value])
            if kind := {str: _TEXT, bytes: _BYTES, self._app.response_class: _RESPONSE}.get(type(value)):
                return json.dumps([kind, repr(rest), None])
        return None

    def _restore(self, page: Page) -> Any:
        kind, rest, value = json.loads(page.returned)
        if kind == _RESPONSE:
            value = to_response(self._app, page)
        elif kind != _DATA:
            value = page.body.decode() if kind == _TEXT else page.body
        return value if rest == "[]" else (value, *ast.literal_eval(rest))

    def respond(self, page: Page, status: str) -> Any:
        if not page.returned:
            return super().respond(page, status)
        self._body = page.body
        ours = [header for header in page.headers if header[0].lower() in ("etag", "vary", "cache-control")]
        return self.label(self._restore(page), [*ours, ("Cache-Status", status)])

    def label(self, response: Any, headers: Headers) -> Any:
        after_this_request(lambda final: self._label_final(final, headers))
        return response

    def _label_final(self, response: Any, headers: Headers) -> Any:
        unchanged = response.is_sequence and response.get_data() == self._body
        if self._is_data:
            seen = current_state().hands_data_on
            seen[self._request.endpoint] = unchanged and seen.get(self._request.endpoint, True)
        for name, value in headers:
            if name.lower() == "vary":
                response.vary.update(map(str.strip, value.split(",")))
            elif name.lower() == "etag":
                if unchanged:
                    response.headers.setdefault(name, value)
                elif response.headers.get(name) == value:
                    del response.headers[name]
            elif name.lower() != "cache-control" or "private" in value or "no-store" in value:
                response.headers[name] = value
        if unchanged and response.status_code == 200 and "HTTP_IF_NONE_MATCH" in self.environ:
            response.make_conditional(self.environ)
        return response
