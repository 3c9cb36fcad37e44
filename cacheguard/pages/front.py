"""Keeps the final answers to guests' requests for shared pages, to give them before the framework sees the request.

The rule is that of pages, applied to the whole stack. An answer is given to requests that agree with it on all that was
read on its way, and only after the stack has given it twice. It lasts while its page is in the local tier, and for a
second at most, so that whatever else the stack goes by takes effect.
"""

import contextlib
import gzip
import zlib
from collections.abc import Callable, Hashable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from cacheguard.pages.passage import Hit, Passage
from cacheguard.read.engine import Engine
from cacheguard.runtime.counters import ViewCounts
from cacheguard.runtime.process import PerProcess
from cacheguard.runtime.threads import log

LIFE = 1.0
_RENEW_AFTER = 0.9  # one request then goes through the stack, while the others are still answered
_RETRY_AFTER = 10.0  # seconds for which what cannot be answered here is not watched
_MAX_URLS, _MAX_VARIANTS, _MAX_TEXT = 4096, 256, 2048
_OVERHEAD = 2048  # bytes, for an answer's headers and bookkeeping
_READ_UNHEARD = ("HTTP_UPGRADE", "CONTENT_TYPE")  # for routing and the charset, before there is a request to watch
_OF_ONE_PASSAGE = frozenset({"age", "cache-status", "content-length", "date", "expires"})

Headers = Sequence[tuple[str, str]]
Variant = tuple[object, ...]  # a request's values of all that was read
NeedsStack = Callable[[str], object]  # whether a Cookie header has a session, or a cookie that the stack would mend
Read = Callable[[Any], Any]  # a request's value of one of a gateway's names


class Response(NamedTuple):
    status: Any  # as the gateway has it
    headers: Headers
    body: bytes


class Answer:
    __slots__ = ("response", "prepared", "hit", "counts", "spared", "size", "is_confirmed", "until", "renew_at")

    def __init__(self, response: Response, prepared: Any, hit: Hit, counts: ViewCounts, size: int) -> None:
        self.response, self.prepared, self.hit, self.counts, self.size = response, prepared, hit, counts, size
        self.spared = hit.cost.queries + hit.cost.spared
        self.is_confirmed = False  # the stack has given it twice in a row
        self.until = self.renew_at = 0.0


class Url:
    """The answers for one URL. Every request for it is compared by all that was read for any of them."""

    def __init__(self, names: tuple[Any, ...] = (), cookies: tuple[str, ...] = ()) -> None:
        self.names, self.cookies = names, cookies
        self.answers: dict[Variant, Answer] = {}
        self.retry_at: dict[Variant, float] = {}  # of those that cannot be answered here

    def variant(self, read: Read, cookies: str) -> Variant:
        for name in self.cookies:
            if name in cookies:
                return *map(read, self.names), _cookies_named(self.cookies, cookies)
        return (*map(read, self.names),)


def _cookies_named(names: Sequence[str], header: str) -> str:
    """At least those. Where quotes may hide a semicolon, frameworks parse it in different ways, so all of it counts."""
    if '"' in header:
        return header
    return ";".join([pair.lstrip(" ") for pair in header.split(";") if any(map(pair.__contains__, names))])


class Front(PerProcess):
    def __init__(
        self, engine: Engine, needs_stack: NeedsStack, name_of: Callable[[str], Any],
        prepare: Callable[[Response], Any],
    ) -> None:  # fmt: skip
        """`name_of` turns a name in the environ into the gateway's. `prepare` makes an answer ready for it to send."""
        self._local, self._counters, self._room = engine.local.get, engine.counters, engine.local.limit // 4
        self._needs_stack, self._name_of, self._prepare = needs_stack, name_of, prepare
        self._told: set[tuple[str, str]] = set()
        super().__init__()

    def _start_afresh(self) -> None:
        self._urls: dict[Hashable, Url] = {}
        self._size = 0

    def find(self, url_key: Hashable, read: Read, cookies: str) -> Any:
        """A prepared answer, or else None."""
        try:
            answer = (url := self._urls[url_key]).answers[url.variant(read, cookies)]
        except KeyError, TypeError:  # other middleware may have put anything into the environ
            return None
        if cookies and self._needs_stack(cookies):
            return None
        if monotonic() > answer.renew_at:
            answer.renew_at = answer.until
            return None
        _, key, audience, page, _ = answer.hit
        if self._local(key, audience) is not page:
            return None
        counts = answer.counts
        counts.requests += 1
        counts.page_hits += 1
        counts.queries_spared += answer.spared
        return answer.prepared

    def begin(self, url_key: Hashable, read: Read, cookies: str) -> Passage | None:
        """For a request that goes to the stack. Only a URL that has had a hit is worth the watch."""
        if cookies and self._needs_stack(cookies):
            return None
        if url := self._urls.get(url_key):
            if not _is_comparable(variant := url.variant(read, cookies)) or monotonic() < url.retry_at.get(variant, 0):
                return None
        return Passage(is_watched=url is not None)

    def end(
        self, passage: Passage, url_key: Hashable, read: Read, cookies: str, began: float, response: Response | None
    ) -> None:
        """`read` gives the request as it came. A watched passage with a hit has a `response`."""
        url, hit = self._urls.get(url_key), passage.hit
        if not url:
            if hit and len(repr(url_key)) < _MAX_TEXT:
                self._make_room(0)
                self._urls[url_key] = Url()
            return
        if hit and response:
            url = self._urls[url_key] = self._widened(url, passage.names)
        if not _is_comparable(variant := url.variant(read, cookies)):
            return self._warn_once(hit.view, "an object in the environ is read") if hit else None
        old = url.answers.get(variant)
        if not (hit and response):
            if old:
                old.until = old.renew_at = 0.0
            return
        size = len(response.body) + len(hit.page.body) + len(repr(variant)) + _OVERHEAD
        is_repeat = old is not None and _comparable(old.response) == _comparable(response)
        if reason := passage.refusal or self._why_no_room(url, size):
            url, variant = Url(), ()  # with nothing to compare, every request is this variant
            self._urls[url_key] = url
        if reason := reason or _why_not(hit, response, None if is_repeat else old):
            url.answers.pop(variant, None)
            url.retry_at[variant] = monotonic() + _RETRY_AFTER
            self._make_room(len(repr(variant)) + _OVERHEAD)
            return self._warn_once(hit.view, reason)
        prepared = self._prepare(response._replace(headers=_labelled(response.headers)))
        answer = Answer(response, prepared, hit, self._counters.of_view(hit.view), size)
        if is_repeat:
            answer.is_confirmed, answer.until, answer.renew_at = True, began + LIFE, began + _RENEW_AFTER
        self._make_room(size - (old.size if old else 0))
        url.answers[variant] = answer

    def _widened(self, url: Url, heard: set[str]) -> Url:
        names = {self._name_of(name[4:]) for name in heard if name.startswith("env:")}
        names |= {self._name_of("HTTP_COOKIE")} if heard & {"cookie", "cookie?"} else set()
        cookies = {name[7:] for name in heard if name.startswith("cookie:")}
        if names <= {*url.names} and cookies <= {*url.cookies} and url.names:
            return url
        names |= {*url.names, *map(self._name_of, _READ_UNHEARD)}
        return Url((*names,), (*cookies | {*url.cookies},))

    def _why_no_room(self, url: Url, size: int) -> str:
        if size > self._room // 8:
            return "it is too large for LOCAL_MEMORY"
        if len(url.answers) + len(url.retry_at) >= _MAX_VARIANTS:
            now, url.retry_at = monotonic(), {}
            url.answers = {
                variant: each for variant, each in url.answers.copy().items() if each.until > now - _RETRY_AFTER
            }
            if not 0 < len(url.answers) < _MAX_VARIANTS:
                return f"its requests differ too much in {', '.join(sorted(map(str, (*url.names, *url.cookies))))}"
        return ""

    def _make_room(self, more: int) -> None:
        """`_size` may count answers that are gone. It is made exact here, as often as it reaches the limit."""
        self._size += more
        if self._size > self._room or len(self._urls) >= _MAX_URLS:
            now, kept, size = monotonic(), dict[Hashable, Url](), more
            for url_key, url in self._urls.copy().items():
                url.answers = {variant: each for variant, each in url.answers.copy().items() if each.until > now}
                url.retry_at = {}
                own = sum(each.size for each in url.answers.copy().values())
                if own and size + own <= self._room // 2 and len(kept) < _MAX_URLS // 2:
                    kept[url_key], size = url, size + own
            self._urls, self._size = kept, size

    def _warn_once(self, view: str, reason: str) -> None:
        if (view, reason) not in self._told and len(self._told) < 1000:
            self._told.add((view, reason))
            log.warning("Pages of %s are not served in front of the framework: %r", view, reason)


def _is_comparable(variant: Variant) -> bool:
    return all(isinstance(value, str | bytes | int | None) for value in variant)


def _why_not(hit: Hit, response: Response, other: Answer | None) -> str:
    """`other` is a different answer to a request that agrees with this one."""
    if hit.cost.has_written:
        return "its middleware writes to the database"
    if any(name.lower() == "set-cookie" for name, _ in response.headers):
        return "its middleware sets a cookie"
    if other and other.hit.page == hit.page and not other.is_confirmed:
        names = {name for name, _ in {*_comparable(other.response).headers} ^ {*_comparable(response).headers}}
        return f"its middleware gives each response its own {', '.join(sorted(names)) or 'body'}"
    return ""


def _comparable(response: Response) -> Response:
    """Without what differs by the time, or by the random padding of Django's gzip."""
    status, headers, body = response
    if body.startswith(b"\x1f\x8b"):
        with contextlib.suppress(OSError, EOFError, zlib.error):
            body = gzip.decompress(body)
    return Response(status, [header for header in headers if header[0].lower() not in _OF_ONE_PASSAGE], body)


def _labelled(headers: Headers) -> Headers:
    ours = 'cacheguard; hit; detail="in front"'
    return [(name, ours if name.lower() == "cache-status" else value) for name, value in headers]
