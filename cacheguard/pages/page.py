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
from cacheguard.pages.recorder import VISITOR, Recorder, environ_name
from cacheguard.stores.keys import digest

MAX_BODY = 4 * 2**20
FORMAT = 2  # part of every page's key too, so that releases with different formats do not overwrite each other
Headers = Sequence[tuple[str, str]]

_UNSHARED = re.compile(r"(?:^|,)\s*(?:private|no-store|no-cache)", re.I)
_MAX_AGE = re.compile(r'(?:^|,)\s*(s-maxage|max-age)\s*=\s*"?(\d{0,12})', re.I)
_OF_THE_BODY = frozenset({"content-type", "content-length", "content-encoding", "content-language"})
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
        return Page(status, tuple(map(tuple, headers)), body, etag, tuple(reads), *rest)


def why_not_stored(rendered: Rendered, recorder: Recorder, policy: Policy) -> str | None:
    if rendered.body is None:
        return "is a stream"
    if rendered.status not in (200, 404):
        return f"has status {rendered.status}"
    if len(rendered.body) > MAX_BODY:
        return "is too large"
    for name, value in rendered.headers:
        name = name.lower()
        if name == "set-cookie":
            return "sets a cookie"
        if name == "cache-control" and _UNSHARED.search(value):
            return "forbids it in Cache-Control"
        if name == "content-security-policy" and "'nonce-" in value:
            return "uses a CSP nonce"
        if name == "vary":
            for varied in filter(None, map(str.strip, value.split(","))):
                if varied == "*":
                    return "varies on everything"
                recorder.note(f"env:{environ_name(varied)}")
    if allowed_life(rendered.headers) <= 0:
        return "has no lifetime in Cache-Control or Expires"
    if policy.scope == "public" and (personal := sorted(VISITOR & recorder.values.keys())):
        return f"reads the {personal[0]}"
    try:
        json.dumps(rendered.attributes)
    except (TypeError, ValueError):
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
    assert rendered.body is not None
    headers = [(name, value) for name, value in rendered.headers if name.lower() not in _NOT_KEPT]
    headers = _merged(
        headers, "Vary", [*policy.vary.headers, *(["Cookie"] if policy.vary.cookies else []), *recorder.vary]
    )
    if policy.scope == "user":
        headers = private(headers)
    etag = next((value for name, value in headers if name.lower() == "etag"), "")
    if not etag and rendered.status == 200:
        etag = f'"{hashlib.blake2b(rendered.body, digest_size=12).hexdigest()}"'
        headers.append(("ETag", etag))
    names = tuple(sorted(recorder.values))
    agreed = agreement([recorder.values[name] for name in names])
    return Page(
        rendered.status,
        tuple(headers),
        rendered.body,
        etag,
        names,
        agreed,
        rendered.raised,
        json.dumps(rendered.attributes) if rendered.attributes else "",
        rendered.returned,
    )


def private(headers: Headers) -> list[tuple[str, str]]:
    return _merged(headers, "Cache-Control", ["private"], without=("public", "s-maxage"))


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

    def keeps(pair: str) -> bool:
        name = unquote_plus(pair.partition("=")[0])
        wanted = vary.query is None or any(fnmatchcase(name, glob) for glob in vary.query)
        return wanted and not any(fnmatchcase(name, glob) for glob in vary.ignore_query)

    return "&".join(filter(keeps, query.split("&")))


def not_modified(page: Page, if_none_match: str) -> Page | None:
    tags = {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}
    if page.status != 200 or not ("*" in tags or page.etag.removeprefix("W/") in tags):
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
