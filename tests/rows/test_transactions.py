"""Nothing uncommitted is shared, and a write beats the loads that it overlaps."""

import contextlib
import threading

import pytest

from tests.helpers import Source, make_local, results, waiting
from tests.servers import Postgres, until

PRICE = "SELECT price FROM item WHERE id = 1"


class Undo(Exception):
    pass


@pytest.mark.parametrize("policy", ["default", "live"])
@pytest.mark.parametrize("where", ["around the load", "in a savepoint", "inside the load"])
def test_what_is_rolled_back_was_never_shared(shop, policy, where):
    def read():
        return shop.cached("k", lambda: shop.sql(PRICE), policy)

    def try_out(read):
        with contextlib.suppress(Undo), shop.atomic():
            shop.set_price(1, 11)
            seen = read()
            raise Undo
        return seen

    with shop.atomic() if where == "in a savepoint" else contextlib.nullcontext():
        inside = where == "inside the load"
        assert (shop.cached("k", lambda: try_out(lambda: shop.sql(PRICE)), policy) if inside else try_out(read)) == [
            (11,)
        ]
    assert shop.elsewhere(read) == [(10,)]


def test_a_transaction_sees_its_own_changes_and_others_see_them_at_the_commit(shop):
    make_local(shop.guard, lambda: shop.price(1))
    shop.read("SELECT name FROM shelf")
    with shop.atomic():
        shop.set_price(1, 11)
        shop.loads.clear()
        assert (shop.price(1), shop.elsewhere(shop.price, 1)) == (11, 10)
        shop.read("SELECT name FROM shelf")
        assert shop.loads == {"price:1": 1}
    assert shop.elsewhere(shop.price, 1) == 11


def test_a_rollback_ends_nothing(shop):
    shop.price(3), shop.price(1), shop.price(2)
    shop.loads.clear()
    with shop.atomic():
        shop.set_price(2, 21)
        with contextlib.suppress(Undo), shop.atomic():
            shop.set_price(1, 11)
            raise Undo
    assert (shop.price(1), shop.price(2), shop.loads) == (10, 21, {"price:2": 1})


@pytest.mark.parametrize("followed", [False, True])
def test_a_write_after_the_query_beats_the_load(make_shop, url, followed):
    shop, rest = make_shop(url or ""), Source(held=True)
    if followed:
        shop.price(2)
    loading = shop.start(shop.cached, "price:1", lambda: (shop.sql(PRICE)[0][0], rest())[0])
    assert rest.entered.wait(10)
    shop.set_price(1, 11)
    late = shop.start(shop.price, 1)
    waiting(shop.guard, 1)
    rest.release()
    assert (*results([loading, late]), shop.price(1)) == (10, 11, 11)


@pytest.mark.parametrize("followed", [False, True])
def test_a_write_after_the_snapshot_beats_the_load(shop, followed):
    if followed:
        shop.price(2)
    with shop.atomic():
        if shop.vendor == "postgresql":
            shop.sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        shop.sql("SELECT count(*) FROM shelf")
        shop.elsewhere(shop.set_price, 1, 11)
        assert shop.price(1) == 10
    assert shop.price(1) == 11


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["postgresql"])
def test_what_a_lagging_replica_gave_is_not_kept(make_shop, postgres):
    shop = make_shop(replica_lag=1.5)

    with Postgres(postgres) as replica, shop.replica(replica.url(shop.database.rpartition("/")[2])) as ask:

        def price():
            return shop.cached("k", lambda: ask(PRICE)[0][0])

        make_local(shop.guard, price)
        replica.ask("SELECT pg_wal_replay_pause()")
        until(lambda: replica.ask("SELECT pg_get_wal_replay_pause_state()") == "paused")
        shop.set_price(1, 11)
        assert price() == 10
        replica.ask("SELECT pg_wal_replay_resume()")
        until(lambda: ask(PRICE) == [(11,)])
        assert price() == 11
        make_local(shop.guard, price)


@pytest.mark.slow
def test_a_table_that_nobody_follows_costs_nothing_and_any_other_one_exchange(make_shop, server, monkeypatch):
    shop = make_shop()
    make_local(shop.guard, lambda: shop.price(1))
    until(lambda: shop.guard.engine.followed.may_skip("other"))
    (node,), exchanges = shop.guard.engine.store.topology.primaries(), []

    def call(io, commands, *rest, original=node.call):
        exchanges.extend([commands] * (threading.current_thread() is threading.main_thread()))
        return original(io, commands, *rest)

    monkeypatch.setattr(node, "call", call)
    for stars in range(3):
        shop.sql("INSERT INTO review (item_id, stars) VALUES (1, :stars)", stars=stars)
    assert len(exchanges) == 0
    with shop.atomic():
        for pk in range(1, 9):
            shop.set_price(pk, 1)
    assert len(exchanges) == 1
    shop.sql("INSERT INTO item (sku, price) VALUES " + ", ".join(f"('n{n}', 1)" for n in range(3000)))
    shop.sql("UPDATE item SET price = 2")
    assert len(exchanges) == 3 and shop.price(1) == 2


def test_callers_with_old_snapshots_do_not_load_one_after_another(shop):
    shop.price(2), shop.price(2)
    all_have_read, is_written, first, together = (
        threading.Barrier(6),
        threading.Event(),
        Source(held=True),
        threading.Barrier(4),
    )

    def load():
        price = shop.sql(PRICE)
        together.wait(20) if first.calls else first()
        return price

    def request():
        with shop.atomic():
            if shop.vendor == "postgresql":
                shop.sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            shop.sql("SELECT name FROM shelf")
            all_have_read.wait(20), is_written.wait(20)
            return shop.cached("k", load)

    callers = [shop.start(request) for _ in range(5)]
    all_have_read.wait(20)
    shop.set_price(1, 11)
    is_written.set()
    waiting(shop.guard, 4)
    first.release()
    assert results(callers) == [[(10,)]] * 5 and shop.cached("k", lambda: shop.sql(PRICE)) == [(11,)]
