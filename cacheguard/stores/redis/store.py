"""The store's operations as Redis commands.

Every write is sent behind another command. Redis answers its clients last come, first served, so the early reply puts
the writer behind the readers that it must notify: they have the notice before the write is acknowledged.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import redis

from cacheguard.errors import StoreDown
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import new_token, unforked
from cacheguard.runtime.threads import ThrottledLog
from cacheguard.stores.base import FILTER_LOG, FILTER_LOG_WHILE_BUILDING, LINGER_MS, Ending, FilterState, Mode, Store
from cacheguard.stores.entry import META_SLACK_MS, UNCACHEABLE, Found
from cacheguard.stores.keys import (
    DEPENDENTS,
    FENCE,
    LEASE,
    META,
    OURS,
    companion_suffix,
    decode_key,
    dependents_key,
    glob_regex,
    owner,
    route_of,
)
from cacheguard.stores.marks import ROWS, Followed, RowStamps, Tables, stamp_key
from cacheguard.stores.redis import scripts
from cacheguard.stores.redis.backlog import Backlog, drop_loaded, erase, rows_script, watched_key, write_marks
from cacheguard.stores.redis.client.connection import Command
from cacheguard.stores.redis.client.node import GUARDED_TIMEOUT, Node
from cacheguard.stores.redis.client.router import Router, Work, may_have_run
from cacheguard.stores.redis.client.topology import Topology
from cacheguard.stores.watch import Events, Watch

_PING = ("PING",)
# A large value gets more time on top of the guarded timeout: the last 8 MB may wait in buffers, on a slow network.
_BUFFERED, _BYTES_A_SECOND = 8e6, 2e6
_CHUNK = 1 << 20
_HITS_BEFORE_A_GUESS = 3  # after which the next read is taken to be one too


class RedisStore(Store):
    def __init__(self, topology: Topology) -> None:
        self.topology, self.events, self._log = topology, Events(), ThrottledLog()
        self.router = Router(topology, self.events)
        self.backlog = Backlog(self.router, self.events)
        self.router.on_back = self.backlog.send_all
        self._hits = 0  # guarded reads that have found a value, since the last miss or wrong guess

    def is_settling(self) -> bool:
        return bool(self.router.settling_until)

    def servers(self) -> dict[str, bool]:
        return self.router.servers()

    def unsent_invalidations(self) -> int:
        return len(self.backlog.keys) or int(self.backlog.active)

    def close(self) -> None:
        self.backlog.close()
        self.router.close()

    @contextlib.contextmanager
    def under_breaker(self, key: str) -> Iterator[None]:
        """For a plain call that another client makes."""
        run(self._prepare(SYNC, (key,), None))
        node = self.topology.primary(key)
        node.check(None)
        try:
            yield
        except redis.TimeoutError as error:
            node.trip(error, node.timeout)
            raise

    async def get(self, io: IO, key: str) -> bytes | None:
        if self.router.undiscovered or self.backlog.active or not unforked[0]:
            await self._prepare(io, (key,), None)
        node, commands = self.topology.reader(key), (("GET", key),)
        replies = await node.call(io, commands, None, True)
        if isinstance(replies[0], Exception):
            await self.router.follow(io, node, commands, replies, None)
        return replies[0]

    async def get_many(self, io: IO, keys: Sequence[str]) -> list[bytes | None]:
        if self.topology.sharded or not keys:
            return [data for (data,) in await self._call_each(io, [(key, [("GET", key)]) for key in keys], None, True)]
        if self.router.undiscovered or self.backlog.active or not unforked[0]:
            await self._prepare(io, keys, None)
        node, commands = self.topology.reader(""), (("MGET", *keys),)
        return (await self.router.follow(io, node, commands, await node.call(io, commands, None, True), None))[0]

    async def set(self, io: IO, key: str, data: bytes, ms: int | None, only: str = "") -> bool:
        command: Command = ("SET", key, data) if ms is None else ("SET", key, data, "PX", str(ms))
        if only:
            return await self._write(io, key, (*command, only)) is not None
        await self._write(io, key, command, replaces=True)
        return True

    async def set_many(self, io: IO, items: Mapping[str, bytes], ms: int | None) -> None:
        expiry: Command = () if ms is None else ("PX", str(ms))
        work: Work = [(key, [_revoke(key), ("SET", key, data, *expiry)]) for key, data in items.items()]
        await self._write_each(io, work, None, deletes=False)

    async def delete(self, io: IO, keys: Sequence[str]) -> int:
        return await self._write_each(io, [(key, erase(key)) for key in keys], None, deletes=True)

    async def incr(self, io: IO, key: str, delta: int, create: bool = False) -> int | None:
        command = ("INCRBY", key) if create else ("EVALSHA", scripts.INCR, "1", key)
        total = await self._write(io, key, (*command, str(delta)))
        return None if total is None else int(total)

    async def expire(self, io: IO, key: str, ms: int | None) -> bool:
        return bool(await self._write(io, key, ("PERSIST", key) if ms is None else ("PEXPIRE", key, str(ms))))

    async def revoke(self, io: IO, keys: Sequence[str]) -> None:
        """End the leases of keys that the caller is about to write with a client of its own."""
        await self._write_each(io, [(key, [_revoke(key), _PING]) for key in keys], None, deletes=False)

    async def ttl(self, io: IO, key: str) -> int:
        return (await self._call(io, key, [("PTTL", key)], None, True))[0]

    async def scan(self, io: IO, glob: str) -> list[str]:
        found = {key: None async for batch in self.router.scan_batches(io, glob) for key in batch}
        return [key for key in found if not key.startswith(OURS)]

    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], object] = bool) -> int:
        try:
            # Leases first, or a load could store an old value behind the scan.
            deleted = await self.delete(io, [key for key in await self.loaded_keys(io, glob) if not key or accept(key)])
            async for batch in self.router.scan_batches(io, glob):
                keys = [key for key in batch if not key.startswith(OURS) and (not key or accept(key))]
                deleted += await self.delete(io, keys)
        except redis.RedisError as error:
            if not isinstance(error, redis.ResponseError) or not all(self.servers().values()):
                self.backlog.queue(None)
                self.events.on_flush()
            raise
        return deleted

    async def loaded_keys(self, io: IO, glob: str) -> list[str]:
        batches = self.router.scan_batches(io, f"{OURS}[lmd][{{=#]*{glob}*")
        return list(filter(glob_regex(glob).fullmatch, {owner(name) async for batch in batches for name in batch}))

    async def read(
        self, io: IO, key: str, mode: Mode, token: bytes = b"", ms: int = 0, over: bytes = b"", tags: Sequence[str] = ()
    ) -> Found:
        if self.backlog.everything:
            raise StoreDown("Redis has missed invalidations")
        suffix = companion_suffix(key)
        keys = (key, META + suffix, LEASE + suffix, FENCE + suffix)
        try:
            if self.router.undiscovered or self.backlog.active or not unforked[0]:
                await self._prepare(io, (key,), GUARDED_TIMEOUT)
            node = self.topology.primary(key)
            if self._hits >= _HITS_BEFORE_A_GUESS and mode == "need" and not over and node.tracker.trusted_until:
                if found := await self._read_without_script(io, node, keys, tags):
                    return found
                self._hits = 0
            commands: list[Command] = [("EVALSHA", scripts.READ, "4", *keys, mode, token, str(ms + LINGER_MS), over)]
            if not node.tracker.trusted_until:  # behind a proxy it never is, and the server can change at any time
                node.tracker.start()
                commands.append(("EVALSHA", scripts.EPOCH, "1", key))
            # Not repeated: a first try that arrived late could grant the same token again, after its invalidation.
            replies = await node.call(io, commands, GUARDED_TIMEOUT)
            if isinstance(replies[0], Exception) or isinstance(replies[-1], Exception):
                await self.router.follow(io, node, commands, replies, GUARDED_TIMEOUT)
                node = self.topology.primary(key)  # another server may have answered
        except redis.RedisError as error:
            raise self._down(error, key) from None
        reply = replies[0]
        epoch = replies[1] if len(replies) > 1 else node.tracker.epoch() or (await self.epochs(io, [key]))[0]
        if reply == 1:
            self._hits = 0
            return Found(None, -2, None, None, 0, True, 0, epoch)
        self._hits += mode == "need" and len(reply) == 5 and not reply[3]
        return Found._make((*reply, False, 0, epoch, None) if len(reply) == 5 else (*reply, epoch, None))

    async def _read_without_script(self, io: IO, node: Node, keys: Sequence[str], tags: Sequence[str]) -> Found | None:
        """A script costs Redis several times as much. None for all but a hit with nothing else to tell.

        Redis runs what arrives together without a break. A proxy may not, but there no tracker is trusted.
        """
        if tags and (self.topology.sharded or self.backlog.active):
            tags = ()
        commands = (("PTTL", keys[0]), ("PTTL", keys[1]), ("MGET", *keys[:3], *tags))
        ttl, meta_ttl, values = await node.call(io, commands, GUARDED_TIMEOUT, True)
        if type(ttl) is not int or type(meta_ttl) is not int or type(values) is not list:
            return None
        (data, meta, lease, *stamps), epoch = values, node.tracker.epoch()
        is_doubtful = meta and (meta == UNCACHEABLE or abs(meta_ttl - ttl) > META_SLACK_MS)  # read.lua decides
        if data is None or lease or not epoch or is_doubtful:
            return None
        return Found(data, ttl, meta, None, 0, False, 0, epoch, dict(zip(tags, stamps, strict=True)) if tags else None)

    async def end(
        self, io: IO, key: str, token: bytes, how: Ending, data: bytes = b"", ms: int | None = None, meta: bytes = b"",
        is_write: bool = False,
    ) -> bool:  # fmt: skip
        suffix = companion_suffix(key)
        keys: Command = ("3", key, META + suffix, LEASE + suffix)
        if is_write:
            keys = ("4", *keys[1:], DEPENDENTS + suffix)
        command = ("EVALSHA", scripts.END, *keys, token, how, data, str(ms or ""), meta)
        try:
            return bool((await self._call(io, key, (_PING, command), _timeout_for(data)))[-1])
        except redis.RedisError as error:
            raise self._down(error, key) from None
        finally:
            if how != "release":
                self.router.forget(key, DEPENDENTS + suffix if is_write else key)

    async def renew(self, io: IO, key: str, token: bytes, ms: int) -> bool:
        command = ("EVALSHA", scripts.RENEW, "2", key, LEASE + companion_suffix(key), token, str(ms + LINGER_MS))
        return bool(await self._guarded(io, key, command))

    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        try:
            marks = [key for key in keys if key.startswith(ROWS)]
            work = [(key, erase(key)) for key in keys if not key.startswith(ROWS)]
            work += [(marks[0], [_PING, write_marks(marks)])] if marks else []
            if fence_ms:
                for key, commands in work:
                    commands.append(("SET", FENCE + companion_suffix(key), "1", "PX", str(fence_ms)))
            await self._write_each(io, work, GUARDED_TIMEOUT, deletes=True)
        except BaseException as error:
            self.backlog.queue(keys, any_value=True)
            self.router.forget(*map(stamp_key, keys))
            if not isinstance(error, redis.RedisError):
                raise
            self._down(error, keys[0])

    async def drop_loaded(self, io: IO, keys: Sequence[str]) -> None:
        try:
            await self._write_each(io, [(key, [_PING, *drop_loaded(key)]) for key in keys], GUARDED_TIMEOUT, False)
        except redis.RedisError as error:  # they are queued by now
            self._down(error, keys[0])

    async def depend(self, io: IO, entries: Mapping[str, bytes], ms: int) -> list[bytes | None]:
        work: list[tuple[str, Command]] = []
        for key, identity in entries.items():
            companions = [prefix + companion_suffix(key) for prefix in (META, LEASE, DEPENDENTS)]
            work.append((key, ("EVALSHA", scripts.DEPEND, "4", key, *companions, identity, new_token(), str(ms))))
        return await self._guarded_each(io, work, repeatable=False)

    async def follow(self, io: IO, space: str, columns: Collection[tuple[str, str]], ms: int) -> Followed:
        names = [name for column in columns for name in column]
        command = rows_script(space, (), "follow", new_token(), str(ms), *names)
        _, (now, notice, fields) = await self._guarded_each(io, [(space, _PING), (space, command)], repeatable=False)
        return Followed(now, _tables(fields), notice)

    async def stamp_rows(self, io: IO, space: str, marks: Sequence[str], tables: Collection[str], ms: int) -> RowStamps:
        command = rows_script(space, [space + mark for mark in marks], "stamp", new_token(), str(ms), *marks, *tables)
        now, fields, times, stamps = await self._guarded(io, space, command)
        return RowStamps(now, _tables(fields), [int(float(time)) for time in times], stamps)

    def watch(self, key: str, expected: bytes | None, shared: bool = False) -> Watch | None:
        try:
            node = self.topology.primary(route_of(key))
        except redis.RedisError:
            return None
        return None if node.outage or self.backlog.everything else node.tracker.watch(key, expected, shared)

    def wakes(self, key: str) -> bool:
        with contextlib.suppress(redis.RedisError):
            return self.topology.primary(key).tracker.listen()
        return False

    async def recall(self, io: IO, keys: Sequence[str]) -> list[bytes | None]:
        # MGET, since it answers nil for a key of another type.
        if len(keys) > 1 and not self.topology.sharded and not self.backlog.active:
            return (await self._guarded_each(io, [(keys[0], ("MGET", *keys))]))[0]
        return [data for (data,) in await self._guarded_each(io, [(key, ("MGET", key)) for key in keys])]

    async def remember(self, io: IO, key: str, data: bytes, ms: int, only_new: bool = False) -> bool:
        command: Command = ("SET", key, data, "PX", str(ms), *(["NX"] if only_new else []))
        return await self._guarded(io, key, command, data) is not None

    async def shorten(self, io: IO, keys: Sequence[str], ms: int) -> None:
        await self._guarded_each(io, [(key, ("PEXPIRE", key, str(ms))) for key in keys])

    async def stamps(self, io: IO, keys: Sequence[str], ms: int) -> list[bytes]:
        def work() -> list[tuple[str, Command]]:
            return [(key, ("EVALSHA", scripts.STAMP, "1", key, new_token(), str(ms))) for key in keys]

        # A second try has new stamps: a first that arrived late could bring back one that was invalidated.
        try:
            return await self._guarded_each(io, work(), repeatable=False)
        except StoreDown as down:
            if not down.broken:
                raise
        return await self._guarded_each(io, work(), repeatable=False)

    async def epochs(self, io: IO, keys: Sequence[str]) -> list[bytes]:
        with contextlib.suppress(redis.RedisError):
            nodes = [self.topology.primary(route_of(key)) for key in keys]
            if all((known := {node: node.tracker.epoch() for node in set(nodes)}).values()):
                return [known[node] for node in nodes]
        for key in keys:
            self.wakes(key)
        return await self._guarded_each(io, [(key, ("EVALSHA", scripts.EPOCH, "1", key)) for key in keys])

    async def admit(self, io: IO, key: str, token: str, limit: int, ms: int) -> int:
        return await self._guarded(io, key, ("EVALSHA", scripts.ADMIT, "1", key, token, str(limit), str(ms)))

    async def leave(self, io: IO, key: str, token: str) -> None:
        await self._guarded(io, key, ("ZREM", key, token))

    async def admitted(self, io: IO, key: str) -> list[str]:
        return list(map(decode_key, await self._guarded(io, key, ("EVALSHA", scripts.ADMIT, "1", key))))

    async def filter_state(self, io: IO, key: str, position: int | None) -> FilterState:
        if self.backlog.everything:
            raise StoreDown("Redis has missed invalidations")
        reply = await self._filter(io, key, "state", "" if position is None else position)
        text, now, added, stamp, bits_set, highest = reply
        header = None
        with contextlib.suppress(TypeError, ValueError):
            header = {**json.loads(text), "bits_set": int(bits_set), "highest": int(highest)}
        return FilterState(header, now, added and list(map(decode_key, added)), stamp)

    async def filter_bitmap(self, io: IO, key: str, size: int) -> bytes:
        ranges = [
            ("GETRANGE", f"{key}:bitmap", str(start), str(start + _CHUNK - 1)) for start in range(0, size, _CHUNK)
        ]
        return b"".join([await self._guarded(io, key, command) for command in ranges])

    async def filter_add(
        self, io: IO, key: str, generation: str, members: Sequence[str], bits: Sequence[int], highest: int | None
    ) -> bool:
        logs = (FILTER_LOG, FILTER_LOG_WHILE_BUILDING)
        top: str | int = "" if highest is None else highest
        try:
            return bool(await self._filter(io, key, "add", generation, top, *logs, len(members), *members, *bits))
        finally:
            self.router.forget(watched_key(key))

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
            self.router.forget(watched_key(key))

    async def _prepare(self, io: IO, keys: Sequence[str], timeout: float | None) -> None:
        await self.router.discover(io)
        if self.backlog.active:
            await self.backlog.send_before(io, keys, timeout)

    async def _call(
        self, io: IO, key: str, commands: Sequence[Command], timeout: float | None = None, repeatable: bool = False
    ) -> list[Any]:
        """Run commands on the server that holds `key`. Without a timeout, the user's own applies."""
        if self.router.undiscovered or self.backlog.active or not unforked[0]:
            await self._prepare(io, (key,), timeout)
        node = self.topology.primary(key)
        replies = await node.call(io, commands, timeout, repeatable)
        for reply in replies:
            if isinstance(reply, Exception):
                return await self.router.follow(io, node, commands, replies, timeout)
        return replies

    async def _call_each(
        self, io: IO, work: Work, timeout: float | None = None, repeat: bool = False
    ) -> list[list[Any]]:
        await self._prepare(io, [key for key, _ in work], timeout)
        return await self.router.call_each(io, work, timeout, repeat)

    async def _write(self, io: IO, key: str, command: Command, replaces: bool = False) -> Any:
        suffix = companion_suffix(key)
        lease, dependents = LEASE + suffix, DEPENDENTS + suffix
        revoke = ("DEL", lease, META + suffix, dependents) if replaces else ("DEL", lease, dependents)
        try:
            revoked, reply = await self._call(io, key, (revoke, command))
        except BaseException:
            if replaces:
                self.backlog.queue((key,), any_value=False)
            raise
        finally:
            self.router.forget(key, dependents)
        if revoked:
            await self._wake(io, [key])
        return reply

    async def _write_each(self, io: IO, work: Work, timeout: float | None, deletes: bool) -> int:
        """The first command for each key revokes its lease. Returns how many of the second ones answered 1."""
        if not work:
            return 0
        first, commands = work[0]
        try:
            if len(work) == 1:  # the usual case, without the sorting by server
                results = [await self._call(io, first, [_PING, *commands], timeout, bool(timeout))]
            else:
                results = await self._call_each(io, [(first, [_PING, *commands]), *work[1:]], timeout, bool(timeout))
        except BaseException as error:
            # A delete that may have run must not run again on plain state: by then a lock may be somebody else's.
            self.backlog.queue([key for key, _ in work], any_value=deletes and not may_have_run(error))
            raise
        finally:
            for key, _ in work:
                if not key.startswith(ROWS):
                    self.router.forget(watched_key(key), dependents_key(key))
        del results[0][0]
        revoked, done = [], 0
        for (key, _), replies in zip(work, results, strict=True):
            done += replies[1] == 1
            if replies[0] in (1, 2, 3):
                revoked.append(key)
            elif key.startswith(ROWS):
                self.router.forget(*map(decode_key, replies[1]))
        if revoked:
            await self._wake(io, revoked)
        return done

    async def _wake(self, io: IO, keys: list[str]) -> None:
        for key in keys:
            self.events.on_wake(key)
        with contextlib.suppress(redis.RedisError):  # waiters look again when the lease would have lapsed
            await self._call_each(io, [(key, [("EVALSHA", scripts.WAKE, "1", key)]) for key in keys], GUARDED_TIMEOUT)

    async def _guarded(self, io: IO, key: str, command: Command, data: bytes = b"") -> Any:
        try:
            return (await self._call(io, key, (command,), _timeout_for(data)))[0]
        except redis.RedisError as error:
            raise self._down(error, key) from None

    async def _guarded_each(self, io: IO, work: Sequence[tuple[str, Command]], repeatable: bool = True) -> list[Any]:
        try:
            routed = [(route_of(key), (each,)) for key, each in work]
            results = await self._call_each(io, routed, GUARDED_TIMEOUT, repeatable)
        except redis.RedisError as error:
            raise self._down(error, work[0][0]) from None
        return [reply for (reply,) in results]

    async def _filter(self, io: IO, key: str, *args: str | bytes | int) -> Any:
        keys = (key, f"{key}:bitmap", f"{key}:log", f"{key}:upload", f"{key}:stamp")
        texts = [str(each) if isinstance(each, int) else each for each in args]
        try:
            commands = (_PING, ("EVALSHA", scripts.FILTER, "5", *keys, *texts))
            return (await self._call(io, key, commands, GUARDED_TIMEOUT + len(args) / 1e5))[1]
        except redis.RedisError as error:
            raise self._down(error, key) from None

    def _down(self, error: redis.RedisError, key: str) -> StoreDown:
        outage = self.router.is_down(key)
        if isinstance(error, redis.OutOfMemoryError) or "OOM " in str(error):
            self._log.warn("full", "Redis is full, so loaded values are not stored: %s", error)
        elif isinstance(error, redis.ResponseError) and not outage:
            self._log.warn(type(error).__name__, "Redis refused a guarded operation: %s", error)
        sent = may_have_run(error)
        broken = sent and not outage and isinstance(error, redis.ConnectionError)
        return StoreDown(str(error), outage=outage, sent=sent, broken=broken)


def _timeout_for(data: bytes) -> float:
    return GUARDED_TIMEOUT + min(len(data), _BUFFERED) / _BYTES_A_SECOND


def _revoke(key: str) -> Command:
    suffix = companion_suffix(key)
    return ("DEL", LEASE + suffix, META + suffix, DEPENDENTS + suffix)


def _tables(fields: list[bytes]) -> Tables:
    return {
        name.decode(): {column: int(since) for column, since in re.findall(r" (\w*):(\d+)", field.decode())}
        for name, field in zip(fields[::2], fields[1::2], strict=True)
    }
