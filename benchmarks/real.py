"""Unmodified django-oscar and Wagtail sites, beside the query caches: SELECTs, wrong pages and time."""

import argparse
import contextlib
import datetime
import fnmatch
import os
import random
import statistics
import tempfile
import warnings
from pathlib import Path
from time import perf_counter
from typing import Any

from tests.helpers import spawn
from tests.servers import Postgres, Redis
from tests.sites.real import comparable, open_site

from . import report

CONTENDERS = ("no cache", "cacheguard", "cachalot", "cacheops")
REQUESTS, TURN = 350, 25
HEADINGS = (
    "contender",
    "SELECTs a request",
    "the same, cold",
    "wrong pages",
    "time a request",
    "speed",
    "time an edit",
)
_PACKAGES = ("Django", "django-oscar", "wagtail", "psycopg", "django-cachalot", "django-cacheops")
_METHOD = f"""\
- Each contender has a process, a Redis and a database of its own, and gets the same seeded requests through Django's
  test client, in turns of {TURN}. One edit, by `save` or `update`, comes before each turn. Sessions are in the cache.
- The first {REQUESTS} requests start from an empty cache, and give the cold figure. The next as many give the rest.
  A page is wrong if it differs from the uncached site's, in either half.
- PostgreSQL counts the SELECTs itself, so a cache's own are included. Those of the edits are not. The server is on the
  same machine, and connections are kept open.
- Speed is the uncached site's time over the contender's: the median of that ratio over the turns.
- cacheguard has `"live"` for the sites' views. django-cachalot has its defaults. django-cacheops caches the apps of the
  catalogue, or of the pages. The sites are in `tests/sites/real`."""


def _fill(kind: str, database: str, redis_url: str) -> None:
    """Without a cache, since Wagtail cannot build its tree under django-cacheops."""
    warnings.simplefilter("ignore")
    open_site(kind, database, redis_url, "no cache").fill()


def _work(pipe: Any, *site: str) -> None:
    """A number runs that edit. None runs a turn of requests."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as os.environ["SITE_MEDIA"], contextlib.suppress(EOFError):
        opened = open_site(*site)
        paths, visitors, chance = opened.paths(), opened.visitors(), random.Random(0)
        pipe.send(None)
        while True:
            edit, began = pipe.recv(), perf_counter()
            if edit is None:
                responses = [chance.choice(visitors).get(chance.choice(paths)) for _ in range(TURN)]
            else:
                responses = opened.edit(edit) or []
            seconds = perf_counter() - began
            assert all(each.status_code == 200 for each in responses)
            pipe.send((seconds, [comparable(each.text) for each in responses]))


class Contender:
    def __init__(self, name: str, kind: str, postgres: Postgres | None, stack: contextlib.ExitStack) -> None:
        self.name, self._postgres = name, postgres
        folder, server = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(Redis())
        self._database = postgres.new_database() if postgres else f"sqlite:///{folder}/site"
        (filling := spawn.Process(target=_fill, args=(kind, self._database, server.url))).start()
        filling.join()
        self._pipe, theirs = spawn.Pipe()
        arguments = (theirs, kind, self._database, server.url, name)
        (process := spawn.Process(target=_work, args=arguments)).start()
        theirs.close()
        stack.callback(process.join, 10)
        stack.callback(self._pipe.close)
        self._pipe.recv()
        self.pages: list[str] = []
        self.selects: list[int] = []
        self.seconds: list[float] = []
        self.edit_seconds: list[float] = []

    def take_turn(self, number: int) -> None:
        self._pipe.send(number)
        self.edit_seconds.append(self._pipe.recv()[0])
        before = self._count()
        self._pipe.send(None)
        seconds, pages = self._pipe.recv()
        self.pages += pages
        self.seconds.append(seconds)
        self.selects.append(self._count() - before)

    def _count(self) -> int:
        return self._postgres.selects(self._database).total() if self._postgres else 0

    def cells(self, uncached: Contender) -> tuple[str, ...]:
        cold, warm = slice(REQUESTS // TURN), slice(REQUESTS // TURN, None)
        counts = [f"{sum(self.selects[half]) / REQUESTS:.1f}" if self._postgres else "-" for half in (warm, cold)]
        wrong = sum(ours != theirs for ours, theirs in zip(self.pages, uncached.pages, strict=True))
        speed = statistics.median(a / b for a, b in zip(uncached.seconds[warm], self.seconds[warm], strict=True))
        each, edit = sum(self.seconds[warm]) / REQUESTS, statistics.mean(self.edit_seconds[warm])
        return self.name, *counts, str(wrong), report.duration(each), report.times(speed), report.duration(edit)


def measure(kind: str, postgres: Postgres | None) -> list[tuple[str, ...]]:
    with contextlib.ExitStack() as stack:
        contenders = [Contender(name, kind, postgres, stack) for name in CONTENDERS]
        for turn in range(2 * REQUESTS // TURN):
            for contender in contenders[turn % 4 :] + contenders[: turn % 4]:
                contender.take_turn(turn)
        return [each.cells(contenders[0]) for each in contenders]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench real", description=__doc__)
    parser.add_argument("--save", action="store_true", help="rewrite benchmarks/real.md")
    parser.add_argument("--only", metavar="GLOB", default="*", help="tables to make, such as '*oscar*Postgre*'")
    options, parts = parser.parse_args(), []
    with Postgres() as postgres:
        for kind, title in (("oscar", "django-oscar"), ("wagtail", "Wagtail, with logged-in readers")):
            for server, name in ((postgres, f"PostgreSQL {postgres.ask('SHOW server_version')[:2]}"), (None, "SQLite")):
                if fnmatch.fnmatch(heading := f"{title}, on {name}", options.only):
                    parts.append(f"## {heading}\n\n{report.table(HEADINGS, measure(kind, server))}")
                    print(parts[-1], end="\n\n", flush=True)
    if options.save:
        head = ["# Real sites", f"Written by `scripts/bench real --save` on {datetime.date.today()}."]
        text = "\n\n".join([*head, report.machine(_PACKAGES), *parts, "## Method", _METHOD])
        Path(__file__).with_name("real.md").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
