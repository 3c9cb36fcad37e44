"""What type checkers see of `@cached`."""

# mypy: disable-error-code="overload-overlap"
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, Protocol, Unpack, overload

from cacheguard.config.policies import PolicySpec
from cacheguard.config.policy import PolicyFields


class CachedOptions(PolicyFields, total=False):
    key: str | Callable[..., object] | None
    warm: Iterable[object] | Callable[[], Iterable[object]] | bool | None
    page_size: int | None


class Cached[**P, Result](Protocol):
    __name__: str
    page: Callable[..., Any]
    many: Callable[..., Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...
    def key(self, *args: P.args, **kwargs: P.kwargs) -> str: ...
    @overload
    def invalidate[**Q](
        self: Cached[Q, Coroutine[Any, Any, Any]], *args: Q.args, **kwargs: Q.kwargs
    ) -> Awaitable[None]: ...
    @overload
    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> None: ...

    @overload
    def __get__(
        self, instance: None, owner: type
    ) -> Cached[..., Result]: ...  # mypy hides whether it is a class method
    @overload
    def __get__[S, **Q, R](self: Cached[Concatenate[S, Q], R], instance: S, owner: type) -> Cached[Q, R]: ...


class Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Cached[P, R]: ...


class CachedDecorator(Protocol):
    """`cached`, bare or with a policy."""

    @overload
    def __call__[**P, R](self, function: Callable[P, R], /) -> Cached[P, R]: ...
    @overload
    def __call__(self, policy: PolicySpec = None, **options: Unpack[CachedOptions]) -> Decorator: ...
