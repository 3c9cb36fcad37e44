"""A cached view that Flask does not call itself: a decorator, a dispatch method or another view does.

That caller may serialize, filter or wrap the result, so it gets what the view returned, on a hit too. Our headers and
the 304 wait for the final response.
"""

import ast
import contextlib
import functools
import json
from collections import OrderedDict
from typing import Any

from flask import after_this_request

from cacheguard.adapter import Headers, Page, Recorder, Rendered

from . import private
from .visit import FlaskVisit

_TEXT, _BYTES, _RESPONSE = "text", "bytes", "response"
_DATA = {"data": dict, "ordered data": OrderedDict}


class InnerVisit(FlaskVisit):
    may_answer_304 = False
    _body: bytes | None = None  # the page's, to tell whether the caller changed it
    _data: Any = None  # a copy of the dict or list that the view returned

    @property
    def _hands_data_on(self) -> dict[str, bool]:
        """By endpoint: whether the decorators outside the cache have always handed the view's data on unchanged."""
        return self._app.extensions.setdefault("cacheguard.hands_data_on", {})

    def _to_caller(self, returned: Any) -> Any:
        return returned

    def _describe(self, returned: Any, recorder: Recorder) -> Rendered:
        if isinstance(returned, self._app.response_class) and not returned.is_sequence:
            return super()._describe(returned, recorder)
        record = self._record(returned)
        if record is None:
            recorder.refuse("returns an object to a decorator outside the cache")
            return Rendered(200, (), b"")
        value, *rest = returned if type(returned) is tuple else [returned]
        if rest and isinstance(value, self._app.response_class):  # make_response would change the view's own
            value = self._app.response_class(value.get_data(), value.status, value.headers.copy())
        try:
            rendered = super()._describe(self._app.make_response((value, *rest) if rest else value), recorder)
        except TypeError, ValueError, AttributeError:  # a tuple that only the decorator can make sense of
            recorder.refuse("returns an object to a decorator outside the cache")
            return Rendered(200, (), b"")
        self._body = rendered.body
        # A schema outside the cache may drop fields, such as a password hash, that must not be stored either.
        if self._data is not None and not self._hands_data_on.get(self._request.endpoint):
            recorder.refuse("returns data that a decorator outside the cache may filter")
        return rendered._replace(returned=record)

    def _record(self, returned: Any) -> str | None:
        """Text from which `_restore` makes an equal result. None if there is no such text."""
        value, *rest = returned if type(returned) is tuple and len(returned) in (2, 3) else [returned]
        with contextlib.suppress(TypeError, ValueError, SyntaxError, RecursionError):
            if rest and ast.literal_eval(repr(rest)) != rest:
                return None
            for form, mapping in _DATA.items() if isinstance(value, dict | list) else ():
                if repr(copy := json.loads(text := json.dumps(value), object_pairs_hook=mapping)) == repr(value):
                    self._data = copy
                    return json.dumps([form, repr(rest), text])
            if kind := {str: _TEXT, bytes: _BYTES, self._app.response_class: _RESPONSE}.get(value.__class__):
                return json.dumps([kind, repr(rest), None])
        return None

    def _restore(self, page: Page) -> Any:
        kind, rest, value = json.loads(page.returned)
        if kind == _RESPONSE:
            value = private.to_response(self._app, page)
        elif kind in _DATA:
            value = json.loads(value, object_pairs_hook=_DATA[kind])
        else:
            value = page.body.decode() if kind == _TEXT else page.body
        return value if rest == "[]" else (value, *ast.literal_eval(rest))

    def respond(self, page: Page, status: str, age: str = "") -> Any:
        if not page.returned:
            return super().respond(page, status, age)
        self._body = None if page.gaps else page.body
        ours = [header for header in page.headers if header[0].lower() in ("etag", "vary", "cache-control")]
        return self.label(self._restore(page), [*ours, ("Cache-Status", status), *([("Age", age)] if age else [])])

    def label(self, response: Any, headers: Headers) -> Any:
        after_this_request(functools.partial(self._label_final, headers=headers))
        return response

    def _label_final(self, response: Any, headers: Headers) -> Any:
        unchanged = response.is_sequence and response.get_data() == self._body
        if self._data is not None:
            seen, same = (
                self._hands_data_on,
                response.is_sequence and response.get_json(silent=True) == self._data,
            )
            seen[self._request.endpoint] = same and seen.get(self._request.endpoint, True)
        for name, value in headers:
            if not value:
                response.headers.remove(name)
            elif name.lower() == "vary":
                response.vary.update(map(str.strip, value.split(",")))
            elif name.lower() == "etag":
                if unchanged:
                    response.headers.setdefault(name, value)
                elif response.headers.get(name) == value:
                    del response.headers[name]
            elif name.lower() != "cache-control":
                response.headers[name] = value
            elif "private" in value:
                response.cache_control.update(private=None)
                for shared in ("public", "s-maxage"):
                    response.cache_control.pop(shared, None)
            elif "no-store" in value:
                response.cache_control.no_store = True
        if unchanged and response.status_code == 200 and "HTTP_IF_NONE_MATCH" in self.environ:
            response.make_conditional(self.environ)
        return response
