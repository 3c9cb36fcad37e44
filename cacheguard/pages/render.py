"""The load of a page: by the visitor's own request, or in the background by a clean one."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from cacheguard.config.codecs import Codec
from cacheguard.pages.gaps import NotCut
from cacheguard.pages.hooks import needed_by
from cacheguard.pages.internal import InternalRequest, send_internal
from cacheguard.pages.listener import environ_name, names_a_user
from cacheguard.pages.page import Page, Rendered, as_filled, private, to_page, why_not_stored
from cacheguard.pages.reasons import Reason
from cacheguard.pages.recorder import Recorder, rendering
from cacheguard.pages.variants import Variants
from cacheguard.pages.visit import Visit
from cacheguard.read.leases import running_loads
from cacheguard.read.request import Load, Request, Source, Unshared
from cacheguard.runtime.code import name_of
from cacheguard.runtime.host import Host
from cacheguard.runtime.interruptions import is_interruption
from cacheguard.runtime.io import IO, SYNC

_OWN_HEADERS = ("etag", "vary", "cache-control")
_OF_A_MEMBER = frozenset({"user", "permissions", "auth", "session"})


class CachedView:
    """A view under the policy that applies to it."""

    def __init__(self, name: str, source: Source, origin: str) -> None:
        self.name, self.source, self.policy, self.origin = name, source, source.policy, origin
        vary = source.policy.vary
        self.declared = (
            *(f"env:{environ_name(header)}" for header in vary.headers),
            *(f"cookie:{cookie}" for cookie in vary.cookies),
            *(() if vary.query is None else ["query"]),
        )
        # Only where the policy asks for it: the scope "user" alone makes a page live, but shares nothing.
        self.shares_queries = source.live and source.policy.sets("live") and not source.policy.strong
        self.foreground: set[tuple[str, ...]] = set()  # reads that a clean request has failed to reproduce
        self.variants = Variants()


class _Replay(Load):
    for_page = True

    def is_missing(self, value: Page) -> bool:
        return value.status == 404

    def longest_life(self, value: Page) -> float:
        return value.life


class Render(_Replay):
    may_be_unshared = True
    reason: str | None = None  # why this render cannot be stored
    view_error: Exception | None = None

    def __init__(
        self, host: Host, codec: Codec, view: CachedView, visit: Visit, first_key: str, agreed: Container[str]
    ) -> None:
        """All who wait for this render agree with it on the reads in `agreed`."""
        self._host, self._codec, self.view, self.visit = host, codec, view, visit
        self._first_key, self._agreed, query = first_key, agreed, visit.query
        replayable = view.policy.scope != "user" and visit.method == "GET" and len(query) + len(visit.path) < 1000
        self.url = visit.url(query) if replayable else None

    async def call(self, io: IO, request: Request | None = None) -> Page:
        try:
            self._rendered = rendered = await self._render(io)
        except Exception as error:
            if is_interruption(error):
                raise
            self.view_error, self.reason = error, f"raised {type(error).__name__}"
            if self.visit.is_refusal(error):
                raise Unshared("release" if getattr(error, "code", 0) == 304 else "uncacheable") from error
            if self._may_be_its_own_error():
                raise Unshared("uncacheable", failed=True) from error
            raise  # those who wait for this render get its error
        if rendered.status == 304:  # the view's own answer to this visitor's ETag says nothing of the page
            self.reason = "has status 304"
            raise Unshared("release")
        await self._judge(io, rendered)
        try:
            if not (reason := why_not_stored(rendered, self._recorder)):
                return to_page(rendered, self._recorder, self.view.policy)
        except NotCut as error:
            reason = str(error)
        self.reason = reason
        raise Unshared("uncacheable", failed=rendered.status >= 500)

    async def _render(self, io: IO) -> Rendered:
        visit, ignored = self.visit, self.view.policy.vary.ignore_attributes
        self._recorder = recorder = Recorder(
            self._following_sessions(), ignored, self._codec, self.view.variants.places
        )
        gaps, nonces = recorder.gaps, await visit.blocking(io, visit.nonces)
        outer = rendering.set(recorder)
        try:
            rendered = await visit.render(io, recorder)
        finally:
            rendering.reset(outer)
            for output in gaps.outputs:  # or the view's variables would last until a garbage collection
                output.stack.clear()
        await visit.blocking(io, recorder.hear_the_unread)
        for name, nonce in nonces.items():
            if made := visit.made_nonce(nonce):
                gaps.tokens.setdefault(made, name)
                gaps.optional.update(() if name in recorder.values else [made])
        return rendered

    def _following_sessions(self) -> Callable[[str], str]:
        """A session often names a basket. A page that has read one must not outlast its rows, so it becomes live."""
        leases = [lease for lease in running_loads()[-1:] if lease.for_page and self._host.follows_rows]

        def value(name: str) -> str:
            if (text := self.visit.value(name)) not in ("", "True", "False") and name.partition(":")[0] == "session":
                for lease in leases:
                    lease.live = True
            return text

        return value

    def _may_be_its_own_error(self) -> bool:
        recorder = self._recorder
        alike = ("user", "messages") if self.view.policy.scope == "anonymous" else ()
        differ = (name not in alike and name not in self._agreed for name in {*recorder.values, *recorder.for_locale})
        return bool(recorder.refusal or recorder.gaps.blocks or not self.visit.is_routed or any(differ))

    async def _judge(self, io: IO, rendered: Rendered) -> None:
        """Add what it depends on but was not seen to read, and refuse it where a hit would answer differently."""
        visit, recorder = self.visit, self._recorder
        if not visit.is_routed:  # its caller may have read any parameter
            recorder.count("query")
        for name, text in visit.early.for_logs.items() if visit.early else ():
            if len(text) > 6 and text.partition(",")[0].encode(errors="replace") in (rendered.body or b""):
                recorder.count(name)
        if visit.inside and recorder.may_hold_credentials():  # a key can be revoked
            recorder.refuse("has a decorator inside the cache and reads a header or cookie", visit.inside.names)
        needed = needed_by(visit.hooks(after=True)) if recorder.left else ()
        for name in sorted(recorder.left):
            owner, _, attribute = name.partition(":")
            if owner != "env" and visit.holds_token(owner, attribute, recorder.gaps.tokens):
                continue
            if attribute in needed or "nonce" in attribute.lower() or "csrf" in attribute.lower():
                readers = [name_of(hook) for hook in visit.hooks(after=True) if attribute in needed_by([hook])]
                who = "; read by ".join(filter(None, [recorder.places[f"{name}="], ", ".join(readers)]))
                recorder.refuse(f"leaves {name} for code that runs after it", who)
        if self.view.policy.scope == "public":
            personal = [name for name in recorder.values if name in _OF_A_MEMBER or _is_users_key(name)]
            is_member = bool(personal) and await visit.blocking(io, visit.is_member)
            if is_member:
                recorder.refuse(f"reads the {personal[0].partition(':')[0]}", recorder.places[personal[0]])

    def variant(self) -> str | None:
        """What keeps the page that it has stored from some of the other visitors."""
        visit = self.visit
        if visit.own_page_for:
            return Reason("has a page for each member", visit.own_page_for)
        values = {
            **(visit.early.that_count(visit.policy.vary, visit.query) if visit.early else {}),
            **self._recorder.values,
        }
        names = [name for name, value in values.items() if value and (":" in name or name in ("cookie", "session"))]
        names = [name for name in names if not name.startswith("query:")]  # a page for each URL is no surprise
        return self.view.variants.blame("has a page for each {}", sorted(names)) if names else None

    def own_response(self, status: str, page: Page | None = None) -> Any:
        if self.view_error:
            raise self.view_error
        rendered = self._rendered
        if rendered.raised:
            return self.visit.respond(Page(404, (), rendered.body or b"", raised=rendered.raised), status)
        label = [header for header in page.headers if header[0].lower() in _OWN_HEADERS] if page else []
        if self._recorder.gaps.blocks or (page and page.gaps):
            label += as_filled(rendered.headers)
        elif not page and self.view.policy.scope == "user":
            label = private([each for each in rendered.headers if each[0].lower() == "cache-control"])
        return self.visit.label(self.visit.response, [*label, ("Cache-Status", status)])

    def not_found(self, source: Source) -> Page:
        return Page(404, (), b"", raised="404")

    def fallback(self, source: Source) -> object:
        return fallback_page(self.visit, source.policy.fallback)

    def detached(self, io: IO, old: Page) -> tuple[Load, IO] | None:
        """The same page from a clean request. Only what the policy declares, and Accept, is carried over."""
        visit, view, first_key, url = self.visit, self.view, self._first_key, self.url
        # At the first key any visitor's page will do, since whoever differs from it goes on to a variant.
        must_agree = bool(self._agreed)
        kind = (*old.reads, first_key) if visit.early and visit.early.values else old.reads
        if url is None or kind in view.foreground:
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
            if internal.key != first_key or (must_agree and internal.agreed != old.agreed):
                if len(view.foreground) >= 10_000:
                    view.foreground.clear()
                view.foreground.add(kind)
                raise Unshared("release")
            if internal.page:
                return internal.page
            if internal.status >= 500:
                raise Unshared("release", failed=True) from internal.error
            raise Unshared("uncacheable")

        return _Replay(load), SYNC


def _is_users_key(name: str) -> bool:
    return name.startswith("session:") and bool(names_a_user(name.removeprefix("session:")))


def fallback_page(visit: Visit, fallback: Any) -> object:
    if callable(fallback):
        return visit.fall_back(fallback)
    body = fallback.read_bytes() if isinstance(fallback, Path) else fallback
    body = body if isinstance(body, bytes) else str(body).encode()
    return visit.respond(Page(200, (("Content-Type", "text/html; charset=utf-8"),), body), "")
