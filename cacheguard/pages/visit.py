"""What an adapter tells the core of one request."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from cacheguard.config.arguments import function_identity
from cacheguard.pages.page import Headers, Page, Rendered
from cacheguard.pages.recorder import Recorder
from cacheguard.runtime.io import IO


class Visit(ABC):
    environ: Mapping[str, Any]
    arguments: Mapping[str, Any]  # from the URL
    method: str
    scheme: str
    host: str
    path: str
    query: str
    response: Any = None  # the view's own, once it has rendered
    identity = ""  # of the view, since one route may call several
    may_answer_304 = True

    @abstractmethod
    def context(self) -> str:
        """What else shapes the page without being read from the request: language, time zone, injected arguments."""

    @abstractmethod
    def is_identified(self) -> bool:
        """Whether it has a session, or a user that middleware has authenticated."""

    @abstractmethod
    async def user(self, io: IO) -> str | None:
        """Text that names the authenticated user and their state. None for a guest."""

    async def obstacle(self, io: IO, scope: str) -> str | None:
        """A reason of the adapter's to go around the cache."""
        return None

    @abstractmethod
    def has_inner_decorator(self) -> bool:
        """Whether a hit would skip a decorator that may be a check."""

    @abstractmethod
    def value(self, name: str) -> str:
        """This request's value of something that a render read. TypeError if it cannot be told from others."""

    async def values(self, io: IO, names: tuple[str, ...]) -> list[str]:
        return [self.value(name) for name in names]

    @abstractmethod
    async def call_view(self, io: IO) -> Any:
        """Call the view, unwatched."""

    @abstractmethod
    async def render(self, io: IO, recorder: Recorder, query: str) -> Rendered:
        """Call the view with `query` as its query string, note what it reads, and keep its `response`."""

    @abstractmethod
    def is_refusal(self, error: Exception) -> bool:
        """Whether the view raised this to answer 3xx or 4xx, rather than because it failed."""

    @abstractmethod
    def respond(self, page: Page, status: str, age: str = "") -> Any:
        """A new response with this Cache-Status and Age. If the page's view raised "not found", raise it again."""

    @abstractmethod
    def label(self, response: Any, headers: Headers) -> Any:
        """Set headers on the view's own response."""

    @abstractmethod
    def fall_back(self, fallback: Any) -> Any:
        """Call a policy's fallback as a view."""

    def language(self) -> str | None:
        return None


def view_identity(view: Any) -> str:
    """The same in every process, and different for two views that one route might choose between."""
    code = getattr(inspect.unwrap(view), "__code__", None)
    place = code.co_firstlineno if code and code.co_name == "<lambda>" else ""
    return f"{function_identity(view, _simple_text)[1]} {place} {getattr(view, 'view_class', '')}"


def _simple_text(captured: object) -> str:
    """Looking into anything else could evaluate a lazy object at import."""
    return repr(captured) if type(captured) in (str, int, float, bool, type) else ""
