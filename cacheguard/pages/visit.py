"""What an adapter tells the core of one request."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote

from cacheguard.config.arguments import function_identity
from cacheguard.config.policy import Policy
from cacheguard.errors import Unavailable
from cacheguard.pages.decorators import Inside
from cacheguard.pages.describe import attribute_text, item_text
from cacheguard.pages.early import EarlyReads
from cacheguard.pages.gaps import OTHER_LOCALE, Block, is_token
from cacheguard.pages.listener import names_a_user
from cacheguard.pages.mappings import ALL, ANY, own_dict
from cacheguard.pages.page import Headers, Page, Rendered, keeps_parameter, refusal_page
from cacheguard.pages.recorder import BlockRecorder, Recorder, rendering
from cacheguard.pages.watch import attributes
from cacheguard.read.leases import holding
from cacheguard.runtime.io import IO

NONCE = "a nonce"  # the value of one, since any will do


class NotComparable(TypeError):
    """Its argument names a read whose value cannot be told from others."""


class Visit(ABC):
    environ: Mapping[str, Any]
    arguments: Mapping[str, Any]  # from the URL
    method: str
    scheme: str
    host: str
    path: str
    query: str  # without the parameters that the policy ignores, once it is being served
    policy: Policy
    early: EarlyReads | None = None  # None if no code of the site's has run before the cache
    is_routed = True  # False where a test calls the view, so that nothing before it was watched
    response: Any = None  # the view's own, once it has rendered
    identity = ""  # of the view, since one route may call several
    inside: Inside | None = None
    own_page_for = ""  # the hooks for whose sake this member gets a public page of their own
    may_answer_304 = True

    def url(self, query: str) -> str:
        return f"{self.scheme}://{self.host}{quote(self.path)}{'?' if query else ''}{query}"

    # Who is asking

    @abstractmethod
    def context(self) -> str:
        """What else shapes the page without being read from the request: language, time zone, injected arguments."""

    @abstractmethod
    def user(self) -> str | None:
        """Text that names the authenticated user and their state. None for a guest."""

    @abstractmethod
    def current_user(self) -> Any:
        """The one whom code outside the cache has authenticated, or None."""

    @abstractmethod
    def has_token(self) -> bool:
        """Whether an API framework has accepted its key or token."""

    def is_member(self) -> bool:
        return self.has_token() or self.current_user() is not None or self.session_names_a_user()

    def has_checked_credentials(self) -> bool:
        """A user whom the session names says nothing of whether the Authorization header has been checked."""
        return self.has_token() or (self.current_user() is not None and not self.session_names_a_user())

    def session_names_a_user(self) -> bool:
        session = self.mapping("session")
        return any(names_a_user(str(name)) and value is not None for name, value in session.items())

    def obstacle(self) -> str | None:
        """A reason of the adapter's to go around the cache."""
        return None

    async def blocking[T](self, io: IO, function: Callable[..., T], *args: Any, surely: bool = False) -> T:
        """Call what may query the database for the session or the user, or what `surely` may for something else."""
        return function(*args)

    def language(self) -> str | None:
        return None

    # What it holds

    @abstractmethod
    def mapping(self, kind: str) -> Any:
        """The real "cookie", "query" or "session"."""

    @abstractmethod
    def holders(self) -> Mapping[str, Any]:
        """The objects that hooks put attributes on, by name: the "request", and Flask's "g"."""

    def watched_ids(self) -> set[int]:
        """Of the objects that report their own reads during a render."""
        return set(map(id, self.holders().values()))

    @abstractmethod
    def other_value(self, name: str) -> str:
        """That of "user", and of any other name that the adapter notes."""

    def value(self, name: str) -> str:
        """This request's value of something that a render read. TypeError if it cannot be told from others."""
        kind, has_key, key = name.partition(":")
        if kind == "env":
            return item_text(self.environ, key)
        if kind in ("request", "g"):
            holder = self.holders()[kind]
            return (
                NONCE
                if self.is_nonce(key, own_dict(holder).get(key))
                else attribute_text(holder, key, self.watched_ids())
            )
        if kind in ("query", "query?"):
            parameters, vary = self.mapping("query"), self.policy.vary
            if has_key:
                return item_text(parameters, key) if key in parameters and keeps_parameter(key, vary) else ""
            kept = [pair for pair in parameters.lists() if keeps_parameter(pair[0], vary)]  # a hook may have added some
            return item_text(kept, ANY) if kind == "query?" else repr((self.query, kept))
        if kind in ("cookie", "session", "cookie?", "session?"):
            return item_text(self.mapping(kind.rstrip("?")), key if has_key else ANY if kind[-1] == "?" else ALL)
        if name == "user" and self.policy.scope == "public" and self.is_member():
            return "a member"  # no such page is stored, and one key is enough to say so
        return self.other_value(name)

    def values(self, names: tuple[str, ...]) -> list[str]:
        values = []
        for name in names:
            try:
                values.append(self.value(name))
            except TypeError as error:
                raise NotComparable(name) from error
        return values

    # What is its own

    def is_nonce(self, name: str, value: Any) -> bool:
        """One that the visitor sent, or that their session keeps, is not made anew for each response."""
        if "nonce" not in name.lower() or type(value) is not str or not is_token(value):
            return False
        sent = (each for name, each in self.environ.items() if name.startswith(("HTTP_", "QUERY_", "PATH_")))
        return not any(value in str(each) for each in sent) and not self._is_in_session(value)

    def _is_in_session(self, value: str) -> bool:
        return value in self.mapping("session").values()

    def nonces(self) -> dict[str, Any]:
        return {
            f"{owner}:{name}": value
            for owner, holder in self.holders().items()
            for name, value in attributes(holder).items()
            if self.is_nonce(name, value)
        }

    def made_nonce(self, nonce: Any) -> str | None:
        """None for a lazy one that nobody has used."""
        return nonce

    def holds_token(self, owner: str, name: str, tokens: Container[str]) -> bool:
        value = own_dict(self.holders()[owner]).get(name)
        return type(value) is str and value in tokens

    @abstractmethod
    def csrf_token(self) -> str:
        """With its cookie or its place in the session, as if the view had asked for it."""

    @abstractmethod
    def render_block(self, block: Block) -> str: ...

    # Its view

    @abstractmethod
    async def call_view(self, io: IO) -> Any:
        """Call the view, unwatched."""

    @abstractmethod
    def trimmed(self) -> AbstractContextManager[object]:
        """The view must not see the parameters that the policy ignores."""

    @abstractmethod
    def watch(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Note what is read and changed."""

    @contextlib.contextmanager
    def for_the_page(self, recorder: Recorder) -> Iterator[None]:
        """Around the view. The watch is broken off for its blocks, which get the request as they would on a hit."""
        watch = contextlib.ExitStack()

        def begin() -> None:
            if self.policy.vary.trims_query:
                watch.enter_context(self.trimmed())
            watch.enter_context(self.watch(recorder))
            watch.enter_context(recorder.counting_queries())
            if self.early:
                self.early.successor = recorder
                watch.callback(setattr, self.early, "successor", None)

        @contextlib.contextmanager
        def beside_page() -> Iterator[None]:
            watch.close()
            if recorder.has_own_locale:
                recorder.refuse(OTHER_LOCALE)
            page, outer = rendering.set(None), holding.set(())  # the page is not made from what they read
            try:
                with self.watch(BlockRecorder(self.value, recorder)):
                    yield
            finally:
                holding.reset(outer)
                rendering.reset(page)
                begin()

        recorder.gaps.beside_page, recorder.is_in_view = beside_page, True
        try:
            with watch:
                begin()
                yield
        finally:
            recorder.is_in_view = False

    @abstractmethod
    async def render(self, io: IO, recorder: Recorder) -> Rendered:
        """Call the view under `for_the_page`, and keep its `response`."""

    @abstractmethod
    def hooks(self, after: bool) -> Iterable[Any]:
        """The middleware, hooks and decorators that run before the view or after it, on a hit too."""

    def all_hooks(self) -> Iterable[Any]:
        """With those that only hear that a request has begun or ended."""
        return [*self.hooks(after=False), *self.hooks(after=True)]

    @abstractmethod
    def is_refusal(self, error: Exception) -> bool:
        """Whether the view raised this to answer 3xx or 4xx, rather than because it failed."""

    # Its answer

    @abstractmethod
    def respond(self, page: Page, status: str, age: str = "") -> Any:
        """A new response with this Cache-Status and Age. If the page's view raised "not found", raise it again."""

    def refuse(self, error: Unavailable, status: str) -> Any:
        """A 503 or a 429, in the site's own format for errors if it has one."""
        return self.respond(refusal_page(error), status)

    @abstractmethod
    def label(self, response: Any, headers: Headers) -> Any:
        """Set headers on the view's own response. An empty value removes one."""

    @abstractmethod
    def fall_back(self, fallback: Any) -> Any:
        """Call a policy's fallback as a view."""


def view_identity(view: Any) -> str:
    """The same in every process, and different for two views that one route might choose between."""
    code = getattr(inspect.unwrap(view), "__code__", None)
    place = code.co_firstlineno if code and code.co_name == "<lambda>" else ""
    return f"{function_identity(view, _simple_text)[1]} {place} {getattr(view, 'view_class', '')}"


def _simple_text(captured: object) -> str:
    """Looking into anything else could evaluate a lazy object at import."""
    return repr(captured) if type(captured) in (str, int, float, bool, type) else ""
