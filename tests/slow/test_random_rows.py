"""Seeded histories of queries and writes. A live entry must always give what the same shop gives without cacheguard."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest
from django.core.exceptions import ObjectDoesNotExist
from sqlalchemy.exc import NoResultFound
from sqlalchemy.util import greenlet_spawn

from tests.helpers import processes, spawn
from tests.sites.shops import ITEMS, SHELVES, open_shop


class Undo(Exception):
    pass


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


class History:
    in_views = False  # its reads are shared queries, not cached functions

    def __init__(self, shop, seed, pool_seed):
        self.shop, self.random, self.log, self.reads = shop, random.Random(pool_seed), [], 0
        # A part of them, so that columns come to be followed in different orders, and some never are.
        names = self.random.sample(sorted(shop.queries), 14)
        self.pool = [(name, *self._numbers()) for name in names for _ in range(3)]
        self.random.seed(seed)

    def _numbers(self):
        return self.random.randint(1, ITEMS + 2), self.random.randint(1, SHELVES)

    def uncached(self, query):
        with contextlib.suppress(ObjectDoesNotExist, NoResultFound):
            return self.shop.query(*query)

    def cached(self, query):
        self.reads += 1
        if self.in_views:
            return self.shop.visit(lambda: self.uncached(query)).result
        return self.shop.cached(repr(query), lambda: self.uncached(query))

    def read(self, count):
        for query in self.random.sample(self.pool, count):
            self.log.append((query, self.cached(query)))

    def write(self):
        write = (self.random.choice(sorted(self.shop.writes)), *self._numbers())
        self.log.append([write, "failed"])
        self.log[-1][1] = self.shop.write(*write)

    def transaction(self, depth=0):
        with contextlib.suppress(Undo), self.shop.atomic():
            for _ in range(self.random.randint(1, 3)):
                self.transaction(depth + 1) if depth < 2 and self.random.random() < 0.3 else self.write()
                self.read(3)
            if self.random.random() < 0.35:
                raise Undo

    def step(self):
        self.log.append(outcome(self.transaction if self.random.random() < 0.3 else self.write))


def run_history(orm, database, location, seed, in_views=False, **options):
    with open_shop(orm, database, location, views={"shop": "live"}, **options) as shop:
        shop.fill()
        history = History(shop, seed, seed)
        history.in_views = in_views
        for _ in range(70):
            history.step()
            history.read(25)
        history.log += [
            shop.sql(f"SELECT * FROM {table} ORDER BY 1, 2") for table in ("item", "book", "review", "item_labels")
        ]
        return history.log, len(shop.sent)


def assert_same(cached, uncached):
    for index, (ours, theirs) in enumerate(zip(cached[0], uncached[0], strict=True)):
        assert ours == theirs, [each for each in cached[0][:index] if type(each) is not tuple][-8:]
    assert cached[1] < 0.7 * uncached[1]


@pytest.mark.parametrize(("seed", "in_views"), [(0, False), (1, False), (2, False), (3, True)])
def test_every_read_and_write_gives_what_it_gives_uncached(
    orm, new_database, server, django_db_blocker, seed, in_views
):
    with django_db_blocker.unblock():
        location = server.url if seed else ""
        assert_same(*(run_history(orm, new_database(), each, seed, in_views) for each in (location, False)))


def test_and_with_sqlalchemys_async_drivers(new_database, server):
    def run(location):
        return asyncio.run(greenlet_spawn(run_history, "sqlalchemy", new_database(), location, 9, is_async=True))

    assert_same(run(server.url), run(False))


def worker(orm, database, location, seeds, barrier, reports):
    with open_shop(orm, database, location, views={"shop": "live"}) as shop:
        history, old, errors = History(shop, seeds.get(), 0), [], Counter()
        for turn in range(25):
            history.in_views = turn % 3 == 2
            barrier.wait(60)
            for _ in range(2):
                history.step()
                errors[history.log[-1]] += 1
                history.read(10)
            barrier.wait(60)  # every write has returned, and whatever raced with one has been stored or refused
            old += [query for query in history.pool if history.cached(query) != history.uncached(query)]
        reports.put((old, errors, shop.loads.total() / history.reads))


def test_processes_that_race_leave_no_old_value(shop, orm, server):
    seeds, barrier, reports = spawn.Queue(), spawn.Barrier(3), spawn.Queue()
    for seed in range(3):
        seeds.put(seed)
    with processes(3, worker, orm, shop.database, server.url, seeds, barrier, reports):
        for _ in range(3):
            old, errors, share_loaded = reports.get(timeout=150)
            assert old == [] and share_loaded < 0.6 and errors[None] > 20
            # Rows that are not there or are there twice; and lost races, which the shop has without cacheguard too.
            expected = {"DoesNotExist", "NoResultFound", "IntegrityError", "StaleDataError", "OperationalError"}
            assert errors.keys() <= {None, "DatabaseError", "NotUpdated", "ObjectDeletedError", *expected}
