"""Answers that are given before the framework sees the request."""

import contextlib
import datetime
import functools
import itertools
import logging
import os
import random
import re
import threading
import time
import types
import urllib.parse
import uuid
from collections import Counter, defaultdict
from contextvars import ContextVar

import flask
import flask_login
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.wsgi import get_wsgi_application
from django.db import connection
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response
from rest_framework.throttling import BaseThrottle
from werkzeug.middleware.proxy_fix import ProxyFix

from cacheguard import ConfigurationError
from cacheguard.pages import front, gateways
from cacheguard_django import cached_view, in_front
from cacheguard_flask import CacheGuard
from tests.ops.fleet import Fleet
from tests.servers import until
from tests.sites.fronted import IN_FRONT, DjangoFronted, FlaskFronted

logger, tenant = logging.getLogger("shop"), ContextVar("tenant")
WRITE = "DELETE FROM auth_group"
LONG = "page " * 200  # so that it is compressed


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    for module in (front, gateways):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    return now


@pytest.fixture(params=["django", pytest.param("asgi", marks=pytest.mark.slow), "flask"])
def site(request, configure, settings, server, route, clock):
    if request.param == "flask":
        site = FlaskFronted(server.url)
    else:
        site = DjangoFronted(configure, settings, request.param == "asgi")
    site.guard.get_or_load("a first read", list)
    until(lambda: all(node.tracker.tracks for node in site.guard.engine.store.topology.nodes.values()))
    yield site
    site.guard.close()


def cookie(r, name):
    """Unlike a method of `r`, it can be found in a hook's code."""
    return r.request.COOKIES.get(name) if hasattr(r.request, "META") else r.request.cookies.get(name)


def parameter(r, name):
    return r.request.GET.get(name) if hasattr(r.request, "META") else r.request.args.get(name)


def comparable(seen):
    own = ("Cache-Status", "Age", "Content-Length", "Date")
    return seen.status, seen.body, sorted((name, value) for name, value in seen.headers if name not in own)


@pytest.mark.parametrize("form", ["plain", "gzip", "304", "HEAD"])
def test_the_answer_is_the_one_that_the_whole_stack_gives(site, form):
    site.page(lambda r: LONG)
    options = {
        "gzip": {"headers": {"Accept-Encoding": "gzip"}},
        "304": {"headers": {"If-None-Match": site.get().headers["ETag"]}},
        "HEAD": {"method": "HEAD"},
    }
    assert site.reaches_the_front(**options.get(form, {})) and site.reaches_the_front()
    for given in (options.get(form, {}), {}) * 3:
        seen = site.get(**given)
        assert comparable(seen) == comparable(site.get(**given, application=site.bare))
    seen = site.get(**options.get(form, {}))
    assert seen.cache == IN_FRONT and (seen.status == 304) == (form == "304")
    assert seen.headers.get("Content-Encoding") == ("gzip" if form == "gzip" else None)


def test_what_nobody_reads_makes_no_difference(site):
    site.hook(lambda r, response: logger.info("%s", r.request.headers.get("X-Request-Id")))
    site.page(lambda r: "page")
    assert site.reaches_the_front()
    headers = {"User-Agent": "other", "Cookie": "_ga=1; csrftoken=" + "a" * 32, "X-Request-Id": "1", "Referer": "/"}
    assert site.get(headers=headers, address="127.0.0.9").cache == IN_FRONT


READS = {
    "a header": (lambda r: r.request.headers.get("X-Tenant"), lambda text: {"headers": {"X-Tenant": text}}),
    "a cookie": (lambda r: cookie(r, "theme"), lambda text: {"headers": {"Cookie": f"_ga={text}9; theme={text}"}}),
    "the browser": (lambda r: r.request.headers.get("User-Agent"), lambda text: {"headers": {"User-Agent": text}}),
    "a parameter": (lambda r: parameter(r, "a"), lambda text: {"query_string": f"a={text}"}),
    "the host": (lambda r: r.request.headers["Host"], lambda text: {"base_url": f"http://shop{text}.test"}),
}


@pytest.mark.parametrize("reader", ["the view", "middleware"])
@pytest.mark.parametrize("kind", READS)
def test_requests_that_differ_in_what_was_read_get_their_own(site, kind, reader):
    read, request = READS[kind]
    site.page(lambda r: str(reader == "the view" and read(r)))
    if reader == "middleware":
        site.hook(lambda r, response: response.headers.__setitem__("X-Read", str(read(r))))
    for text in "1212":
        assert site.reaches_the_front(**request(text))
    for options in (request("1"), request("3"), {}, request("2")):
        assert comparable(site.get(**options)) == comparable(site.get(**options, application=site.bare))


@pytest.mark.parametrize("site", ["django"], indirect=True)
def test_a_malformed_csrf_cookie_is_still_replaced(site):
    site.page(lambda r: "page")
    assert site.reaches_the_front() and "csrftoken=" in site.get(headers={"Cookie": "csrftoken=bad"}).cookies


def test_a_cookie_that_hides_in_anothers_quotes_is_not_taken_for_it(site):
    site.page(lambda r: str(cookie(r, "theme")))
    for header in ('a="x; theme=dark; b"', "theme=dark") * 2:
        assert site.reaches_the_front(headers={"Cookie": header})
    assert site.get(headers={"Cookie": "theme=dark"}).body == "dark"


@pytest.mark.parametrize("scope", ["anonymous", "public"])
def test_only_guests_without_a_session_are_answered_there(site, scope):
    site.page(lambda r: "page", scope=scope)
    member = {"Cookie": site.get("/sign-in?name=a").cookies.partition(";")[0]}
    assert site.reaches_the_front()
    for headers in (member, {"Authorization": "Bearer a"}, {"Range": "bytes=0-1"}):
        assert not site.reaches_the_front(headers=headers)
    assert not site.reaches_the_front(method="POST")


def test_it_ends_with_its_page(site):
    texts = iter(["old", "new"])
    site.page(lambda r: next(texts))
    assert site.reaches_the_front()
    site.guard.purge_url("/page")
    assert site.get().body == "new" and site.reaches_the_front() and site.get().body == "new"


def test_a_maintenance_switch_takes_effect_within_a_second(site, clock):
    switch = {}
    site.hook(lambda r, response: switch.get("text"))
    site.page(lambda r: "page")
    assert site.reaches_the_front()
    clock[0] += 0.95
    assert [site.get().cache for _ in range(2)] == ["hit", IN_FRONT]
    switch["text"] = "Back soon"
    clock[0] += 1.01
    assert [site.get().status for _ in range(5)] == [503] * 5


def test_a_page_with_gaps_is_not_answered_there(site):
    site.page(lambda r: r.csrf())
    assert not site.reaches_the_front()


counts, seen, serial, buckets = Counter(), [], itertools.count(), defaultdict(list)


def count_by_path(r, response):
    counts[r.request.path] += 1


def keep_a_list(r, response):
    seen.append(1)


def limit_by_alias(r, response):
    bucket = buckets[r.request.path]
    bucket.append(time.time())


def limit_by_key(r, response):
    buckets[r.request.path].append(1)


def limit_by_store(r, response):
    number = counts.get(r.request.path, 0) + 1
    counts[r.request.path] = number


class Remote:
    """Its methods are made as they are asked for, as a proxy's are."""

    def __getattr__(self, name):
        return lambda *args: True


remote, slots = Remote(), threading.Semaphore(10**6)


def ban_by_address(r, response):
    address = r.request.META["REMOTE_ADDR"] if hasattr(r.request, "META") else r.request.remote_addr
    return address == "banned" and "Blocked"


def limit_by_a_saved_method(r, response):
    allows = remote.allows
    return None if allows(*[r.request.path]) else "Too many"


def take(bucket, key):
    bucket[key] += 1


def limit_by_an_import(r, response):
    from django.core.cache import cache

    cache.set("requests", cache.get("requests", 0) + 1)


class Limiter:
    def __init__(self, store):
        self.store = store

    def limit(self):
        return self.store.limit()

    def measure(self):
        with self.store.time():
            return None

    def ask(self):
        return self.store.get("/allowance")

    def ask_by_an_alias(self):
        client = self.store
        return client.get("/allowance")


limiter = Limiter(types.SimpleNamespace(limit=list, time=contextlib.nullcontext, get=lambda path: None))
take_one = functools.partial(take, counts)


def limit_by_a_context(r, response):
    with slots:
        return None


throttling = types.ModuleType("throttling")
throttling.Throttled = type("Throttled", (), {})

OWN = {
    "calls get(), on an attribute": lambda r, response: limiter.ask(),
    "calls get(), on an alias": lambda r, response: limiter.ask_by_an_alias(),
    "calls execute(), on a proxy": lambda r, response: None if remote.execute("take") else "Too many",
    "calls __enter__()": limit_by_a_context,
    "calls Throttled()": lambda r, response: throttling.Throttled() and None,
    "calls limit()": lambda r, response: limiter.limit(),
    "calls time()": lambda r, response: limiter.measure(),
    "count, in a partial": lambda r, response: take_one(r.request.path),
    "count, in a helper": lambda r, response: take(counts, r.request.path),
    "count, in a default": lambda r, response, kept=[]: kept.append(1),
    "count, in what it imports": limit_by_an_import,
    "calls allows()": limit_by_a_saved_method,
    "calls consume()": lambda r, response: None if [remote][0].consume(1) else "Too many",
    "calls acquire()": lambda r, response: None if slots.acquire(False) else "Too many",
    "chance": lambda r, response: response.headers.__setitem__("X-Group", "a" if random.random() < 0.999 else "b"),
    "address": ban_by_address,
    "count, by an alias": limit_by_alias,
    "count, by a key": limit_by_key,
    "count, by a store": limit_by_store,
    "sets a cookie": lambda r, response: response.set_cookie("a", "b"),
    "its own X-Id": lambda r, response: response.headers.__setitem__("X-Id", uuid.uuid4().hex),
    "every header": lambda r, response: dict(r.request.headers) and None,
    "count, by path": count_by_path,
    "count, in a list": keep_a_list,
    "count, with next": lambda r, response: next(serial) and None,
}


@pytest.mark.parametrize("reason", OWN)
def test_middleware_that_needs_each_request_gets_it(site, reason, caplog):
    site.hook(OWN[reason])
    site.page(lambda r: "page")
    assert not site.reaches_the_front()
    (message,) = [record.getMessage() for record in caplog.records if "in front" in record.getMessage()]
    assert reason.partition(",")[0] in message


def test_a_limiter_that_is_imported_lazily_is_seen_before_its_first_use(site):
    hook = "lambda r, response: count_by_path(r, response) if r.request.headers.get('X-Key') else None"
    exec(f"lazy from {__name__} import count_by_path\nhook = {hook}", names := {"__name__": "shop"})
    site.hook(names["hook"]), site.page(lambda r: "page")
    assert not site.reaches_the_front()


ASSETS, VERSION = re.compile("/static/"), datetime.date(2020, 1, 2)


def usual_work(r, response):
    began, host = time.monotonic(), urllib.parse.urlsplit(f"//{r.request.headers['Host']}").hostname.lower()
    if not ASSETS.match(r.request.path) and not os.path.exists("/absent/maintenance"):
        response.headers.setdefault("X-Site", ", ".join(sorted([host, VERSION.isoformat()])))
    logger.debug("%s took %s", r.request.path, time.monotonic() - began)


def test_middleware_that_only_works_out_a_header_need_not_see_each_request(site):
    site.hook(usual_work), site.page(lambda r: "page")
    assert site.reaches_the_front() and site.get().headers["X-Site"] == "2020-01-02, localhost"


def test_a_cookie_for_new_visitors_does_not_keep_the_others_out(site):
    site.hook(lambda r, response: None if cookie(r, "seen") else response.set_cookie("seen", "1"))
    site.page(lambda r: "page")
    assert site.reaches_the_front(headers={"Cookie": "seen=1"}) and all(site.get().cookies for _ in range(5))
    assert site.get(headers={"Cookie": "seen=1"}).cache == IN_FRONT


@pytest.mark.parametrize("site", ["django", "flask"], indirect=True)
@pytest.mark.parametrize("verdict", [True, {"country": "x"}], ids=repr)
def test_what_outer_middleware_puts_into_the_environ_counts(site, verdict):
    site.hook(lambda r, response: "Blocked" if r.request.environ.get("waf.verdict") else None)
    site.page(lambda r: "page")
    for usual in ({}, {"waf.verdict": False}):
        assert site.reaches_the_front(environ_overrides=usual)
        assert [site.get(environ_overrides={"waf.verdict": verdict}).status for _ in range(3)] == [503] * 3


@pytest.mark.parametrize("site", ["django"], indirect=True)
def test_a_charset_that_one_request_names_reaches_no_other(site):
    site.page(lambda r: r.parameters["q"])
    assert site.reaches_the_front("/page?q=%C3%A9", content_type="text/plain; charset=latin-1")
    assert site.get("/page?q=%C3%A9").body == "é"


@pytest.mark.parametrize("site", ["flask"], indirect=True)
def test_a_read_for_a_log_hides_no_later_one(site):
    site.hook(lambda r, response: "Blocked" if "bot" in r.request.user_agent.string else None)
    site.hook(lambda r, response: logger.info("%s", r.request.user_agent))
    site.page(lambda r: "page")
    assert site.reaches_the_front() and site.get(headers={"User-Agent": "bot"}).status == 503


def test_a_tenant_in_a_context_variable_is_no_count(site):
    site.hook(lambda r, response: tenant.set(r.request.headers.get("X-Tenant")) and None)
    site.page(lambda r: "page")
    assert site.reaches_the_front()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("site", ["django", "asgi"], indirect=True)
def test_middleware_that_writes_a_row_and_throttles_get_each_request(site, route):
    class Throttle(BaseThrottle):
        def allow_request(self, request, view):
            counts["throttle"] += 1
            return True

    route("api", cached_view(api_view()(throttle_classes([Throttle])(lambda request: Response(1)))))
    site.hook(lambda r, response: r.request.path == "/page" and connection.cursor().execute(WRITE) and None)
    site.page(lambda r: "page")
    assert not site.reaches_the_front() and not site.reaches_the_front("/api")
    assert site.get("/api").cache == "hit"


def test_its_hits_count_in_the_stats(site):
    site.page(lambda r: "page")
    fleet = Fleet(site.guard)
    assert [site.get().cache for _ in range(20)][-1] == IN_FRONT
    fleet.ticks(1)
    stats = site.guard.stats()
    assert (stats["views"][0]["counts"]["page_hits"], stats["counts"]["hits"]) == (19, 19)


def test_its_memory_is_bounded(configure, settings, route, clock):
    site = DjangoFronted(configure, settings, False, LOCAL_MEMORY=2**21)
    site.page(lambda r: "x" * 20_000)
    until(lambda: site.get().cache == IN_FRONT)
    for number in range(40):
        assert site.reaches_the_front(f"/page?{number}")
    assert 0 < sum(site.get(f"/page?{number}").cache == IN_FRONT for number in range(40)) <= 2**21 / 4 / 40_000


@pytest.mark.parametrize("method", ["wsgi_app", "full_dispatch_request", "__init__", None])
def test_a_flask_subclass_sees_each_request_and_flask_login_need_not(server, method):
    def counting(self, *args, **kwargs):
        seen.append(1)
        return getattr(super(type(self), self), method)(*args, **kwargs)

    members = {"request_class": type("Request", (flask.Request,), {"__init__": counting})}
    kind = type("App", (flask.Flask,), members if method == "__init__" else {method: counting} if method else {})
    site = FlaskFronted(server.url, kind)
    flask_login.LoginManager(site.app).user_loader(lambda pk: None)
    site.page(lambda r: "page")
    until(lambda: site.get().cache.startswith("hit") and site.guard.engine.local.copies)
    assert site.reaches_the_front() == (method is None)
    site.guard.close()


def test_a_wrapper_whose_checks_it_would_skip_is_refused(configure):
    configure()
    with pytest.raises(ImproperlyConfigured, match="Wrap that around"):
        in_front(ProxyFix(get_wsgi_application()))
    app = flask.Flask("site")
    app.wsgi_app, app.config["CACHEGUARD_IN_FRONT"] = ProxyFix(app.wsgi_app), True
    with pytest.raises(ConfigurationError, match="before you wrap"):
        CacheGuard(app)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_random_mix_of_visitors_gets_what_the_view_gives_uncached(site, seed, clock):
    def hook(r, response):
        response.headers["X-Zone"] = r.request.headers.get("X-Zone", "none")
        return "Blocked" if cookie(r, "banned") else None

    def view(r):
        theme = cookie(r, "theme")
        return f"{version} {theme} {theme and r.request.headers.get('X-Tenant')} {r.parameters.get('page')} {LONG}"

    chance, version, statuses = random.Random(seed), 0, Counter()
    site.hook(hook), site.page(view), site.page(view, path="bare", cached=False)
    member = site.get("/sign-in?name=a").cookies.partition(";")[0]
    cookies = ["", "_ga=1", "_ga=2; theme=dark", "theme=dark", "theme=light; _ga=1", "banned=1", member]
    choices = {"Cookie": cookies, "X-Zone": ["", "", "a"], "X-Tenant": ["", "a"], "Accept-Encoding": ["", "gzip"]}
    visitors = [{name: text for name, texts in choices.items() if (text := chance.choice(texts))} for _ in range(12)]
    for step in range(400):
        clock[0] += 0.005
        if step % 150 == 149:
            version += 1
            site.guard.purge_view("page")
        query, headers = chance.choice(["", "", "?page=2"]), chance.choice(visitors)
        cached, bare = (site.get(path + query, headers) for path in ("/page", "/bare"))
        assert (*cached[:2], cached.headers.get("X-Zone")) == (*bare[:2], bare.headers.get("X-Zone"))
        statuses[cached.cache] += 1
    assert statuses[IN_FRONT] > 40, statuses
