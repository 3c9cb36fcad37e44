"""What the site's middleware, hooks and outer decorators read of a request before its view.

They can hand it to the view where no watch sees it, as in a thread-local. They run on a hit too, so each request's own
reads go into its key. What is absent is left out: two requests that agree on the rest have taken the same way.
"""

import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from cacheguard.config.policy import Vary
from cacheguard.pages.callers import Places, caller, is_known_reader
from cacheguard.pages.describe import item_text
from cacheguard.pages.listener import Listener, environ_name, names_a_user
from cacheguard.pages.page import keeps_parameter, kept_query
from cacheguard.runtime.flow import attributes_stored, uses_of_result
from cacheguard.runtime.process import new_token

_REQUEST_ID = r"\w*(REQUEST_?(ID|START)|CORRELATION|TRACE|B3|DATADOG)\w*|HTTP_(BAGGAGE|CF_RAY|X_AMZ_CF_ID|X_VARNISH)"
_ADDRESS = r"REMOTE_(ADDR|HOST|PORT)|HTTP_(X_)?FORWARDED(_FOR)?|HTTP_\w*(REAL|CLIENT|CONNECTING)_IP"
is_address = re.compile(f"env:({_ADDRESS})").fullmatch
_FOR_LOGS = re.compile(f"env:({_REQUEST_ID}|(?P<client>{_ADDRESS}|HTTP_USER_AGENT))").fullmatch


class EarlyReads(Listener):
    successor: Listener | None = None  # gets the reads through stand-ins that middleware has kept
    places = Places()  # the same for all requests

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, str] = {}
        self.for_logs: dict[str, str] = {}  # these count only if the page shows them
        self.undo: list[Callable[[], object]] = []  # empty while the watch is off

    def stop(self) -> EarlyReads:
        if self.unread:
            self.hear_the_unread()
        while self.undo:
            self.undo.pop()()
        return self

    def is_deaf(self) -> bool:
        return self.busy or (bool(self.undo) and is_known_reader())

    def heard(self, name: str, mapping: Any, key: Any) -> None:
        if not self.undo:
            if self.successor:
                self.successor.heard(name, mapping, key)
        elif not self.busy and name not in self.values and not is_known_reader():
            if name == "headers":
                for each in list(mapping.keys()):
                    if each.startswith("HTTP_") or not {"_", "."} & {*each}:
                        self.heard(f"env:{each if '_' in each else environ_name(each)}", mapping, each)
            elif type(key) is not str or key in mapping:
                self._note(name, mapping, key)

    def wrote(self, name: str) -> None:
        if not self.undo and self.successor:
            self.successor.wrote(name)

    def _note(self, name: str, mapping: Any, key: Any) -> None:
        reader = caller()
        if reader.purpose:  # a locale that is chosen goes into the key instead
            return
        if (name == "env:HTTP_AUTHORIZATION" or names_a_user(name.removeprefix("session:"))) and reader.frame:
            if attributes_stored(reader.frame.f_code) == {"user"}:  # it only finds the user, whose uses are seen
                return
        if (kind := _FOR_LOGS(name)) and not (kind["client"] and _decides(reader.frame)):
            self.for_logs[name] = str(mapping[key])
        else:
            self.places.note(name)
            self.count(name, mapping, key)

    def count(self, name: str, mapping: Any = None, key: Any = None) -> None:
        try:
            text = item_text(mapping, key)
        except TypeError:
            text = "" if name.startswith("env:") else new_token().decode()  # the server's own objects, or unlike any
        if text and (name != "query" or text != repr("")):
            self.values[name] = text

    def that_count(self, vary: Vary, query: str) -> dict[str, str]:
        """Middleware sees the parameters that `vary.query` keeps from the view, so only `ignore_query` drops any."""
        ignored = {each for name in vary.ignore_in_middleware for each in (name, environ_name(name))}
        dropping, values = Vary(ignore_query=vary.ignore_query), {}
        for name, text in sorted(self.values.items()):
            kind, _, key = name.partition(":")
            if name in ("query", "query?") and vary.ignore_query:
                text = kept_query(query, dropping)
            if (
                text
                and not ignored & {key or kind, name}
                and (kind != "query" or not key or keeps_parameter(key, dropping))
            ):
                values[name] = text
        return values


def _decides(frame: FrameType | None) -> bool:
    """Whether this code, or what it returns the value to, compares it or works something out from it."""
    own_calls = 0
    while frame and "decided by" not in (uses := uses_of_result(frame.f_code, frame.f_lasti, own_calls)):
        frame, own_calls = frame.f_back if "returned" in uses else None, 1
    return frame is not None


class Routes:
    """Which paths or views have led to a cache, where that cannot be told beforehand."""

    def __init__(self) -> None:
        self._have_caches: dict[object, bool] = {}

    def has_cache(self, route: object) -> bool | None:
        return self._have_caches.get(route)

    def note_none(self, route: object) -> None:
        """Its view has no cache that we can see, so its next requests need no watch."""
        if len(self._have_caches) >= 10_000:
            self._have_caches.clear()
        self._have_caches.setdefault(route, False)

    def note_surprise(self, *routes: object) -> str:
        """An unwatched request has reached a cache after all. Returns why it goes around it."""
        self._have_caches.update(dict.fromkeys(routes, True))
        return "was not expected to reach a cached view"
