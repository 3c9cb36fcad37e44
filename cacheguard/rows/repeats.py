"""Notices the queries that are not worth sharing, so that they neither fill Redis nor slow the page.

Each shape of query has a credit. A key that this process has not seen costs one, and earns four if it repeats.
Without credit, as for a query with the current time in it, a key is shared only from its second sight on.

A key that keeps missing, since its rows change faster than it is read, is tried less and less often.
Only a request's first use of a key counts.
"""

_CREDIT = 64
_KEYS, _SHAPES = 20_000, 4000  # that are remembered
_MOST_SKIPS = 16


class _Key:
    __slots__ = ("has_repeated", "misses", "skips")

    def __init__(self) -> None:
        self.has_repeated, self.misses, self.skips = False, 0, 0


class Repeats:
    """It takes no lock. A race costs one query, or one entry."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._credits: dict[int, int] = {}
        self._keys: dict[int, _Key] = {}
        self._older_keys: dict[int, _Key] = {}

    def admits(self, shape: int, key: str) -> bool:
        name = hash(key)
        seen = self._keys.get(name) or self._older_keys.get(name)
        if len(self._keys) >= _KEYS:
            self._older_keys, self._keys = self._keys, {}
        self._keys[name] = seen or _Key()
        if not seen:
            return self._add_credit(shape, -1) > 0
        self._repeated(shape, seen)
        seen.skips = max((skips := seen.skips) - 1, 0)
        return not skips

    def hit(self, shape: int, key: str) -> None:
        if seen := self._keys.get(hash(key)):
            seen.misses = seen.skips = 0
            if not seen.has_repeated:  # another process has asked for it
                self._repeated(shape, seen)

    def missed(self, key: str, is_hopeless: bool = False) -> None:
        if seen := self._keys.get(hash(key)):
            seen.misses = _MOST_SKIPS if is_hopeless else min(seen.misses + 1, _MOST_SKIPS)
            seen.skips = min(2**seen.misses // 256, _MOST_SKIPS)

    def _repeated(self, shape: int, seen: _Key) -> None:
        if not seen.has_repeated:
            seen.has_repeated = True
            self._add_credit(shape, 4)

    def _add_credit(self, shape: int, amount: int) -> int:
        """Returns what it was before."""
        if len(self._credits) >= _SHAPES:
            self._credits = {}
        before = self._credits.get(shape, _CREDIT)
        self._credits[shape] = min(max(before + amount, 0), _CREDIT)
        return before
