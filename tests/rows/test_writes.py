"""A write that works without cacheguard works with it, and ends what it should."""

import contextlib

import psycopg
import pytest
from django.db import connections
from sqlalchemy import event

from cacheguard.rows.database import Database
from cacheguard.rows.parsed import parse_query
from cacheguard.rows.statements import Kind, classify
from tests.rows.test_live import BY_SKU, NEW, ONE, SHELF, reloaded, warm
from tests.sites import alchemy_shop, models

on_postgresql = pytest.mark.parametrize("vendor", [pytest.param("postgresql", marks=pytest.mark.slow)])
on_django, on_sqlalchemy = (pytest.mark.parametrize("orm", [name]) for name in ("django", "sqlalchemy"))


@on_postgresql
@pytest.mark.parametrize(
    ("held", "write"),
    [
        ("UPDATE item SET price = 11 WHERE id = 1", "UPDATE item SET price = 0 WHERE id = 1 AND price = 999"),
        ("UPDATE item SET price = 11 WHERE id = 1", "UPDATE item SET shelf_id = 2 WHERE id = 1 AND sku = 'other'"),
        ("UPDATE item SET price = 11 WHERE id = 1", "DELETE FROM item WHERE id = 1 AND price < 0"),
        ("LOCK label", "UPDATE item SET price = abs(price) WHERE id = 1"),
    ],
)
def test_it_waits_for_no_lock_that_it_would_not_wait_for(shop, held, write):
    shop.sql("CREATE VIEW labels AS SELECT * FROM label")
    warm(shop, [SHELF, BY_SKU])
    Database.forget_schemas()
    with psycopg.connect(shop.database) as other, shop.atomic():
        other.execute(held)
        shop.sql("SET LOCAL lock_timeout = 2000")
        assert shop.sql(write) == ("LOCK" in held)


@on_postgresql
def test_other_columns_and_a_dropped_one_do_no_harm(shop):
    shop.sql("ALTER TABLE item ADD COLUMN more json")
    warm(shop, [SHELF, BY_SKU])
    with psycopg.connect(shop.database) as other:
        other.execute("""UPDATE item SET more = '"\\u0000"'""")
        other.execute("ALTER TABLE item DROP COLUMN sku")
    with shop.atomic():
        assert shop.sql("UPDATE item SET shelf_id = 2 WHERE id = 1") == 1
    assert reloaded(shop, [SHELF]) == [SHELF]


@on_django
@on_postgresql
@pytest.mark.parametrize("ending", ["ROLLBACK", "COMMIT"])
@pytest.mark.parametrize("begun", ["in SQL", "on the driver"])
def test_a_transaction_that_django_knows_nothing_of(shop, begun, ending):
    warm(shop, [SHELF])
    run = shop.sql if begun == "in SQL" else connections["shop"].connection.execute
    run("BEGIN; SET LOCAL lock_timeout = 2000")
    shop.sql("UPDATE item SET shelf_id = 2 WHERE id = 1")
    assert (len(shop.read(SHELF)), len(shop.elsewhere(shop.read, SHELF))) == (1, 2)
    run(ending)
    assert len(shop.read(SHELF)) == len(shop.elsewhere(shop.read, SHELF)) == 1 + (ending == "ROLLBACK")


@on_django
def test_a_put_is_not_stored_if_the_commit_fails(shop):
    with pytest.raises(Exception, match="(?i)foreign key"), shop.atomic():
        shop.sql("UPDATE item SET shelf_id = 999 WHERE id = 1")
        shop.guard.put("k", "never committed")
    assert shop.guard.get_or_load("k", lambda: "loaded") == "loaded"


@on_sqlalchemy
@pytest.mark.parametrize("undone", [False, True])
def test_a_put_follows_the_sessions_savepoint(shop, undone):
    with shop.atomic(), contextlib.suppress(ZeroDivisionError), shop.atomic():
        shop.session.get(alchemy_shop.Item, 1).price = 11
        shop.guard.put("k", 11)
        1 / (not undone)
    assert shop.guard.get_or_load("k", lambda: "loaded") == ("loaded" if undone else 11)


@on_sqlalchemy
def test_the_sites_own_listeners_still_run(shop):
    seen = []
    event.listen(shop.engine, "do_execute", lambda cursor, sql, *rest: seen.append(sql))
    shop.set_price(1, 11)
    assert sum(sql.startswith("UPDATE") for sql in seen) == 1


@on_django
def test_a_bulk_create_that_leaves_rows_out(shop):
    warm(shop, reads := [NEW, NEW.replace("9", "10"), NEW.replace("9", "11")])
    models.Item.objects.bulk_create([models.Item(sku=sku) for sku in ("n1", "s1", "n2")], ignore_conflicts=True)
    assert NEW in reloaded(shop, reads)


@on_django
def test_a_load_beside_an_unfinished_query(shop):
    warm(shop, [SHELF, ONE])
    for item in models.Item.objects.order_by("pk").iterator(chunk_size=2):
        if item.pk == 1:
            shop.elsewhere(shop.set_price, 1, 11)
            shop.price(1)
    assert shop.price(1) == 11
    warm(shop, [ONE])


@on_django
@on_postgresql
def test_copy_reads_and_writes(shop):
    def exported():
        with connections["shop"].cursor() as cursor, cursor.copy("COPY (SELECT count(*) FROM shelf) TO STDOUT") as copy:
            return int(b"".join(copy))

    assert [shop.cached("k", exported) for _ in range(2)] == [4, 4] and shop.loads["k"] == 1
    with connections["shop"].cursor() as cursor, cursor.copy("COPY shelf (name) FROM STDIN") as copy:
        copy.write_row(["copied"])
    assert shop.cached("k", exported) == 5


@on_postgresql
def test_partitions_keep_their_precision_and_reach_their_parent(shop):
    shop.sql("CREATE TABLE sale (id int PRIMARY KEY, total int) PARTITION BY HASH (id)")
    shop.sql("CREATE TABLE sale0 PARTITION OF sale FOR VALUES WITH (modulus 1, remainder 0)")
    shop.sql("INSERT INTO sale (id, total) VALUES (1, 1), (2, 2)")
    warm(shop, reads := [f"SELECT total FROM {table} WHERE id = 1" for table in ("sale", "sale0")])
    shop.sql("UPDATE sale SET total = 3 WHERE id = 2")
    assert reloaded(shop, reads) == reads[1:]
    shop.sql("UPDATE sale0 SET total = 3 WHERE id = 1")
    assert reloaded(shop, reads) == reads


def test_a_full_redis_still_ends_the_entry(shop, server, make_guard):
    shop.price(1), shop.price(1)
    server.client.config_set("maxmemory", 1)
    try:
        shop.set_price(1, 11)
        assert make_guard(server.url).get_or_load("price:1", lambda: "loaded") == "loaded"
        assert not server.client.exists(shop.guard.engine.followed.space + "item.id=1")
    finally:
        server.client.config_set("maxmemory", 0)


def test_a_filter_hears_once_of_a_transactions_rows(make_shop, monkeypatch):
    shop, batches = make_shop(filters={"skus": "sku"}), []
    (skus := shop.guard.filter("skus").for_caller()).rebuild()
    monkeypatch.setattr(
        skus, "learn", lambda io, members, learn=skus.learn: batches.append(members) or learn(io, members)
    )
    with shop.atomic():
        for sku in "abc":
            shop.sql("INSERT INTO item (sku, price) VALUES (:sku, 1)", sku=sku)
            assert sku in skus
    assert batches == [["a", "b", "c"]] and "a" in skus and "d" not in skus


@pytest.mark.parametrize(
    ("sql", "kind", "tables"),
    [
        ("/* a /* b */ select */ UPDATE t SET a = 1", Kind.UNKNOWN, ()),
        ('WITH x AS (UPDATE "t"SET a = 1 RETURNING 1) SELECT * FROM x', Kind.WRITE, ("t",)),
        ("WITH x AS (SELECT replace(a, 'b', 'update') FROM t FOR UPDATE) SELECT * FROM x", Kind.READ, ()),
        ("SET LOCAL lock_timeout = 500; SELECT 1", Kind.READ, ()),
        ("DELETE FROM a; INSERT INTO b VALUES (';')", Kind.WRITE, ("a", "b")),
        ("REFRESH MATERIALIZED VIEW CONCURRENTLY totals", Kind.WRITE, ("totals",)),
        ("COPY t TO STDOUT", Kind.READ, ()),
        (f"INSERT INTO t VALUES (0x{'a' * 500_000})", Kind.WRITE, ("t",)),
    ],
    ids=range(8),
)
def test_kinds_of_statement(sql, kind, tables):
    assert classify(sql)[:2] == (kind, tables)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM ts_stat('SELECT v FROM t')",
        "SELECT 1; SELECT a FROM t",
        "SELECT 1 FROM t" + "".join(f" JOIN t{n}" for n in range(40)),
    ],
)
def test_queries_that_are_given_up_on(sql):
    assert parse_query(sql, "", "postgresql")[1] is None


def test_a_returned_column_that_only_has_the_keys_name(shop):
    warm(shop, [NEW])
    assert shop.sql("INSERT INTO item (sku, price) VALUES ('n', 77) RETURNING price AS id") == [(77,)]
    assert reloaded(shop, [NEW]) == [NEW]


@on_django
@on_postgresql
def test_psycopgs_streams(shop):
    def stream(sql):
        with connections["shop"].cursor() as cursor:
            return list(cursor.stream(sql))

    assert shop.cached("k", lambda: stream(ONE)) == [(10,)]
    stream("UPDATE item SET price = 11 RETURNING id")
    assert shop.cached("k", lambda: stream(ONE)) == [(11,)]
