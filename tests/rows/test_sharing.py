"""The queries of a request under a live policy, in Django and in Flask with SQLAlchemy."""

import contextlib
import contextvars
import datetime
import decimal
import pickle
import re
import threading
import time
import uuid

import pytest
from django.db import connections

from cacheguard import testing
from cacheguard.rows.answers import AnswerCodec
from cacheguard.rows.settings import Settings
from tests.helpers import Source, counted, results, waiting
from tests.rows.test_live import ONE, SHELF
from tests.rows.test_writes import on_django, on_postgresql
from tests.servers import Redis, until


@pytest.fixture
def shop(make_shop):
    return make_shop(views={"shop": "live"})


def asked(shop, view, times=3, **options):
    """The view's result, and how many of its queries the database saw, in the last of some requests."""
    for _ in range(times):
        shop.sent.clear()
        seen = shop.visit(view, **options)
    return seen.result, len(shop.sent)


def test_the_view_runs_each_time_and_its_queries_only_after_a_write(shop):
    runs = Source()

    def view():
        return runs(), shop.query("get", 1, 1), shop.sql(SHELF), shop.query("by sku", 77, 1)

    assert asked(shop, view) == (("v1", 10, [(1, 10), (5, 50)], []), 0) and runs.calls == 3
    assert re.search(r"; spared=3; sent=0$", shop.visit(view).status)
    shop.set_price(5, 51)
    assert asked(shop, view, 1) == (("v1", 10, [(1, 10), (5, 51)], []), 1)
    assert counted(shop.guard, "spared") >= 8


def test_every_kind_of_query_gives_what_it_gives_uncached(shop):
    shop.write("label", 1, 1)
    for name in shop.queries:
        assert asked(shop, lambda name=name: shop.query(name, 1, 1)) == (shop.query(name, 1, 1), name == "iterator"), (
            name
        )


@pytest.mark.parametrize("options", [{"method": "POST"}, {"name": "other"}])
def test_other_requests_share_nothing_and_get_nothing(shop, options):
    asked(shop, lambda: shop.sql(ONE))
    assert asked(shop, lambda: shop.sql(ONE), **options)[1] == 1
    shop.sent.clear()
    assert (shop.sql(ONE), len(shop.sent)) == ([(10,)], 1)


NEVER = {
    "sqlite": ["datetime('now')", "datetime()", "CURRENT_TIMESTAMP", "strftime('%s')", "changes()"],
    "postgresql": ["now()", "CURRENT_DATE", "'today'::date", "user", "pg_backend_pid()", "nextval('item_id_seq')"],
}


def test_what_depends_on_more_than_rows_goes_to_the_database(shop):
    shop.sql("CREATE VIEW prices AS SELECT price FROM item")
    reads = [f"SELECT {each} FROM item WHERE id = 1" for each in ["random()", *NEVER[shop.vendor]]]
    reads += ["SELECT 1", "SELECT * FROM prices"]
    reads += [f"{ONE} FOR {lock}" for lock in ("UPDATE", "KEY SHARE")] * (shop.vendor == "postgresql")
    assert {sql: asked(shop, lambda sql=sql: shop.sql(sql))[1] for sql in reads} == dict.fromkeys(reads, 1)
    moment = "datetime(:at)" if shop.vendor == "sqlite" else "CAST(:at AS timestamp)"
    assert asked(shop, lambda: shop.sql(f"SELECT {moment} FROM item", at="now"))[1] == 1


def test_so_do_sessions(shop, orm):
    table = "django_session" if orm == "django" else "sessions"
    shop.sql(f"CREATE TABLE {table} (session_key text PRIMARY KEY)")
    assert asked(shop, lambda: shop.sql(f"SELECT * FROM {table}"))[1] == 1


@pytest.mark.parametrize(("rows", "width"), [(2500, 1), (2, 600_000)])
@pytest.mark.slow
def test_and_large_results_which_arrive_whole(shop, server, rows, width):
    shop.sql("CREATE TABLE big (id int, body text)")
    shop.sql("INSERT INTO big VALUES " + ", ".join(f"({n}, '{'x' * (width + n % 2)}')" for n in range(rows)))
    assert asked(shop, lambda: shop.sql("SELECT * FROM big")) == (shop.sql("SELECT * FROM big"), 1)
    assert server.client.keys("*query*") in ([], server.client.keys("~cg:m*query*"))


def test_a_transaction_sends_the_tables_that_it_has_changed_and_shares_the_rest(shop):
    def view():
        with contextlib.suppress(ZeroDivisionError), shop.atomic():
            shop.set_price(1, 11)
            seen = shop.sql(ONE), shop.sql("SELECT name FROM label")[0]
            raise ZeroDivisionError
        return seen

    asked(shop, lambda: shop.sql(ONE))
    assert asked(shop, view) == (([(11,)], ("new",)), 1)
    assert asked(shop, lambda: shop.sql(ONE), 1) == ([(10,)], 0)


@on_postgresql
@pytest.mark.parametrize(
    "setting",
    [
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "SET LOCAL ROLE shop",
        "SELECT set_config('timezone', 'Asia/Tokyo', true)",
        "CREATE TEMP TABLE item ON COMMIT DROP AS SELECT 1 AS id, 10 AS price",
    ],
)
def test_a_connection_that_differs_from_the_others_is_given_nothing(shop, setting):
    def view():
        with shop.atomic():
            shop.sql(setting)
            shop.sent.clear()
            return shop.sql(ONE)

    asked(shop, lambda: shop.sql(ONE))
    assert asked(shop, view, 1) == ([(10,)], 1)


@on_postgresql
def test_tenants_whom_only_the_search_path_tells_apart_share_nothing(shop):
    shop.sql("CREATE SCHEMA other; CREATE TABLE other.item AS SELECT 1 AS id, 99 AS price")

    def view(schema):
        with shop.atomic():
            shop.sql(f"SET LOCAL search_path = {schema}")
            return shop.sql(ONE)[0][0]

    assert [shop.visit(lambda each=each: view(each)).result for each in ("public", "other") * 2] == [10, 99] * 2
    assert asked(shop, lambda: shop.sql("SELECT price FROM other.item")) == ([(99,)], 0)


@on_postgresql
def test_values_keep_their_types_and_each_caller_has_its_own(shop):
    shop.sql(
        "CREATE TABLE kinds AS SELECT 1.50 a, now() b, gen_random_uuid() c, 'x'::bytea d, ARRAY[1] e, '::1'::inet f"
    )

    def view():
        (row,) = shop.sql("SELECT * FROM kinds")
        row[4].append(2)
        return repr(row)

    assert asked(shop, view, 8) == (view(), 0)
    assert asked(shop, lambda: shop.sql("SELECT int4range(1, id) FROM item WHERE id = 2")[0][0].upper) == (2, 1)


def test_an_answer_from_redis_cannot_name_other_classes():
    values = (decimal.Decimal(1), uuid.uuid4(), datetime.date.today())
    assert AnswerCodec().loads(b"[1]" + pickle.dumps(([], [values], 1))).rows == (values,)
    with pytest.raises(KeyError):
        AnswerCodec().loads(b"[1]" + pickle.dumps(([], [(len,)], 1)))


@pytest.mark.parametrize("inlined", [False, True])
@pytest.mark.slow
def test_a_query_that_never_repeats_is_left_alone(shop, server, inlined):
    def view():
        now = time.time_ns()
        shop.sql(f"SELECT id FROM item WHERE price < {now if inlined else ':now'}", **{} if inlined else {"now": now})
        return shop.sql(ONE)

    assert asked(shop, view, 200) == ([(10,)], 1)
    assert len(server.client.keys("~cg:m*query*")) < 70 and counted(shop.guard, "leases") < 70


@pytest.mark.slow
def test_so_is_one_whose_rows_change_faster_than_it_is_read_until_they_stop(shop):
    for price in range(100):
        shop.set_price(1, price)
        assert shop.visit(lambda: shop.sql(ONE)).result == [(price,)]
    assert counted(shop.guard, "leases") < 20
    assert asked(shop, lambda: shop.sql(ONE), 20)[1] == 0


def test_a_crowd_runs_it_once_and_only_the_loader_gets_its_error(shop):
    asked(shop, lambda: shop.sql(ONE))
    shop.set_price(1, 11)
    shop.sent.clear()
    shop.before_select = held = Source(OSError("this connection's"), held=True)
    first = shop.start(shop.visit, lambda: shop.sql(ONE))
    assert held.entered.wait(10)
    crowd = [shop.start(shop.visit, lambda: shop.sql(ONE)) for _ in range(10)]
    waiting(shop.guard, 10)
    shop.before_select = None
    held.release()
    assert [seen.result for seen in results(crowd)] == [[(11,)]] * 10 and len(shop.sent) == 2
    assert isinstance(first.exception(10), OSError)


def test_a_page_is_no_older_than_its_queries_allow(make_shop):
    shop = make_shop(views={"shop": {"live": True, "ttl": 100, "jitter": 0}})
    asked(shop, lambda: shop.sql(ONE))
    shop.sql_from_outside("UPDATE item SET price = 11")
    testing.advance(shop.guard, 60)
    assert [shop.visit(lambda: shop.sql(ONE), guest=True).text for _ in range(2)] == ["[(10,)]"] * 2
    testing.advance(shop.guard, 41)
    assert shop.visit(lambda: shop.sql(ONE), guest=True).text == "[(11,)]"


def test_a_page_that_was_made_of_hits_ends_with_their_rows(shop):
    asked(shop, lambda: shop.sql(ONE))
    assert [shop.visit(lambda: shop.sql(ONE), guest=True).status for _ in range(2)][1] == "cacheguard; hit"
    shop.guard.purge_url("/elsewhere")
    assert shop.visit(lambda: shop.sql(ONE), guest=True).status == "cacheguard; hit"
    shop.set_price(1, 11)
    assert shop.visit(lambda: shop.sql(ONE), guest=True).text == "[(11,)]"


@pytest.mark.parametrize("how", ["purge_url", "purge_view", "invalidate_tags"])
def test_a_purge_reaches_the_queries_too(make_shop, how):
    shop = make_shop(views={"shop": {"live": True, "tags": ["shop"]}})
    asked(shop, lambda: shop.sql(ONE), guest=True)
    shop.sql_from_outside("UPDATE item SET price = 11")
    getattr(shop.guard, how)("/shop" if how == "purge_url" else "shop")
    assert shop.visit(lambda: shop.sql(ONE), guest=True).text == "[(11,)]"


def test_another_load_inside_the_view_asks_the_database(shop):
    asked(shop, lambda: shop.sql(ONE))
    shop.sql_from_outside("UPDATE item SET price = 11")
    assert shop.visit(lambda: shop.cached("k", lambda: shop.sql(ONE), "strong")).result == [(11,)]


@pytest.mark.parametrize(("more", "text"), [({}, "Temporarily unavailable.\n"), ({"fallback": "Soon."}, "Soon.")])
def test_the_policys_limits_hold(make_shop, more, text):
    shop = make_shop(views={"shop": {"live": True, "rate": "2/minute", **more}})
    seen = [shop.visit(lambda pk=pk: shop.query("get", pk, 1)).text for pk in (1, 2, 3)]
    assert seen == ["10", "20", text]


def test_a_budget_counts_requests_and_a_render_takes_one_slot(make_shop):
    shop = make_shop(views={"shop": {"live": True, "miss_budget": "2/minute", "max_loads": 1}})
    assert shop.visit(lambda: [shop.query("get", pk, 1) for pk in (1, 2, 3)]).text == "[10, 20, 30]"
    assert shop.visit(lambda: [shop.query("get", pk, 1) for pk in (4, 5, 6)], guest=True).text == "[40, 50, 60]"
    assert shop.visit(lambda: shop.query("get", 7, 1)).text == "Too many requests.\n"


def test_an_old_answer_stands_in_for_a_failing_database(make_shop):
    shop = make_shop(views={"shop": {"live": True, "ttl": 10, "stale_if_error": 600}})
    asked(shop, lambda: shop.sql(ONE))
    testing.advance(shop.guard, 60)
    shop.before_select = Source(OSError())
    assert shop.visit(lambda: shop.sql(ONE)).result == [(10,)]


@pytest.mark.parametrize("vendor", ["sqlite"])
def test_while_redis_is_away(make_shop):
    with Redis() as server:
        shop = make_shop(server.url, views={"shop": "live"})
        server.kill()
        assert asked(shop, lambda: (shop.sql(ONE), shop.sql(ONE)), 1) == (([(10,)], [(10,)]), 1)
        shop.set_price(1, 11)
        assert shop.visit(lambda: shop.sql(ONE)).result == [(11,)]


@on_postgresql
@pytest.mark.parametrize(
    "lock", ["SELECT id FROM shelf WHERE id = 1 FOR UPDATE", "SELECT pg_advisory_xact_lock(1)", "LOCK shelf"]
)
def test_what_is_read_under_a_lock_comes_from_the_database(shop, lock):
    def view():
        with shop.atomic():
            shop.sql(lock)
            seen = shop.sql(ONE)
        return seen, shop.sql(ONE)

    asked(shop, lambda: shop.sql(ONE))
    shop.sql_from_outside("UPDATE item SET price = 11")
    assert shop.visit(view).result == ([(11,)], [(10,)])


@on_postgresql
@pytest.mark.parametrize(
    "how", ["SET LOCAL TIME ZONE '{}'", "/* why */ SET timezone = '{}'", "SELECT set_config('TimeZone', '{}', true)"]
)
def test_connections_share_with_those_that_have_the_same_settings(shop, how):
    shop.sql("CREATE TABLE sale AS SELECT timestamptz '2024-01-01 20:00Z' AS at")

    def day(zone):
        with shop.atomic():
            shop.sql(how.format(zone))
            if "LOCAL" in how or "true" in how:
                return shop.sql("SELECT extract(day FROM at) FROM sale")[0][0]
        return shop.sql("SELECT extract(day FROM at) FROM sale")[0][0]

    seen = [shop.visit(lambda zone=zone: day(zone)) for zone in ("UTC", "Asia/Tokyo") * 3]
    assert [each.result for each in seen] == [1, 2] * 3 and "spared=1" in seen[-1].status


@on_postgresql
def test_a_tenant_whose_schema_is_newer_than_the_entry(shop):
    def view():
        with shop.atomic():
            shop.sql("SET LOCAL search_path = other")
            return shop.sql(ONE)

    asked(shop, lambda: shop.sql(ONE))
    shop.sql_from_outside("CREATE SCHEMA other; CREATE TABLE other.item AS SELECT 1 AS id, 99 AS price")
    assert shop.visit(view).result == [(99,)]


def test_a_write_in_another_context_is_seen_by_its_own_transaction(shop):
    def view():
        with shop.atomic():
            contextvars.copy_context().run(shop.set_price, 1, 11)
            return shop.sql(ONE)

    asked(shop, lambda: shop.sql(ONE))
    assert shop.visit(view).result == [(11,)]


def test_a_transaction_does_not_wait_long_for_a_load_that_may_need_its_locks(shop, monkeypatch):
    def view():
        with shop.atomic():
            shop.sql("SELECT 1")
            return shop.sql(ONE)

    monkeypatch.setattr("cacheguard.rows.sharing._PATIENCE_IN_TRANSACTION", 0.05)
    shop.before_select = held = Source(held=True)
    first = shop.start(shop.visit, lambda: shop.sql(ONE))
    assert held.entered.wait(10)
    shop.before_select = None
    assert shop.visit(view).result == [(10,)] and not first.done()
    held.release()
    first.result(10)


@pytest.mark.slow
def test_a_repeat_within_one_request_earns_nothing_and_a_refused_query_takes_one_lease(shop):
    shop.sql("CREATE VIEW prices AS SELECT price FROM item")

    def view():
        now = time.time_ns()
        return [
            shop.sql(f"SELECT price FROM {table} WHERE price < :now", now=now) for table in ("item", "item", "prices")
        ]

    asked(shop, view, 150)
    assert counted(shop.guard, "leases") < 70


@on_django
@on_postgresql
def test_a_query_takes_its_lease_only_once_it_has_a_connection_from_the_pool(shop):
    def member():
        shop.sql("SELECT 1")
        has_connection.set()
        until(lambda: connections["shop"].pool.get_stats().get("requests_waiting"))
        return shop.query("get", 1, 1)

    connections["shop"].close()
    connections["shop"].settings_dict["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1, "timeout": 5}
    has_connection = threading.Event()
    first = shop.start(shop.visit, member)
    assert has_connection.wait(10)
    second = shop.start(shop.visit, lambda: shop.query("get", 1, 1))
    assert [seen.result for seen in results([first, second])] == [10, 10]
    connections["shop"].close_pool()


def test_settings_whose_names_are_parameters_are_kept_apart():
    def after(role):
        settings = Settings()
        for params in (("role", role), ("timezone", "UTC"), ("app.request", role * 2)):
            settings.note("SELECT set_config(%s, %s, false)", params, in_transaction=False)
        return settings.text()

    assert after("a") != after("b") and "app.request" not in after("a")
