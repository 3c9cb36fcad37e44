"""Which writes end a live entry, and which leave it."""

import pytest

from cacheguard import ConfigurationError
from tests.helpers import make_local
from tests.sites.shops import label_id

ONE, SHELF = "SELECT price FROM item WHERE id = 1", "SELECT id, price FROM item WHERE shelf_id = 1 ORDER BY id"
BY_SKU = "SELECT price FROM item WHERE sku = 's1'"
JOIN = "SELECT stars FROM item JOIN review ON review.item_id = item.id WHERE item.id = 1 ORDER BY 1"
NEW, ALL = "SELECT price FROM item WHERE id = 9", "SELECT sum(price) FROM item"
LABEL = f"SELECT name FROM label WHERE id = '{label_id(1).hex}'"
READS = [ONE, SHELF, BY_SKU, JOIN, NEW, ALL, LABEL]

ENDED_BY = {
    "UPDATE item SET price = 1 WHERE id = 1": [ONE, SHELF, BY_SKU, JOIN, ALL],
    "UPDATE item SET price = 1 WHERE id = 2": [ALL],
    "UPDATE item SET price = 2 WHERE sku = 's5'": [SHELF, ALL],
    "UPDATE item SET shelf_id = 1 WHERE id IN (2, 3)": [SHELF, ALL],
    "UPDATE item SET shelf_id = shelf_id + 1 WHERE id = 5": [SHELF, ALL],
    "UPDATE item SET price = 3 WHERE shelf_id = 2": [ALL],
    "UPDATE item SET price = 4 WHERE id = 77": [],
    "UPDATE item SET price = price + 1 WHERE price < 5": [ONE, SHELF, BY_SKU, JOIN, NEW, ALL],
    "INSERT INTO item (sku, price, shelf_id) VALUES ('s9', 9, 2) RETURNING id": [NEW, ALL],
    "INSERT INTO review (item_id, stars) VALUES (2, 5)": [],
    "INSERT INTO review (item_id, stars) VALUES (3, 5), (1, 5)": [JOIN],
    "DELETE FROM review WHERE id = 2": [],
    "DELETE FROM review WHERE id = 1": [JOIN],
    f"UPDATE label SET name = 'x' WHERE id = '{label_id(2).hex}'": [],
    f"UPDATE label SET name = 'x' WHERE id = '{label_id(1).hex}'": [LABEL],
    "UPDATE shelf SET name = 'x' WHERE id = 1": [],
    "ALTER TABLE shelf ADD COLUMN note text": READS,
}


def reloaded(shop, reads):
    shop.loads.clear()
    assert [shop.read(sql) for sql in reads] == [shop.sql(sql) for sql in reads]
    return list(shop.loads)


def warm(shop, reads):
    """A load whose snapshot is older than the following of its table is not stored."""
    assert [reloaded(shop, reads) for _ in range(3)][2] == []


def test_a_write_ends_the_entries_of_its_rows_and_no_others(make_shop, url):
    shop = make_shop(url or "")
    warm(shop, READS)
    for write, ended in ENDED_BY.items():
        shop.sql(write)
        assert reloaded(shop, READS) == ended, write


def test_saving_one_row_through_the_orm_leaves_the_others_entries(shop):
    def read():
        for name in ("get", "lazy relation", "aggregate", "deferred"):
            for pk in (1, 2):
                shop.cached(f"{name} {pk}", lambda name=name, pk=pk: shop.query(name, pk, 1))

    read()
    shop.loads.clear()
    shop.write("save", 1, 7)
    read()
    assert list(shop.loads) == ["get 1", "lazy relation 1", "deferred 1"]


def test_a_local_copy_and_an_outer_entry_end_too(shop):
    def outer():
        return shop.cached("outer", lambda: shop.price(1), "default")

    make_local(shop.guard, outer)
    shop.elsewhere(shop.set_price, 1, 11)
    assert outer() == 11


def test_an_entry_that_is_not_live_is_not_served_to_one_that_is(shop):
    assert shop.cached("price:1", lambda: 10, "default") == 10
    shop.set_price(1, 11)
    assert shop.price(1) == 11


@pytest.mark.parametrize("read", ["SELECT * FROM dear", "SELECT count(*) FROM item WHERE id IN (SELECT id FROM dear)"])
def test_a_view_depends_on_every_table(shop, read):
    shop.sql("CREATE VIEW dear AS SELECT id FROM item WHERE price > 75")
    warm(shop, [read])
    shop.set_price(1, 99)
    assert reloaded(shop, [read]) == [read]


def test_what_a_trigger_writes_is_followed(shop):
    body = "UPDATE shelf SET name = 'touched' WHERE id = NEW.shelf_id;"
    if shop.vendor == "postgresql":
        shop.sql(f"CREATE FUNCTION touch() RETURNS trigger AS $$ BEGIN {body} RETURN NEW; END $$ LANGUAGE plpgsql")
    action = "EXECUTE FUNCTION touch()" if shop.vendor == "postgresql" else f"BEGIN {body} END"
    shop.sql(f"CREATE TRIGGER touch AFTER UPDATE ON item FOR EACH ROW {action}")
    assert shop.read("SELECT name FROM shelf WHERE id = 1") == [("shelf 1",)]
    shop.set_price(1, 11)
    assert shop.read("SELECT name FROM shelf WHERE id = 1") == [("touched",)]


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["postgresql"])
@pytest.mark.parametrize(
    "write",
    [
        "SELECT reprice()",
        "DO $$ BEGIN PERFORM reprice(); END $$",
        "WITH moved AS (UPDATE item SET price = 0 RETURNING id) SELECT count(*) FROM moved",
        "MERGE INTO item USING shelf ON shelf.id = item.id WHEN MATCHED THEN UPDATE SET price = 0",
        "EXPLAIN ANALYZE UPDATE public.item SET price = 0",
        "TRUNCATE item CASCADE",
        "CREATE TEMP TABLE old AS WITH moved AS (UPDATE item SET price = 0 RETURNING id) SELECT * FROM moved",
        "UPDATE all_items SET price = 0",
        '/* note; */ update only "item" i set price = 0 -- more',
    ],
)
def test_postgresqls_other_ways_to_write_and_read(shop, write):
    shop.sql("CREATE FUNCTION reprice() RETURNS void AS 'UPDATE item SET price = 0' LANGUAGE sql")
    shop.sql("CREATE FUNCTION total() RETURNS bigint AS 'SELECT sum(price) FROM item' LANGUAGE sql IMMUTABLE")
    shop.sql("CREATE VIEW all_items AS SELECT * FROM item")
    reads = [ONE, "SELECT total()", "SELECT price FROM (TABLE item) i WHERE id = 1"]
    warm(shop, reads)
    shop.sql(write)
    assert reloaded(shop, reads) == reads


@pytest.mark.parametrize("spelled", ["'1'", "1.0", "+1", "(2 - 1)", "'01'"])
def test_other_spellings_of_a_key(shop, spelled):
    read = f"SELECT price FROM item WHERE id = {spelled}"
    warm(shop, [read, ONE])
    shop.set_price(1, 11)
    assert reloaded(shop, [read, ONE]) == [read, ONE]
    shop.sql(f"UPDATE item SET price = 12 WHERE id = {spelled}")
    assert reloaded(shop, [read, ONE]) == [read, ONE]


@pytest.mark.slow
def test_a_load_of_many_keys_and_a_write_of_many_rows_fall_back_to_the_table(shop, server):
    shop.sql("INSERT INTO review (item_id, stars) VALUES " + ", ".join(["(2, 1)"] * 1500))

    def stars():
        return shop.cached(
            "k", lambda: sum(shop.sql("SELECT stars FROM review WHERE id = :n", n=n)[0][0] for n in range(9, 409))
        )

    assert (stars(), shop.read("SELECT stars FROM review WHERE id = 1500")) == (400, [(1,)])
    assert server.client.dbsize() < 250
    shop.sql("UPDATE review SET stars = 2 WHERE id = 408")
    assert stars() == 401
    shop.sql("UPDATE review SET stars = 2 WHERE item_id = 2")
    assert (stars(), shop.read("SELECT stars FROM review WHERE id = 1500")) == (800, [(2,)])


@pytest.mark.parametrize("lost", ["#followed", "#log", "#notice", "!", "item.id=1"])
def test_an_eviction_revives_nothing(shop, server, lost):
    make_local(shop.guard, lambda: shop.price(1))
    assert server.client.delete(shop.guard.engine.followed.space + lost)
    shop.set_price(1, 11)
    assert shop.price(1) == 11


def test_live_without_an_orm_is_an_error_that_says_what_to_do(make_guard):
    with pytest.raises(ConfigurationError, match="cacheguard_sqlalchemy.follow"):
        make_guard().get_or_load("k", list, "live")


def test_a_join_to_a_busy_table_follows_only_the_joined_rows(shop):
    joins = "JOIN item ON item.id = review.item_id LEFT JOIN shelf ON shelf.id = item.shelf_id"
    read = f"SELECT name FROM review {joins} WHERE review.id = 1"
    warm(shop, [read])
    for write, ends in [
        ("UPDATE item SET price = 1 WHERE id = 2", True),  # only now does the table count as busy
        ("UPDATE shelf SET name = 'a' WHERE id = 2", True),
        ("UPDATE item SET price = 1 WHERE id = 1", True),
        ("UPDATE item SET price = 2 WHERE id = 2", False),
        ("UPDATE shelf SET name = 'b' WHERE id = 2", False),
        ("UPDATE review SET item_id = 2 WHERE id = 1", True),
        ("UPDATE shelf SET name = 'c' WHERE id = 2", True),
    ]:
        shop.sql(write)
        assert reloaded(shop, [read]) == [read] * ends, write
        warm(shop, [read])
