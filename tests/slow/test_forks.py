"""Servers that fork their workers after the site has been imported."""

import json
import pickle
import sys
from pathlib import Path

import pytest
from celery import Celery

from tests.servers import Process, free_port, until
from tests.web import WebServer, site_environment

NAMED = {"KEYS": {"named:*": 60}}


class Uwsgi(WebServer):
    def __init__(self, redis_url, *options, **settings):
        port = free_port()
        command = [Path(sys.executable).with_name("uwsgi"), "--http-socket", f"127.0.0.1:{port}", "--processes", 4]
        command += ["--module", "tests.sites.forked", "--virtualenv", sys.prefix, "--disable-logging", *options]
        Process.__init__(self, command, port, site_environment(redis_url, CACHEGUARD=NAMED, **settings))

    def ask_all(self, queries):
        return [json.loads(response.text) for response in self.crowd([f"/?{query}" for query in queries])]

    def workers(self):
        seen = {}

        def all_four():
            seen.update({answer["pid"]: answer for answer in self.ask_all(["do=identify"] * 40)})
            return len(seen) == 4

        until(all_four, 60)
        return list(seen.values())


@pytest.mark.parametrize("options", [["--master"], ["--master", "--threads", 4], []], ids=str)
def test_uwsgi_workers_get_their_own_replies(server, options):
    server.client.mset({f":1:session:{n}": pickle.dumps(f"user {n}") for n in range(50)})
    with Uwsgi(server.url, *options, AT_IMPORT=True) as site:
        site.workers()
        for _ in range(4):
            answers = site.ask_all(f"do=get&key=session:{n}" for n in range(50))
            assert answers == [[f"user {n}"] * 20 for n in range(50)]
        assert site.ask_all(["do=threads"]) == [[]]
        server.client.delete(":1:price")
        assert site.ask_all(["do=load&key=price&value=new"] * 40) == ["new"] * 40
        assert site.ask_all(["do=set&key=named:claimed&value=1"]) == [True]
        until(lambda: server.client.pubsub_numsub("~cg:wake")[0][1] >= 1)  # the workers do start threads


@pytest.mark.parametrize("at_import", [True, False])
def test_uwsgi_workers_have_their_own_tokens_and_load_a_cold_key_once(server, make_guard, at_import):
    watcher = make_guard(server.url)
    with Uwsgi(server.url, "--master", AT_IMPORT=at_import) as site:
        workers = site.workers()
        assert len({each["token"] for each in workers}) == len({each["jitter"] for each in workers}) == 4
        crowd = [site.send("/?do=slow&key=cold") for _ in range(4)]
        until(lambda: watcher.stats()["counts"]["waits"] == 3, pause=0.1)
        server.client.set("test:go", 1)
        assert [site.receive(each).text for each in crowd] == ['"rendered"'] * 4
    assert server.client.get("test:renders") == b"1"


class CeleryWorker(Process):
    def __init__(self, redis_url, *options, **settings):
        command = [sys.executable, "-m", "celery", "-A", "tests.sites.forked", "worker", "--pool", "prefork", "-c", 4]
        command += ["--without-mingle", "--without-gossip", "--without-heartbeat", *options]
        super().__init__(command, None, site_environment(redis_url, CACHEGUARD=NAMED, **settings))
        self._app = Celery(broker=f"{redis_url[:-1]}5", backend=f"{redis_url[:-1]}5", set_as_current=False)

    def run_all(self, name, calls, **options):
        sent = [self._app.send_task(name, arguments, **options) for arguments in calls]
        return [each.get(60) for each in sent]


def test_celery_workers_get_their_own_replies(server):
    server.client.mset({f":1:session:{n}": pickle.dumps(f"user {n}") for n in range(100)})
    with CeleryWorker(server.url, AT_IMPORT=True) as worker:
        answers = worker.run_all("act", [("get", f"session:{n}") for n in range(100)])
        assert answers == [[f"user {n}"] * 20 for n in range(100)]
        tokens = {}

        def two_have_answered():  # one that is quick may take a whole round
            tokens.update({each["pid"]: each["token"] for each in worker.run_all("act", [("identify",)] * 100)})
            return len(tokens) > 1

        until(two_have_answered, 60)
        assert len(set(tokens.values())) == len(tokens)


def test_celerys_soft_time_limit_reaches_the_task(server):
    with CeleryWorker(server.url) as worker:
        assert worker.run_all("busy", [()] * 60, soft_time_limit=0.1) == ["limit reached"] * 60


def test_a_celery_worker_that_ends_with_an_invalidation_unsent_says_so(server):
    with CeleryWorker(server.url, "--max-tasks-per-child", 1) as worker:
        worker.run_all("invalidate", [(f"redis://127.0.0.1:{free_port()}",)])
        until(lambda: "1 invalidations that Redis never got" in worker.log.read_text(), 30, 0.05)
