"""What the site's middleware, hooks and outer decorators read of a request before its view.

They can hand it to the view where no watch sees it, as in a thread-local. They run on a hit too, so each request's own
reads go into its key. What is absent is left out: two requests that agree on the rest have taken the same way.
"""

import functools
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

from cacheguard.config.policy import Vary
from cacheguard.pages.callers import caller, is_known_reader
from cacheguard.pages.describe import item_text
from cacheguard.pages.listener import Listener, environ_name, names_a_user
from cacheguard.pages.page import keeps_parameter
from cacheguard.runtime.code import has_outlet
from cacheguard.runtime.process import new_token

_REQUEST_ID = r"\w*(REQUEST_?(ID|START)|CORRELATION|TRACE|B3|DATADOG)\w*|HTTP_(BAGGAGE|CF_RAY|X_AMZ_CF_ID|X_VARNISH)"
_ADDRESS = r"REMOTE_(ADDR|HOST|PORT)|HTTP_(X_)?FORWARDED(_FOR)?|HTTP_\w*(REAL|CLIENT|CONNECTING)_IP"
_FOR_LOGS = re.compile(f"env:({_REQUEST_ID}|(?P<address>{_ADDRESS})|(?P<browser>HTTP_USER_AGENT))").fullmatch
# Code that has such names or texts chooses by the address or the browser, and does not just log it.
_CHOOSES_BY = {
    "address": re.compile(r"geo|country|^(city|region|ip_network)$", re.I).search,
    "browser": re.compile(r"mobi|android|iphone|ipad|tablet|bot\b|crawl|^(search|match|fullmatch|parse)$", re.I).search,
}


class EarlyReads(Listener):
    successor: Listener | None = None  # gets the reads through stand-ins that middleware has kept

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.for_logs: dict[str, str] = {}  # these count only if the page shows them
        self.undo: list[Callable[[], object]] = []

    def stop(self) -> "EarlyReads":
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
                    if type(mapping[each]) is str and (each.startswith("HTTP_") or "_" not in each and "." not in each):
                        self.heard(f"env:{each if '_' in each else environ_name(each)}", mapping, each)
            elif type(key) is not str or key in mapping:
                self._note(name, mapping, key)

    def wrote(self, name: str) -> None:
        if not self.undo and self.successor:
            self.successor.wrote(name)

    def _note(self, name: str, mapping: Any, key: Any) -> None:
        reader = caller()
        if reader.purpose:  # the locale that is chosen goes into the key instead
            return
        if (name == "env:HTTP_AUTHORIZATION" or names_a_user(name.removeprefix("session:"))) and _finds_user(
            reader.code
        ):
            return  # the view's use of the user is watched
        if (kind := _FOR_LOGS(name)) and not _chooses_by(
            reader.code, "address" if kind["address"] else kind["browser"] and "browser"
        ):
            self.for_logs[name] = str(mapping[key])
            return
        try:
            text = item_text(mapping, key)
        except TypeError:
            text = "" if name.startswith("env:") else new_token().decode()  # the server's own objects, or unlike any
        if text and text != "''" * (name == "query"):
            self.values[name] = text

    def that_count(self, vary: Vary, query: str) -> dict[str, str]:
        """`query` is the query string without the parameters that the policy ignores."""
        ignored = {each for name in vary.ignore_in_middleware for each in (name, environ_name(name))}
        values = {}
        for name, text in sorted(self.values.items()):
            kind, _, key = name.partition(":")
            if name in ("query", "query?") and (vary.query is not None or vary.ignore_query):
                text = query
            if text and (key or kind) not in ignored and (kind != "query" or not key or keeps_parameter(key, vary)):
                values[name] = text
        return values


class UncachedRoutes:
    """Paths or endpoints whose view had no cache when it was last asked for. Their requests need no watch."""

    def __init__(self) -> None:
        self._known: dict[object, bool] = {}

    def __contains__(self, route: object) -> bool:
        return self._known.get(route, False)

    def add(self, route: object) -> None:
        if len(self._known) >= 10_000:
            self._known.clear()
        self._known.setdefault(route, True)

    def was_wrong(self, route: object) -> str:
        """An unwatched request has reached a cache after all. Returns why it goes around it."""
        self._known[route] = False
        return "was not expected to reach a cached view"


def _finds_user(code: CodeType | None) -> bool:
    return code is not None and "user" in code.co_names and not has_outlet(code)


@functools.lru_cache(1024)
def _chooses_by(code: CodeType | None, what: str | None) -> bool:
    if not code or not what:
        return False
    words = [
        *code.co_names,
        *(word for each in code.co_consts for word in (each if type(each) is tuple else [each])),
    ]
    return any(type(word) is str and word.count(" ") < 3 and _CHOOSES_BY[what](word) for word in words)  # no prose
