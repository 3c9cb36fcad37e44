"""Gets commands to the right server, and keeps Redis honest across outages and failovers.

No call on a key goes ahead of an invalidation that this process still owes for that key.
"""

import contextlib
import math
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, NoPermissionError

from ...keys import LEASE, META, OURS, companion_suffix, decode_key, is_companion, owner
from ...process import PerProcess, at_exit, check_fork, unforked
from ...threads import Ticker, log, spawn
from ...waiting import IO, SYNC, Signal, Slots, run
from . import scripts
from .backlog import Backlog
from .health import REDIRECTS, key_of, probe_key
from .line import Command
from .node import GUARDED_TIMEOUT, Node, not_sent
from .topology import Cluster, Topology

BATCH = 500
SETTLING = 7.0  # seconds in which every process finds a new primary: longer than a node's check of its name
_FILTER = f"{OURS}filter:"
_PROXY_ROUTES = 1024  # keys that are tried to find every server behind a proxy

Work = Sequence[tuple[str, Sequence[Command]]]  # each key with its commands


class _Events:
    """What nodes and their threads may tell the router, without keeping it alive."""

    def __init__(self, router: "Router") -> None:
        self._router = weakref.ref(router)

    @property
    def alive(self) -> bool:
        return self._router() is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router(), name, lambda *args, **kwargs: None)


class Router(PerProcess):
    on_recovery: Any
    on_flush: Any

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        topology.events = _Events(self)
        self._keeper = Ticker("redis", 0.2, self._tick)
        self.backlog = Backlog()
        self.settling_until = 0.0
        super().__init__()

    def _start_afresh(self) -> None:
        self.backlog = self.backlog.for_child()
        self._paying = Slots(1)
        self._probing: set[Node] = set()
        self._troubled = False
        self._discovery: Signal | None = None
        self._unprepared = self.topology.fails_over

    def on_connect(self) -> None:
        self._keeper.start()

    def on_trouble(self) -> None:
        self._troubled = True
        self._keeper.start()

    def on_new_server(self, name: str, old_may_live: bool) -> None:
        log.warning("Redis at %s has restarted or been replaced. What it holds is loaded again as it is read.", name)
        if old_may_live:  # other processes may still be sending their invalidations there
            self.settling_until = time.monotonic() + SETTLING
        self.on_flush()
        self.on_recovery()

    def owe(self, keys: Sequence[str] | None, certain: bool = False) -> None:
        """Keep an invalidation for later. None stands for every loaded value."""
        self.backlog.owe_everything() if keys is None else self.backlog.owe(keys, certain)
        at_exit.add(self._settle_up)
        self.on_trouble()

    def close(self) -> None:
        self._keeper.stop()
        self._settle_up()
        while self.topology.nodes:
            self.topology.nodes.popitem()[1].close()
        self._unprepared = self.topology.fails_over

    def servers(self) -> dict[str, bool]:
        return {node.name: not node.outage for node in list(self.topology.nodes.values())}

    @contextlib.contextmanager
    def breaker(self, key: str) -> Iterator[None]:
        """Put a call that another client makes under the breaker of the key's server."""
        run(self.prepare(SYNC, (key,), None))
        node = self.topology.primary(key)
        node.check(None)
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
        if not self.backlog.active:
            return
        self._keeper.start()
        # A debt that only drops loaded values can do a plain call no harm.
        if owed := [key for key, (certain, _) in self.backlog.owed(keys).items() if certain or timeout]:
            for key in owed:
                self.topology.primary(key).check(timeout)
            await self._pay(io, owed, timeout)

    async def call(
        self, io: IO, key: str, commands: Sequence[Command], timeout: float | None = None, repeatable: bool = False
    ) -> list[Any]:
        """Run commands on the server that holds `key`. Without a timeout, the user's own applies."""
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, (key,), timeout)
        node = self.topology.primary(key)
        replies = await node.call(io, commands, timeout, repeatable)
        for reply in replies:
            if isinstance(reply, Exception):
                return await self.follow(io, node, commands, replies, timeout)
        return replies

    async def call_each(
        self, io: IO, work: Work, timeout: float | None = None, repeat: bool = False
    ) -> list[list[Any]]:
        """Commands for many keys, in a round trip to each server. One that fails does not stop the others."""
        if self._unprepared or self.backlog.active or not unforked[0]:
            await self.prepare(io, [key for key, _ in work], timeout)
        return _all_or_raise(await self._try_each(io, work, timeout, repeat))

    async def _try_each(self, io: IO, work: Work, timeout: float | None, repeat: bool) -> list[Any]:
        """Each key's replies, or the error that it met."""
        by_node = defaultdict(list)
        results: list[Any] = [None] * len(work)
        for index, (key, _) in enumerate(work):
            try:
                by_node[self.topology.primary(key)].append(index)
            except redis.RedisError as error:
                results[index] = error
        for node, indexes in by_node.items():
            for start in range(0, len(indexes), BATCH):
                batch = indexes[start : start + BATCH]
                commands = [command for index in batch for command in work[index][1]]
                try:
                    replies = await node.call(io, commands, timeout, repeat)
                except redis.RedisError as error:
                    for index in batch:
                        results[index] = error
                    continue
                position, refused = 0, any(isinstance(reply, Exception) for reply in replies)
                for index in batch:
                    own = work[index][1]
                    results[index] = replies[position : (position := position + len(own))]
                    if refused:
                        try:
                            await self.follow(io, node, own, results[index], timeout)
                        except redis.RedisError as error:
                            results[index] = error
        return results

    async def follow(
        self, io: IO, node: Node, commands: Sequence[Command], replies: list[Any], timeout: float | None
    ) -> list[Any]:
        """Send again the commands that a Cluster redirected, which did not run. Raise any other error reply."""
        cluster = self.topology
        for index, reply in enumerate(replies):
            command, target, tries = commands[index], node, int((timeout or node.timeout) * 50)
            while isinstance(reply, Exception):
                if isinstance(reply, NoPermissionError) and command[0] == "DEL" and is_companion(key_of(command)):
                    reply = 0  # this user can take no lease either, and its plain calls must still work
                    break
                if isinstance(reply, ClusterDownError):
                    self.on_trouble()
                if not (isinstance(reply, REDIRECTS) and isinstance(cluster, Cluster) and (tries := tries - 1) >= 0):
                    raise reply
                asking = [("ASKING",)] if type(reply) is AskError else []
                if isinstance(reply, MovedError):
                    cluster.moved(reply)
                if isinstance(reply, AskError):
                    target = cluster.at((reply.host, reply.port))
                elif command[0] == "DEL" and len(command) > 2:  # the keys are on both sides of a migration
                    singles = [(str(key), [("DEL", key)]) for key in command[1:]]
                    reply = sum(each[0] for each in _all_or_raise(await self._try_each(io, singles, timeout, True)))
                    break
                else:
                    await io.wait(Signal(), 0.01)
                    target = node
                if asking and command[0] == "EVALSHA":  # ASKING counts for one command, so there is no second try
                    command = scripts.with_text(command)
                reply = (await target.call(io, [*asking, command], timeout))[-1]
            replies[index] = reply
        return replies

    async def scan_batches(self, io: IO, glob: str) -> AsyncIterator[list[str]]:
        await self.prepare(io, (), None)
        for node in self.topology.primaries():
            for route in await self._scan_routes(io, node):
                cursor = b"0"
                while True:
                    command: Command = ("SCAN", cursor, "MATCH", glob, "COUNT", "1000")
                    if route:
                        command = ("EVALSHA", scripts.SCAN, "1", route, cursor, glob)
                    (reply,) = await self.follow(io, node, [command], await node.call(io, [command], None, True), None)
                    cursor, found = (reply[-1], reply[:-1]) if route else reply
                    if found:
                        yield list(map(decode_key, found))
                    if cursor == b"0":
                        break

    async def _scan_routes(self, io: IO, node: Node) -> list[str | None]:
        """None for a server that takes SCAN. For a proxy, one key that leads to each of the servers behind it."""
        try:
            (reply,) = await node.call(io, [("SCAN", "0", "COUNT", "1")], None)
        except redis.ConnectionError as error:
            reply = error
        if not isinstance(reply, Exception) or isinstance(reply, NoPermissionError) or self.topology.fails_over:
            return [None]
        routes = [probe_key(str(number)) for number in range(_PROXY_ROUTES)]
        commands = [("EVAL", scripts.TEXTS[scripts.EPOCH], "1", route) for route in routes]
        epochs = await self.follow(io, node, commands, await node.call(io, commands, None, True), None)
        return list(dict(zip(epochs, routes, strict=True)).values())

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
        ticket = object()
        try:
            try:
                if not self._paying.enter(ticket) and not await self._paying.wait(io, ticket, GUARDED_TIMEOUT):
                    raise not_sent(redis.TimeoutError("Redis is still being told of earlier invalidations."))
                debts = self.backlog.owed(keys)
                work = [(key, erase(key) if certain else drop_loaded(key)) for key, (certain, _) in debts.items()]
                results = await self._try_each(io, work, timeout, True)
                paid = {key: debts[key] for key, result in zip(debts, results, strict=True) if type(result) is list}
                for key in paid:
                    self.forget(key)
                self.backlog.paid(paid)
                _all_or_raise(results)
            finally:
                self._paying.leave(ticket)
        except BaseException:
            self._paying.leave(ticket)  # again, in case a signal handler raised in the middle of that
            raise

    def _tick(self) -> None:
        nodes = list(self.topology.nodes.values())
        troubled, self._troubled = self._troubled or any(node.outage for node in nodes), False
        if self.topology.refresh(troubled):
            # A Cluster's old primary stops taking writes before the new one starts. A sentinel's does not.
            gone = self.topology.sharded or all(node.outage and node.outage.silent_for == math.inf for node in nodes)
            self.on_new_server(", ".join(node.name for node in nodes), old_may_live=not gone)
        if 0 < self.settling_until < time.monotonic():
            self.settling_until = 0.0
            for node in nodes:
                node.link.reset()  # ends the copies of what was stored meanwhile
        for node in nodes:
            if node not in self._probing and (node.outage or node.is_due_for_name_check):
                self._probing.add(node)
                spawn("probe", self._probe, node)  # a hanging server must not hold up the others
        if self.backlog.active:
            with contextlib.suppress(redis.RedisError):
                run(self._pay_all())
                run(self._sweep())
        if not self.backlog.active:
            at_exit.discard(self._settle_up)
            if self.backlog.active:  # a debt came in just now
                at_exit.add(self._settle_up)

    def _probe(self, node: Node, timeout: float | None = None) -> None:
        try:
            if not node.outage:
                node.answers()
            elif node.probe(timeout or node.timeout):
                self.on_recovery()
                node.restore()
                run(self._pay_all())
        finally:
            self._probing.discard(node)

    def _settle_up(self) -> None:
        """The process or the guard ends. One last try, and then the truth."""
        at_exit.discard(self._settle_up)
        if not self.backlog.active:
            return
        for node in list(self.topology.nodes.values()):
            if node.outage:
                self._probe(node, GUARDED_TIMEOUT)
        run(self._pay_all())
        if self.backlog.active:
            log.error(
                "This process ends with %s invalidations that Redis never got. Unless Redis restarts or fails over, "
                "old values may be served until they expire.",
                "many" if self.backlog.everything else len(self.backlog.owed()),
            )

    async def _pay_all(self) -> None:
        keys = []
        for key in self.backlog.owed():
            with contextlib.suppress(redis.RedisError):
                if not self.topology.primary(key).outage:
                    keys.append(key)
        for start in range(0, len(keys), BATCH):
            with contextlib.suppress(redis.RedisError):
                await self._pay(SYNC, keys[start : start + BATCH], GUARDED_TIMEOUT)

    async def _sweep(self) -> None:
        everything = self.backlog.everything
        if not everything or any(node.outage for node in self.topology.primaries()):
            return
        # Leases first, or a load could store an old value behind the scan.
        for prefix in (f"{LEASE}[{{=#]", f"{META}[{{=#]", f"{OURS}tag:", _FILTER):
            async for found in self.scan_batches(SYNC, f"{prefix}*"):
                if prefix.startswith((LEASE, META)):
                    work = [(owner(name), drop_loaded(owner(name))) for name in found]
                else:
                    work = [(name, erase(name)) for name in found]
                # Another site's keys in the same database may be beyond our rights.
                results = await self._try_each(SYNC, work, None, True)
                _all_or_raise([result for result in results if not isinstance(result, NoPermissionError)])
        self.on_flush()
        self.backlog.paid({}, everything)
        log.warning("Redis missed more invalidations than could be kept, so every loaded value was dropped.")


def _all_or_raise(results: list[Any]) -> list[list[Any]]:
    errors = [result for result in results if type(result) is not list]
    if errors:  # of several, the one that may have run on its server says most about what is safe to repeat
        raise max(errors, key=may_have_run)
    return results


def may_have_run(error: BaseException) -> bool:
    return not isinstance(error, redis.ResponseError) and not vars(error).get("not_sent")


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
    return [("EVALSHA", scripts.DROP_LOADED, "3", key, META + suffix, LEASE + suffix)]
