"""An entry ends with the entries that its load read."""

import asyncio

import pytest

from cacheguard import testing
from tests.helpers import Source, make_local, start
from tests.servers import until

ENDINGS = {
    "key": lambda guard, inner: inner.invalidate(),
    "tag": lambda guard, inner: guard.invalidate_tags("t"),
    "put": lambda guard, inner: guard.put("inner", "v2", tags=["t"]),
    "refresh": lambda guard, inner: inner.refresh(),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("met", ["loaded", "stored", "local"])
def test_the_outer_entries_end_however_the_inner_one_was_met(guard, ending, met):
    source = Source()
    inner = guard.cached(key="inner", tags=["t"])(lambda: source())
    middle = guard.cached(key="middle")(lambda: f"({inner()})")
    outer = guard.cached(key="outer")(lambda: f"[{middle()}]")
    if met != "loaded":
        make_local(guard, inner) if met == "local" else inner()
    make_local(guard, outer)
    source.value = "v2"
    ENDINGS[ending](guard, inner)
    assert outer() == "[(v2)]"
    make_local(guard, outer)


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_invalidation_beats_an_outer_load_that_is_running(guard, ending):
    source, rest = Source(), Source(held=True)
    inner = guard.cached(key="inner", tags=["t"])(lambda: source())
    outer = guard.cached(key="outer")(lambda: (inner(), rest())[0])
    loading = start(outer)
    assert rest.entered.wait(10)
    source.value = "v2"
    ENDINGS[ending](guard, inner)
    rest.release()
    assert (loading.result(10), outer()) == ("v1", "v2")


def test_an_invalidation_beats_an_inner_load_that_is_running(guard):
    source = Source(held=True)
    inner = guard.cached(key="inner")(lambda: source())
    outer = guard.cached(key="outer")(lambda: inner())
    loading = start(outer)
    assert source.entered.wait(10)
    source.value = "v2"
    inner.invalidate()
    source.release()
    assert (loading.result(10), outer()) == ("v1", "v2")


def test_the_outer_entry_is_no_older_than_the_inner_one_allows(guard):
    source = Source()
    inner = guard.cached(10, key="inner")(lambda: source())
    outer = guard.cached(ttl=None, key="outer")(lambda: inner())
    outer()
    source.value = "v2"
    assert outer() == "v1"
    testing.advance(guard, 11)
    assert outer() == "v2"


def test_ending_the_outer_entry_or_a_neighbour_leaves_the_rest(guard):
    source, outer_source = Source(), Source()
    inner = guard.cached(key="inner:{n}")(lambda n: source())
    outer = guard.cached(key="outer:{n}")(lambda n: (inner(n), outer_source()))
    outer(1), outer(2)
    outer.invalidate(1), inner.invalidate(3)
    outer(1), outer(2)
    assert (source.calls, outer_source.calls) == (2, 3)


@pytest.mark.parametrize("nothing", [None, KeyError()])
def test_a_not_found_is_passed_up_too(guard, nothing):
    source = Source(nothing)

    @guard.cached(key="outer")
    def outer():
        try:
            return [guard.get_or_load("inner", source, missing=[KeyError])]
        except KeyError:
            return [None]

    assert (outer(), outer(), source.calls) == ([None], [None], 1)
    source.value = "v2"
    guard.invalidate("inner")
    assert outer() == ["v2"]


def test_tasks_of_one_load_all_count(guard):
    values = {"a": 1, "b": 1}

    async def total():
        return sum(await asyncio.gather(*(guard.aget_or_load(key, lambda key=key: values[key]) for key in values)))

    assert asyncio.run(guard.aget_or_load("total", total)) == 2
    values["b"] = 5
    guard.invalidate("b")
    assert asyncio.run(guard.aget_or_load("total", total)) == 6


def test_an_update_of_a_strong_key_ends_what_was_made_from_it(guard):
    source = Source()
    outer = guard.cached(key="outer")(lambda: guard.get_or_load("balance", source, "strong"))
    make_local(guard, outer)
    with guard.updating("balance"):
        assert outer() == "v1"
        source.value = "v2"
    assert outer() == "v2"


def test_another_process_ends_it(server, make_guard):
    here, there, source = make_guard(server.url), make_guard(server.url), Source()
    outer = here.cached(key="outer")(lambda: here.get_or_load("inner", source))
    make_local(here, outer)
    source.value = "v2"
    there.invalidate("inner")
    assert outer() == "v2"
    until(lambda: all(server.client.pttl(key) != -1 for key in server.client.scan_iter()))


@pytest.mark.parametrize("ending", ["delete", "set", "clear"])
def test_a_page_ends_with_a_key_that_it_read(site, ending):
    source = Source()
    site.page(lambda request: site.guard.get_or_load("menu", source))
    make_local(site.guard, site.get)
    source.value = "v2"
    with site.context():
        getattr(site.cache, ending)(*{"delete": ["menu"], "set": ["menu", "v2"], "clear": []}[ending])
    assert [site.get().body, site.get().cache] == ["v2", "hit"]
    assert "menu" in site.command("explain", f"http://{site.host}/page")[1].partition("made from")[2]
