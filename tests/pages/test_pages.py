"""One table of cases, against Django and Flask."""

import dataclasses
import random
import threading
import time
from email.utils import formatdate

import pytest

from cacheguard import ConfigurationError, testing
from tests.helpers import Source, counted, make_local, results, start, waiting
from tests.servers import until
from tests.sites.drivers import Reply

STORED, HIT = "fwd=uri-miss; stored", "hit"


def test_a_page_is_rendered_once_and_every_hit_is_a_new_response(site):
    site.page(lambda r: Reply("päge", headers=(("X-Own", "1"),)))
    first, *later = [site.get(headers={"X-Renew": f"r{n}"}) for n in range(6)]
    assert [seen.cache for seen in (first, *later)] == [STORED, *[HIT] * 5]
    assert {(seen.body, seen.headers["X-Own"], seen.headers["Content-Type"]) for seen in later} == {
        ("päge", "1", first.headers["Content-Type"])
    }
    assert all(seen.cookies.count("renewed=") == 1 and f"=r{n}" in seen.cookies for n, seen in enumerate(later, 1))


@pytest.mark.parametrize("scope", ["anonymous", "public", "user"])
@pytest.mark.parametrize("order", [1, -1])
def test_each_visitor_gets_their_own_session_page(site, scope, order):
    site.page(lambda r: f"hello {r.session()}", scope=scope)
    visitors = [(site.visitor(), "None"), (site.member("a"), "a"), (site.member("b"), "b")]
    visitors = [*visitors, (site.guest("c"), "c"), (site.guest("d"), "d")][::order]
    for visitor, name in visitors * 3:
        assert visitor().body == f"hello {name}"


def test_scopes_share_what_they_say(site):
    for scope in ("anonymous", "public", "user"):
        site.page(lambda r: "page", path=scope, scope=scope)
    member = site.member("a")
    site.get("/anonymous"), site.get("/public"), member("/user")
    assert member("/anonymous").cache == 'fwd=bypass; detail="has a user"'
    assert member("/public").cache == HIT
    assert (member("/user").cache, member("/user").headers["Cache-Control"]) == (HIT, "private")


READS = {
    "cookie": (lambda r: r.cookie("theme"), {"cookies": {"theme": "a"}}, {"cookies": {"theme": "b"}}),
    "header": (lambda r: r.request.headers.get("X-Key"), {"headers": {"X-Key": "a"}}, {"headers": {"X-Key": ""}}),
    "header in": (lambda r: "X-Key" in r.request.headers, {"headers": {"X-Key": "a"}}, {}),
    "accept": (lambda r: r.accepts_html(), {"headers": {"Accept": "text/html"}}, {"headers": {"Accept": "image/png"}}),
    "address": (lambda r: r.address(), {"address": "127.0.0.2"}, {"address": "127.0.0.3"}),
    "middleware's attribute": (lambda r: r.tenant(), {"headers": {"X-Tenant": "a"}}, {"headers": {"X-Tenant": "b"}}),
    "two headers": (
        lambda r: (r.request.headers.get("A"), r.request.headers.get("B")),
        {"headers": {"A": "ab", "B": "c"}},
        {"headers": {"A": "a", "B": "bc"}},
    ),
    "one read leads to another": (
        lambda r: r.cookie("a") and r.cookie("b"),
        {"cookies": {"a": "1", "b": "1"}},
        {"cookies": {"a": "1", "b": "2"}},
    ),
    "host": (lambda r: r.request.headers.get("Host"), {"headers": {"Host": "a.test"}}, {"headers": {"Host": "b.test"}}),
    "scheme": (lambda r: r.request.scheme, {"secure": True}, {}),
}


@pytest.mark.parametrize("case", READS)
def test_a_page_is_shared_only_among_requests_that_agree_on_what_it_read(site, case):
    read, *requests = READS[case]
    site.page(lambda r: repr(read(r)))
    site.page(lambda r: repr(read(r)), path="bare", cached=False)
    for turn in range(3):
        for options in [{}, *requests]:
            seen = site.get(**options)
            assert seen.body == site.get("/bare", **options).body
            assert turn == 0 or seen.cache == HIT


NOT_STORED = {
    "sets a cookie": lambda r: r.with_cookie(),
    "CSP nonce of its own": lambda r: Reply(headers=(("Content-Security-Policy", "script-src 'nonce-abc'"),)),
    "messages|session": lambda r: r.add_message() or "",
    "changes the session": lambda r: r.write_session() or "",
    "reads every header": lambda r: str(len(dict(r.request.headers))),
    "opaque": lambda r: str(r.opaque()),
    "is a stream": lambda r: r.stream(),
    "stream": lambda r: r.file(),
    "too large": lambda r: "x" * (4 * 2**20 + 1),
    "status 500": lambda r: Reply(status=500),
    "status 302": lambda r: Reply(status=302),
    "varies on everything": lambda r: Reply(headers=(("Vary", "Accept, *"),)),
}


@pytest.mark.parametrize("reason", NOT_STORED)
def test_what_is_not_stored_and_why(site, reason):
    site.page(NOT_STORED[reason])
    for _ in range(2):
        seen = site.get()
        assert "stored=?0" in seen.cache and any(word in seen.cache for word in reason.split("|"))
    assert site.renders == 2
    assert "stream" not in reason or seen.body == "ab"


@pytest.mark.parametrize(
    "lines",
    [["PRIVATE"], ["  no-store "], ['no-cache="x"'], ["public,Max-Age=0"], ['max-age="0"'], ["public", "private"]],
)
def test_cache_control_can_forbid_it(site, lines):
    site.page(lambda r: Reply(headers=tuple(("Cache-Control", line) for line in lines)))
    site.page(lambda r: Reply(headers=(("Cache-Control", "public, max-age=060"),)), path="allowed")
    assert ["Cache-Control" in site.get().cache for _ in range(2)] == [True, True]
    assert site.get("/allowed").cache == STORED


@pytest.mark.parametrize("scope", ["anonymous", "public", "user"])
@pytest.mark.parametrize(
    "options", [{"headers": {"Authorization": "Bearer x"}}, {"headers": {"Range": "bytes=0-1"}}, {"method": "POST"}]
)
def test_some_requests_neither_read_nor_fill_a_shared_entry(site, scope, options):
    site.page(lambda r: str(site.renders), scope=scope)
    assert [site.get(**options).body, site.get().body, site.get(**options).body, site.get().body] == [
        "1",
        "2",
        "3",
        "2",
    ]


def test_an_ordinary_base_template_is_cached_for_guests_and_pending_messages_are_seen(site):
    site.page(lambda r: r.base_template())
    assert [site.get().cache for _ in range(3)] == [STORED, HIT, HIT]
    assert (site.get().body, site.get().headers["Vary"].count("Cookie")) == ("Log in", 1)
    visitor = site.visitor()
    visitor("/flash?text=saved")
    assert [visitor().body, visitor().body, site.get().body] == ["Log in saved", "Log in", "Log in"]


def test_query_strings(site):
    site.page(lambda r: r.query(), vary={"ignore_query": ["utm_*"]})
    site.page(lambda r: r.query(), path="kept", vary={"query": ["page"]})
    assert [site.get(f"/page?{query}").body for query in ("a=1&a=2&utm_x=1", "a=2&a=1")] == ["a=1&a=2", "a=2&a=1"]
    assert site.get("/page?utm_y=2&a=1&a=2").cache == HIT
    assert [site.get(f"/kept?{query}").cache for query in ("page=1&x=1", "y=2&page=1", "page=2")] == [
        STORED,
        HIT,
        STORED,
    ]


def test_declared_and_returned_vary(site):
    site.page(lambda r: "page", vary={"headers": ["X-A"], "cookies": ["c"]})
    site.page(lambda r: Reply(headers=(("Vary", "X-A"),)), path="own")
    for path in ("/page", "/own"):
        seen = [site.get(path, headers=headers) for headers in ({}, {"X-A": ""}, {"X-A": "1"}, {"X-A": ""})]
        assert [each.cache for each in seen] == [STORED, STORED, STORED, HIT] and "X-A" in seen[-1].headers["Vary"]
    assert site.get(cookies={"c": "1"}).cache == STORED and site.get(cookies={"other": "1"}).cache == HIT


def test_attributes_can_be_declared_harmless(site):
    site.page(lambda r: str(r.opaque()), vary={"ignore_attributes": ["opaque"]})
    assert [site.get().cache, site.get().cache] == [STORED, HIT]


def test_etag_and_304(site):
    site.page(lambda r: "page")
    etag = site.get().headers["ETag"]
    seen = site.get(headers={"If-None-Match": f'"other", W/{etag}'})
    assert (seen.status, seen.body, seen.headers["ETag"]) == (304, "", etag)
    assert site.get(headers={"If-None-Match": '"other"'}).status == 200


def test_a_304_keeps_the_pages_own_security_headers(site):
    own = {"Content-Security-Policy": "frame-ancestors *", "X-Frame-Options": "SAMEORIGIN"}
    site.page(lambda r: Reply(headers=tuple(own.items())))
    seen = site.get(headers={"If-None-Match": site.get().headers["ETag"]})
    assert (seen.status, {name: seen.headers[name] for name in own}) == (304, own)


def test_a_hit_says_its_age(site):
    site.page(lambda r: "page", 100, stale=100)
    assert "Age" not in site.get().headers
    testing.advance(site.guard, 40)
    make_local(site.guard, site.get)
    assert 40 <= int(site.get().headers["Age"]) < 60


@pytest.mark.parametrize(
    ("header", "value", "life"),
    [
        ("Cache-Control", "max-age=100", 100),
        ("Cache-Control", 'max-age=0, S-MaxAge="100"', 100),
        ("Cache-Control", "max-age=100, s-maxage=200", 200),
        ("Cache-Control", f"max-age={'9' * 5000}", 300),
        ("Cache-Control", "s-maxage=0, max-age=100", 0),
        ("Cache-Control", "max-age=-1", 0),
        ("Expires", 100, 100),
        ("Expires", -5, 0),
        ("Expires", "0", 0),
    ],
    ids=range(9),
)
def test_a_view_can_shorten_its_pages_life(site, header, value, life):
    def view(r):
        return Reply(headers=((header, value if type(value) is str else formatdate(time.time() + value, usegmt=True)),))

    site.page(view, jitter=0)
    site.get()
    testing.advance(site.guard, life * 0.8)
    assert (site.get().cache == HIT) == bool(life)
    testing.advance(site.guard, life * 0.2 + 1)
    assert site.get().cache != HIT


@pytest.mark.parametrize("view", [lambda r: r.abort(404), lambda r: Reply("gone", 404)], ids=["raised", "returned"])
def test_a_404_is_remembered_for_missing_ttl(site, view):
    site.page(view)
    assert len({(seen.status, seen.body) for seen in (site.get() for _ in range(4))}) == 1
    assert (site.get().status, site.get().cache, site.renders) == (404, HIT, 1)
    testing.advance(site.guard, 30)
    assert (site.get().status, site.renders) == (404, 2)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("answer", [401, 403, 404, "raises 403", "raises 404"])
def test_a_stale_page_does_not_outlive_a_refusal(site, answer, background):
    def refuse(r):
        return Reply("no", answer) if isinstance(answer, int) else r.abort(int(answer[-3:]))

    site.page(
        lambda r: refuse(r) if site.renders > 1 else "secret", 10, stale=100, stale_if_error=100, background=background
    )
    site.get()
    testing.advance(site.guard, 11)
    if background:
        site.get()
        testing.settle(site.guard)
    assert [site.get().status for _ in range(2)] == [int(str(answer)[-3:])] * 2


@pytest.mark.parametrize("failure", [lambda: Reply(status=500), lambda: 1 / 0], ids=["500", "exception"])
def test_a_stale_page_is_served_while_the_view_fails(site, failure):
    site.page(lambda r: failure() if site.renders > 1 else "old", 10, stale_if_error=100)
    site.get()
    testing.advance(site.guard, 20)
    seen = [site.get() for _ in range(3)]
    assert {(each.body, each.cache.startswith("hit; ttl=-1"), "stale" in each.cache) for each in seen} == {
        ("old", True, True)
    }


def test_a_background_render_uses_a_clean_request(site):
    seen = []

    def view(r):
        seen.append((threading.current_thread().name, r.request.headers.get("X-Lang")))
        return f"v{site.renders}"

    site.page(view, 10, stale=100, background=True, vary=["X-Lang"])
    personal = {"headers": {"X-Lang": "de", "X-Secret": "s"}, "cookies": {"tracker": "t"}}
    site.get("/page?a=1", **personal)
    testing.advance(site.guard, 11)
    assert site.get("/page?a=1", **personal).body == "v1"
    testing.settle(site.guard)
    assert (site.get("/page?a=1", **personal).body, site.renders) == ("v2", 2)
    assert seen[1] == ("cacheguard-worker", "de")


def test_a_page_that_a_clean_request_cannot_reproduce_is_refreshed_by_its_visitors(site):
    site.page(lambda r: f"{r.cookie('theme')} {site.renders}", 10, stale=100, background=True)
    site.get(cookies={"theme": "dark"})
    testing.advance(site.guard, 11)
    site.get(cookies={"theme": "dark"})
    testing.settle(site.guard)
    assert site.get(cookies={"theme": "dark"}).body == "dark 3"


def test_a_crowd_renders_a_cold_page_once(site):
    source = Source("page", held=True)
    site.page(source)
    crowd = [start(site.get) for _ in range(30)]
    waiting(site.guard, 29)
    source.release()
    assert sorted(seen.cache for seen in results(crowd)) == ["fwd=uri-miss; collapsed"] * 29 + [STORED]


@pytest.mark.slow
def test_those_who_waited_for_a_private_page_render_side_by_side_and_the_next_do_not_queue(site):
    first, together = Source(held=True), threading.Barrier(50)

    def view(r):
        first() if not first.entered.is_set() else together.wait(20)
        return Reply(r.request.headers["X-Name"], headers=(("Cache-Control", "private"),))

    def crowd():
        return [start(site.get, headers={"X-Name": str(n)}) for n in range(50)]

    site.page(view)
    leader = start(site.get, headers={"X-Name": "leader"})
    first.entered.wait()
    waiters = crowd()
    waiting(site.guard, 50)
    first.release()
    assert [seen.body for seen in results([leader, *waiters])] == ["leader", *map(str, range(50))]
    assert [seen.body for seen in results(crowd())] == list(map(str, range(50)))
    assert counted(site.guard, "waits") == 50


def test_an_error_that_one_visitor_caused_reaches_no_other(site):
    first = Source(held=True)

    def view(r):
        size = r.request.headers.get("X-Size", "1")
        first()
        return str(int(size))

    site.page(view)
    bad = start(site.get, headers={"X-Size": "many"})
    first.entered.wait()
    good = start(site.get)
    waiting(site.guard, 1)
    first.release()
    assert [seen.status for seen in results([bad, good])] == [500, 200]


def test_views_in_settings_cache_tune_and_switch_off(make_site):
    site = make_site(VIEWS={"pla*": 60, "tuned": {"ttl": 5}, "off": None, "plain-not": "off"})
    site.page(lambda r: "page", path="plain", cached=False)
    site.page(lambda r: "page", path="plain-not", cached=False)
    site.page(lambda r: "page", 1000, path="tuned", scope="user")
    site.page(lambda r: "page", path="off")
    paths = ["/plain", "/tuned", "/off", "/plain-not"]
    assert [site.get(path).cache for path in paths * 2] == [STORED, STORED, "", "", HIT, HIT, "", ""]
    assert site.get("/tuned").headers["Cache-Control"] == "private"
    testing.advance(site.guard, 6)
    assert [site.get(path).cache for path in paths[:2]] == [HIT, STORED]


def test_purging_a_url_a_view_and_a_tag(site):
    site.page(lambda r: f"{r.cookie('c')} {r.query()}", path="thing/<int:pk>", tags=["thing:{pk}"])

    def states():
        requests = [("/thing/1", {}), ("/thing/1?a=b", {}), ("/thing/1", {"c": "x"}), ("/thing/2", {})]
        seen = [site.get(path, cookies=cookies).cache == HIT for path, cookies in requests]
        for path, cookies in requests * 3:  # into the local tier
            site.get(path, cookies=cookies)
        return seen

    states()
    site.guard.purge_url("https://elsewhere.test/thing/1")
    assert states() == [False, False, False, True]
    assert site.command("purge", "--tag", "thing:2") == (0, "Purged thing:2.\n")
    assert states() == [True, True, True, False]
    assert site.command("purge", "--view", "thing")[0] == 0
    assert states() == [False] * 4
    status, output = site.command("purge", "--view", "thnig")
    assert status == 2 and "Did you mean 'thing'" in output


def test_a_purge_beats_a_running_render(site):
    source = Source("old", held=True)
    site.page(source)
    slow = start(site.get)
    source.entered.wait()
    site.guard.purge_url("/page")
    source.value = "new"
    source.release()
    assert (slow.result(5).body, site.get().body) == ("old", "new")


def test_refusals_become_503_429_404_or_the_fallback(site, tmp_path):
    (tmp_path / "sorry.html").write_text("sorry")
    site.page(lambda r: r.query(), path="rated", rate="1/minute")
    site.page(lambda r: 1 / 0, path="sorry", fallback=tmp_path / "sorry.html")
    site.page(lambda r: "page", path="checked/<int:pk>", validate={"pk": {"integer": [1, 9]}})
    site.page(lambda r: "page", path="budget/<int:pk>", miss_budget="2/minute")
    assert [site.get(f"/rated?{n}").status for n in range(2)] == [200, 503]
    assert 50 <= int(site.get("/rated?2").headers["Retry-After"]) <= 60
    assert [(seen.body, seen.headers["Cache-Control"]) for seen in (site.get("/sorry"), site.get("/sorry"))] == [
        ("sorry", "no-store")
    ] * 2
    assert [site.get(f"/checked/{pk}").status for pk in (9, 10)] == [200, 404]
    forged = [site.get(f"/budget/{pk}", headers={"X-Forwarded-For": f"127.0.1.{pk}"}) for pk in (1, 2, 3, 1)]
    assert [seen.status for seen in forged] == [200, 200, 429, 200] and "Retry-After" in forged[2].headers
    assert site.get("/budget/3", address="127.0.0.9").status == 200


def test_a_functions_miss_budget_follows_the_request_through_trusted_proxies(make_site):
    site = make_site(TRUSTED_PROXIES="1")

    @site.cached(miss_budget="1/minute")
    def thing(pk):
        return pk

    site.page(lambda r: str(thing(r.arguments["pk"])), path="thing/<int:pk>", cached=False)
    chains = ["127.0.1.1", "forged, 127.0.1.1", "127.0.1.2"]
    assert [site.get(f"/thing/{pk}", headers={"X-Forwarded-For": chain}).status for pk, chain in enumerate(chains)] == [
        200,
        429,
        200,
    ]


def test_pages_are_cached_on_the_embedded_store(make_site):
    site = make_site(location="")
    site.page(lambda r: "page")
    assert [site.get().cache, site.get().cache] == [STORED, HIT]


@pytest.mark.slow
def test_random_visitors_get_from_a_cached_view_what_the_bare_one_gives(site):
    chance = random.Random(4)
    parts = [case[0] for case in READS.values()] + [
        lambda r: r.session(),
        lambda r: r.base_template(),
        lambda r: r.query(),
    ]
    for number in range(25):
        first, second, third = chance.choices(parts, k=3)

        def view(r, first=first, second=second, third=third):
            return repr(second(r) if first(r) else third(r))

        site.page(view, path=f"cached{number}", scope=chance.choice(["anonymous", "public", "user"]))
        site.page(view, path=f"bare{number}", cached=False)
    visitors, hits = [site.visitor(), site.guest("c"), site.member("a"), site.member("b")], 0
    choices = [options for case in READS.values() for options in case[1:]]
    for _ in range(1200):
        visitor, number, query = chance.choice([*visitors, site.get]), chance.randrange(25), chance.choice(["", "?a=1"])
        options = chance.choice(choices)
        cached, bare = visitor(f"/cached{number}{query}", **options), visitor(f"/bare{number}{query}", **options)
        assert (cached.status, cached.body) == (bare.status, bare.body)
        hits += cached.cache == HIT
    assert hits > 200
    until(lambda: counted(site.guard, "local_hits"))


def test_caching_can_be_switched_off(make_site):
    site, source = make_site(ENABLED="false", VIEWS={"page": 60}), Source()
    function = site.cached(key="k")(lambda: source())
    site.page(lambda r: function(), cached=False)
    assert ([site.get().body for _ in range(2)], source.calls) == (["v1"] * 2, 2)
    with site.context():
        assert site.cache.set("state", 1) and site.cache.get("state") == 1
    with pytest.raises(ConfigurationError, match="Did you mean 'ttl'"):
        site.cached_view(timeout=60)


def test_a_view_that_is_an_object_without_a_hash(make_site):
    @dataclasses.dataclass
    class View:
        inner: object

        def __call__(self, *args):
            return self.inner(*args)

    site = make_site(VIEWS={"named": 60})
    for name in ("named", "other"):
        site.route(name, name, lambda r: "page", View)
    assert [site.get(path)[:2] for path in ("/named", "/other")] == [(200, "page")] * 2 and site.get(
        "/named"
    ).cache == HIT
