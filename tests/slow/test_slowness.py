"""Our own slowness is no outage."""

import asyncio
import time

import pytest

from tests.helpers import Source, counted, run_script


@pytest.mark.parametrize(("tasks", "blocked_for"), [(300, 0.6), (300, 2.5), (20_000, 0), (20_000, 0.6)])
def test_a_crowd_of_tasks_on_a_blocked_loop_causes_no_load(server, make_guard, tasks, blocked_for):
    guard, source, keys = make_guard(server.url), Source("loaded again"), [f"k{n}" for n in range(tasks)]
    filler = make_guard(server.url, local_memory=0)
    for key in [*keys, "price"]:
        filler.get_or_load(key, lambda: "stored")

    async def block():
        time.sleep(blocked_for)

    async def invalidate():
        await guard.ainvalidate("price")
        return server.client.exists("price")

    async def main():
        return await asyncio.gather(*(guard.aget_or_load(key, source) for key in keys), invalidate(), block())

    *values, still_there, _ = asyncio.run(main())
    assert (set(values), source.calls, still_there, counted(guard, "outage_reads")) == ({"stored"}, 0, 0, 0)
    assert len(server.client.client_list()) < 70


def test_a_sync_call_on_a_loop_whose_tasks_hold_every_connection_goes_through(server, make_guard):
    guard = make_guard(f"{server.url}?max_connections=2")
    guard.get_or_load("k", lambda: "stored", local=False)

    async def sync_call():
        return guard.get_or_load("k", Source(), local=False)

    async def main():
        server.client.client_pause(200)  # so that the tasks are still waiting for their replies
        return await asyncio.gather(*(guard.aget_or_load(f"k{n}", lambda: "task") for n in range(20)), sync_call())

    assert asyncio.run(main()) == [*["task"] * 20, "stored"] and counted(guard, "outage_reads") == 0


def test_a_blocked_gevent_hub_causes_no_load(server):
    program = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, cacheguard
filler, guard, keys = cacheguard.Guard(sys.argv[1]), cacheguard.Guard(sys.argv[1]), [f"k{n}" for n in range(300)]
for key in keys:
    filler.get_or_load(key, lambda: "stored")
for _ in range(2):  # while connections are being opened, and with open ones
    crowd = [gevent.spawn(guard.get_or_load, key, lambda: "loaded again", local=False) for key in keys]
    gevent.spawn(monkey.get_original("time", "sleep"), 0.8)
    print({each.get() for each in crowd})
"""
    assert run_script(program, server.url).stdout.split() == ["{'stored'}"] * 2
