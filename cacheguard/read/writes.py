"""Invalidation, write-through and refresh. All beat any running load, and none fails while Redis is away.

Inside a transaction others can still load the old row, and the caller's new one may be rolled back. So there each of
them invalidates at once, and does its real work after the commit.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from cacheguard.errors import StoreDown
from cacheguard.read.encoding import encode
from cacheguard.read.path import Read, Reader
from cacheguard.read.request import Request, Result
from cacheguard.read.variants import for_user
from cacheguard.runtime.io import IO, SYNC, run


class Writer:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        if keys and not await self._postponed(io, keys, lambda: run(self._invalidate(SYNC, keys, fence_ms))):
            await self._invalidate(io, keys, fence_ms)

    async def put(self, io: IO, request: Request, value: object) -> None:
        if request.source.policy.scope == "user":
            request = await for_user(io, self._reader.host, request)
        # Now, so that an error is the caller's, and later changes to the value are not stored.
        _, value = encode(request.source, value)
        if not await self._postponed(io, [request.key], lambda: run(self.put_now(SYNC, request, value))):
            await self.put_now(io, request, value)

    async def refresh(self, io: IO, request: Request) -> Result:
        if await self._postponed(io, [request.key], lambda: run(self._invalidate(SYNC, [request.key]))):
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
                yield
            finally:
                if not run(self._postponed(SYNC, [], finish)):
                    finish()

    async def put_now(self, io: IO, request: Request, value: object) -> bool:
        """Stores under a lease, so that a write that timed out cannot arrive late and overwrite a newer value."""
        if request.purpose == "alone":
            await self._invalidate(io, [request.key])
            return False
        await self._reader.outage.forget(io, [request.key])
        try:
            # If another write takes our lease, the old value may still be there. The second try deletes it first.
            for mode in ("steal", "clear"):
                if (await Read(self._reader, io, request).put(value, mode)).stored:
                    return True
        except BaseException as error:
            await self._invalidate(io, [request.key])
            if not isinstance(error, StoreDown):
                raise
        return False

    async def _postponed(self, io: IO, keys: Sequence[str], after_commit: Callable[[], object]) -> bool:
        if io.is_async or not self._reader.host.after_commit(after_commit):
            return False
        await self._invalidate(io, keys)
        return True

    async def _invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        try:
            await self._reader.store.invalidate(io, keys, fence_ms)
        finally:
            await self._reader.outage.forget(io, keys)
