"""Gets commands to the right server, and keeps Redis honest across outages and failovers.

No call on a key goes ahead of an invalidation that this process still owes for that key.
"""

import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, NoPermissionError, TryAgainError

from ...keys import LEASE, META, OURS, companion_suffix, is_companion, owner
from ...process import PerProcess, check_fork, unforked
from ...threads import Ticker, log, spawn
from ...waiting import IO, SYNC, Signal, Slots, run
from . import scripts
from .backlog import Backlog
from .line import Command
from .node import GUARDED_TIMEOUT, Node, not_sent
from .topology import Cluster, Topology

BATCH = 500
_FILTER = f"{OURS}filter:"


class _Events:
    """What nodes and their threads may tell the router, without keeping it alive."""

    def __init__(self, router: "Router") -> None:
        self._router = weakref.ref(router)

    @property
    def alive(self) -> bool:
        return self._router() is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router(), name, lambda *args: None)


class Router(PerProcess):
    on_recovery: Any
    on_flush: Any

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        topology.events = _Events(self)
        self._keeper = Ticker("redis", 0.2, self._tick)
        super().__init__()

    def _start_afresh(self) -> None:
        self.backlog = Backlog()
        self._paying = Slots(1)
        self._probing: set[Node] = set()
        self._troubled = False
        self._discovery: Signal | None = None
        self._unprepared = self.topology.fails_over

    def on_trouble(self) -> None:
        self._troubled = True
        self._keeper.start()

    def close(self) -> None:
        self._keeper.stop()
        while self.topology.nodes:
            self.topology.nodes.popitem()[1].close()
        self._unprepared = self.topology.fails_over

    def servers(self) -> dict[str, bool]:
        return {node.name: not node.silent_for for node in list(self.topology.nodes.values())}

    @contextlib.contextmanager
    def breaker(self, key: str) -> Iterator[None]:
        """Put a call that another client makes under the breaker of the key's server."""
        run(self.prepare(SYNC, (key,), None))
        node = self.topology.primary(key)
        node.check(node.timeout)
        try:
            yield
        except redis.TimeoutError as error:
            node.trip(error, node.timeout)
            raise

    async def prepare(self, io: IO, keys: Sequence[str], timeout: float | None) -> None:
        """Find the servers, if that is still to do, and pay what is owed on these keys."""
        check_fork()
        if self._unprepared:
            await self._discover(io)
        if self.backlog.active and self.backlog.owed(keys):
            for key in keys:
                node = self.topology.primary(key)
                node.check(timeout or node.timeout)
            await self._pay(io, keys, timeout)

    async def call(
        self, io: IO, key: str, commands: Sequence[Command], timeout: float | None = None, repeatable: bool = False
    ) -> list[Any]:
        """Run commands on the server that holds `key`. Without a timeout, the user's own applies."""
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, (key,), timeout)
        node = self.topology.primary(key)
        replies = await node.call(io, commands, timeout or node.timeout, repeatable)
        for reply in replies:
            if isinstance(reply, Exception):
                return await self.follow(io, node, commands, replies, timeout or node.timeout)
        return replies

    async def call_each(
        self, io: IO, work: Sequence[tuple[str, Sequence[Command]]], timeout: float | None = None, repeat: bool = False
    ) -> list[list[Any]]:
        """Commands for many keys, in a round trip to each server. One that fails does not stop the others."""
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, [key for key, _ in work], timeout)
        return await self._call_each(io, work, timeout, repeat)

    async def _call_each(
        self, io: IO, work: Sequence[tuple[str, Sequence[Command]]], timeout: float | None, repeat: bool
    ) -> list[list[Any]]:
        by_node = defaultdict(list)
        for index, (key, _) in enumerate(work):
            by_node[self.topology.primary(key)].append(index)
        results: list[list[Any]] = [[]] * len(work)
        failure = None
        for node, indexes in by_node.items():
            try:
                for start in range(0, len(indexes), BATCH):
                    batch = indexes[start : start + BATCH]
                    commands = [command for index in batch for command in work[index][1]]
                    raw = await node.call(io, commands, timeout or node.timeout, repeat)
                    replies = iter(await self.follow(io, node, commands, raw, timeout or node.timeout))
                    for index in batch:
                        results[index] = [next(replies) for _ in work[index][1]]
            except redis.RedisError as error:
                failure = error
        if failure:
            raise failure
        return results

    async def follow(
        self, io: IO, node: Node, commands: Sequence[Command], replies: list[Any], timeout: float
    ) -> list[Any]:
        """Send again the commands that a Cluster redirected, which did not run. Raise any other error reply."""
        cluster, deadline = self.topology, time.monotonic() + timeout / 2
        for index, reply in enumerate(replies):
            command, target = commands[index], node
            while isinstance(reply, Exception):
                if isinstance(reply, NoPermissionError) and command[0] == "DEL" and is_companion(command[1]):
                    reply = 0  # this user can take no lease either, and its plain calls must still work
                    break
                if isinstance(reply, ClusterDownError):
                    self.on_trouble()
                redirected = isinstance(reply, AskError | TryAgainError)
                if not (redirected and isinstance(cluster, Cluster) and time.monotonic() < deadline):
                    raise reply
                asking = [("ASKING",)] if type(reply) is AskError else []
                if isinstance(reply, MovedError):
                    cluster.moved(reply)
                if isinstance(reply, AskError):
                    target = cluster.at((reply.host, reply.port))
                elif command[0] == "DEL" and len(command) > 2:  # the keys are on both sides of a migration
                    singles = [(key, [("DEL", key)]) for key in command[1:]]
                    reply = sum(each[0] for each in await self._call_each(io, singles, timeout, True))
                    break
                else:
                    await io.wait(Signal(), 0.01)
                    target = node
                if asking and command[0] == "EVALSHA":  # ASKING counts for one command, so there is no second try
                    command = ("EVAL", scripts.TEXTS[command[1]], *command[2:])
                reply = (await target.call(io, [*asking, command], timeout))[-1]
            replies[index] = reply
        return replies

    async def scan_batches(self, io: IO, glob: str) -> AsyncIterator[list[str]]:
        await self.prepare(io, (), None)
        for node in self.topology.primaries():
            cursor = b"0"
            while True:
                command = [("SCAN", cursor, "MATCH", glob, "COUNT", 1000)]
                replies = await node.call(io, command, node.timeout, True)
                ((cursor, found),) = await self.follow(io, node, command, replies, node.timeout)
                if found:
                    yield [key.decode(errors="replace") for key in found]
                if cursor == b"0":
                    break

    def forget(self, key: str) -> None:
        """Drop this process's own copies of a key that it has written."""
        for node in tuple(self.topology.nodes.values()):
            if node.link.tracks:
                node.link.forget(f"{key}:stamp" if key.startswith(_FILTER) else key)

    async def _discover(self, io: IO) -> None:
        self._keeper.start()
        if not self.topology.known and self._discovery is None:
            self._discovery = discovery = Signal()

            def discover() -> None:
                try:
                    self.topology.refresh(True)
                finally:
                    discovery.fire()

            spawn("discovery", discover)
        if self._discovery and not await io.wait(self._discovery, GUARDED_TIMEOUT):
            self._discovery.fire()  # only the first callers wait for a sentinel that hangs
        self._unprepared = False

    async def _pay(self, io: IO, keys: Sequence[str], timeout: float | None) -> None:
        # One payer at a time: a second, late DEL could delete what was written after the first.
        if not await self._paying.take(io, timeout or GUARDED_TIMEOUT):
            raise not_sent(redis.TimeoutError("Redis is still being told of earlier invalidations."))
        try:
            debts = self.backlog.owed(keys)
            work = [(key, erase(key) if certain else drop_loaded(key)) for key, (certain, _) in debts.items()]
            await self._call_each(io, work, timeout, True)
            self.backlog.paid(debts)
            for key in debts:
                self.forget(key)
        finally:
            self._paying.give()

    def _tick(self) -> None:
        nodes = list(self.topology.nodes.values())
        troubled, self._troubled = self._troubled or any(node.silent_for for node in nodes), False
        if self.topology.refresh(troubled):
            log.warning("Redis has a new primary. Recent invalidations are sent again.")
            self.backlog.doubt_recent()
            self.on_flush()
            self.on_recovery()
        for node in nodes:
            if node.silent_for and node not in self._probing:
                self._probing.add(node)
                spawn("probe", self._probe, node)  # a hanging server must not hold up the others
        if self.backlog.active:
            with contextlib.suppress(redis.RedisError):
                run(self._pay_all())

    def _probe(self, node: Node) -> None:
        try:
            if node.probe():
                self.on_recovery()
                node.restore()
                with contextlib.suppress(redis.RedisError):
                    run(self._pay_all(sweep=False))
        finally:
            self._probing.discard(node)

    async def _pay_all(self, sweep: bool = True) -> None:
        keys = [key for key in self.backlog.owed() if not self.topology.primary(key).silent_for]
        for start in range(0, len(keys), BATCH):
            await self._pay(SYNC, keys[start : start + BATCH], None)
        everything = self.backlog.everything
        if sweep and everything and not any(node.silent_for for node in self.topology.primaries()):
            log.warning("Redis missed more invalidations than could be kept, so every loaded value is dropped.")
            # Leases first, or a load could store an old value behind the scan.
            for prefix in (f"{LEASE}[{{=#]", f"{META}[{{=#]", f"{OURS}tag:", _FILTER):
                async for found in self.scan_batches(SYNC, f"{prefix}*"):
                    if prefix.startswith((LEASE, META)):
                        work = [(owner(name), drop_loaded(owner(name))) for name in found]
                    else:
                        work = [(name, erase(name)) for name in found]
                    await self._call_each(SYNC, work, None, True)
            self.on_flush()
            self.backlog.paid({}, everything)


def erase(key: str) -> list[Command]:
    """Delete a key. The replies: 1 if there was a lease, 1 if there was a value, and one of no interest.

    The lease goes first, or its holder could store between the commands.
    """
    if key.startswith(_FILTER):
        return [("PING",), ("DEL", key), ("DEL", f"{key}:stamp")]
    if key.startswith(OURS):
        return [("PING",), ("DEL", key)]
    suffix = companion_suffix(key)
    return [("DEL", LEASE + suffix), ("DEL", key), ("DEL", META + suffix)]


def drop_loaded(key: str) -> list[Command]:
    suffix = companion_suffix(key)
    return [("EVALSHA", scripts.DROP_LOADED, 3, key, META + suffix, LEASE + suffix)]
