"""What cacheguard costs Redis, which a fleet cannot scale as it does its workers."""

import logging
import os
import time
from collections.abc import Callable

import redis

from cacheguard import Guard
from cacheguard.stores.keys import META, companion_suffix

from .servers import redis_server

READS, ENTRIES, IDLE_SECONDS = 30_000, 50_000, 60
VALUE = "x" * 85  # 100 bytes, pickled


def _cost(server: redis.Redis, read: Callable[[], object]) -> tuple[float, float]:
    """Redis's CPU time and command time for each read, the least of five rounds."""
    rounds = []
    for _ in range(5):
        server.config_resetstat()
        before = server.info("cpu")
        for _ in range(READS // 5):
            assert read() == VALUE
        after, commands = server.info("cpu"), server.info("commandstats")
        cpu = sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user"))
        # A script's time includes that of its commands.
        top = ["cmdstat_evalsha"] if commands.get("cmdstat_evalsha", {}).get("calls", 0) > READS / 10 else commands
        rounds.append(
            (cpu, sum(commands[name]["usec"] for name in top if name[8:] not in ("info", "config|resetstat")))
        )
    return min(cpu for cpu, _ in rounds), min(usec for _, usec in rounds)


def _memory(server: redis.Redis, store: Callable[[str], object]) -> int:
    server.flushall()
    before = server.info("memory")["used_memory"]
    for pk in range(ENTRIES):
        store(f":1:product:{pk}")
    return server.info("memory")["used_memory"] - before


def _with_meta(server: redis.Redis, key: str, data: bytes) -> None:
    server.set(key, data, ex=300)
    server.set(META + companion_suffix(key), 0, ex=300)  # Redis keeps a small number at no cost


def main() -> None:
    logging.disable()  # filling the cache is a surge of loads
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # across cores, most of Redis's time is waking up
    with redis_server() as (port, _):
        server, guard = redis.Redis(port=port), Guard(f"redis://127.0.0.1:{port}/0")
        codec = guard.engine.codec
        ours = _cost(server, lambda: guard.get_or_load("k", lambda: VALUE, local=False))
        get = _cost(server, lambda: codec.loads(server.get("k")))
        print(f"CPU for a hit that is not local, against a GET: {ours[0] / get[0]:.2f}x")
        print(f"The same in command time: {ours[1] / get[1]:.1f}x")
        tagged = _cost(server, lambda: guard.get_or_load("tagged", lambda: VALUE, local=False, tags=["tag"]))
        print(f"The same CPU for an entry with a tag: {tagged[0] / get[0]:.2f}x")
        loaded = _memory(server, lambda key: guard.get_or_load(key, lambda: VALUE))
        plain = _memory(server, lambda key: server.set(key, codec.dumps(VALUE), ex=300))
        print(f"Memory for a 100-byte entry, against django-redis's SET: {loaded / plain:.2f}x")
        bare = _memory(server, lambda key: _with_meta(server, key, codec.dumps(VALUE)))
        print(f"The same with a meta that holds nothing: {bare / plain:.2f}x")
        print(f"Bytes for each entry: {plain // ENTRIES}, {bare // ENTRIES} with that, {loaded // ENTRIES} with ours")
        time.sleep(30)  # until no key is hot
        before = server.info("stats")["total_commands_processed"]
        time.sleep(IDLE_SECONDS)
        commands = server.info("stats")["total_commands_processed"] - before - 1
        print(f"Commands a second from an idle worker: {commands / IDLE_SECONDS:.2f}")
        guard.close()


if __name__ == "__main__":
    main()
