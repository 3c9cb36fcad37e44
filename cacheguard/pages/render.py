"""The load of a page: by the visitor's own request, or in the background by a clean one."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from cacheguard.pages.internal import InternalRequest, send_internal
from cacheguard.pages.page import Page, allowed_life, private, to_page, why_not_stored
from cacheguard.pages.recorder import VISITOR, Recorder, environ_name
from cacheguard.pages.visit import Visit
from cacheguard.read.request import Load, Request, Source, Unshared
from cacheguard.runtime.host import Host
from cacheguard.runtime.interruptions import is_interruption
from cacheguard.runtime.io import IO, SYNC

_OWN_HEADERS = ("etag", "vary", "cache-control")


class CachedView:
    """A view under the policy that applies to it."""

    def __init__(self, name: str, source: Source, origin: str) -> None:
        self.name, self.source, self.policy, self.origin = name, source, source.policy, origin
        vary = source.policy.vary
        self.declared = (*(f"env:{environ_name(h)}" for h in vary.headers), *(f"cookie:{c}" for c in vary.cookies))
        self.trims_query = vary.query is not None or bool(vary.ignore_query)
        # Only where the policy asks for it: the scope "user" alone makes a page live, but shares nothing.
        self.shares_queries = source.live and source.policy.sets("live") and not source.policy.strong
        self.foreground: set[tuple[str, ...]] = set()  # reads that a clean request has failed to reproduce


class _Replay(Load):
    for_page = True

    def is_missing(self, value: Page) -> bool:
        return value.status == 404

    def longest_life(self, value: Page) -> float:
        return allowed_life(value.headers)


class Render(_Replay):
    may_be_unshared = True
    reason: str | None = None  # why this render cannot be stored
    view_error: Exception | None = None

    def __init__(self, host: Host, view: CachedView, visit: Visit, first_key: str, query: str) -> None:
        self._host, self.view, self.visit, self._first_key, self._query = host, view, visit, first_key, query
        replayable = view.policy.scope != "user" and visit.method == "GET" and len(query) + len(visit.path) < 1000
        self.url = (
            f"{visit.scheme}://{visit.host}{quote(visit.path)}{'?' if query else ''}{query}" if replayable else None
        )

    async def call(self, io: IO, request: Request | None = None) -> Page:
        policy, visit = self.view.policy, self.visit
        recorder = Recorder(visit.value, policy.vary.ignore_attributes)
        try:
            self._rendered = rendered = await visit.render(io, recorder, self._query)
        except Exception as error:
            if is_interruption(error):
                raise
            self.view_error, self.reason = error, f"raised {type(error).__name__}"
            if visit.is_refusal(error):
                raise Unshared("uncacheable") from error
            # Those who wait for this render get its error, unless this visitor may have caused it.
            if (
                recorder.refusal
                or recorder.values.keys() - VISITOR
                or (recorder.values and policy.scope != "anonymous")
            ):
                raise Unshared("uncacheable", failed=True) from error
            raise
        if rendered.status == 304:  # the view's own answer to this visitor's ETag says nothing of the page
            self.reason = "has status 304"
            raise Unshared("release")
        if recorder.may_hold_credentials() and visit.has_inner_decorator():
            recorder.refuse("has a decorator inside the cache and reads a header or cookie")  # a key can be revoked
        self.reason = why_not_stored(rendered, recorder, policy)
        if self.reason:
            raise Unshared("uncacheable", failed=rendered.status >= 500)
        return to_page(rendered, recorder, policy)

    def own_response(self, status: str, page: Page | None = None) -> Any:
        if self.view_error:
            raise self.view_error
        headers = page.headers if page else ()
        if self._rendered.raised:
            return self.visit.respond(Page(404, (), self._rendered.body or b"", raised=self._rendered.raised), status)
        if not page and self.view.policy.scope == "user":
            headers = tuple(private([each for each in self._rendered.headers if each[0].lower() == "cache-control"]))
        label = [header for header in headers if header[0].lower() in _OWN_HEADERS]
        return self.visit.label(self.visit.response, [*label, ("Cache-Status", status)])

    def not_found(self, source: Source) -> Page:
        return Page(404, (), b"", raised="404")

    def fallback(self, source: Source) -> object:
        return fallback_page(self.visit, source.policy.fallback)

    def detached(self, io: IO, old: Page) -> tuple[Load, IO] | None:
        """The same page from a clean request. Only what the policy declares, and Accept, is carried over."""
        visit, view, first_key, url = self.visit, self.view, self._first_key, self.url
        if url is None or old.reads in view.foreground:
            return None
        wanted = ["HTTP_ACCEPT", *map(environ_name, view.policy.vary.headers)]
        headers = {name: visit.environ[name] for name in wanted if name in visit.environ}
        pairs = [pair.strip() for pair in visit.environ.get("HTTP_COOKIE", "").split(";")]
        if cookies := [pair for pair in pairs if pair.partition("=")[0] in view.policy.vary.cookies]:
            headers["HTTP_COOKIE"] = "; ".join(cookies)
        if language := visit.language():
            headers.setdefault("HTTP_ACCEPT_LANGUAGE", language)
        host, mount = self._host, visit.environ.get("SCRIPT_NAME", "")

        def load() -> Page:
            internal = send_internal(host, url, InternalRequest(capture=True, compare=old.reads), headers, mount)
            if internal.key != first_key or internal.agreed != old.agreed:
                view.foreground.add(old.reads)
                raise Unshared("release")
            if internal.page:
                return internal.page
            if internal.status >= 500:
                raise Unshared("release", failed=True) from internal.error
            raise Unshared("uncacheable")

        return _Replay(load), SYNC


def fallback_page(visit: Visit, fallback: Any) -> object:
    if callable(fallback):
        return visit.fall_back(fallback)
    body = fallback.read_bytes() if isinstance(fallback, Path) else fallback
    body = body if isinstance(body, bytes) else str(body).encode()
    return visit.respond(Page(200, (("Content-Type", "text/html; charset=utf-8"),), body), "")
