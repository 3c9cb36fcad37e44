"""The store's operations as Redis commands.

Every write is sent behind another command. Redis answers its clients last come, first served, so the early reply puts
the writer behind the readers that it must notify: they have the notice before the write is acknowledged.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import redis

from ...entry import Found
from ...errors import StoreDown
from ...keys import FENCE, LEASE, META, OURS, companion_suffix, glob_regex, is_companion, owner
from ...local import Watch
from ...process import unforked
from ...threads import Quiet
from ...waiting import IO, SYNC, run
from ..base import FILTER_LOG, FILTER_LOG_WHILE_BUILDING, LINGER_MS, Ending, FilterState, Mode, Store
from . import scripts
from .line import Command
from .node import GUARDED_TIMEOUT
from .router import Router, erase
from .topology import Topology

_PING = ("PING",)
_NEW_LEASE = Found(None, -2, None, None, 0, True)
_BYTES_A_SECOND = 50e6  # the time that a large value is given on top of the guarded timeout
_CHUNK = 1 << 20


class RedisStore(Router, Store):
    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        self._quiet = Quiet()

    async def get(self, io: IO, key: str) -> bytes | None:
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, (key,), None)
        node, commands = self.topology.reader(key), (("GET", key),)
        replies = await node.call(io, commands, node.timeout, True)
        if isinstance(replies[0], Exception):
            await self.follow(io, node, commands, replies, node.timeout)
        return replies[0]

    async def get_many(self, io: IO, keys: Sequence[str]) -> list[bytes | None]:
        if self.topology.sharded or not keys:
            return [data for (data,) in await self.call_each(io, [(key, [("GET", key)]) for key in keys], None, True)]
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, keys, None)
        node, commands = self.topology.reader(""), (("MGET", *keys),)
        return (await self.follow(io, node, commands, await node.call(io, commands, node.timeout, True), 0))[0]

    async def set(self, io: IO, key: str, data: bytes, ms: int | None, only: str = "") -> bool:
        command: Command = ("SET", key, data) if ms is None else ("SET", key, data, "PX", ms)
        if only:
            return await self._write(io, key, (*command, only)) is not None
        await self._write(io, key, command, replaces=True)
        return True

    async def set_many(self, io: IO, items: Mapping[str, bytes], ms: int | None) -> None:
        expiry = () if ms is None else ("PX", ms)
        work = [(key, [_revoke(key), ("SET", key, data, *expiry)]) for key, data in items.items()]
        await self._write_each(io, work, None, deletes=False)

    async def delete(self, io: IO, keys: Sequence[str]) -> int:
        return await self._write_each(io, [(key, erase(key)) for key in keys], None, deletes=True)

    async def incr(self, io: IO, key: str, delta: int, create: bool = False) -> int | None:
        total = await self._write(
            io, key, ("INCRBY", key, delta) if create else ("EVALSHA", scripts.INCR, 1, key, delta)
        )
        return None if total is None else int(total)

    async def expire(self, io: IO, key: str, ms: int | None) -> bool:
        return bool(await self._write(io, key, ("PERSIST", key) if ms is None else ("PEXPIRE", key, ms)))

    async def revoke(self, io: IO, keys: Sequence[str]) -> None:
        """End the leases of keys that the caller is about to write with a client of its own."""
        await self._write_each(io, [(key, [_revoke(key), _PING]) for key in keys], None, deletes=False)

    async def ttl(self, io: IO, key: str) -> int:
        return (await self.call(io, key, [("PTTL", key)], None, True))[0]

    async def scan(self, io: IO, glob: str) -> list[str]:
        found = {key: None async for batch in self.scan_batches(io, glob) for key in batch}
        return [key for key in found if not key.startswith(OURS)]

    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], Any] | None = None) -> int:
        matches, deleted = glob_regex(glob).fullmatch, 0
        try:
            # Leases first, or a load could store an old value behind the scan.
            async for batch in self.scan_batches(io, f"{OURS}[lm][{{=#]*{glob}*"):
                keys = [key for key in {*map(owner, batch)} if matches(key) and (not accept or accept(key))]
                deleted += await self.delete(io, keys)
            async for batch in self.scan_batches(io, glob):
                keys = [key for key in batch if not key.startswith(OURS) and (not accept or accept(key))]
                deleted += await self.delete(io, keys)
        except (redis.ConnectionError, redis.TimeoutError):
            self.backlog.owe_everything()
            self.on_flush()
            self.on_trouble()
            raise
        return deleted

    async def read(self, io: IO, key: str, mode: Mode, token: bytes = b"", ms: int = 0, over: bytes = b"") -> Found:
        if self.backlog.everything:
            raise StoreDown("Redis has missed invalidations")
        suffix = companion_suffix(key)
        keys = (key, META + suffix, LEASE + suffix, FENCE + suffix)
        command = ("EVALSHA", scripts.READ, 4, *keys, mode, token, ms + LINGER_MS, over)
        try:
            (reply,) = await self.call(io, key, (command,), GUARDED_TIMEOUT, True)
        except redis.RedisError as error:
            raise self._down(error, key) from None
        if reply == 1:
            return _NEW_LEASE
        found = Found(*reply)
        # If the script ran and the connection then broke, the repeat finds our own lease.
        return found._replace(lease=None, granted=True) if found.lease and found.holder == token else found

    async def end(
        self, io: IO, key: str, token: bytes, how: Ending, data: bytes = b"", ms: int | None = None, meta: bytes = b""
    ) -> bool:
        suffix = companion_suffix(key)
        command = ("EVALSHA", scripts.END, 3, key, META + suffix, LEASE + suffix, token, how, data, ms or "", meta)
        try:
            done = (await self.call(io, key, (_PING, command), GUARDED_TIMEOUT + len(data) / _BYTES_A_SECOND))[-1]
        except redis.RedisError as error:
            if not token:
                self._owe((key,), certain=True)
            raise self._down(error, key) from None
        finally:
            if how != "release":
                self._written(key, invalidates=not token)
        if done and not token:
            self.on_wake(key)
        return bool(done)

    async def renew(self, io: IO, key: str, token: bytes, ms: int) -> bool:
        lease = LEASE + companion_suffix(key)
        return bool(await self._guarded(io, key, ("EVALSHA", scripts.RENEW, 2, key, lease, token, ms + LINGER_MS)))

    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        work = [(key, erase(key)) for key in keys]
        if fence_ms:
            for key, commands in work:
                commands.append(("SET", FENCE + companion_suffix(key), 1, "PX", fence_ms))
        try:
            await self._write_each(io, work, GUARDED_TIMEOUT, deletes=True)
        except redis.RedisError as error:
            self._down(error, keys[0])
            self._owe(keys, certain=True)

    def watch(self, key: str, expected: bytes | None, shared: bool = False) -> Watch | None:
        try:
            # A companion is routed by its owner, as it is when written.
            node = self.topology.primary(owner(key) if is_companion(key) else key)
        except redis.RedisError:
            return None
        return None if node.silent_for or self.backlog.everything else node.link.watch(key, expected, shared)

    def wakes(self, key: str) -> bool:
        with contextlib.suppress(redis.RedisError):
            return self.topology.primary(key).link.listen()
        return False

    async def recall(self, io: IO, keys: Sequence[str]) -> list[bytes | None]:
        return await self._guarded_each(io, [(key, ("GET", key)) for key in keys])

    async def remember(self, io: IO, key: str, data: bytes, ms: int, only_new: bool = False) -> bool:
        command = ("SET", key, data, "PX", ms, *(["NX"] if only_new else []))
        return await self._guarded(io, key, command, len(data)) is not None

    async def shorten(self, io: IO, keys: Sequence[str], ms: int) -> None:
        await self._guarded_each(io, [(key, ("PEXPIRE", key, ms)) for key in keys])

    async def stamps(self, io: IO, keys: Sequence[str], fresh: bytes, ms: int | None) -> list[bytes]:
        return await self._guarded_each(
            io, [(key, ("EVALSHA", scripts.STAMP, 1, key, fresh, ms or "")) for key in keys]
        )

    async def admit(self, io: IO, key: str, token: str, limit: int, ms: int) -> int:
        return await self._guarded(io, key, ("EVALSHA", scripts.ADMIT, 1, key, token, limit, ms))

    async def leave(self, io: IO, key: str, token: str) -> None:
        await self._guarded(io, key, ("ZREM", key, token))

    async def admitted(self, io: IO, key: str) -> list[str]:
        return [token.decode() for token in await self._guarded(io, key, ("EVALSHA", scripts.ADMIT, 1, key))]

    async def filter_state(self, io: IO, key: str, position: int | None) -> FilterState:
        if self.backlog.everything:
            raise StoreDown("Redis has missed invalidations")
        reply = await self._filter(io, key, "state", "" if position is None else position)
        text, now, added, stamp, bits_set, highest = reply
        header = None
        with contextlib.suppress(TypeError, ValueError):
            header = {**json.loads(text), "bits_set": int(bits_set), "highest": int(highest)}
        return FilterState(header, now, added and [member.decode() for member in added], stamp)

    async def filter_bitmap(self, io: IO, key: str, size: int) -> bytes:
        ranges = [("GETRANGE", f"{key}:bitmap", start, start + _CHUNK - 1) for start in range(0, size, _CHUNK)]
        return b"".join([await self._guarded(io, key, command) for command in ranges])

    async def filter_add(
        self, io: IO, key: str, generation: str, members: Sequence[str], bits: Sequence[int], highest: int | None
    ) -> bool:
        logs = (FILTER_LOG, FILTER_LOG_WHILE_BUILDING)
        top = "" if highest is None else highest
        try:
            return bool(await self._filter(io, key, "add", generation, top, *logs, len(members), *members, *bits))
        finally:
            self._written(key, invalidates=True)

    async def filter_begin(self, io: IO, key: str, generation: str) -> int:
        return await self._filter(io, key, "begin", generation)

    async def filter_upload(self, io: IO, key: str, generation: str, bitmap: memoryview) -> None:
        for start in range(0, len(bitmap), _CHUNK):
            await self._filter(io, key, "upload", generation, start, bytes(bitmap[start : start + _CHUNK]))

    async def filter_swap(self, io: IO, key: str, header: dict[str, Any], position: int, bits: Sequence[int]) -> int:
        fields = (header["generation"], json.dumps(header), header["size"], header["bits_set"], header["highest"])
        try:
            return await self._filter(io, key, "swap", *fields, position, *bits)
        finally:
            self.forget(key)

    def age(self, ms: int) -> None:
        async def age() -> None:
            for key in {key async for batch in self.scan_batches(SYNC, "*") for key in batch}:
                route = owner(key) if is_companion(key) else key
                await self.call(SYNC, route, [("EVALSHA", scripts.AGE, 1, key, ms)])

        with contextlib.suppress(redis.ConnectionError):  # a test of an outage
            run(age())

    async def forget_bookkeeping(self, io: IO) -> None:
        async for batch in self.scan_batches(io, f"{OURS}*"):
            keys = [key for key in batch if not is_companion(key)]
            await self.call_each(io, [(key, [("DEL", key)]) for key in keys])

    async def _write(self, io: IO, key: str, command: Command, replaces: bool = False) -> Any:
        revoke = _revoke(key) if replaces else ("DEL", LEASE + companion_suffix(key))
        try:
            revoked, reply = await self.call(io, key, (revoke, command))
        except (redis.ConnectionError, redis.TimeoutError, redis.OutOfMemoryError):
            if replaces:
                self._owe((key,), certain=False)
            raise
        finally:
            self._written(key, invalidates=False)
        if revoked:
            await self._wake(io, [key])
        return reply

    async def _write_each(
        self, io: IO, work: Sequence[tuple[str, Sequence[Command]]], timeout: float | None, deletes: bool
    ) -> int:
        """The first command for each key revokes its lease. Returns how many of the second ones answered 1."""
        if not work:
            return 0
        first, commands = work[0]
        try:
            if len(work) == 1:  # the usual case, without the sorting by server
                results = [await self.call(io, first, [_PING, *commands], timeout, bool(timeout))]
            else:
                results = await self.call_each(io, [(first, [_PING, *commands]), *work[1:]], timeout, bool(timeout))
        except (
            redis.ConnectionError,
            redis.TimeoutError,
            redis.OutOfMemoryError,
            redis.exceptions.ClusterDownError,
        ) as error:
            # A delete that may have run must not run again on plain state: by then a lock may be somebody else's.
            self._owe([key for key, _ in work], certain=deletes and not _may_have_run(error))
            raise
        finally:
            for key, _ in work:
                self._written(key, invalidates=deletes)
        del results[0][0]
        revoked, done = [], 0
        for (key, _), replies in zip(work, results, strict=True):
            done += replies[1] == 1
            if replies[0] in (1, 2):
                revoked.append(key)
        if revoked:
            await self._wake(io, revoked)
        return done

    async def _wake(self, io: IO, keys: list[str]) -> None:
        if self.topology.fails_over:
            self.backlog.note(keys)
        for key in keys:
            self.on_wake(key)
        with contextlib.suppress(redis.RedisError):  # waiters look again when the lease would have lapsed
            await self.call_each(io, [(key, [("EVALSHA", scripts.WAKE, 1, key)]) for key in keys], GUARDED_TIMEOUT)

    def _written(self, key: str, invalidates: bool) -> None:
        self.forget(key)
        if invalidates and self.topology.fails_over:
            self.backlog.note((key,))

    def _owe(self, keys: Sequence[str], certain: bool) -> None:
        self.backlog.owe(keys, certain)
        self.on_trouble()

    async def _guarded(self, io: IO, key: str, command: Command, size: int = 0) -> Any:
        try:
            return (await self.call(io, key, (command,), GUARDED_TIMEOUT + size / _BYTES_A_SECOND))[0]
        except redis.RedisError as error:
            raise self._down(error, key) from None

    async def _guarded_each(self, io: IO, work: Sequence[tuple[str, Command]]) -> list[Any]:
        try:
            results = await self.call_each(io, [(key, (command,)) for key, command in work], GUARDED_TIMEOUT, True)
        except redis.RedisError as error:
            raise self._down(error, work[0][0]) from None
        return [reply for (reply,) in results]

    async def _filter(self, io: IO, key: str, *args: Any) -> Any:
        keys = (key, f"{key}:bitmap", f"{key}:log", f"{key}:upload", f"{key}:stamp")
        try:
            commands = (_PING, ("EVALSHA", scripts.FILTER, 5, *keys, *args))
            return (await self.call(io, key, commands, GUARDED_TIMEOUT + len(args) / 1e5))[1]
        except redis.RedisError as error:
            raise self._down(error, key) from None

    def _down(self, error: redis.RedisError, key: str) -> StoreDown:
        if isinstance(error, redis.OutOfMemoryError) or "OOM " in str(error):
            self._quiet.warn("full", "Redis is full, so loaded values are not stored: %s", error)
        elif isinstance(error, redis.ResponseError):
            self._quiet.warn(type(error).__name__, "Redis refused a guarded operation: %s", error)
        outage = True
        with contextlib.suppress(redis.RedisError):
            outage = bool(self.topology.primary(key).silent_for)
        return StoreDown(str(error), outage=outage, sent=_may_have_run(error))


def _may_have_run(error: Exception) -> bool:
    return not isinstance(error, redis.ResponseError) and not vars(error).get("not_sent")


def _revoke(key: str) -> Command:
    suffix = companion_suffix(key)
    return ("DEL", LEASE + suffix, META + suffix)
