"""What one process has learned of the variants of a view's pages. None of it decides who may share a page."""

from collections.abc import Sequence

_MOST_NEW = 100  # variants in a row that nobody had asked for before
_REPEAT = 5  # one that is asked for again makes up for this many new ones
_REMEMBERED = 4096


class Variants:
    def __init__(self) -> None:
        # By first key: what its page read, and saw there. Requests that differ need not fetch that page or wait for it.
        self.signposts: dict[str, tuple[tuple[str, ...], str]] = {}
        self._seen: set[str] = set()
        self._new: dict[tuple[str, ...], tuple[int, list[int]]] = {}  # by reads: how many, and the last one's values

    def put_signpost(self, key: str, reads: tuple[str, ...], agreed: str) -> None:
        if len(self.signposts) >= _REMEMBERED:
            self.signposts.clear()
        self.signposts[key] = (reads, agreed)

    def why_not_kept(self, agreed: str, reads: tuple[str, ...], values: Sequence[str]) -> str | None:
        """While nearly every variant is new, one is kept only when it is asked for a second time."""
        new, last = self._new.get(reads, (0, []))
        if agreed in self._seen:
            if new:
                self._new[reads] = (max(new - _REPEAT, 0), last)
            return None
        for remembered in (self._seen, self._new):
            if len(remembered) >= _REMEMBERED:
                remembered.clear()
        self._seen.add(agreed)
        self._new[reads] = (min(new + 1, 2 * _MOST_NEW), hashes := list(map(hash, values)))
        if new < _MOST_NEW:
            return None
        differing = [name for name, one, other in zip(reads, hashes, last, strict=True) if one != other]
        return f"depends on {' and '.join(differing or reads)} which never repeats"
