"""Whole sites, in several workers."""

import pytest
from django_redis.cache import RedisCache

from tests.helpers import processes, spawn
from tests.servers import until
from tests.web import WebServer


@pytest.mark.parametrize(
    ("framework", "kind", "path"),
    [
        ("django", "threads", "/slow/view"),
        ("django", "gevent", "/slow/view"),
        ("django", "uvicorn", "/slow/view"),
        ("django", "uvicorn", "/slow/async"),
        ("flask", "threads", "/slow/view"),
        ("flask", "gevent", "/slow/view"),
        ("django", "threads", "/slow/page"),
        ("django", "threads", "/slow/fragment"),
        ("django", "uvicorn", "/slow/page"),
    ],
)
def test_200_requests_to_a_cold_page_render_it_once(server, make_guard, framework, kind, path):
    watcher = make_guard(server.url, prefix="" if framework == "django" else "cacheguard:site:")
    with WebServer(framework, kind, server.url) as site:
        booted = 1 if kind == "uvicorn" else 4
        until(lambda: site.crowd(["/item/1"] * 200) and len(watcher.stats()["workers"]) >= booted, 60, 0.2)
        crowd = [site.send(path) for _ in range(200)]
        if path in ("/slow/page", "/slow/fragment"):  # these wait 2 s at most, and counts take a second to arrive
            until(lambda: any(server.client.get(key).endswith(b"!") for key in server.client.keys("~cg:l{*")))
        else:
            until(
                lambda: sum(s["counts"]["waits"] for s in watcher.stats()["sources"] if s["source"] != "item") == 199,
                20,
                0.1,
            )
        server.client.set("test:go", 1)
        assert {site.receive(each).text for each in crowd} == {"rendered"}
    assert server.client.get("test:renders") == b"1"


def test_a_lease_that_no_set_follows_ends_with_an_asgi_request(server):
    with WebServer("django", "uvicorn", server.url, workers=1) as site:
        assert site.get("/private").text == "private"
        until(lambda: server.client.keys("~cg:m{*") and not server.client.keys("~cg:l{*"), timeout=2)


def test_the_counts_from_4_workers_equal_what_was_sent(server, make_guard):
    watcher = make_guard(server.url)
    with WebServer("django", "threads", server.url) as site:
        responses = []

        def all_four_have_served():
            responses.extend(site.crowd([f"/item/{n % 10}" for n in range(200)]))
            return len(watcher.stats()["workers"]) == 4

        until(all_four_have_served, 60, 0.1)
        sent = len(responses)
        until(lambda: watcher.stats()["counts"]["reads"] >= sent, pause=0.1)
        counts = watcher.stats()["counts"]
        assert (counts["reads"], counts["loads"]) == (sent, 10) and counts["local_hits"] > 0
    until(lambda: watcher.stats()["workers"] == [], pause=0.2)


def test_sessions_and_throttles_are_shared_with_django_redis_workers(server):
    sessions = "django.contrib.sessions.backends.cache"
    with (
        WebServer(
            "django", "threads", server.url, 2, SESSIONS=sessions, CACHEGUARD={"KEYS": {"django*": "hot"}}
        ) as new,
        WebServer(
            "django",
            "threads",
            server.url,
            2,
            SESSIONS=sessions,
            BACKEND="django_redis.cache.RedisCache",
            CACHEGUARD="{}",
        ) as old,
    ):
        for first, second in [(new, old), (old, new)]:
            cookie = first.get("/remember?name=a").headers["Set-Cookie"].partition(";")[0]
            assert {site.get("/recall", Cookie=cookie).text for site in (first, second) * 5} == {"a"}
            second.get("/forget", Cookie=cookie)
            assert {site.get("/recall", Cookie=cookie).text for site in (first, second) * 5} == {"nobody"}
        assert [site.get("/throttled").status for site in (new, old) * 4] == [200] * 5 + [429] * 3


def django_redis_worker(url, pipe):
    import django

    django.setup()
    cache = RedisCache(url, {})
    while True:
        name, *args = pipe.recv()
        pipe.send(getattr(cache, name)(*args))


def test_django_redis_and_cacheguard_workers_read_count_and_delete_each_others_values(server, configure):
    cache, (here, there) = configure(), spawn.Pipe()

    def old(*call):
        here.send(call)
        return here.recv()

    with processes(1, django_redis_worker, server.url, there):
        old("set", "n", 1)
        assert [cache.incr("n"), old("incr", "n"), cache.get("n"), cache.delete("n"), old("get", "n")] == [
            2,
            3,
            3,
            True,
            None,
        ]
        for _ in range(50):
            cache.get_or_set("k", lambda: {"v": 1})
        assert old("get", "k") == {"v": 1} and old("delete", "k")
        until(lambda: cache.get_or_set("k", lambda: {"v": 2}) == {"v": 2}, timeout=1)
        old("set", "k", {"v": 3})
        until(lambda: cache.get_or_set("k", lambda: {"v": 2}) == {"v": 3}, timeout=1)
