"""What type checkers see of `@cached`."""

# mypy: disable-error-code="overload-overlap"
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from cacheguard.config.policies import PolicySpec
from cacheguard.config.policy import PolicyFields

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", covariant=True)


class CachedOptions(PolicyFields, total=False):
    key: str | Callable[..., object] | None
    warm: Iterable[object] | Callable[[], Iterable[object]] | bool | None
    page_size: int | None


class Cached(Protocol[P, R_co, Done_co]):
    """A cached function. `Done_co` is what `invalidate` returns: None, or an awaitable for an `async def`."""

    __name__: str
    page: Callable[..., Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> Done_co: ...
    def key(self, *args: P.args, **kwargs: P.kwargs) -> str: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], R, Done_co]", instance: S, owner: type | None = None
    ) -> "Cached[Q, R, Done_co]": ...


class Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[P, Coroutine[Any, Any, R], Awaitable[None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, None]: ...


class CachedDecorator(Protocol):
    """`cached`, bare or with a policy."""

    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[P, Coroutine[Any, Any, R], Awaitable[None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, None]: ...
    @overload
    def __call__(self, policy: PolicySpec = None, **options: Unpack[CachedOptions]) -> Decorator: ...
