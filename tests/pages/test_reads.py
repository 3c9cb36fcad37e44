"""What counts as read, by the view and before it. Against Django and Flask."""

import copy
import functools
import itertools
import json
import logging
import pickle
import re
import threading
import types
import uuid
from urllib.parse import urlencode

import orjson
import pytest
from django import forms

from cacheguard import testing
from tests.helpers import make_local

STORED, HIT = "fwd=uri-miss; stored", "hit"
logger, local = logging.getLogger(__name__), threading.local()


def test_a_flood_of_parameters_that_the_view_does_not_read_is_all_hits(site, server):
    site.page(lambda r: r.parameters.get("page", "1"))
    assert [site.get(f"/page?{query}").body for query in ("gclid=1", "page=2&gclid=2")] == ["1", "2"]
    keys = server.client.dbsize()
    for number in range(60):
        assert site.get(f"/page?{number}=1")[:2] == (200, "1") and site.get(f"/page?{number}=1&page=2").body == "2"
    assert site.renders == 2 and server.client.dbsize() <= keys + 3  # the worker's own


USES = {
    "get": lambda given: given.get("a"),
    "list": lambda given: given.getlist("a"),
    "in": lambda given: "a" in given,
    "any": lambda given: bool(given),
    "length": len,
    "loop": lambda given: [name for name in given],  # noqa: C416
    "dict": dict,
    "stars": lambda given: {**given},
    "keywords": lambda given: (lambda **all: all)(**given),
    "keys": lambda given: [given[name] for name in given.keys()],  # noqa: SIM118
    "json": json.dumps,
    "urlencode": urlencode,
    "copy": lambda given: list(given.copy().lists()),
    "deepcopy": lambda given: list(copy.deepcopy(given).lists()),
    "pickle": lambda given: list(pickle.loads(pickle.dumps(given)).lists()),
    "read by C": lambda given: orjson.dumps(given),
    "its class": lambda given: type(given)() == given,
    "equal": lambda given: given == {},
    "text": repr,
}


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("where", ["view", "middleware"])
def test_every_use_of_the_query_is_seen_and_gives_what_it_would(site, use, where):
    def read(r):
        local.value = repr(USES[use](r.parameters))
        return local.value

    if where == "middleware":
        site.before(read)
    site.page(read if where == "view" else lambda r: local.value)
    site.page(read, path="bare", cached=False)
    for query in ("", "a=1&a=2", "a=2&a=1", "b=", "a=") * 2:
        assert (seen := site.get(f"/page?{query}")).body == site.get(f"/bare?{query}").body
    assert seen.cache == HIT


def test_a_parameter_that_a_hook_puts_in(site):
    def hook(r):
        changed = r.parameters.copy()
        changed["shop"] = next(shops)
        setattr(r.request, "GET" if hasattr(r.request, "META") else "args", changed)

    shops = iter("aba")
    site.before(hook)
    site.page(lambda r: r.parameters["shop"], vary={"ignore_query": ["utm"]})
    assert [site.get("/page?utm=1").body for _ in range(3)] == list("aba") and site.renders == 2


def test_a_variant_outlives_the_page_that_first_led_to_it(site):
    site.page(lambda r: r.parameters["page"] if site.renders < 3 else 1 / 0, 100, jitter=0)
    site.get("/page?page=1")
    testing.advance(site.guard, 60)
    site.get("/page?page=2")
    testing.advance(site.guard, 60)
    assert site.get("/page?page=2")[:2] == (200, "2")


def test_each_query_is_refreshed_in_the_background(site):
    site.page(lambda r: f"{r.parameters['page']} {version}", 10, stale=100, background=True)
    for version in range(3):
        seen = [site.get(f"/page?page={page}") for page in "123"]
        assert not version or [each.body for each in seen] == [f"{page} {version - 1}" for page in "123"]
        testing.settle(site.guard)
        testing.advance(site.guard, 11)


@pytest.mark.parametrize("scope", ["anonymous", "public"])
def test_a_guest_with_a_session_is_a_guest(site, scope):
    site.page(lambda r: f"{r.whole_session.get('theme')} {r.base_template()[:0]}", scope=scope)
    site.page(lambda r: str(r.whole_session.get("theme")), path="plain", scope=scope)
    assert [visitor("/plain").cache for visitor in (site.guest("a"), site.guest("b"), site.get)] == [STORED, HIT, HIT]
    assert [visitor().cache for visitor in (site.get, site.get, site.guest("a"), site.guest("a"))] == [STORED, HIT] * 2


def test_a_public_page_that_reads_who_is_signed_in_is_shared_among_guests_only(site):
    site.page(lambda r: str(r.whole_session.get("user_id")), scope="public")
    assert [site.member("a")().cache.endswith('"reads the session"') for _ in range(2)] == [True, True]
    assert [site.get().cache, site.get().cache, site.member("b")().body] == [STORED, HIT, "b"]


class RequestId(logging.Filter):
    def filter(self, record):
        record.request_id = local.request.headers.get("X-Id"), local.holder.request_id
        return True


@pytest.fixture
def logged(site, caplog):
    def hook(r):
        local.request, local.holder, r.holder.request_id = r.request, r.holder, uuid.uuid4().hex
        logger.warning("%s from %s", r.url, r.request.headers.get("Referer"))

    site.before(hook)
    logger.addFilter(request_id := RequestId())
    yield caplog
    logger.removeFilter(request_id)


def test_reads_for_a_log_do_not_count(site, logged):
    def view(r):
        logger.warning("%s %s", r.request.headers["X-Id"], r.cookie("c") or r.parameters.get("q"))
        return "page"

    site.page(view)
    seen = [site.get(f"/page?q={n}", headers={"X-Id": str(n), "Referer": str(n)}) for n in range(3)]
    assert [each.cache for each in seen] == [STORED, HIT, HIT] and logged.records[1].request_id[0] == "0"


def test_a_value_that_is_only_logged_later_does_not_count(site):
    def hook(r):
        url = r.url
        logger.debug("%s", url)

    site.before(hook)
    site.page(lambda r: "page")
    assert [site.get(f"/page?gclid={n}").cache for n in "12"] == [STORED, HIT]


@pytest.mark.parametrize("kind", ["form", "cached property"])
def test_what_is_first_worked_out_for_a_log_and_then_shown_counts(site, kind):
    class Search:
        def __init__(self, r):
            self.r = r

        @functools.cached_property
        def errors(self):
            return self.r.parameters.get("a")

    def view(r):
        search = Currency(r.parameters) if kind == "form" else Search(r)
        logger.debug("%s", search.errors)
        return search.cleaned_data["a"] if kind == "form" else search.errors

    site.page(view)
    assert [site.get(f"/page?a={word}").body for word in ("cats", "dogs")] == ["cats", "dogs"]


def test_middleware_can_give_the_request_another_class(site):
    def hook(r):
        request = getattr(r.request, "_get_current_object", lambda: r.request)()
        request.__class__ = type("Own", (request.__class__,), {"shop": lambda self: self.headers["X-Shop"]})
        local.value = request.headers["X-Currency"]

    site.before(hook)
    site.page(lambda r: r.request.shop() + local.value)
    site.page(lambda r: r.request.shop() + local.value, path="bare", cached=False)
    for path, shown in itertools.product(["/page", "/bare"], ["aa", "ab", "ba"]):
        assert site.get(path, headers={"X-Shop": shown[0], "X-Currency": shown[1]}).body == shown


def test_middleware_sees_the_parameters_that_the_view_does_not(site):
    site.before(lambda r: setattr(local, "value", r.parameters.get("currency", "USD")))
    site.page(lambda r: local.value, vary={"query": ["page"]})
    assert [site.get(path).body for path in ("/page?currency=EUR", "/page")] == ["EUR", "USD"]


def test_what_was_read_for_a_log_counts_once_the_page_reads_it_too(site, logged):
    def view(r):
        logger.warning("%s", r.accepts_html())
        return f"{r.accepts_html()} {r.request.headers['X-Id']}"

    site.page(view)
    requests = [("text/html", "1"), ("image/png", "1"), ("text/html", "2")]
    seen = [site.get(headers={"Accept": accept, "X-Id": name}).body for accept, name in requests]
    assert seen == ["True 1", "False 1", "True 2"]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["view", "middleware"])
def test_variants_that_never_repeat_stop_being_stored(site, server, where):
    read = lambda r: f"{r.cookie('theme')} {r.cookie('visit')}"  # noqa: E731
    site.before(read if where == "middleware" else bool)
    site.page(read)

    def get(visit):
        return site.get(headers={"Cookie": f"theme=a; visit={visit}"}, cookies={"theme": "a", "visit": str(visit)})

    seen = [get(number).cache for number in range(110)]
    assert (
        seen[-1] == 'fwd=bypass; detail="depends on cookie:visit which does not repeat"' and seen.count(STORED) <= 101
    )
    assert [get("again").cache[:12] for _ in range(3)] == ["fwd=bypass; ", STORED[:12], HIT]


class Currency(forms.Form):
    a = forms.CharField()


def country_of(r):
    address = r.address()
    return hash(address)


BEFORE = {
    "header": (lambda r: r.request.headers.get("X-Shop"), lambda v: {"headers": {"X-Shop": v}}),
    "cookie": (lambda r: r.cookie("currency"), lambda v: {"cookies": {"currency": v}}),
    "parameter": (lambda r: r.parameters.get("currency"), lambda v: {"path": f"/page?currency={v}"}),
    "all headers": (lambda r: dict(r.request.headers.items()).get("X-Shop"), lambda v: {"headers": {"X-Shop": v}}),
    "accept": (lambda r: r.accepts_html(), lambda v: {"headers": {"Accept": "text/html" if v == "a" else "a/b"}}),
    "removed": (lambda r: r.request.environ.pop("HTTP_X_SHOP", None), lambda v: {"headers": {"X-Shop": v}}),
    "a shown request id": (
        lambda r: r.request.headers.get("X-Request-Id"),
        lambda v: {"headers": {"X-Request-Id": v * 9}},
    ),
    "the kind of device": (
        lambda r: "Mobile" in r.request.headers.get("User-Agent", ""),
        lambda v: {"headers": {"User-Agent": "Mobile" if v == "a" else "Desktop"}},
    ),
    "an office's address": (
        lambda r: r.address().startswith("127.0.0.2"),
        lambda v: {"address": "127.0.0.2" if v == "a" else "127.0.0.3"},
    ),
    "a country": (lambda r: country_of(r), lambda v: {"address": "127.0.0.2" if v == "a" else "127.0.0.3"}),
    "a form": (lambda r: Currency(r.parameters).is_valid(), lambda v: {"path": f"/page?{v}=1"}),
    "a pattern of browsers": (
        lambda r: bool(re.search("a", r.request.headers.get("User-Agent", ""))),
        lambda v: {"headers": {"User-Agent": v}},
    ),
}


@pytest.mark.parametrize("case", BEFORE)
def test_what_middleware_puts_into_a_thread_local_keeps_pages_apart(site, case):
    read, options = BEFORE[case]
    site.before(lambda r: setattr(local, "value", repr(read(r))))
    site.page(lambda r: local.value)
    for given in [options("a"), options("b"), {}] * 2:
        assert (seen := site.get(**given)).body == local.value
    assert seen.cache == HIT and site.renders in (2, 3)


def test_a_session_key_or_a_kept_mapping_in_a_thread_local(site):
    site.before(lambda r: vars(local).update(name=r.session(), parameters=r.parameters))
    site.page(lambda r: f"{local.name} {local.parameters.get('q')}")
    assert [site.guest(name)(f"/page?q={q}").body for name, q in ("a1", "b1", "a2")] == ["a 1", "b 1", "a 2"]


def test_request_ids_browsers_and_addresses_that_middleware_reads_do_not(site):
    names = ("X-Request-Id", "Traceparent", "User-Agent", "X-Forwarded-For", "X-Correlation-Id")
    site.before(lambda r: setattr(local, "context", [*map(r.request.headers.get, names), r.address()]))
    site.page(lambda r: "page")
    seen = [site.get(headers=dict.fromkeys(names, f"value {n}"), address=f"127.0.0.{n}").cache for n in (1, 2, 3)]
    assert seen == [STORED, HIT, HIT]


def test_a_policy_can_say_that_middleware_reads_something_for_other_ends(site):
    site.before(lambda r: (r.cookie("visitor"), r.request.headers.get("Referer")))
    site.page(lambda r: "page", vary={"ignore_in_middleware": ["visitor", "Referer"]})
    assert [site.get(headers={"Referer": n}, cookies={"visitor": n}).cache for n in "12"] == [STORED, HIT]


def test_a_decorator_outside_the_cache_is_watched_as_middleware_is(site):
    def with_shop(view):
        @functools.wraps(view)
        def wrapper(*args):
            local.value = site.request(*args).parameters["shop"]
            return view(*args)

        return wrapper

    site.route("page", "page", lambda r: local.value, lambda view: with_shop(site.cached_view(view)))
    seen = [site.get(f"/page?shop={shop}&n={n}") for n, shop in enumerate("aba")]
    assert [each.body for each in seen] == list("aba") and seen[2].cache == HIT


class Device:
    __slots__ = ("kind", "request", "__dict__")

    def __init__(self, request, kind):
        self.request, self.kind = request, kind

    @functools.cached_property
    def wide(self):
        return self.request.headers.get("X-Wide")


def test_small_objects_count_by_what_they_hold(site):
    def hook(r):
        request = getattr(r.request, "_get_current_object", lambda: r.request)()
        r.holder.client = types.SimpleNamespace(device=Device(request, next(kinds)))

    kinds = iter("aabaa")
    site.before(hook)
    site.page(lambda r: f"{r.holder.client.device.kind}{r.holder.client.device.wide}")
    assert [site.get(headers={"X-Wide": wide}).body for wide in "11121"] == ["a1", "a1", "b1", "a2", "a1"]
    assert site.renders == 3


@pytest.mark.parametrize("how", ["set", "changed in place"])
def test_what_a_view_leaves_for_later_middleware_keeps_its_page_out(site, how):
    if how == "changed in place":
        site.before(lambda r: setattr(r.holder, "banner", []))
    site.page(lambda r: (setattr(r.holder, "banner", "seen") if how == "set" else r.holder.banner.append("seen")) or "")
    site.page(lambda r: setattr(r.holder, "note", object()) or "", path="for-itself")
    for _ in range(2):
        assert "seen" in (seen := site.get()).cookies and "banner for code that runs after it" in seen.cache
    make_local(site.guard, lambda: site.get("/for-itself"))
    assert site.renders == 3


def test_a_function_that_calls_a_cached_view_is_watched_from_its_second_request(site):
    def calling(view):
        views = [site.cached_view(view)]

        def route(*args):
            local.value = site.request(*args).request.headers["X-Shop"]
            return views[0](*args)

        return route

    site.route("page", "page", lambda r: local.value, calling)
    seen = [site.get(headers={"X-Shop": shop}) for shop in "ababa"]
    assert [each.body for each in seen] == list("ababa") and seen[-1].cache == HIT
