"""Database transactions, as far as the cache must know of them.

Until its commit, others can still load the old rows, and the new ones may yet be rolled back. So what a transaction
invalidates is held back until the commit, and is hidden from the transaction itself. What it loads is not shared.
"""

import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextvars import ContextVar

from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.runtime.threads import log
from cacheguard.stores.keys import STAMP

Action = Callable[[IO], Awaitable[object]]
Sender = Callable[[IO, Collection[str]], Awaitable[object]]

# Those that the running code is part of. Weak, so that a connection that is dropped takes its transaction along.
joined: ContextVar[tuple[weakref.ref[Transaction], ...]] = ContextVar("cacheguard.transactions", default=())


class _Level:
    """What has happened since a savepoint."""

    def __init__(self, savepoint: str) -> None:
        self.savepoint, self.has_changes = savepoint, False
        self.hidden: set[str] = set()
        self.patterns: list[Callable[[str], object]] = []  # of further hidden keys
        self.keys: dict[Sender, set[str]] = defaultdict(set)
        self.actions: list[Action] = []


class Transaction:
    def __init__(self, has_unsent: Callable[[], bool] = bool) -> None:
        self._has_unsent = has_unsent  # an ORM's session holds changes that its next query will send first
        self.explicit = False  # the site began it in order to write. SQLAlchemy begins one for every read
        self.is_open, self.committed = True, False
        self.undos = 0  # how often changes were rolled back
        self.early: dict[Callable[[IO, list[object]], Awaitable[object]], list[object]] = defaultdict(
            list
        )  # see `prepare`
        self.at_end: list[Callable[[], object]] = []
        self._levels = [_Level("")]

    def join(self) -> None:
        if (reference := weakref.ref(self)) not in joined.get():
            joined.set((*map(weakref.ref, current()), reference))

    @property
    def has_changes(self) -> bool:
        return any(level.has_changes for level in self._levels) or self._has_unsent()

    def hide(self, keys: Iterable[str]) -> None:
        """It has changed what these keys and stamps rest on."""
        level = self._levels[-1]
        level.hidden.update(keys)
        level.has_changes = True

    def hide_matching(self, matches: Callable[[str], object]) -> None:
        self._levels[-1].patterns.append(matches)

    def hides(self, keys: Collection[str]) -> bool:
        if self._has_unsent() and any(key.startswith(STAMP) for key in keys):
            return True
        return any(
            not level.hidden.isdisjoint(keys) or any(any(map(matches, keys)) for matches in level.patterns)
            for level in self._levels
        )

    def keys_for(self, sender: Sender) -> set[str]:
        """What is added here goes to `sender`, in one call, at the commit."""
        return self._levels[-1].keys[sender]

    def after_commit(self, action: Action) -> None:
        self._levels[-1].actions.append(action)

    def savepoint(self, name: str) -> None:
        self._levels.append(_Level(name))

    def release(self, name: str) -> None:
        self._merge(self._index(name) or len(self._levels))

    def roll_back_to(self, name: str) -> None:
        """A savepoint that we never saw undoes an unknown part, so all is still invalidated at the commit."""
        index = self._index(name)
        self.undos += any(level.has_changes for level in self._levels[index:])
        if index:
            self._levels[index:] = [_Level(name)]

    async def prepare(self, io: IO) -> None:
        """Just before the commit, each sender in `early` gets its list."""
        while self.early:
            sender, items = self.early.popitem()
            await _logging_failure(sender(io, items))

    async def end(self, io: IO, committed: bool | None) -> None:
        """None: it may have gone either way. It never raises for a failure of ours: the site's write has happened."""
        self._merge(1)
        level, self.is_open, self.committed = self._levels[0], False, bool(committed)
        self._levels = [_Level("")]
        current()
        try:
            if committed is not False:
                await self.prepare(io)
                for sender, keys in level.keys.items():
                    await _logging_failure(sender(io, keys))
                for action in level.actions:
                    await _logging_failure(action(io))
        finally:
            for callback in self.at_end:
                await _logging_failure(io.blocking(callback))

    def _index(self, name: str) -> int:
        return max((index for index, level in enumerate(self._levels) if level.savepoint == name), default=0)

    def _merge(self, index: int) -> None:
        outer = self._levels[index - 1]
        for level in self._levels[index:]:
            outer.has_changes |= level.has_changes
            outer.hidden |= level.hidden
            outer.patterns += level.patterns
            outer.actions += level.actions
            for sender, keys in level.keys.items():
                outer.keys[sender] |= keys
        del self._levels[index:]


async def _logging_failure(work: Awaitable[object]) -> None:
    try:
        await work
    except Exception as error:
        reraise_interruption(error)
        log.exception("The cache could not follow a commit.")


def current() -> list[Transaction]:
    """The caller's. It forgets those that have ended, so that hits need not look again."""
    found = [each for reference in joined.get() if (each := reference()) and each.is_open]
    if len(found) < len(joined.get()):
        joined.set(tuple(map(weakref.ref, found)))
    return found


def uncommitted() -> bool:
    """Whether the caller can see changes that others cannot see yet."""
    return bool(joined.get()) and any(each.has_changes for each in current())


def hidden(keys: Collection[str]) -> bool:
    """Whether the caller's own transaction will end one of these keys or stamps."""
    return any(each.hides(keys) for each in current())
