"""A stored page, and the rules that say whether a response may become one."""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from cacheguard.config.policy import Policy, Vary
from cacheguard.errors import TooManyMisses, Unavailable
from cacheguard.pages.gaps import Gap, NotCut
from cacheguard.pages.listener import environ_name
from cacheguard.pages.reasons import Reason
from cacheguard.pages.recorder import Recorder
from cacheguard.stores.keys import digest

MAX_BODY = 4 * 2**20
FORMAT = 4  # part of every page's key too, so that releases with different formats do not overwrite each other
Headers = Sequence[tuple[str, str]]

_UNSHARED = re.compile(r"(?:^|,)\s*(?:private|no-store|no-cache)", re.I)
_MAX_AGE = re.compile(r'(?:^|,)\s*(s-maxage|max-age)\s*=\s*"?(\d{0,12})', re.I)
_CHARSET = re.compile(r'charset="?([\w-]+)', re.I).search
_NONCES = re.compile(r"'nonce-([^']*)").findall
_OF_THE_BODY = frozenset({"content-type", "content-length", "content-encoding", "content-language"})
_NAME_NOBODY = _OF_THE_BODY | {"cache-control", "vary"}
# What would let a browser or a CDN use a filled page again, or for another visitor.
_NOT_FILLED = re.compile(r"etag|last-modified|.+-cache-control|surrogate-control|x-accel-expires", re.I)
_NOT_KEPT = frozenset({"connection", "keep-alive", "transfer-encoding", "date", "age", "cache-status"})


class Rendered(NamedTuple):
    """A view's response, as its adapter describes it."""

    status: int
    headers: Headers
    body: bytes | None  # None: a stream or a file, which stays unread
    raised: str = ""  # the view raised this kind of "not found"; the body is its message
    attributes: Mapping[str, Any] = {}  # that the view put on it for middleware, such as xframe_options_exempt
    returned: str = ""  # the adapter's record of what the view returned, where that was no response


class Page(NamedTuple):
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes
    etag: str = ""
    reads: tuple[str, ...] = ()  # what its render read of the request
    agreed: str = ""  # a digest of the values that it saw there
    raised: str = ""
    attributes: str = ""  # as JSON
    returned: str = ""
    life: float = math.inf  # the most seconds that its view allows it
    queries: int = 0  # that its render made, and that a hit spares
    gaps: tuple[Gap, ...] = ()

    def restore_attributes(self, response: Any) -> None:
        vars(response).update(json.loads(self.attributes))


Page.cacheguard_immutable = True  # type: ignore[attr-defined]


class PageCodec:
    """A line of JSON, and then the body as it is."""

    def dumps(self, page: Page) -> bytes:
        return json.dumps([FORMAT, page.status, page.headers, *page[3:]]).encode() + b"\n" + page.body

    def loads(self, data: bytes) -> Page:
        head, _, body = data.partition(b"\n")
        version, status, headers, etag, reads, *rest = json.loads(head)
        if version != FORMAT:
            raise ValueError(f"page format {version}")
        rest[-1] = tuple(map(Gap._make, rest[-1]))
        return Page(status, tuple(map(tuple, headers)), body, etag, tuple(reads), *rest)


def why_not_stored(rendered: Rendered, recorder: Recorder) -> str | None:
    if rendered.body is None:
        return "is a stream"
    if rendered.status not in (200, 404):
        return f"has status {rendered.status}"
    if len(rendered.body) > MAX_BODY:
        return "is too large"
    for name, value in rendered.headers:
        name = name.lower()
        if name == "set-cookie":
            return Reason("sets a cookie", f"the cookie {value.partition('=')[0]}")
        if name == "cache-control" and _UNSHARED.search(value):
            return "forbids it in Cache-Control"
        if name.startswith("content-security-policy") and {*_NONCES(value)} - recorder.gaps.tokens.keys():
            return "makes a CSP nonce of its own"
        if name == "vary":
            for varied in filter(None, map(str.strip, value.split(","))):
                if varied == "*":
                    return "varies on everything"
                recorder.count(f"env:{environ_name(varied)}")
    if allowed_life(rendered.headers) <= 0:
        return "has no lifetime in Cache-Control or Expires"
    try:
        json.dumps(rendered.attributes)
    except TypeError, ValueError:
        return f"has response attributes that cannot be kept: {' '.join(rendered.attributes)}"
    return recorder.refusal


def allowed_life(headers: Headers) -> float:
    """The seconds for which the view lets a shared cache keep it. What cannot be read counts as none (RFC 9111)."""
    control = ",".join(value for name, value in headers if name.lower() == "cache-control")
    ages = [(name.lower(), int(seconds or 0)) for name, seconds in _MAX_AGE.findall(control)]
    for directive in ("s-maxage", "max-age"):
        if given := [seconds for name, seconds in ages if name == directive]:
            return min(given)
    dates = [parsedate_tz(value) for name, value in headers if name.lower() == "expires"]
    return min((mktime_tz(date) - time.time() if date and date[0] < 10_000 else 0 for date in dates), default=math.inf)


def to_page(rendered: Rendered, recorder: Recorder, policy: Policy) -> Page:
    """Raises NotCut."""
    assert rendered.body is not None
    headers = [(name, value) for name, value in rendered.headers if name.lower() not in _NOT_KEPT]
    by_cookie = policy.vary.cookies or any(name.startswith(("user", "session")) for name in recorder.values)
    headers = _merged(headers, "Vary", [*policy.vary.headers, *(["Cookie"] if by_cookie else []), *recorder.vary])
    attributes = json.dumps(rendered.attributes) if rendered.attributes else ""
    rest = " ".join([attributes, *(value for name, value in headers if name.lower() not in _NAME_NOBODY)])
    body, headers, gaps = recorder.gaps.cut(recorder.gaps.with_markers(rendered.body, charset(headers), rest), headers)
    if any(token in attributes + rendered.returned for token in recorder.gaps.tokens):
        raise NotCut("hands a CSRF token or a CSP nonce to other code")
    if gaps:
        headers = [
            header
            for header in headers
            if not _NOT_FILLED.fullmatch(header[0]) and header[0].lower() != "content-length"
        ]
    if gaps or policy.scope == "user":
        headers = private(headers)
    if etag := next((value for name, value in headers if name.lower() == "etag"), ""):
        recorder.values.pop("env:HTTP_IF_NONE_MATCH", None)  # a hit answers it as the view would
    elif rendered.status == 200 and not gaps:
        etag = f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'
        headers.append(("ETag", etag))
    names = tuple(sorted(recorder.values))
    agreed = agreement([recorder.values[name] for name in names])
    return Page(
        rendered.status, tuple(headers), body, etag, names, agreed, rendered.raised, attributes, rendered.returned,
        allowed_life(rendered.headers), recorder.queries, gaps,
    )  # fmt: skip


def charset(headers: Headers) -> str:
    named = _CHARSET(next((value for name, value in headers if name.lower() == "content-type"), ""))
    return named[1] if named else "utf-8"


def private(headers: Headers) -> list[tuple[str, str]]:
    return _merged(headers, "Cache-Control", ["private"], without=("public", "s-maxage"))


def as_filled(headers: Headers) -> list[tuple[str, str]]:
    """The changes to the headers of a response that has gaps. An empty value removes one."""
    control = private([header for header in headers if header[0].lower() == "cache-control"])
    return [*control, *((name, "") for name, _ in headers if _NOT_FILLED.fullmatch(name))]


def _merged(headers: Headers, header: str, added: list[str], without: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    if not added:
        return list(headers)
    given = [part.strip() for name, value in headers if name.lower() == header.lower() for part in value.split(",")]
    parts = {part.lower(): part for part in [*given, *added] if part and not part.lower().startswith(without)}
    return [
        *((name, value) for name, value in headers if name.lower() != header.lower()),
        (header, ", ".join(parts.values())),
    ]


def agreement(values: list[str]) -> str:
    """Only a digest is stored, since a value may be an API key."""
    return digest(repr(values)) if values else ""


def kept_query(query: str, vary: Vary) -> str:
    """The query string without the parameters that the policy ignores. Order and spelling stay as they are."""
    return "&".join(pair for pair in query.split("&") if keeps_parameter(parameter_name(pair), vary))


def parameter_name(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0])


def keeps_parameter(name: str, vary: Vary) -> bool:
    wanted = vary.query is None or any(fnmatchcase(name, glob) for glob in vary.query)
    return wanted and not any(fnmatchcase(name, glob) for glob in vary.ignore_query)


def not_modified(page: Page, if_none_match: str) -> Page | None:
    tags = {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}
    if page.status != 200 or not page.etag or not ("*" in tags or page.etag.removeprefix("W/") in tags):
        return None
    # Middleware would fill a missing header, such as a CSP, with the site's default, and the browser would keep that.
    headers = tuple(header for header in page.headers if header[0].lower() not in _OF_THE_BODY)
    return Page(304, headers, b"", attributes=page.attributes)


def cache_status(parameters: str, detail: Any = None) -> str:
    """An RFC 9211 header. A detail can name a request's attribute, so it is cut down to harmless letters."""
    if detail:
        text = re.sub(r"[^A-Za-z0-9 :._-]", "", str(detail))[:100]
        parameters += f'; detail="{text}"'
    return f"cacheguard; {parameters}"


def refusal_page(error: Unavailable) -> Page:
    headers = (("Content-Type", "text/plain; charset=utf-8"), *refusal_headers(error))
    return Page(error.status, headers, f"{refusal_text(error)}\n".encode())


def refusal_text(error: Unavailable) -> str:
    """The reason stays out of it: it names internals."""
    return "Too many requests." if isinstance(error, TooManyMisses) else "Temporarily unavailable."


def refusal_headers(error: Unavailable) -> list[tuple[str, str]]:
    return [("Retry-After", str(max(math.ceil(error.retry_after), 1))), ("Cache-Control", "no-store")]
