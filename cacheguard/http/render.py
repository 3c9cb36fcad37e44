"""The load of a page: by the visitor's own request, or in the background by a clean one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..interruptions import is_interruption
from ..reading.host import Host
from ..reading.job import Job, Source, Unshared
from ..waiting import IO, SYNC
from . import probe as probes
from .page import Page, private, to_page, why_not_stored
from .probe import Probe
from .reads import VISITOR, Reads, environ_name
from .visit import Visit

_OWN_HEADERS = ("etag", "vary", "cache-control")


class CachedView:
    """A view under the policy that applies to it."""

    def __init__(self, name: str, source: Source, origin: str) -> None:
        self.name, self.source, self.policy, self.origin = name, source, source.policy, origin
        vary = source.policy.vary
        self.declared = (*(f"env:{environ_name(h)}" for h in vary.headers), *(f"cookie:{c}" for c in vary.cookies))
        self.trims_query = vary.query is not None or bool(vary.ignore_query)
        self.foreground: set[tuple[str, ...]] = set()  # reads that a clean request has failed to reproduce


class _PageLoad(Job):
    def is_missing(self, value: Page) -> bool:
        return value.status == 404


class PageJob(_PageLoad):
    may_be_unshared = True
    reason: str | None = None  # why this render cannot be stored
    view_error: Exception | None = None

    def __init__(self, host: Host, view: CachedView, visit: Visit, key: str, first_key: str, query: str) -> None:
        super().__init__(key, self.full_url, view.source._replace(missing=()), view.policy.ttl)
        self._host, self.view, self.visit, self.first_key, self._query = host, view, visit, first_key, query
        if view.policy.scope != "user" and visit.method == "GET" and len(query) + len(visit.path) < 1000:
            self.url = self.full_url()

    def full_url(self) -> str:
        visit = self.visit
        return f"{visit.scheme}://{visit.host}{quote(visit.path)}{'?' if self._query else ''}{self._query}"

    async def call(self, io: IO) -> Page:
        policy, visit = self.view.policy, self.visit
        reads = Reads(visit.value, policy.vary.ignore_attributes)
        try:
            self._rendered = rendered = await visit.render(io, reads, self._query)
        except Exception as error:
            if is_interruption(error):
                raise
            self.view_error, self.reason = error, f"raised {type(error).__name__}"
            if visit.is_refusal(error):
                raise Unshared("uncacheable") from error
            # Those who wait for this render get its error, unless this visitor may have caused it.
            if reads.refusal or reads.values.keys() - VISITOR or (reads.values and policy.scope != "anonymous"):
                raise Unshared("uncacheable", failed=True) from error
            raise
        if rendered.status == 304:  # the view's own answer to this visitor's ETag says nothing of the page
            self.reason = "has status 304"
            raise Unshared("release")
        if reads.may_hold_credentials() and visit.has_inner_decorator():
            reads.refuse("has a decorator inside the cache and reads a header or cookie")  # a key can be revoked
        self.reason = why_not_stored(rendered, reads, policy)
        if self.reason:
            raise Unshared("uncacheable", failed=rendered.status >= 500)
        return to_page(rendered, reads, policy)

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

    def not_found(self) -> Page:
        return Page(404, (), b"", raised="404")

    def fallback(self) -> Any:
        fallback = self.view.policy.fallback
        if callable(fallback):
            return self.visit.fall_back(fallback)
        body = fallback.read_bytes() if isinstance(fallback, Path) else fallback
        body = body if isinstance(body, bytes) else str(body).encode()
        return self.visit.respond(Page(200, (("Content-Type", "text/html; charset=utf-8"),), body), "")

    def in_background(self, io: IO) -> tuple[Job, IO] | None:
        assert self.old
        if self.url is None or self.old[1].reads in self.view.foreground:
            return None
        twin = _PageLoad(self.key, self._replay(self.old[1]), self.source, self.ttl)
        twin.tags, twin.url = self.tags, self.url
        return twin, SYNC

    def _replay(self, old: Page) -> Callable[[], Page]:
        """A load of the same page from a clean request. Only what the policy declares, and Accept, is carried over."""
        visit, view, first_key, url = self.visit, self.view, self.first_key, self.full_url()
        wanted = ["HTTP_ACCEPT", *map(environ_name, view.policy.vary.headers)]
        headers = {name: visit.environ[name] for name in wanted if name in visit.environ}
        pairs = [pair.strip() for pair in visit.environ.get("HTTP_COOKIE", "").split(";")]
        if cookies := [pair for pair in pairs if pair.partition("=")[0] in view.policy.vary.cookies]:
            headers["HTTP_COOKIE"] = "; ".join(cookies)
        if language := visit.language():
            headers.setdefault("HTTP_ACCEPT_LANGUAGE", language)
        host, mount = self._host, visit.environ.get("SCRIPT_NAME", "")

        def load() -> Page:
            probe = probes.send(host, url, Probe(capture=True, compare=old.reads), headers, mount)
            if probe.key != first_key or probe.agreed != old.agreed:
                view.foreground.add(old.reads)
                raise Unshared("release")
            if probe.page:
                return probe.page
            if probe.status >= 500:
                raise Unshared("release", failed=True) from probe.error
            raise Unshared("uncacheable")

        return load
