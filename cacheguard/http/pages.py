"""Serves a request from the cache, or has its view render it.

A page's key covers the URL and what the policy declares. What its render read beyond that is recorded in the page.
A request that disagrees on those reads moves on to a second key, made of its own values of them, and so on.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from .. import settings
from ..codecs import Codec, Signed
from ..errors import TooManyMisses, Unavailable
from ..keys import digest
from ..local import MISS
from ..lookups import Lookups
from ..policies import Policies, PolicySpec
from ..policy import Policy
from ..reading.job import Job, Unshared
from ..waiting import IO
from .page import FORMAT, Page, PageCodec, agreement, cache_status, kept_query, not_modified
from .probe import PROBE, Probe
from .render import CachedView, PageJob
from .visit import Visit

_MAX_DEPTH = 4
_HIT = cache_status("hit")
_CODE_KNOWS = ("scope", "vary", "validate", "filters")


class Pages:
    def __init__(
        self, lookups: Lookups, policies: Policies, make_key: Callable[[str], str], signed: Signed | None
    ) -> None:
        self._lookups, self._reader, self._policies, self._make_key = lookups, lookups.reader, policies, make_key
        self._codec: Codec = signed.around(PageCodec()) if signed else PageCodec()
        self._views: dict[tuple[str, Policy | None], CachedView | None] = {}

    def view(
        self, name: str, spec: PolicySpec = None, fields: Mapping[str, Any] | None = None, tags: tuple[str, ...] = ()
    ) -> CachedView | None:
        """The view's policy: the one in VIEWS, else its decorator's. `fields` is None without a decorator."""
        declared = None if fields is None else self._policies.resolve(spec, fields)
        try:
            return self._views[name, declared]
        except KeyError:
            rule = self._policies.for_view(name)
        policy = rule.policy if rule else declared
        if policy and declared and rule:
            # An operator who tunes times must not make a page more widely shared than its code says, by accident.
            kept = {field: value for field, value in declared.given.items() if field in _CODE_KNOWS}
            policy = policy.replace(**{**kept, **{f: v for f, v in policy.given.items() if f != "tags"}})
            policy = policy.replace(tags=sorted({*declared.tags, *(rule.policy.tags if rule.policy else ())}))
        if policy and tags:
            policy = policy.replace(tags=(*policy.tags, *tags))
        origin = f"VIEWS[{rule.glob!r}]" if rule else "the decorator"
        view = CachedView(name, self._reader.source(name, policy, self._codec), origin) if policy else None
        if len(self._views) > 10_000:
            self._views.clear()
        self._views[name, declared] = view
        return view

    def url_tag(self, url: str) -> str:
        path = urlsplit(url.strip()).path
        if not path.startswith("/") and not urlsplit(url.strip()).netloc:
            raise ValueError(f"{url!r} is neither a URL nor a path that starts with a slash.")
        return self._reader.tag_key(unquote(path) or "/", "path")

    def view_tag(self, name: str) -> str:
        return self._reader.tag_key(name, "view")

    async def serve(self, io: IO, view: CachedView, visit: Visit) -> Any:
        policy, environ = view.policy, visit.environ
        probe: Probe | None = environ.get(PROBE)
        if probe:
            probe.source, probe.origin = view.source, view.origin
        user = await visit.user(io) if policy.scope == "user" and visit.method in ("GET", "HEAD") else None
        if reason := _why_around(policy, visit, user) or await visit.obstacle(io, policy.scope):
            return await self._around(io, view, visit, reason)
        query = kept_query(visit.query, policy.vary) if view.trims_query else visit.query
        try:
            declared = [visit.value(name) for name in view.declared]
            identity = (visit.method, visit.scheme, visit.host, visit.path, query, visit.context(), policy.scope, user)
        except TypeError:
            return await self._around(io, view, visit, "takes an argument that cannot be part of a key")
        variant = digest(repr((FORMAT, identity, declared)))
        key = first_key = self._make_key(f"page:{view.name}:{visit.path[:100]}:{variant}")
        if probe and probe.capture:
            return await self._capture(io, PageJob(self._reader.host, view, visit, key, first_key, query), probe)

        for _ in range(_MAX_DEPTH):
            status, trusted = _HIT, policy.local and not probe and not (policy.tags and self._reader.host.uncommitted())
            page = self._reader.local.get(key) if trusted else MISS
            if page is MISS:
                job = PageJob(self._reader.host, view, visit, key, first_key, query)
                page = await self._read(io, job, probe)
                if type(page) is not Page:
                    return page
                status = _status(job)
            if page.reads:
                try:
                    agreed = agreement(await visit.values(io, page.reads))
                except TypeError:
                    break
                if agreed != page.agreed:
                    key = f"{first_key}:{digest(repr((key, page.reads, agreed)))}"
                    continue
            if "HTTP_IF_NONE_MATCH" in environ and visit.may_answer_304:
                page = not_modified(page, environ["HTTP_IF_NONE_MATCH"]) or page
            return visit.respond(page, status)
        return await self._around(io, view, visit, "varies too much")

    async def _read(self, io: IO, job: PageJob, probe: Probe | None) -> Any:
        """A stored Page, or else the finished response."""
        visit = job.visit
        job.tags = (self.view_tag(job.view.name), self._reader.tag_key(visit.path, "path"))
        try:
            if probe:
                probe.job = job
                page = await self._lookups.warm(io, job, visit.arguments, probe.lead)
            else:
                page = await self._lookups.read(io, job, visit.arguments)
        except Unshared:
            if probe:
                probe.reason, probe.error = job.reason, job.view_error
            return job.own_response(cache_status("fwd=uri-miss; stored=?0", job.reason))
        except Exception as error:
            if probe:
                probe.error = error
            if not isinstance(error, Unavailable):
                raise
            return visit.respond(refusal_page(error), cache_status("fwd=uri-miss; stored=?0", "refused"))
        if job.outcome == "fallback":
            label = [
                ("Cache-Control", "no-store"),
                ("Cache-Status", cache_status("fwd=uri-miss; stored=?0", "fallback")),
            ]
            return visit.label(page, label)
        if job.outcome != "miss":
            return page
        status = _status(job)
        if visit.may_answer_304 and (short := not_modified(page, visit.environ.get("HTTP_IF_NONE_MATCH", ""))):
            return visit.respond(short, status)
        return job.own_response(status, page)

    async def _capture(self, io: IO, job: PageJob, probe: Probe) -> Any:
        probe.key, probe.agreed = job.key, agreement(await job.visit.values(io, probe.compare))
        try:
            probe.page = await job.call(io)
        except Unshared:
            probe.reason, probe.error = job.reason, job.view_error
        except Exception as error:
            probe.error = error
            raise
        return job.own_response(cache_status("fwd=request"))

    async def _around(self, io: IO, view: CachedView, visit: Visit, reason: str) -> Any:
        view.source.counts.bypassed += 1
        if probe := visit.environ.get(PROBE):
            probe.reason = reason
        status = cache_status("fwd=method") if reason == "method" else cache_status("fwd=bypass", reason)
        return visit.label(await visit.call_view(io), [("Cache-Status", status)])


def _why_around(policy: Policy, visit: Visit, user: str | None) -> str | None:
    environ = visit.environ
    if visit.method != "GET" and visit.method != "HEAD":
        return "method"
    if "HTTP_RANGE" in environ:
        return "has a Range"
    if environ.get("CONTENT_LENGTH", "") not in ("", "0") or "HTTP_TRANSFER_ENCODING" in environ:
        return "has a body"
    if user is None and ("HTTP_AUTHORIZATION" in environ or environ.get("REMOTE_USER")):
        return "has credentials"
    if policy.scope == "user" and visit.has_inner_decorator():
        return "has a decorator inside the cache"
    if policy.scope == "anonymous" and visit.is_identified():
        return "has a session or a user"
    return None


def _status(job: Job) -> str:
    if job.outcome == "stale":
        return cache_status(f"hit; ttl={math.floor(job.fresh_for)}", "stale")
    if job.outcome == "collapsed":
        return cache_status("fwd=uri-miss; collapsed")
    if job.outcome == "denied":
        return cache_status("hit", "denied")
    if job.outcome == "miss":
        forwarded = f"fwd={'stale' if job.old else 'uri-miss'}"
        if job.stored:
            return cache_status(f"{forwarded}; stored")
        reason = (
            "was invalidated or not taken by the store" if job.remember_missing else "is a filter denial under check"
        )
        return cache_status(f"{forwarded}; stored=?0", reason)
    return _HIT


def refusal_page(error: Unavailable) -> Page:
    """The reason stays out of it: it names internals."""
    body = b"Too many requests.\n" if isinstance(error, TooManyMisses) else b"Temporarily unavailable.\n"
    retry = str(max(math.ceil(error.retry_after), 1))
    headers = (("Content-Type", "text/plain; charset=utf-8"), ("Retry-After", retry), ("Cache-Control", "no-store"))
    return Page(error.status, headers, body)


def check_views(policies: Policies, names: set[str]) -> list[str]:
    """A message for each line of VIEWS that matches none of the site's views."""
    unmatched = [rule.glob for rule in policies.views if not any(map(rule.regex.fullmatch, names))]
    return [f"VIEWS matches no view: {settings.unknown('view', glob, names)}" for glob in unmatched]
