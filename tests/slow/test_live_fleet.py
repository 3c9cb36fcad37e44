"""Live entries across processes and servers, under load and in an outage."""

import contextlib
import itertools
import time

import pytest

from tests.helpers import healthy, make_local, processes, results, run_script, spawn
from tests.servers import ClusterSet, Redis, Twemproxy, until
from tests.sites.shops import open_shop

WRITER = """
import sys
from tests.sites.shops import open_shop
open_shop(*sys.argv[1:]).__enter__().set_price(1, 11)  # it is never closed
"""


def test_a_script_that_writes_and_exits_ends_the_entry(shop, orm, server):
    make_local(shop.guard, lambda: shop.price(1))
    run_script(WRITER, orm, shop.database, server.url)
    assert shop.price(1) == 11


def busy_reader(orm, database, location, ready, stop, reports):
    with open_shop(orm, database, location) as shop:
        loads, calls = [], []

        def load():
            began, (price,) = time.monotonic(), shop.sql("SELECT price FROM item WHERE id = 1")[0]
            time.sleep(0.03)
            loads.append((began, time.monotonic()))
            return price

        def call_again_and_again():
            while not stop.is_set():
                calls.append((time.monotonic(), shop.cached("hot", load)))
                time.sleep(0.002)

        shop.price(2), shop.price(2)
        ready.wait(60)
        results([shop.start(call_again_and_again) for _ in range(8)])
        reports.put((loads, calls))


@pytest.mark.parametrize("vendor", ["postgresql"])
def test_200_writes_a_second_cause_one_load_at_a_time_and_no_old_value(shop, orm, server):
    ready, stop, reports, written = spawn.Barrier(3), spawn.Event(), spawn.Queue(), []
    with processes(2, busy_reader, orm, shop.database, server.url, ready, stop, reports):
        ready.wait(60)
        began = time.monotonic()
        for price in range(100, 500):
            shop.set_price(1, price)
            written.append((time.monotonic(), price))
            time.sleep(max(began + len(written) / 200 - time.monotonic(), 0))
        stop.set()
        loads, calls = (
            sorted(sum(each, [])) for each in zip(reports.get(timeout=60), reports.get(timeout=60), strict=True)
        )
    assert len(loads) > 10 and len(calls) > 3 * len(loads)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(loads))
    for called_at, price in calls:
        assert price >= max((each for at, each in written if at < called_at), default=10)
        # It came from no later load than the second that began after the call. The first is the usual one.
        ends = [end for start, end in loads if start > called_at][1:2]
        assert not ends or price <= min((each for at, each in written if at > ends[0]), default=500)


@pytest.mark.parametrize("vendor", ["sqlite"])
def test_a_write_works_while_redis_is_away_and_is_not_forgotten(make_shop):
    with Redis() as server:
        shop = make_shop(server.url)
        make_local(shop.guard, lambda: shop.price(1))
        server.freeze()
        for price in (11, 12):
            shop.set_price(1, price)
            assert (shop.price(1), shop.price(1)) == (price, price)
        server.thaw()
        until(lambda: healthy(shop.guard))
        make_local(shop.guard, lambda: shop.price(1))
        assert shop.price(1) == 12


@pytest.mark.parametrize(("orm", "vendor"), [("django", "sqlite")])
@pytest.mark.parametrize("kind", ["cluster", "proxy"])
def test_on_several_servers(make_shop, kind):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        shop = make_shop(enter(ClusterSet() if kind == "cluster" else Twemproxy(enter(Redis()), enter(Redis()))).url)

        def total():
            return shop.cached("total", lambda: sum(map(shop.price, range(1, 9))), "default")

        until(lambda: (shop.loads.clear(), total(), not shop.loads)[2])
        shop.set_price(1, 11)
        assert (total(), total(), shop.loads) == (361, 361, {"total": 1, "price:1": 1})
        shop.guard.invalidate("price:5")
        assert (total(), shop.loads["total"]) == (361, 2)
