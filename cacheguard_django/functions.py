"""`@cached` on the site's cache."""

from collections.abc import Callable
from typing import Any, Unpack, overload

from cacheguard.adapter import Cached, CachedOptions, Decorator, PolicySpec

from .orm import Models
from .shared import functions, rules


@overload
def cached[**P, R](function: Callable[P, R], /) -> Cached[P, R]: ...
@overload
def cached(policy: PolicySpec = None, *, models: Models = (), **options: Unpack[CachedOptions]) -> Decorator: ...
def cached(policy: Any = None, *, models: Models = (), **options: Any) -> Any:
    """`guard.cached`, on the site's cache. A committed change to any of `models` invalidates all its entries."""
    return functions.decorator(policy, options, rules.declare(models))
