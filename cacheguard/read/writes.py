"""Invalidation, write-through and refresh. All beat any running load, and none fails while Redis is away.

Inside a transaction each of them invalidates at once, and does its real work after the commit.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from redis.exceptions import RedisError

from cacheguard.errors import StoreDown
from cacheguard.read import transactions
from cacheguard.read.encoding import encode
from cacheguard.read.path import Read, Reader
from cacheguard.read.request import Request, Result
from cacheguard.read.transactions import Action, Transaction
from cacheguard.read.variants import for_user
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.stores.keys import DEPENDENTS, dependents_key, glob_regex, owner


class Writer:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        if keys:
            _hold_back(transactions.current(), keys, lambda io: self.invalidate_now(io, keys, fence_ms))
            await self.invalidate_now(io, keys, fence_ms)

    def repeat_delete(self, keys: Sequence[str]) -> None:
        """For a plain `delete` in a transaction. By the commit, a plain value there is somebody's new state."""
        for each in transactions.current():
            if each.has_changes:
                each.hide([*keys, *map(dependents_key, keys)])
            each.after_commit(lambda io: self.drop_loaded(io, keys))

    def repeat_delete_matching(self, glob: str, accept: Callable[[str], object]) -> None:
        matches = glob_regex(glob).fullmatch
        for each in transactions.current():
            if each.has_changes:
                each.hide_matching(lambda key: matches(owner(key) if key.startswith(DEPENDENTS) else key))
            each.after_commit(lambda io: self.drop_loaded_matching(io, glob, accept))

    async def drop_loaded(self, io: IO, keys: Sequence[str]) -> None:
        await self._reader.store.drop_loaded(io, keys)
        await self._reader.outage.forget(io, keys)

    async def drop_loaded_matching(self, io: IO, glob: str, accept: Callable[[str], object]) -> None:
        await self._reader.outage.store.delete_matching(io, glob, accept)
        try:
            keys = await self._reader.store.loaded_keys(io, glob)
        except RedisError as error:
            raise StoreDown(str(error)) from None
        await self._reader.store.drop_loaded(io, [key for key in keys if not key or accept(key)])

    async def put(self, io: IO, request: Request, value: object) -> bool:
        if request.source.policy.scope == "user" and request.purpose != "alone":
            request = await for_user(io, self._reader.host, request)
        if not (writing := _writing()):
            return await self.put_now(io, request, value)
        # Now, so that an error is the caller's, and later changes to the value are not stored.
        _, value = encode(request.source, value)
        reached: list[object] = []

        async def at_commit(io: IO) -> None:
            """Only the last of the caller's transactions stores it, and only if none has undone it."""
            reached.append(None)
            if len(reached) == len(writing) and all(each.committed for each in writing):
                await self.put_now(io, request, value)
            else:
                await self.invalidate_now(io, [request.key])

        _hold_back(writing, [request.key], at_commit)
        await self.invalidate_now(io, [request.key])
        return True

    async def refresh(self, io: IO, request: Request) -> Result:
        if _writing():
            await self.invalidate(io, [request.key])
            return await self._reader.read(io, request._replace(purpose="alone"))
        result = await self._reader.read(
            io, request if request.purpose == "alone" else request._replace(purpose="refresh")
        )
        if result.in_outage or not result.stored:  # the old value must not come back with Redis
            await self._reader.store.invalidate(io, [request.key])
        return result

    @contextlib.contextmanager
    def updating(self, key: str) -> Iterator[None]:
        with self._reader.stamps.revisions.update(key) as finish:
            try:
                run(self.invalidate_now(SYNC, [key]))  # for the entries that were made from it
                yield
            finally:
                if writing := _writing():
                    writing[0].hide([key])
                    writing[0].at_end.append(finish)
                else:
                    finish()

    async def put_now(self, io: IO, request: Request, value: object) -> bool:
        """Stores under a lease, so that a write that timed out cannot arrive late and overwrite a newer value."""
        if request.purpose == "alone":
            await self.invalidate_now(io, [request.key])
            return False
        await self._reader.outage.forget(io, [request.key])
        try:
            # If another write takes our lease, the old value may still be there. The second try deletes it first.
            for mode in ("steal", "clear"):
                if (await Read(self._reader, io, request).put(value, mode)).stored:
                    return True
        except BaseException as error:
            await self.invalidate_now(io, [request.key])
            if not isinstance(error, StoreDown):
                raise
        return False

    async def invalidate_now(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        try:
            await self._reader.store.invalidate(io, keys, fence_ms)
        finally:
            await self._reader.outage.forget(io, keys)


def _writing() -> list[Transaction]:
    """The caller's transactions, but not those that only read: they may never be committed."""
    return [each for each in transactions.current() if each.explicit or each.has_changes]


def _hold_back(open_ones: Sequence[Transaction], keys: Sequence[str], action: Action) -> None:
    for each in open_ones:
        if each.explicit or each.has_changes:
            each.hide([*keys, *map(dependents_key, keys)])
        each.after_commit(action)
