"""A request on its way through the whole stack, from `in_front` to a cached page and back."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from cacheguard.pages.callers import caller, frames_from, place_of
from cacheguard.pages.counting import why_each_request_is_needed
from cacheguard.pages.early import is_address
from cacheguard.pages.listener import Listener
from cacheguard.pages.mappings import beneath, own_dict
from cacheguard.pages.packages import ISSUE_TOKENS, LIMITERS
from cacheguard.pages.page import Page
from cacheguard.pages.visit import Visit
from cacheguard.pages.watch import give_attributes
from cacheguard.runtime.counters import RequestCost, request_cost

# The whole URL is compared anyway, and a request with a body is no hit.
_SAY_NOTHING = frozenset({"query", "env:wsgi.input", "env:wsgi.file_wrapper", "env:werkzeug.request"})
_NOT_COMPARED = {"headers": "every header", "ASGI scope": "the ASGI scope"}


class Hit(NamedTuple):
    """A guest has been given this page, whole, from the local tier."""

    view: str
    key: str
    audience: str
    page: Page
    cost: RequestCost


class Passage(Listener):
    """If it `is_watched`, it hears every read of the request, whoever makes it and whatever else watches it."""

    hit: Hit | None = None
    refusal = ""  # why the answer cannot be given in front
    ignored_readers: tuple[str, ...] = ()  # functions whose reads change nothing in the answer
    _caches = 0
    _in_cache = False

    def __init__(self, is_watched: bool) -> None:
        super().__init__()
        self.is_watched, self.names = is_watched, set[str]()

    def heard(self, name: str, mapping: Any, key: Any) -> None:
        if self.busy or name in _SAY_NOTHING:
            return
        reader = caller()
        if reader.frame and reader.module + reader.frame.f_code.co_qualname in self.ignored_readers:
            return
        if not self._in_cache:  # what the cache reads is what the page depends on
            if reader.module.startswith(LIMITERS):
                self.refusal = f"{reader.module.rstrip('.')} counts its requests"
            # A page without gaps has no token, so it is the same whichever the visitor has.
            if reader.module.startswith(ISSUE_TOKENS) or (reader.purpose == "log" and not _is_kept_for_others()):
                return
        self.count(name, mapping, key)

    def count(self, name: str, mapping: Any = None, key: Any = None) -> None:
        # Few would share such an answer, and what reads an address is often a limit that must see each request.
        if not self.refusal and (what := "the visitor's address" if is_address(name) else _NOT_COMPARED.get(name)):
            self.refusal = f"{place_of(sys._getframe()) or 'the page'} reads {what}"
        self.names.add(name)

    def listen(self, kind: Callable[[Listener, Any], Any], mapping: Any) -> Any:
        """A stand-in for it. `kind` is one of a Listener's methods."""
        return beneath(kind(self, mapping))

    def listen_later(
        self, request: Any, kinds: Mapping[str, Callable[[Listener, Any], Any]], **getters: Callable[[], Any]
    ) -> None:
        """The same for attributes that a request works out at their first use. That work is no read."""

        def get(name: str, work_out: Callable[[], Any]) -> Any:
            if name in getters:
                return getters[name]()
            with self.unheard():
                own_dict(request)[name] = stand_in = self.listen(kinds[name], work_out())
            return stand_in

        give_attributes(request, (*kinds, *getters), get)

    @contextlib.contextmanager
    def in_cache(self) -> Iterator[None]:
        outer, self._in_cache, self._caches, self.hit = self._in_cache, True, self._caches + 1, None
        try:
            yield
        finally:
            self._in_cache = outer

    def note_hit(self, view: str, key: str, page: Page, visit: Visit) -> None:
        if page.gaps or page.raised or self._caches > 1 or not visit.is_routed or visit.policy.scope == "user":
            return
        if visit.policy.scope == "anonymous" or not visit.is_member():
            self.hit = Hit(view, key, visit.policy.audience, page, request_cost.get() or RequestCost())
            if self.is_watched and (reason := why_each_request_is_needed(visit.all_hooks())):
                self.refusal = reason


def _is_kept_for_others() -> bool:
    return any(frame.f_code.co_qualname == "cached_property.__get__" for frame in frames_from(sys._getframe()))


passing: ContextVar[Passage | None] = ContextVar("cacheguard.passing", default=None)
