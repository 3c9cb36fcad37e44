"""Invalidations that could not be sent. No call on a key goes ahead of the one that is queued for it."""

import contextlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import redis
from redis.exceptions import NoPermissionError

from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import PerProcess, at_exit
from cacheguard.runtime.semaphore import Semaphore
from cacheguard.runtime.threads import Ticker, log
from cacheguard.stores.keys import (
    DEPENDENTS,
    LEASE,
    META,
    OURS,
    STAMP,
    companion_suffix,
    dependents_key,
    is_companion,
    owner,
    route_of,
)
from cacheguard.stores.marks import EVERYTHING, ROWS, notice_key, split, stamp_key
from cacheguard.stores.redis import scripts
from cacheguard.stores.redis.client.connection import Command
from cacheguard.stores.redis.client.node import GUARDED_TIMEOUT, not_sent
from cacheguard.stores.redis.client.router import BATCH, Router, all_or_raise
from cacheguard.stores.watch import Events

MAX_BYTES = 4_000_000  # about 25,000 keys
FILTER = f"{OURS}filter:"
_OVERHEAD = 120


class _Queued(NamedTuple):
    any_value: bool  # delete the key whatever it holds, rather than only a loaded value
    serial: int


class Backlog(PerProcess):
    def __init__(self, router: Router, events: Events) -> None:
        self._router, self._events, self._ticker = router, events, Ticker("backlog", 0.2, self._tick)
        self.keys: dict[str, _Queued] = {}
        self._size = self._serial = 0
        self.everything = 0  # not 0: every loaded value must go
        self.active = False
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock, self._sending = threading.RLock(), Semaphore(1)
        # A forked child must not read the old values either. But only its parent may delete plain ones.
        self.keys = {key: queued._replace(any_value=key.startswith(OURS)) for key, queued in self.keys.items()}

    def queue(self, keys: Iterable[str] | None, any_value: bool = False) -> None:
        """None stands for every loaded value."""
        with self._lock:
            self._serial, self.active = self._serial + 1, True
            for key in map(stamp_key, keys or ()):
                before = self.keys.get(key)
                if not before and self._size >= MAX_BYTES:
                    keys = None
                    break
                self.keys[key] = _Queued(
                    any_value or key.startswith(OURS) or bool(before and before.any_value), self._serial
                )
                self._size += 0 if before else len(key) + _OVERHEAD
            self.everything = self._serial if keys is None else self.everything
            at_exit.add(self.close)
        self._ticker.start()

    async def send_before(self, io: IO, keys: Sequence[str], timeout: float | None) -> None:
        self._ticker.start()
        # A plain call need not wait for one that only drops loaded values.
        if due := [key for key in keys if (queued := self.keys.get(key)) and (queued.any_value or timeout)]:
            for key in due:
                self._router.topology.primary(key).check(timeout)
            await self._send(io, due, timeout)

    def send_all(self) -> None:
        if self.keys:
            run(self._router.discover(SYNC))
        keys = [key for key in list(self.keys) if not self._router.is_down(key)]
        for start in range(0, len(keys), BATCH):
            with contextlib.suppress(redis.RedisError):
                run(self._send(SYNC, keys[start : start + BATCH], GUARDED_TIMEOUT))

    def close(self) -> None:
        """The process or the guard ends. One last try, then log what was lost."""
        self._ticker.stop()
        at_exit.discard(self.close)
        if self.active:
            self._router.recheck_now()
            self.send_all()
        if self.active:
            log.error(
                "This process ends with %s invalidations that Redis never got. Unless Redis restarts or fails over, "
                "old values may be served until they expire.",
                "many" if self.everything else len(self.keys),
            )

    async def _send(self, io: IO, keys: Sequence[str], timeout: float | None) -> None:
        # One sender at a time: a second, late DEL could delete what was written after the first.
        ticket = object()
        try:
            try:
                if not self._sending.enter(ticket) and not await self._sending.wait(io, ticket, GUARDED_TIMEOUT):
                    raise not_sent(redis.TimeoutError("Redis is still being told of earlier invalidations."))
                due = {key: queued for key in keys if (queued := self.keys.get(key))}
                work = [(key, erase(key) if queued.any_value else drop_loaded(key)) for key, queued in due.items()]
                results = await self._router.try_each(io, work, timeout, True)
                self._sent({key: due[key] for key, result in zip(due, results, strict=True) if type(result) is list})
                all_or_raise(results)
            finally:
                self._sending.leave(ticket)
        except BaseException:
            self._sending.leave(ticket)  # again, in case a signal handler raised in the middle of that
            raise

    def _sent(self, keys: Mapping[str, _Queued], everything: int = 0) -> None:
        """What was queued again meanwhile stays."""
        for key in keys:
            self._router.forget(watched_key(key), dependents_key(key))
        with self._lock:
            for key, queued in keys.items():
                if key in self.keys and self.keys[key] == queued:
                    del self.keys[key]
                    self._size -= len(key) + _OVERHEAD
            self.everything = 0 if self.everything == everything else self.everything
            self.active = self.everything != 0 or self.keys != {}
            if not self.active:
                at_exit.discard(self.close)

    def _tick(self) -> None:
        self.send_all()
        if self.everything and all(self._router.servers().values()):
            with contextlib.suppress(redis.RedisError):
                run(self._drop_everything(self.everything))

    async def _drop_everything(self, serial: int) -> None:
        # Leases first, or a load could store an old value behind the scan.
        for prefix in (f"{LEASE}[{{=#]", f"{META}[{{=#]", f"{DEPENDENTS}[{{=#]", STAMP, FILTER):
            async for found in self._router.scan_batches(SYNC, f"{prefix}*"):
                work = [
                    (route_of(name), drop_loaded(owner(name)) if is_companion(name) else erase(name)) for name in found
                ]
                # Another site's keys in the same database may be beyond our rights.
                results = await self._router.try_each(SYNC, work, None, True)
                all_or_raise([result for result in results if not isinstance(result, NoPermissionError)])
        self._events.on_flush()
        self._sent({}, serial)
        log.warning("Redis missed more invalidations than could be kept, so every loaded value was dropped.")


def erase(key: str) -> list[Command]:
    """Delete a key. The replies: 1 if there was a lease, 1 if there was a value, and one of no interest.

    The lease goes first, or its holder could store between the commands.
    """
    if key.startswith(ROWS):
        return [("PING",), write_marks([key])]
    if key.startswith(OURS):
        return (
            [("PING",), ("DEL", key), ("DEL", watched_key(key))]
            if key.startswith(FILTER)
            else [("PING",), ("DEL", key)]
        )
    suffix = companion_suffix(key)
    return [("DEL", LEASE + suffix), ("DEL", key), ("DEL", META + suffix, DEPENDENTS + suffix)]


def rows_script(space: str, keys: Sequence[str], *args: str | bytes) -> Command:
    own = (f"{space}#followed", f"{space}#log", notice_key(space), space + EVERYTHING)
    return ("EVALSHA", scripts.ROWS, str(len(own) + len(keys)), *own, *keys, *args)


def write_marks(keys: Sequence[str]) -> Command:
    """The keys are of one space."""
    return rows_script(split(keys[0])[0], list(map(stamp_key, keys)), "write", *(split(key)[1] for key in keys))


def watched_key(key: str) -> str:
    return f"{key}:stamp" if key.startswith(FILTER) else key


def drop_loaded(key: str) -> list[Command]:
    suffix = companion_suffix(key)
    return [("EVALSHA", scripts.DROP_LOADED, "4", key, META + suffix, LEASE + suffix, DEPENDENTS + suffix)]
