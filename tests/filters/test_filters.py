"""Validation and filters."""

import asyncio
import json
import random
import uuid

import pytest

from cacheguard import Unavailable, testing, validate
from tests.helpers import Source, counted, start
from tests.servers import Cable, until

AN_ID = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (validate.integer(1, 9), [1, "9"], [0, 10, "x", "", True, None, 1.5, "9" * 9999]),
        (validate.pattern("[a-z]+"), ["abc"], ["abc\n", "", 1, "a" * 1001]),
        ("uuid", [AN_ID, str(AN_ID).upper()], ["a0ee", 7]),
        ({"integer": ["1", "9"]}, [5], [10]),
    ],
)
def test_an_invalid_argument_is_not_found_without_io(server, make_guard, check, good, bad):
    guard = make_guard(server.url)

    @guard.cached(validate={"pk": check})
    def thing(pk):
        return "real"

    assert [thing(value) for value in bad] == [None] * len(bad) and guard.engine.store.servers() == {}
    assert [thing(value) for value in good] == ["real"] * len(good)


def test_a_denial_raises_the_exception_that_the_policy_names(guard):
    @guard.cached(validate={"pk": "integer"}, missing=LookupError)
    def thing(pk):
        return pk

    with pytest.raises(LookupError):
        thing(-1)


def test_members_that_a_database_takes_for_the_same_are_the_same(guard):
    known = guard.filter("things", lambda: [7, AN_ID, "Café", "x" * 500, uuid.UUID(int=12)])
    known.rebuild()
    same = ["7", "007", 7.0, b"7", str(AN_ID).upper(), AN_ID.hex, "CAFE ", "X" * 500, str(uuid.UUID(int=12))]
    assert [member for member in same if member not in known] == []
    assert 8 not in known and "cafés" not in known


class Shop:
    def __init__(self, guard, rows, **options):
        self.rows, self.queries = rows, 0
        self.known = guard.filter("products", lambda: list(rows), **options)

        @guard.cached(key="product:{pk}", filters={"pk": "products"})
        def product(pk):
            self.queries += 1
            return pk if pk in rows else None

        self.product = product

    def flood(self):
        """Use up the budget of checked denials."""
        for pk in range(-30, 0):
            self.product(pk)


@pytest.mark.slow
def test_a_flood_of_random_ids_reaches_neither_the_source_nor_redis(server, make_guard):
    guard, chance = make_guard(server.url), random.Random(7)
    shop = Shop(guard, set(range(100_000)))
    shop.known.rebuild()
    keys = server.client.dbsize()
    assert {shop.product(chance.randrange(10**6, 10**12)) for _ in range(50_000)} == {None}
    assert shop.queries <= 150 and server.client.dbsize() - keys <= 60
    assert all(pk in shop.known for pk in range(100_000))


def test_an_add_is_known_everywhere_at_once_without_a_fetch_of_the_bitmap(server, make_guard):
    here, there = (make_guard(server.url).filter("ids", lambda: range(1000)) for _ in range(2))
    here.rebuild()
    until(lambda: -1 not in there and there._copy.watch and there._copy.watch.holds())
    fetched = there._copy.bloom
    for member in range(10**6, 10**6 + 300):
        assert member + 10**6 not in there
        here.add(member) if member % 2 else asyncio.run(here.aadd(member))
        assert member in there
    assert there._copy.bloom is fetched


def test_adds_before_and_during_a_rebuild_survive_it_and_only_one_rebuild_runs(url, make_guard):
    stream = Source(range(100), held=True)
    builder = make_guard(url).filter("ids", stream)
    other = make_guard(url).filter("ids", stream) if url else builder
    other.add("added before its commit")
    rebuilding = start(builder.rebuild)
    stream.entered.wait()
    other.add(*range(1000, 4000))
    assert other.rebuild(wait=False) is False
    stream.release()
    assert rebuilding.result(20)
    until(lambda: -1 not in other)
    assert all(member in other for member in ["added before its commit", *range(100), *range(1000, 4000)])


@pytest.mark.parametrize("lost", ["everything", "", ":bitmap", ":log", ":stamp"])
@pytest.mark.slow
def test_after_an_eviction_no_member_is_denied(server, make_guard, lost):
    rows = list(range(100))
    guards = [make_guard(server.url) for _ in range(2)]
    here, there = (guard.filter("ids", lambda: list(rows)) for guard in guards)
    here.rebuild()
    here.add(100)
    until(lambda: -1 not in there)
    server.client.flushall() if lost == "everything" else server.client.delete(here.key + lost)
    rows += [100, 101]
    here.add(101)
    assert all(member in each for member in rows for each in (here, there))
    until(lambda: -1 not in there)  # it rebuilds by itself
    assert all(member in there for member in rows)


def test_a_rebuild_whose_state_was_lost_swaps_nothing_in(server, make_guard):
    known = make_guard(server.url).filter("ids", lambda: server.client.flushall() and range(5))
    with pytest.raises(Unavailable, match="lost"):
        known.rebuild()
    assert known.info()["state"] == "not built"


@pytest.mark.slow
def test_an_add_that_redis_missed_is_not_denied_afterwards(server, make_guard):
    rows = [1]
    with Cable(server.port) as cable:
        guard = make_guard(cable.url)
        here, there = guard.filter("ids", lambda: rows), make_guard(server.url).filter("ids", lambda: rows)
        here.rebuild()
        assert 2 not in there
        cable.cut = True
        rows.append(2)
        here.add(2)
        assert 2 in here and 3 in here
        cable.cut = False
        until(lambda: not guard.engine.store.backlog.active)
        assert 2 in there


def test_a_filter_that_was_hashed_differently_says_maybe(server, make_guard):
    blocked = Source([], held=True)
    builder = make_guard(server.url).filter("ids", lambda: [1])
    builder.rebuild()
    header = json.loads(server.client.hget(builder.key, "header"))
    server.client.hset(builder.key, "header", json.dumps({**header, "scheme": "another"}))
    known = make_guard(server.url).filter("ids", blocked)
    assert 2 in known and known.info()["state"] == "hashed differently"
    blocked.release()


def test_it_is_rebuilt_larger_before_it_fills(guard):
    rows = list(range(100))
    known = guard.filter("ids", lambda: list(rows), capacity=1000)
    known.rebuild()
    rows += range(100, 900)
    known.add(*rows)
    testing.settle(guard)
    assert known.info()["capacity"] >= 1500 and 850 < known.info()["members"] < 950


def test_in_calm_traffic_a_row_that_arrived_behind_its_back_is_found_and_heals_the_filter(guard):
    shop = Shop(guard, {1, 2})
    shop.known.rebuild()
    assert shop.product(50) is None
    shop.rows |= {50, 60}
    assert (shop.product(50), counted(guard, "filter_errors")) == (50, 1)
    testing.settle(guard)
    shop.flood()
    assert shop.product(60) == 60


def test_under_a_flood_rising_ids_are_caught_up_with_once_a_second(guard):
    rows, asked = {1, 2}, []
    shop = Shop(guard, rows, newer=lambda highest: asked.append(highest) or [pk for pk in rows if pk > highest])
    shop.known.rebuild()
    shop.flood()
    rows |= {3, 4}
    assert [shop.product(pk) for pk in (4, 3, 99, 98)] == [4, 3, None, None] and asked == [2]
    testing.advance(guard, 1)
    shop.product(97)
    assert asked == [2, 4]


def test_a_large_filter_is_fetched_in_the_background(server, make_guard):
    make_guard(server.url).filter("ids", lambda: range(10), capacity=2_000_000).rebuild()
    known = make_guard(server.url).filter("ids", lambda: range(10))
    assert -1 in known
    until(lambda: -1 not in known)
    assert 9 in known


def members():
    return range(1, 501)


def test_filters_from_settings_guard_views_and_have_a_command(make_site):
    site = make_site(FILTERS={"ids": {"members": f"{__name__}.members"}}, VIEWS={"thing": {"filters": {"pk": "ids"}}})
    site.page(lambda r: "page" if r.arguments["pk"] <= 500 else r.abort(404), path="thing/<int:pk>", cached=False)
    assert "not built" in site.command("filters")[1]
    status, output = site.command("filters", "--rebuild")
    assert status == 0 and "ready" in output and "5.0%" in output
    assert {site.get(f"/thing/{pk}").status for pk in range(1000, 1200)} == {404} and site.renders < 50
    assert site.get("/thing/500").status == 200
