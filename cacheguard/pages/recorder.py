"""Watches what a view reads of its request, and what it leaves there.

A decorator sees a response before the middleware that would add Vary or Set-Cookie to it, so those prove nothing.
What counts is what the view read. A page is served only to requests that agree with its render on all of that.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from cacheguard.config.codecs import Codec
from cacheguard.pages.callers import Places, caller
from cacheguard.pages.describe import describe
from cacheguard.pages.gaps import Gaps
from cacheguard.pages.hooks import is_memo
from cacheguard.pages.listener import Listener
from cacheguard.pages.mappings import own_dict
from cacheguard.pages.packages import ISSUE_TOKENS, LIMITERS
from cacheguard.pages.reasons import Reason
from cacheguard.pages.watch import attributes, watching
from cacheguard.runtime.counters import RequestCost, request_cost

_NOT_COMPARED = {"headers": "reads every header", "ASGI scope": "reads the ASGI scope"}

rendering: ContextVar[Recorder | None] = ContextVar("cacheguard.rendering", default=None)


class Recorder(Listener):
    """What one render has read, by name: those of listener.py, "request:tenant", "g:shop", "user" and so on."""

    locale = ""  # in which the render began
    has_own_locale = False  # the view has chosen another than a hit would
    is_in_view = False
    queries = 0  # that it has made, whether the database or the cache answered them

    def __init__(
        self, value: Callable[[str], str], ignored_attributes: Iterable[str], codec: Codec, places: Places
    ) -> None:
        super().__init__()
        self._value, self.places = value, places
        self._ignored = {name.rpartition(":")[2] for name in ignored_attributes}  # a reason says "request:shop"
        self.values: dict[str, str] = {}
        self.for_locale: set[str] = set()  # read in order to choose a language or a time zone
        self.written: set[str] = set()  # reading these back tells nothing of the visitor
        self.left: set[str] = set()  # attributes and parts of the environ that it has set or changed
        self.gaps = Gaps(codec)
        self.refusal: str | None = None  # why the page cannot be stored
        self.vary: list[str] = []  # what middleware will add to Vary because of these reads

    def heard(self, name: str, mapping: Any, key: Any) -> None:
        if name not in self.written:
            self.note(name)

    def wrote(self, name: str) -> None:
        if not self.busy and (writer := caller()).purpose != "log" and not writer.module.startswith(ISSUE_TOKENS):
            self.written.add(name)
            self.places.note("session=" if name.startswith("session:") else f"{name}=")
            self.left.update([name] if name.startswith("env:") else ())

    def note(self, name: str) -> None:
        if name in self.values or self.busy or (name.startswith("request:") and name[8:] in self._ignored):
            return
        reader = caller()
        if reader.purpose == "locale":
            self.for_locale.add(name)
        elif reader.module.startswith(LIMITERS):
            self.refuse("counts against a rate limit", reader.module.rstrip("."))
        elif not reader.purpose and not reader.module.startswith(ISSUE_TOKENS):
            self.places.note(name)
            self.count(name)

    def noting[T](self, name: str, thing: T) -> T:
        self.note(name)
        return thing

    def count(self, name: str, mapping: Any = None, key: Any = None) -> None:
        if name in _NOT_COMPARED:
            return self.refuse(_NOT_COMPARED[name], self.places[name])
        try:
            with self.unheard():
                self.values[name] = self.values[name] if name in self.values else self._value(name)
        except TypeError:
            self.refuse(f"reads {name}", self.places[name])

    def refuse(self, reason: str, who: str = "") -> None:
        self.refusal = self.refusal or Reason(reason, who)

    def may_hold_credentials(self) -> bool:
        """Or whatever else a limit is counted by."""
        sent = (name for name, value in self.values.items() if value)
        kinds = ("query:key", "query:api", "query:token", "cookie", "env:HTTP_", "env:REMOTE_", "request:remote_addr")
        return any(name.startswith(kinds) and not name.startswith("env:HTTP_ACCEPT") for name in sent)

    @contextlib.contextmanager
    def counting_queries(self) -> Iterator[None]:
        cost = request_cost.get() or RequestCost()
        before = cost.queries + cost.spared
        yield
        self.queries += cost.queries + cost.spared - before

    @contextlib.contextmanager
    def attributes_of(
        self, target: Any, owner: str, known: Container[str], replacers: Mapping[str, Callable[[Any], Any]],
        renamed: Mapping[str, str | None], watched: set[int],
    ) -> Iterator[None]:  # fmt: skip
        """Watch the request, or Flask's `g`. Reading one of `renamed` counts as reading that, or as nothing."""
        before, outlines = attributes(target), dict[str, str]()

        def outline(name: str) -> str:
            with contextlib.suppress(TypeError), self.unheard():
                return describe(own_dict(target).get(name), watched, settled=True)
            return ""

        def on_read(name: str) -> None:
            if self.busy or name in self._ignored or f"{owner}:{name}" in self.written:
                return
            if (read := renamed.get(name, f"{owner}:{name}")) and read not in self.values:
                self.note(read)
            if name not in renamed and name not in outlines and name in before and "nonce" not in name.lower():
                outlines[name] = outline(name)

        try:
            with watching(target, on_read, lambda name: self.wrote(f"{owner}:{name}"), known, replacers):
                yield
        finally:
            after = attributes(target)
            changed = {name for name in {*before, *after} if before.get(name, self) is not after.get(name, self)}
            changed |= {name for name, text in outlines.items() if text != outline(name)}
            self.left.update(f"{owner}:{name}" for name in changed if name not in known and name not in self._ignored)


class BlockRecorder(Recorder):
    """Watches the `uncached` blocks of a page. On a hit they would not find what its view has left on the request."""

    def __init__(self, value: Callable[[str], str], page: Recorder) -> None:
        super().__init__(value, (), page.gaps.codec, Places())
        self._page, self._thread = page, threading.get_ident()

    def note(self, name: str) -> None:
        if threading.get_ident() != self._thread:  # another task of the view's, which the page's watch now misses
            self._page.refuse("reads the request while its uncached blocks are rendered")
        elif name in self._page.left and not self.busy and (reader := caller()).purpose != "log":
            if not reader.frame or not is_memo(reader.frame.f_code, name.partition(":")[2]):
                self._page.refuse(f"leaves {name} for an uncached block", self._page.places[f"{name}="])

    def count(self, name: str, mapping: Any = None, key: Any = None) -> None:
        pass
