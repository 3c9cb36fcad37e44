"""`@cached` on the site's cache."""

from typing import Any

from .shared import functions, ties


def cached(policy: Any = None, *, models: Any = (), **options: Any) -> Any:
    """`guard.cached`, on the site's cache. A committed change to any of `models` invalidates all its entries."""
    return functions.cached(policy, extra_tags=ties.declare(models), **options)
