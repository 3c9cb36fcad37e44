import asyncio
import dataclasses
import datetime
import inspect

import pytest

from cacheguard import ConfigurationError, ListPage, testing
from tests.helpers import Source, results, start, waiting


def test_equal_calls_share_an_entry_and_different_ones_do_not(guard):
    calls = []

    @guard.cached
    def f(x, y=2):
        calls.append(x)
        return repr(x)

    assert [f(1), f(x=1), f(1, y=2), f(y=2, x=1), f(1, 2)] == ["1"] * 5
    assert len(calls) == 1
    different = [
        "1",
        True,
        1.0,
        b"1",
        [1],
        (1,),
        {1},
        {1: 1},
        None,
        "1,2",
        datetime.date(2020, 1, 1),
        "x" * 999,
        "x" * 998,
    ]
    assert [f(value) for value in different] == [repr(value) for value in different]


@pytest.mark.parametrize(
    "call", [lambda f: f(), lambda f: f(1, 2, 3), lambda f: f(1, x=1), lambda f: f(y=1), lambda f: f(1, z=1)]
)
def test_a_wrong_call_is_a_type_error_even_when_cached(make_guard, call):
    @make_guard().cached
    def f(x, y=2):
        return x

    f(1)
    with pytest.raises(TypeError):
        call(f)


@pytest.mark.parametrize("key", [None, "k:{thing}"])
def test_an_object_without_an_identity_is_refused(guard, key):
    @guard.cached(key=key)
    def f(thing):
        return 1

    with pytest.raises(TypeError, match="__cache_key__"):
        f(object())


def test_closures_from_one_factory_are_kept_apart(guard):
    def make(currency):
        @guard.cached
        def price():
            return currency

        return price

    assert (make("EUR")(), make("USD")()) == ("EUR", "USD")


def test_methods_are_invalidated_under_the_key_that_the_call_used(guard):
    source = Source()

    @dataclasses.dataclass
    class Shop:
        name: str

        @guard.cached
        def stock(self, pk):
            return source()

        @guard.cached
        @classmethod
        def count(cls):
            return source()

        @guard.cached
        @staticmethod
        def rate(pk):
            return source()

    class Outlet(Shop):
        pass

    def read():
        return [Shop("a").stock(1), Shop("b").stock(1), Shop.count(), Outlet.count(), Shop("a").rate(1)]

    read()
    source.value = "v2"
    Shop("a").stock.invalidate(pk=1)
    Outlet.count.invalidate()
    Shop.rate.invalidate(1)
    assert read() == ["v2", "v1", "v1", "v2", "v2"]


def test_coroutines(guard):
    source = Source()

    @guard.cached(60, key="product:{pk}")
    async def product(pk):
        return source()

    async def main():
        seen = [await product(7)]
        source.value = "v2"
        seen += [await product(7), await product.refresh(7), await product(7)]
        source.value = "v3"
        await product.invalidate(7)
        return [*seen, await product(7)]

    assert inspect.iscoroutinefunction(product) and product.key(7) == "product:7"
    assert asyncio.run(main()) == ["v1", "v1", "v2", "v2", "v3"]


def test_refresh_beats_a_running_load_and_a_failed_one_keeps_the_value(guard):
    sources = [slow := Source("old", held=True), Source("new"), Source(OSError())]

    @guard.cached
    def f():
        return sources.pop(0)()

    first = start(f)
    slow.entered.wait()
    assert f.refresh() == "new"
    slow.release()
    first.result(5)
    with pytest.raises(OSError):
        f.refresh()
    assert f() == "new"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "p:{pkk}"}, "Did you mean 'pk'"),
        ({"tags": ["p:{id}"]}, "Unknown argument 'id'"),
        ({"tll": 1}, "Did you mean 'ttl'"),
        ({"policy": "hto"}, "Did you mean 'hot'"),
        ({"page_size": 0}, "page_size must be above 0"),
    ],
)
def test_mistakes_fail_at_decoration(make_guard, options, message):
    def f(pk):
        return pk

    with pytest.raises(ConfigurationError, match=message):
        make_guard().cached(**options)(f)


def test_a_long_list_is_read_page_by_page_from_one_load(guard):
    source = Source(list(range(25)), held=True)

    @guard.cached(page_size=10)
    def feed(user):
        return source()

    crowd = [start(feed.page, 1, page=number) for number in (1, 2, 3, 4)]
    waiting(guard, 3)
    source.release()
    assert [page.items for page in results(crowd)] == [list(range(10)), list(range(10, 20)), list(range(20, 25)), []]
    assert (feed(1), feed.page(1, page=3), source.calls) == (
        list(range(25)),
        ListPage([20, 21, 22, 23, 24], 3, 3, 25),
        1,
    )


def test_a_page_never_comes_from_a_superseded_load(guard):
    sources = [slow := Source(["old"] * 4, held=True), Source(["new"] * 4)]

    @guard.cached(page_size=2)
    def feed():
        return sources.pop(0)()

    first = start(feed)
    slow.entered.wait()
    feed.invalidate()
    assert feed.page().items == ["new"] * 2
    slow.release()
    first.result(5)
    assert feed.page(page=2).items == ["new"] * 2


def test_reading_a_page_fetches_only_that_page_and_an_evicted_one_is_loaded_again(server, make_guard):
    guard, source = make_guard(server.url), Source([f"{number:1000}" for number in range(1000)])

    @guard.cached(page_size=10)
    def feed():
        return source()

    feed()
    sent = server.client.info("stats")["total_net_output_bytes"]
    feed.page(page=50)
    assert server.client.info("stats")["total_net_output_bytes"] - sent < 50_000
    server.client.delete(*server.client.keys("~cg:page:*:50"))
    assert (feed.page(page=50).items, source.calls) == (source.value[490:500], 2)
    testing.advance(guard, 11)
    assert len(server.client.keys("~cg:page:*")) == 100


def test_functions_that_share_a_name_never_share_entries(guard):
    @dataclasses.dataclass
    class Region:
        name: str

        def get(self):
            return self.name

    def orders_of(user):
        @guard.cached
        def orders():
            return repr(user)

        return orders()

    assert [guard.cached(Region(name).get)() for name in ("eu", "us")] == ["eu", "us"]
    assert orders_of(Region("a")) != orders_of(Region("b"))
    orders_of(object())
    with pytest.raises(ConfigurationError, match="give a key"):
        orders_of(object())


def test_an_annotation_may_name_what_only_a_type_checker_imports(guard):
    @guard.cached(60)
    def price(pk: Absent) -> Absent:  # noqa: F821
        return pk

    assert [price(1), price(pk=2)] == [1, 2]
