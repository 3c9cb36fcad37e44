"""Classes that change, releases that run side by side, and tenants."""

import dataclasses
import sys
import threading
import types
from typing import NamedTuple

import pytest

from cacheguard import testing
from tests.helpers import Source, make_local


def with_unknown_annotations(names):
    fields = "".join(f"\n {name}: OnlyForTypeCheckers" for name in names)
    exec(f"class Thing:{fields}\n def __init__(self, *values): pass", made := {})
    return made["Thing"]


KINDS = {
    "annotated with unknown names": with_unknown_annotations,
    "dataclass": lambda names: dataclasses.make_dataclass("Thing", [(name, int, 0) for name in names]),
    "named tuple": lambda names: NamedTuple("Thing", [(name, int) for name in names]),
    "slots": lambda names: type("Thing", (), {"__slots__": names, "__init__": lambda self, *values: None}),
    "annotated": lambda names: type(
        "Thing", (), {"__annotations__": dict.fromkeys(names, int), "__init__": lambda self, *values: None}
    ),
}


@pytest.fixture
def deploy(monkeypatch):
    def deploy(kind, *names):
        monkeypatch.setitem(sys.modules, "things", module := types.ModuleType("things"))
        module.Thing = KINDS[kind](names)
        module.Thing.__module__ = "things"
        return Source({"deep": [module.Thing(*[1] * len(names))]})

    return deploy


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("names", "loads"), [("ab", 0), ("abc", 1), ("a", 1), ("ac", 1)])
def test_an_object_whose_class_has_other_fields_is_a_miss(server, make_guard, deploy, kind, names, loads):
    make_guard(server.url).get_or_load("k", deploy(kind, "a", "b"))
    guard, source = make_guard(server.url), deploy(kind, *names)
    for _ in range(3):
        guard.get_or_load("k", source)
    assert min(source.calls, 1) == loads and source.calls < 3


def test_so_is_an_item_of_a_long_list(server, make_guard, deploy):
    for names in ("ab", "abc"):
        source = deploy("dataclass", *names)
        items = make_guard(server.url).cached(key="k", page_size=2)(lambda source=None: source()["deep"])
        assert dataclasses.asdict(items.page(source, page=1).items[0]) == dict.fromkeys(names, 1)


@pytest.mark.parametrize("ending", ["old", "new", "tag"])
def test_two_releases_keep_their_own_values_and_share_invalidations(server, make_guard, ending):
    guards = {"old": make_guard(server.url, release="1"), "new": make_guard(server.url, release=2)}
    sources = {name: Source(name) for name in guards}

    def read():
        return [guards[name].get_or_load("k", sources[name], tags=["t"]) for name in guards]

    assert [read() for _ in range(5)] == [["old", "new"]] * 5
    assert sum(source.calls for source in sources.values()) <= 4
    for name, source in sources.items():
        source.value = name.upper()
    guards["old"].invalidate_tags("t") if ending == "tag" else guards[ending].invalidate("k")
    assert read() == ["OLD", "NEW"]


def test_a_new_release_renders_its_pages_and_keeps_plain_values(make_site):
    for release in ("1", "2"):
        site = make_site(RELEASE=release)
        site.page(lambda request, release=release: release, path=f"page{release}")
        with site.context():
            site.cache.add("session", release)
            assert (site.cache.get("session"), site.guard.get_or_load("k", Source(release))) == ("1", release)
    assert site.get("/page2").body == "2"


def test_a_page_of_another_release_is_not_served_and_a_purge_reaches_both(make_site, server, make_guard):
    site = make_site(RELEASE="1")
    site.page(lambda request: "page")
    site.get(), site.get()
    site.guard.engine.release = "2"
    assert [site.get().cache, site.get().cache] == ["fwd=uri-miss; stored", "hit"]
    site.guard.purge_url("/page")
    site.guard.engine.release = site.guard.engine.reader.release
    assert site.get().cache == "fwd=uri-miss; stored"


@pytest.mark.parametrize(("arguments", "renders"), [(["--all"], 6), (["--view", "*"], 6), (["--view", "shop?"], 5)])
def test_purging_many(site, arguments, renders):
    source, paths = Source(), ["shop1", "shop2", "about"]
    for path in paths:
        site.page(lambda request: "page", path=path)
    for path in paths:
        make_local(site.guard, lambda path=path: site.get(f"/{path}"))
    with site.context():
        site.cache.set("session", "kept")
        site.guard.get_or_load("k", source)
        assert site.command("purge", *arguments)[0] == 0
        site.guard.get_or_load("k", source)
        assert (site.cache.get("session"), source.calls) == ("kept", 1 + (arguments == ["--all"]))
    assert [site.get(f"/{path}").body for path in paths] == ["page"] * 3 and site.renders == renders


tenant = threading.local()


def tenants_key(key, prefix, version):
    return f"{getattr(tenant, 'name', 'public')}:{prefix}:{version}:{key}"


@pytest.fixture
def tenants_guard(configure):
    yield configure(params={"KEY_FUNCTION": tenants_key}).guard
    vars(tenant).clear()


def test_each_tenant_has_its_own_filter(tenants_guard):
    rows = {"a": range(200), "b": range(1000, 1200)}
    known = tenants_guard.filter("rows", members=lambda: rows[tenant.name])
    tenant.name = "a"
    known.rebuild()
    tenant.name = "b"
    assert all(row in known for row in rows["b"])
    testing.settle(tenants_guard)
    known.rebuild()
    for tenant.name, other in ("ab", "ba"):
        assert all(row in known for row in rows[tenant.name])
        assert sum(row in known for row in rows[other]) < 5


def test_a_refresh_that_would_lose_its_tenant_runs_in_the_foreground(tenants_guard):
    def read():
        return tenants_guard.get_or_load("k", lambda: (getattr(tenant, "name", None), threading.get_ident()), "hot")

    tenant.name = "a"
    read()
    testing.advance(tenants_guard, 61)
    read()
    testing.settle(tenants_guard)
    assert read() == ("a", threading.get_ident())
