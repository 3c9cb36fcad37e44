"""What only SQLAlchemy has: identity maps, unsent changes, detached objects, and its async API."""

import asyncio
import sqlite3
from functools import partial

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import create_engine, event, func, select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
from sqlalchemy.orm import Session, column_property, joinedload, registry

from cacheguard import ConfigurationError
from cacheguard.adapter import fingerprint
from cacheguard_flask import CacheGuard, cached
from cacheguard_sqlalchemy import follow
from tests.sites.alchemy_shop import Item, Shelf, make_engine, session


class CountedShelf:
    pass


_count = select(func.count()).where(Item.__table__.c.shelf_id == Shelf.__table__.c.id).scalar_subquery()
registry().map_imperatively(CountedShelf, Shelf.__table__, properties={"count": column_property(_count)})


@pytest.fixture
def orm():
    return "sqlalchemy"


@pytest.mark.parametrize("policy", ["live", {"tags": ["item:1"]}])
@pytest.mark.parametrize("load", [lambda: session.get(Item, 1), lambda: session.query(Item).filter_by(sku="s1").one()])
def test_a_row_that_the_session_held_from_before_anothers_commit_is_not_stored(make_shop, policy, load):
    shop = make_shop(models={"Item": "item:{pk}"})
    shop.price(2), shop.price(2)

    def price():
        return shop.cached("k", lambda: load().price, policy)

    with shop.request():
        held = session.get(Item, 1)
        shop.elsewhere(shop.set_price, 1, 11)
        assert price() == held.price == 10
    assert price() == 11


def test_a_live_entry_follows_a_row_that_needed_no_query(shop):
    shop.price(2), shop.price(2)

    def price():
        return shop.cached("k", lambda: session.get(Item, 1).price)

    with shop.request():
        held = session.get(Item, 1)
        assert (price(), price(), shop.loads["k"]) == (held.price, 10, 1)
    shop.set_price(1, 11)
    assert price() == 11


def test_a_change_that_is_not_flushed_yet_is_seen_and_not_shared(shop):
    def price():
        return shop.cached("price", lambda: session.scalar(select(Item.price).filter_by(id=1)))

    price(), price()
    with shop.request():
        (held := session.get(Item, 1)).price = 11
        with session.no_autoflush:
            assert shop.cached("k", lambda: held.price, "default") == 11
        assert price() == 11
    assert (price(), shop.cached("k", lambda: "anew", "default")) == (10, "anew")


def test_a_cached_row_loads_its_lazy_relations(shop):
    def item():
        return shop.cached("k", lambda: session.get(Item, 1))

    for _ in range(3):
        with shop.request():
            own, row = session.get(Item, 1), item()
            assert (row.shelf.name, [other.sku for other in row.shelf.items]) == ("shelf 1", ["s1", "s5"])
            assert row is not own and [review.stars for review in row.reviews] == [3]


def test_and_so_with_nothing_but_an_engine(make_shop, make_guard, server):
    shop, guard = make_shop(False), make_guard(server.url)
    follow(guard, shop.engine)

    def load():
        with Session(shop.engine) as own:
            return own.get(Item, 1)

    assert [guard.get_or_load("k", load, "live").shelf.items[1].sku for _ in range(2)] == ["s5"] * 2
    assert shop.engine.pool.checkedout() == 0


def test_the_async_api(make_shop, make_guard, server):
    shop, guard, loads = make_shop(False), make_guard(server.url), []
    engine = AsyncEngine(make_engine(shop.database, is_async=True))
    follow(guard, sessions := async_sessionmaker(engine))

    async def price(pk, given=None):
        async def load():
            loads.append(pk)
            async with sessions() as own:
                return (await (given or own).get(Item, pk)).price

        return await guard.aget_or_load(f"price:{pk}", load, "live")

    async def main():
        await price(3)
        assert await asyncio.gather(*map(price, [1, 2] * 10)) == [10, 20] * 10
        async with sessions() as own:
            await own.execute(update(Item).where(Item.id == 1).values(price=0))
            assert await price(1, own) == 0
        assert await price(1) == 10
        async with sessions.begin() as own:
            (await own.get(Item, 1)).price = 11
        assert [await price(1), await price(2), sorted(loads)] == [11, 20, [1, 1, 1, 2, 3]]
        await engine.dispose()

    asyncio.run(main())


@pytest.mark.parametrize("first", ["cache", "database"])
def test_flask_sqlalchemy_needs_no_code(server, tmp_path, first):
    app, db, cache = Flask("site"), SQLAlchemy(), CacheGuard()

    class Tea(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        name = db.Column(db.String)

    app.config.update(CACHEGUARD_URL=server.url, SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/db")
    app.config.update(CACHEGUARD_VIEWS={"tea": "live"}, CACHEGUARD_FILTERS={"teas": {"model": Tea}})
    for extension in (cache, db) if first == "cache" else (db, cache):
        extension.init_app(app)
    count = cached("live", key="count")(lambda: Tea.query.count())
    app.add_url_rule("/<int:pk>", "tea", lambda pk: f"{db.get_or_404(Tea, pk).name} of {count()}")

    def seen(pk):
        return [(each.text[:12], each.headers["Cache-Status"]) for each in map(app.test_client().get, [f"/{pk}"] * 3)][
            2
        ]

    with app.app_context():
        db.create_all()
        cache.guard.filter("teas").rebuild()
    for pk, name in enumerate(["green", "black"], 1):
        with app.app_context():
            db.session.add(Tea(name=name))
            db.session.commit()
            assert pk in cache.guard.filter("teas") and pk + 1 not in cache.guard.filter("teas")
        assert seen(1) == (f"green of {pk}", "cacheguard; hit")
    with app.app_context():
        cache.guard.close()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"MODELS": {Item: "t"}}, "need Flask-SQLAlchemy or CACHEGUARD_SQLALCHEMY"),
        ({"SQLALCHEMY": "no.such.thing"}, "cannot import 'no.such.thing'"),
        ({"SQLALCHEMY": "os.sep"}, "by a sessionmaker or an engine, not a str"),
        ({"SQLALCHEMY": session, "MODELS": {Item: "t:{prise}"}}, "Did you mean 'price'"),
        ({"SQLALCHEMY": session, "MODELS": {"os.stat": "t"}}, "must name a mapped class"),
    ],
)
def test_wrong_settings_are_named(config, message):
    app = Flask("site")
    app.config.update({f"CACHEGUARD_{name}": value for name, value in config.items()}, TESTING=True)
    with pytest.raises(ConfigurationError, match=message):
        CacheGuard(app)
        app.test_client().get("/")


def test_result_rows_can_be_stored(shop):
    def rows():
        return session.query(Item.id, Item.price).filter_by(id=1).all()

    assert [shop.cached("k", rows)[0].price for _ in range(3)] == [10] * 3 and shop.loads["k"] < 3


def test_a_held_object_follows_its_subquery(shop):
    def count():
        return shop.cached("k", lambda: session.get(CountedShelf, 1).count)

    with shop.request():
        held = session.get(CountedShelf, 1)
        assert count() == held.count == 2
    with shop.request():
        held = session.get(CountedShelf, 1)
        assert count() == 2
    shop.sql("DELETE FROM item WHERE id = 1")
    assert count() == 1


def test_a_user_whose_loaded_roles_have_changed_is_another_visitor(shop):
    def visitor():
        with shop.request():
            return fingerprint(session.get(Item, 1, options=[joinedload(Item.labels)]))

    seen = [visitor(), visitor()]
    for write in ("label", "rename label"):
        shop.write(write, 1, 1)
        seen.append(visitor())
    assert len(set(seen)) == 3


def test_an_async_view_shares_its_queries(make_shop):
    shop = make_shop(views={"shop": "live"})

    async def prices():
        engine = AsyncEngine(make_engine(shop.database, is_async=True))
        follow(shop.guard, engine)

        async def price(pk):
            async with async_sessionmaker(engine)() as own:
                return (await own.get(Item, pk)).price

        await price(3)
        found = await asyncio.gather(*map(price, [1, 2] * 3))
        await engine.dispose()
        return found

    seen = [shop.visit(lambda: asyncio.run(prices())) for _ in range(3)][2]
    assert seen.result == [10, 20] * 3 and "spared=7" in seen.status
    shop.set_price(1, 11)
    assert shop.visit(lambda: asyncio.run(prices())).result == [11, 20] * 3


def test_engines_whose_urls_say_nothing_share_no_queries(make_shop, tmp_path):
    shop = make_shop(views={"shop": "live"}, replica_lag=0)
    engines = [create_engine("sqlite://", creator=partial(sqlite3.connect, tmp_path / name)) for name in "ab"]
    for number, engine in enumerate(engines):
        with engine.begin() as connection:
            connection.exec_driver_sql(f"CREATE TABLE one AS SELECT {number} AS n")

    def view():
        with engines[0].connect() as first, engines[1].connect() as second:
            return [each.exec_driver_sql("SELECT n FROM one").scalar() for each in (first, second)]

    seen = [shop.visit(view) for _ in range(3)]
    assert [each.result for each in seen] == [[0, 1]] * 3 and "spared=2" in seen[2].status


def test_no_hit_skips_a_listener_that_may_change_the_query(make_shop):
    shop = make_shop(views={"shop": "live"})

    def count():
        return shop.visit(lambda: shop.sql("SELECT count(*) FROM item")).result

    def restrict(connection, cursor, sql, params, *rest):
        return sql.replace("FROM item", "FROM item WHERE id = 1"), params

    assert [count() for _ in range(3)] == [[(8,)]] * 3
    event.listen(shop.engine, "before_cursor_execute", restrict, retval=True)
    assert count() == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["postgresql"])
def test_a_connection_that_has_died_fails_as_it_would_without_sharing(make_shop, postgres):
    shop = make_shop(views={"shop": "live"})
    name = shop.database.rpartition("/")[2]
    postgres.ask(f"SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity WHERE datname = '{name}'")
    with pytest.raises(OperationalError):
        shop.visit(lambda: shop.query("get", 1, 1))
    assert "spared=1" in [shop.visit(lambda: shop.query("get", 1, 1)) for _ in range(3)][2].status
