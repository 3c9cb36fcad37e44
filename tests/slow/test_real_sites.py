"""Unmodified django-oscar and Wagtail, under gunicorn on PostgreSQL, beside the same site uncached."""

import contextlib
import os
import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.helpers import results, spawn, start
from tests.servers import ROOT, Process, free_port
from tests.sites.real import comparable, environment, open_site
from tests.web import WebServer

_site = None  # in the editor's process


def _open(*arguments):
    global _site
    _site = open_site(*arguments)


def _call(name, *arguments):
    return getattr(_site, name)(*arguments)


def _log_in(count):
    from django.contrib.auth.models import User
    from django.test import Client

    clients = [Client() for _ in range(count)]
    for client, user in zip(clients, User.objects.order_by("pk"), strict=False):
        client.force_login(user)
    return [f"sessionid={client.cookies['sessionid'].value}" for client in clients]


class Server(WebServer):
    def __init__(self, variables):
        port = free_port()
        options = [
            "-w",
            2,
            "--threads",
            100,
            "--worker-connections",
            100,
            "--no-control-socket",
            "--preload",
            "-t",
            120,
        ]
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "django.core.wsgi:get_wsgi_application()",
            "-b",
            f"127.0.0.1:{port}",
        ]
        Process.__init__(self, [*command, *options], port, {**os.environ, "PYTHONPATH": str(ROOT), **variables})

    def page(self, path, cookie=""):
        response = self.get(path, Cookie=cookie, Host="testserver")
        return response.status, comparable(response.text), response.getheader("Cache-Status")


class Site(contextlib.ExitStack):
    def __init__(self, kind, database, redis_url):
        super().__init__()
        self.database, self._given = database, (kind, database, redis_url)
        self.editor = self.enter_context(ProcessPoolExecutor(1, spawn, _open, (*self._given, "cacheguard")))
        self.call("fill")
        self.paths, self.cached = self.call("paths"), self.serve("cacheguard")

    def call(self, name, *arguments):
        return self.editor.submit(_call, name, *arguments).result(60)

    def members(self, count):
        return self.editor.submit(_log_in, count).result(60)

    def serve(self, contender):
        return self.enter_context(Server(environment(*self._given, contender)))


@pytest.fixture
def site(kind, postgres, server, monkeypatch, tmp_path):
    monkeypatch.setenv("SITE_MEDIA", str(tmp_path))
    with Site(kind, postgres.new_database(), server.url) as site:
        yield site


@pytest.mark.parametrize("kind", ["oscar", "wagtail"])
def test_each_answer_equals_the_uncached_sites_under_concurrent_edits(site):
    uncached, cookies, chance = site.serve("no cache"), ["", *site.members(2)], random.Random(0)
    paths, statuses = [site.paths[index] for index in (0, 1, 7, 8, 14, 21)], []
    for path in paths:  # Oscar cannot count two first views at once
        uncached.page(path, cookies[1]), uncached.page(path, cookies[2])
    for turn in range(6):
        visits = [(chance.choice(paths), chance.choice(cookies)) for _ in range(8)]
        browsing = [start(site.cached.page, *visit) for visit in visits]
        for number in (turn, 20 + turn, 41 + turn):
            site.call("edit", number)
        assert {page[0] for page in results(browsing)} == {200}
        for visit in visits:
            *ours, status = site.cached.page(*visit)
            assert ours == list(uncached.page(*visit)[:2]), visit
            statuses.append(status)
    spared, sent = (sum(map(int, re.findall(rf"{name}=(\d+)", " ".join(statuses)))) for name in ("spared", "sent"))
    assert spared > 2 * sent


@pytest.mark.parametrize("kind", ["oscar"])
def test_200_members_on_one_cold_product_page_run_each_shared_query_once(site, postgres, server):
    first, *others = site.members(200)

    def shared_queries_of(cookies):
        server.client.delete("none", *server.client.keys("*query:*"))
        before = postgres.selects(site.database)
        crowd = [site.cached.send(site.paths[0], Cookie=cookie, Host="testserver") for cookie in cookies]
        assert {site.cached.receive(each).status for each in crowd} == {200}
        counts = postgres.selects(site.database) - before
        return {sql: count for sql, count in counts.items() if re.search(r'FROM "(catalogue|partner)_', sql)}

    for _ in range(4):  # sorl-thumbnail and Oscar fill caches of their own
        alone = shared_queries_of([first])
    assert len(alone) > 8 and shared_queries_of([first, *others]) == alone


@pytest.mark.parametrize("kind", ["wagtail"])
def test_a_wagtail_page_ends_the_moment_it_is_unpublished_or_made_private(site):
    (member,), path = site.members(1), "/section-0/story-0/"
    for action, guests, members in [
        ("publish", 200, 200),
        ("unpublish", 404, 404),
        ("publish", 200, 200),
        ("restrict", 302, 200),
    ]:
        site.call("change_story", action)
        assert (site.cached.page(path)[0], site.cached.page(path, member)[0]) == (guests, members)
        assert ("cacheguard; hit" in [site.cached.page(path)[2] for _ in range(3)]) == (guests != 302)
