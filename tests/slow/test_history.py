"""A seeded history: processes read and write in every way, over a bad network, under interruptions and a restart.

Each value names its key and its row's version. No read may give another key's value, or a version that was replaced
more than the stated slack of one second earlier. A process always reads its own writes.
"""

import asyncio
import contextlib
import os
import random
import signal
import time
import traceback
import warnings

import pytest
import redis

from tests.helpers import processes, spawn, start
from tests.servers import Network, Redis, until

KEYS, WORKERS, SECONDS = 48, 3, 12
SLACK = 1.25  # with the time of a load that began before the write
REST = 1.8  # between bursts of writes to one key, so that an old value stays long enough to be caught


class Interrupted(Exception):
    pass


class History:
    def __init__(self):
        self.rows = spawn.Array("q", KEYS, lock=False)
        self.settled = spawn.Array("q", KEYS, lock=False)  # the version whose invalidation Redis had, SLACK ago
        self.tally = spawn.Array("q", 4 * WORKERS, lock=False)  # reads, hits, writes and interruptions of each
        self.workers, self.faults, self.over = spawn.Value("i", 0), spawn.Queue(), spawn.Event()

    def is_rich_enough(self):
        return min(self.settled) > 0 and self.total(1) > 1000 and self.total(3) > 100

    def total(self, column):
        return sum(self.tally[column::4])


class Worker:
    def __init__(self, history, seed):
        from django.core.cache import caches

        cache = caches["default"]  # not the proxy, whose lock an interruption can leave held
        with history.workers.get_lock():
            self.number, history.workers.value = history.workers.value, history.workers.value + 1
        self.history, self.cache, self.guard, self.seed = history, cache, cache.guard, seed
        self.written, self.settling = {}, []

    def read(self, chance, loop=None):
        index = chance.randrange(KEYS)
        key, loaded = f"row:{index}:", []
        least = max(self.history.settled[index], self.written.get(index, 0))

        def load():
            loaded.append(self.history.rows[index])
            time.sleep(chance.choice([0, 0, 0.002, 0.02]))
            return key, loaded[0]

        if loop:
            value = loop.run_until_complete(self.cache.aget_or_set(key, load))
        elif chance.random() < 0.2:
            if (value := self.cache.get(key)) is None:
                self.cache.set(key, value := load())
        else:
            value = self.cache.get_or_set(key, load)
        assert value[0] == key and value[1] >= least, f"{key} gave {value}, and not version {least} or newer"
        self.count(0)
        self.count(1, not loaded)

    def plain(self, chance):
        key = f"session:{chance.randrange(20)}"
        self.cache.set(key, key) if chance.random() < 0.3 else None
        assert self.cache.get(key, key) == key

    def write(self, index, chance):
        key, guard = f"row:{index}:", self.guard
        self.history.rows[index] = version = self.history.rows[index] + 1
        tell = chance.choice(
            [
                lambda: guard.invalidate(key),
                lambda: guard.invalidate_tags(key),
                lambda: guard.put(key, (key, version)),
                lambda: asyncio.run(guard.ainvalidate(key)),
                lambda: self.cache.delete(key),
                lambda: self.cache.delete_many([key, "another"]),
                lambda: self.cache.set_many({key: (key, version)}),
                lambda: self.cache.delete_pattern(f"{key}*") if chance.random() < 0.2 else guard.invalidate(key),
            ]
        )
        with contextlib.suppress(redis.RedisError):  # a plain call raises, and is sent later all the same
            tell()
        self.written[index] = version
        self.count(2)
        return version

    def is_sent(self, key):
        backlog = self.guard.engine.store.backlog
        return not backlog.everything and not backlog.keys.keys() & {
            self.guard.engine.full_key(key),
            self.guard.engine.resolver.tag_key(key),
        }

    def count(self, column, amount=1):
        self.history.tally[4 * self.number + column] += amount

    def keep_writing(self):
        chance, due = random.Random(f"{self.seed} {self.number} writes"), {}
        while not self.history.over.wait(0.02):
            now = time.monotonic()
            while self.settling and self.settling[0][0] < now:
                _, index, version = self.settling.pop(0)
                self.history.settled[index] = version
            index = chance.randrange(self.number, KEYS, WORKERS)
            if now > due.get(index, 0):
                for _ in range(3):
                    version = self.write(index, chance)
                    time.sleep(chance.choice([0, 0.001, 0.005]))
                until(lambda index=index: self.is_sent(f"row:{index}:"), 60)
                self.settling.append((time.monotonic() + SLACK, index, version))
                due[index] = time.monotonic() + REST

    def keep_reading(self, name, loop=None):
        chance = random.Random(f"{self.seed} {self.number} {name}")
        while not self.history.over.wait(0.0005):
            self.read(chance, loop)

    def keep_being_interrupted(self):
        def handler(number, frame):
            raise Interrupted

        chance = random.Random(f"{self.seed} {self.number} main")
        signal.signal(signal.SIGALRM, handler)
        while not self.history.over.wait(0.0005):
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-2))
                    self.read(chance)
                    self.plain(chance)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except Interrupted:
                self.count(3)
            except redis.RedisError:
                pass


def work(history, url, seed):
    import django

    os.environ["SITE_REDIS"] = url
    os.environ["SITE_CACHEGUARD"] = '{"KEYS": {"row:{n}:": {"tags": ["row:{n}:"], "stale": 60, "stale_if_error": 60}}}'
    django.setup()
    warnings.simplefilter("ignore")
    worker = Worker(history, seed)

    def reporting(function, *args):
        try:
            function(*args)
        except BaseException:
            history.faults.put(traceback.format_exc())

    start(reporting, worker.keep_writing)
    start(reporting, worker.keep_reading, "thread")
    start(reporting, worker.keep_reading, "loop", asyncio.new_event_loop())
    reporting(worker.keep_being_interrupted)
    time.sleep(60)


@pytest.mark.parametrize("seed", [1, 2])
def test_no_other_keys_value_and_no_old_value(seed):
    history, chance = History(), random.Random(seed)

    def fate(packet, to_server):
        luck = chance.random()
        return None if luck < 0.001 else 1.5 if luck < 0.0012 else 0.03 if luck < 0.005 else 0

    with Redis() as server, Network(server.port, fate) as network, processes(WORKERS, work, history, network.url, seed):
        until(lambda: history.workers.value == WORKERS, 60)
        time.sleep(SECONDS / 4)
        server.client.save()
        time.sleep(SECONDS / 4)
        server.kill()
        server.start()
        time.sleep(SECONDS / 2)
        until(lambda: history.is_rich_enough() or not history.faults.empty(), 30)
        history.over.set()
        assert history.faults.empty(), history.faults.get()
