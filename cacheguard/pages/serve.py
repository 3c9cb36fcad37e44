"""Serves a request from the cache, or has its view render it.

A page's first key covers the URL without its query, what the policy declares, and what middleware has read. What its
render read is recorded in the page. A request that disagrees on those reads moves on to a second key, made of its own
values of them, and so on.
"""

import math
from collections.abc import Coroutine, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from cacheguard.config import settings
from cacheguard.config.codecs import signed_like
from cacheguard.config.policies import Declaration, compile_glob
from cacheguard.config.policy import NO_FALLBACK
from cacheguard.errors import TooManyMisses, Unavailable
from cacheguard.pages.admission import admit
from cacheguard.pages.fill import filled
from cacheguard.pages.internal import INTERNAL, InternalRequest
from cacheguard.pages.page import (
    FORMAT,
    Page,
    PageCodec,
    agreement,
    cache_status,
    kept_query,
    not_modified,
    parameter_name,
)
from cacheguard.pages.passage import Passage, passing
from cacheguard.pages.render import CachedView, Render, fallback_page
from cacheguard.pages.visit import NotComparable, Visit
from cacheguard.read.engine import Engine
from cacheguard.read.request import MISS, Request, Result, Unshared
from cacheguard.rows.sharing import QueryCache, SharedQueries
from cacheguard.runtime.counters import request_cost
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.stores.keys import digest
from cacheguard.stores.marks import PURGED

_MAX_DEPTH = 6
_HIT = cache_status("hit")
_UNSTORED = "fwd=uri-miss; stored=?0"
_REFUSED = "is refused by a breaker or a limit"
_serving = ContextVar("cacheguard.serving", default=False)  # a view inside a cached view is part of that page


class Pages:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._local, self._age = engine, engine.local.get, engine.local.age
        self._hot = engine.counters.keys
        self._codec, self.query_cache = signed_like(engine.codec, PageCodec()), QueryCache(engine)
        self.names_live_views = any(rule.policy and rule.policy.sets("live") for rule in engine.policies.views)
        self._views: dict[tuple[str, Declaration | None], CachedView | None] = {}

    def view(self, name: str, declaration: Declaration | None = None) -> CachedView | None:
        """None if this call of the view is not to be cached."""
        return None if _serving.get() else self.routed_view(name, declaration)

    def routed_view(self, name: str, declaration: Declaration | None) -> CachedView | None:
        try:
            return self._views[name, declaration]
        except KeyError:
            policy, origin = self._engine.policies.for_view(name, declaration)
        view = None
        if policy and (self._engine.host.caches or policy.validate):
            # A view's own 404 is a page, not a remembered exception.
            view = CachedView(
                name, self._engine.resolver.source(name, policy)._replace(codec=self._codec, missing=()), origin
            )
        if len(self._views) > 10_000:
            self._views.clear()
        self._views[name, declaration] = view
        return view

    def queries(
        self,
        view: CachedView | None,
        environ: Mapping[str, Any],
        arguments: Mapping[str, Any],
        earlier: SharedQueries | None = None,
    ) -> SharedQueries | None:
        """For a request that has been routed to this view. None if its queries go to the database.

        `earlier` is what it has used so far.
        """
        internal = environ.get(INTERNAL)
        if not view or not view.shares_queries or environ.get("REQUEST_METHOD") not in ("GET", "HEAD"):
            return None
        if not self._engine.host.caches or (internal and not internal.explains):
            return None
        queries = self.query_cache.for_request(view.source, arguments)
        if earlier:
            queries.spared, queries.sent = earlier.spared, earlier.sent
        if internal:
            internal.queries = queries
        return queries

    def unmatched_rules(self) -> list[str]:
        names = self._engine.host.view_names()
        unmatched = [rule.glob for rule in self._engine.policies.views if not any(map(rule.regex.fullmatch, names))]
        return [f"VIEWS matches no view: {settings.unknown('view', glob, names)}" for glob in unmatched]

    def purge(self, urls: Iterable[str] = (), views: Iterable[str] = ()) -> None:
        paths, names = list(map(_path_of, urls)), set[str]()
        for name in views:  # only a glob is worth a walk through all of the site's routes
            names.update(({*name} & {*"*?{"} and self.named(name)) or [name])
        if paths or names:
            self.purge_queries()
        run(self._engine.invalidate_tags(SYNC, paths, "path"))
        run(self._engine.invalidate_tags(SYNC, names, "view"))

    def purge_queries(self) -> None:
        """Before any page, or that would be made of the same old rows again."""
        run(self._engine.writer.invalidate(SYNC, [self._engine.followed.space + PURGED]))

    def named(self, glob: str) -> list[str]:
        """The views that have this name, or that match it."""
        known = {*self._engine.host.view_names(), *(name for name, _ in list(self._views))}
        return [glob] if glob in known else list(filter(compile_glob(glob).fullmatch, known))

    def serve(self, io: IO, view: CachedView, visit: Visit) -> Coroutine[Any, Any, Any]:
        passage = passing.get()
        return self._serve_passing(io, view, visit, passage) if passage else self._serve(io, view, visit, None)

    async def _serve_passing(self, io: IO, view: CachedView, visit: Visit, passage: Passage) -> Any:
        with passage.in_cache():
            return await self._serve(io, view, visit, passage)

    async def _serve(self, io: IO, view: CachedView, visit: Visit, passage: Passage | None) -> Any:
        visit.policy = policy = view.policy
        internal: InternalRequest | None = visit.environ.get(INTERNAL)
        if internal:
            internal.source, internal.origin = view.source, view.origin
        early = visit.early.that_count(policy.vary, visit.query) if visit.early and visit.early.values else None
        if policy.vary.trims_query:
            visit.query = kept_query(visit.query, policy.vary)
        reason, asker = await visit.blocking(io, admit, view, visit) if io.is_async else admit(view, visit)
        if early and not reason and not internal:
            reason = view.variants.why_not_kept(digest(repr(early)), tuple(early), list(early.values()))
        if reason:
            return await self._around(io, view, visit, reason)
        variant = digest(f"{FORMAT} {self._engine.release!r} {asker} {early or ''}")
        key = first_key = self._engine.make_key(f"page:{view.name}:{visit.path[:100]}:{variant}")
        signpost = view.variants.signposts.get(key) if not internal or not internal.capture else None
        known: tuple[str, ...] = ()  # the reads that `values` and `agreed` are of
        followed: tuple[str, ...] = ()  # those that have led to `key`
        page: Any = None

        for depth in range(_MAX_DEPTH):
            if signpost and not depth:
                reads, seen = signpost
            else:
                status, page = _HIT, MISS if internal else self._local(key, policy.audience)
                if is_local := page is not MISS:
                    age = self._age(key)
                else:
                    render = Render(self._engine.host, self._engine.codec, view, visit, first_key, followed)
                    with _serving.set(True):
                        found = await (self._capture if internal and internal.capture else self._read)(
                            io, key, render, internal
                        )
                    if type(found) is not Result:
                        return found
                    page, status, age = found.value, _status(found), found.age
                reads, seen = page.reads, page.agreed
                if signpost and reads != signpost[0] and not {*reads} >= {*signpost[0]}:
                    view.variants.signposts.pop(first_key, None)
            if reads:
                if reads != known:
                    try:
                        values = await _values(io, visit, reads) if io.is_async else visit.values(reads)
                    except NotComparable as error:
                        view.source.counts.passed_over += page is not None
                        return await self._around(io, view, visit, view.variants.blame("reads {}", error.args))
                    known, agreed = reads, agreement(values)
                if agreed != seen:
                    view.source.counts.passed_over += page is not None
                    if page and key == first_key:
                        view.variants.put_signpost(key, reads, seen)
                    if not internal and (reason := view.variants.why_not_kept(agreed, reads, values)):
                        return await self._around(io, view, visit, reason)
                    key, followed = _variant_key(first_key, key, reads, agreed), (*followed, *reads)
                    continue
            if page is None:  # it agrees with the signpost
                continue
            if key not in self._hot.urls:
                self._note_url(key, visit, page)
            if passage and is_local:
                await visit.blocking(io, passage.note_hit, view.name, key, page, visit)
            queries = page.queries
            if page.gaps:
                has_blocks = any(gap.values is not None for gap in page.gaps)
                if not (page := await visit.blocking(io, filled, page, visit, self._engine.codec, surely=has_blocks)):
                    return await self._around(io, view, visit, "has a gap that this request cannot fill")
            elif "HTTP_IF_NONE_MATCH" in visit.environ and visit.may_answer_304:
                page = not_modified(page, visit.environ["HTTP_IF_NONE_MATCH"]) or page
            if cost := request_cost.get():
                cost.page, cost.spared = "hit", cost.spared + queries
            return visit.respond(page, status, "" if age is None else str(int(age)))
        return await self._around(io, view, visit, "varies too much")

    async def _read(self, io: IO, key: str, render: Render, internal: InternalRequest | None) -> Any:
        """A Result with a stored page, or else the finished response."""
        visit, engine, request = render.visit, self._engine, self._request(key, render)
        try:
            if internal:
                internal.result = result = await self._warm(io, key, render, request, internal)
            else:
                result = await engine.read(io, request)
        except Unshared:
            if internal:
                internal.reason, internal.error = render.reason, render.view_error
            _note("unshared", render.reason)
            return render.own_response(cache_status(_UNSTORED, render.reason))
        except Exception as error:
            if internal:
                internal.error = error
            is_refused = isinstance(error, Unavailable) and not error.__cause__
            _note("unshared", _REFUSED if is_refused else f"raised {type(error.__cause__ or error).__name__}")
            if not isinstance(error, Unavailable):
                raise
            return visit.refuse(error, cache_status(_UNSTORED, "refused"))
        if result.outcome == "fallback":
            _note("unshared", "gets its fallback")
            return _as_fallback(visit, result.value)
        if result.outcome != "miss":
            return result
        _note("stored", render.variant()) if result.stored else _note("unshared", _why_not_taken(result))
        self._note_url(key, visit, result.value)
        if visit.may_answer_304 and (short := not_modified(result.value, visit.environ.get("HTTP_IF_NONE_MATCH", ""))):
            return visit.respond(short, _status(result))
        return render.own_response(_status(result), result.value)

    async def _warm(self, io: IO, key: str, render: Render, request: Request, internal: InternalRequest) -> Result:
        """A page is refreshed once, and only by a request that it fits. Any other would put its own in that place."""
        if internal.lead is not None and (key in internal.warmed or await self._key_in_use(io, key, render) != key):
            return await self._engine.read(io, request._replace(purpose="warm"))
        internal.warmed.add(key)
        return await self._engine.warm(io, request, internal.lead)

    async def _capture(self, io: IO, key: str, render: Render, internal: InternalRequest | None) -> Any:
        assert internal
        internal.key, internal.agreed = key, agreement(await _values(io, render.visit, internal.compare))
        if internal.explains:
            internal.key = await self._key_in_use(io, key, render)
        try:
            internal.page = await render.call(io)
        except Unshared:
            internal.reason, internal.error = render.reason, render.view_error
        except Exception as error:
            internal.error = error
            raise
        return render.own_response(cache_status("fwd=request"))

    async def _key_in_use(self, io: IO, first_key: str, render: Render) -> str:
        key = first_key
        for _ in range(_MAX_DEPTH):
            page = (await self._engine.read(io, self._request(key, render)._replace(purpose="peek", checks=()))).value
            if (
                type(page) is not Page
                or (agreed := agreement(await _values(io, render.visit, page.reads))) == page.agreed
            ):
                break
            key = _variant_key(first_key, key, page.reads, agreed)
        return key

    def _request(self, key: str, render: Render) -> Request:
        visit, resolver = render.visit, self._engine.resolver
        tags = (resolver.tag_key(render.view.name, "view"), resolver.tag_key(visit.path, "path"))
        return resolver.page_request(key, render.view.source, render, visit.arguments, tags, render.url)

    def _note_url(self, key: str, visit: Visit, page: Page) -> None:
        """For the list of hot pages. It has only the parameters that tell this page from others."""
        if visit.policy.scope != "user" and len(visit.query) + len(visit.path) < 1000:
            reads = {*page.reads, *(visit.early.values if visit.early else ())}
            if visit.policy.vary.query is None and not reads & {"query", "query?"}:
                pairs = (pair for pair in visit.query.split("&") if f"query:{parameter_name(pair)}" in reads)
                return self._hot.note_url(key, visit.url("&".join(pairs)))
            self._hot.note_url(key, visit.url(visit.query))

    async def _around(self, io: IO, view: CachedView, visit: Visit, reason: str) -> Any:
        view.source.counts.bypassed += 1
        if reason != "method":
            _note("unshared", reason)
        if internal := visit.environ.get(INTERNAL):
            internal.reason = reason
        status, outer = (
            cache_status("fwd=method") if reason == "method" else cache_status("fwd=bypass", reason),
            _serving.set(True),
        )
        try:
            return visit.label(await visit.call_view(io), [("Cache-Status", status)])
        except Unavailable as error:  # the policy's limits have refused one of its queries
            if not view.shares_queries or reason == "method":
                raise
            if view.policy.fallback is NO_FALLBACK or isinstance(error, TooManyMisses):
                return visit.refuse(error, cache_status(_UNSTORED, "refused"))
            return _as_fallback(visit, await io.result(fallback_page(visit, view.policy.fallback)))
        finally:
            _serving.reset(outer)


def _note(page: Literal["stored", "unshared"], reason: str | None) -> None:
    if cost := request_cost.get():
        cost.page, cost.reason = page, reason or ""


def _why_not_taken(result: Result) -> str:
    return "is a filter denial under check" if result.verifies_denial else "was invalidated or not taken by the store"


def _variant_key(first_key: str, key: str, reads: tuple[str, ...], agreed: str) -> str:
    return f"{first_key}:{digest(repr((key, reads, agreed)))}"


def _as_fallback(visit: Visit, response: Any) -> Any:
    return visit.label(response, [("Cache-Control", "no-store"), ("Cache-Status", cache_status(_UNSTORED, "fallback"))])


def _path_of(url: str) -> str:
    parts = urlsplit(url.strip())
    if not parts.path.startswith("/") and not parts.netloc:
        raise ValueError(f"{url!r} is neither a URL nor a path that starts with a slash.")
    return unquote(parts.path) or "/"


async def _values(io: IO, visit: Visit, reads: tuple[str, ...]) -> list[str]:
    has_attributes = any(name.startswith("request:") for name in reads)  # a lazy one may run a query
    return await visit.blocking(io, visit.values, reads, surely=has_attributes)


def _status(result: Result) -> str:
    if result.outcome == "stale":
        return cache_status(f"hit; ttl={math.floor(result.fresh_for)}", "stale")
    if result.outcome != "miss":
        return {"collapsed": cache_status("fwd=uri-miss; collapsed"), "denied": cache_status("hit", "denied")}.get(
            result.outcome, _HIT
        )
    forwarded = f"fwd={'stale' if result.replaced else 'uri-miss'}"
    if result.stored:
        return cache_status(f"{forwarded}; stored")
    return cache_status(f"{forwarded}; stored=?0", _why_not_taken(result))
