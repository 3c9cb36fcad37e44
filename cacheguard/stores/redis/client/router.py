"""Gets commands to the right server, and looks after the servers off the request path."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, NoPermissionError

from cacheguard.runtime.io import IO, Event
from cacheguard.runtime.process import PerProcess, check_fork
from cacheguard.runtime.threads import Ticker, log, spawn
from cacheguard.stores.keys import decode_key, is_companion
from cacheguard.stores.redis.client import scripts
from cacheguard.stores.redis.client.connection import Command
from cacheguard.stores.redis.client.health import REDIRECTS, absent_key, key_of
from cacheguard.stores.redis.client.node import GUARDED_TIMEOUT, Node
from cacheguard.stores.redis.client.topology import Cluster, Topology
from cacheguard.stores.watch import Events

BATCH = 500
SETTLING = 7.0  # seconds in which every process finds a new primary: longer than a node's check of its name
_DISCOVERY = 4 * GUARDED_TIMEOUT  # it takes several exchanges, on a machine that is busy starting its workers
_RESTING_PERIOD = 2.0
_PROXY_ROUTES = 1024  # keys that are tried to find every server behind a proxy

Work = Sequence[tuple[str, Sequence[Command]]]  # each key with its commands


class _WeakOwner:
    """Passes on what nodes and their threads have to tell, without keeping the router alive."""

    def __init__(self, router: Router) -> None:
        self._router = weakref.ref(router)

    @property
    def alive(self) -> bool:
        return self._router() is not None

    def __getattr__(self, name: str) -> Callable[..., object]:
        router = self._router()
        return (getattr(router, name, None) or getattr(router.events, name)) if router else lambda *args, **kwargs: None


class Router(PerProcess):
    def __init__(self, topology: Topology, events: Events) -> None:
        self.topology, self.events = topology, events
        topology.events = _WeakOwner(self)
        self._keeper = Ticker("redis", 0.2, self._tick)
        self.on_back: Callable[[], None] = lambda: None  # a server's breaker has closed
        self.settling_until = 0.0
        super().__init__()

    def _start_afresh(self) -> None:
        self._checking: set[Node] = set()
        self._troubled, self._refreshed_at = False, 0.0
        self._discovery: Event | None = None  # while one is under way
        self.undiscovered = self.topology.fails_over

    def on_connect(self) -> None:
        self._keeper.start()

    def on_trouble(self) -> None:
        self._troubled = True
        self._keeper.start()

    def on_new_server(self, name: str, old_may_live: bool) -> None:
        log.warning("Redis at %s has restarted or been replaced. What it holds is loaded again as it is read.", name)
        if old_may_live:  # other processes may still be sending their writes there
            self.settling_until = time.monotonic() + SETTLING
        self.events.on_flush()
        self.events.on_recovery()

    def close(self) -> None:
        self._keeper.stop()
        while self.topology.nodes:
            self.topology.nodes.popitem()[1].close()
        self.undiscovered = self.topology.fails_over

    def servers(self) -> dict[str, bool]:
        return {node.name: not node.outage for node in list(self.topology.nodes.values())}

    def is_down(self, key: str) -> bool:
        try:
            return bool(self.topology.primary(key).outage)
        except redis.RedisError:
            return True

    async def call_each(
        self, io: IO, work: Work, timeout: float | None = None, repeat: bool = False
    ) -> list[list[Any]]:
        """Commands for many keys, in a round trip to each server. One that fails does not stop the others."""
        return all_or_raise(await self.try_each(io, work, timeout, repeat))

    async def try_each(self, io: IO, work: Work, timeout: float | None, repeat: bool) -> list[Any]:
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
                    reply = sum(each[0] for each in await self.call_each(io, singles, timeout, True))
                    break
                else:
                    await io.wait(Event(), 0.01)
                    target = node
                if asking and command[0] == "EVALSHA":  # ASKING counts for one command, so there is no second try
                    command = scripts.with_text(command)
                reply = (await target.call(io, [*asking, command], timeout))[-1]
            replies[index] = reply
        return replies

    async def scan_batches(self, io: IO, glob: str) -> AsyncIterator[list[str]]:
        await self.discover(io)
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
        routes = [absent_key(str(number)) for number in range(_PROXY_ROUTES)]
        commands = [("EVAL", scripts.TEXTS[scripts.EPOCH], "1", route) for route in routes]
        epochs = await self.follow(io, node, commands, await node.call(io, commands, None, True), None)
        return list(dict(zip(epochs, routes, strict=True)).values())

    def forget(self, *keys: str) -> None:
        """Drop this process's own copies of keys that it has written."""
        for node in tuple(self.topology.nodes.values()):
            if node.tracker.tracks:
                node.tracker.forget(keys)

    async def discover(self, io: IO) -> None:
        """Find the servers, if that is still to do."""
        check_fork()
        if not self.undiscovered:
            return
        self._keeper.start()
        if (discovery := self._discovery) is None:
            self._discovery = discovery = Event()
            try:
                spawn("discovery", self._discover, discovery)
            except RuntimeError:  # Python starts no thread as it exits
                self._discover(discovery)
        if not await io.wait(discovery, _DISCOVERY):  # only the first callers wait for a sentinel that hangs
            self.undiscovered = False
            discovery.fire()

    def _discover(self, discovery: Event) -> None:
        try:
            self._refresh(True)
        finally:
            self.undiscovered, self._discovery = False, None
            discovery.fire()

    def _tick(self) -> None:
        nodes = list(self.topology.nodes.values())
        troubled, self._troubled = self._troubled or any(node.outage for node in nodes), False
        if self.topology.may_rest and not troubled and all(node.is_idle for node in nodes):
            self._rest(nodes)
        else:
            self._refresh(troubled)
        if 0 < self.settling_until < time.monotonic():
            self.settling_until = 0.0
            for node in nodes:
                node.tracker.reset()  # ends the copies of what was stored meanwhile
        for node in nodes:
            if node.is_due_for_name_check and node.is_idle and not node.outage:
                node.drop_connections()  # its next call makes that check
            elif node not in self._checking and (node.outage or node.is_due_for_name_check):
                self._checking.add(node)
                spawn("check", self._check, node)  # a hanging server must not hold up the others

    def _refresh(self, troubled: bool) -> None:
        nodes, self._refreshed_at = list(self.topology.nodes.values()), time.monotonic()
        if self.topology.refresh(troubled):
            # A Cluster's old primary stops taking writes before the new one starts. A sentinel's does not.
            gone = self.topology.sharded or all(node.outage and node.outage.silent_for == math.inf for node in nodes)
            self.on_new_server(", ".join(node.name for node in nodes), old_may_live=not gone)
        for node in nodes:
            node.may_be_replaced = False

    def _rest(self, nodes: list[Node]) -> None:
        """An idle process seldom asks for the primary. So its next call asks first, and uses no local copy."""
        if time.monotonic() > self._refreshed_at + _RESTING_PERIOD:  # in case no sentinel answers that call
            self._refresh(False)
        self.undiscovered |= self._discovery is None
        for node in nodes:
            node.may_be_replaced, node.tracker.trusted_until = True, 0.0

    def recheck_now(self) -> None:
        for node in list(self.topology.nodes.values()):
            if node.outage:
                self._check(node, GUARDED_TIMEOUT)

    def _check(self, node: Node, timeout: float | None = None) -> None:
        try:
            if not node.outage:
                node.answers()
            elif node.has_recovered(timeout or node.timeout):
                self.events.on_recovery()
                node.restore()
                self.on_back()
        finally:
            self._checking.discard(node)


def all_or_raise(results: list[Any]) -> list[list[Any]]:
    errors = [result for result in results if type(result) is not list]
    if errors:  # of several, the one that may have run on its server says most about what is safe to repeat
        raise max(errors, key=may_have_run)
    return results


def may_have_run(error: BaseException) -> bool:
    return not isinstance(error, redis.ResponseError) and not vars(error).get("not_sent")
