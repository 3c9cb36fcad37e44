"""Live entries, shared queries and writes in both ORMs, against the same shop without cacheguard."""

import itertools
import os
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

from tests.servers import Postgres, Redis
from tests.sites.shops import open_shop

from . import report

_numbers = itertools.count(1)


def _many(shop: Any) -> object:
    return shop.sql("SELECT * FROM review ORDER BY id LIMIT 1000")


def _live(shop: Any) -> object:
    return shop.cached("k", lambda: shop.query("on shelf", 1, 2))


WORK: dict[str, Callable[[Any], object]] = {
    "a live value": _live,
    "a request with 16 queries": lambda shop: shop.visit(lambda: [shop.query("get", n % 7 + 2, 1) for n in range(16)]),
    "a request with a query of 1,000 rows": lambda shop: shop.visit(lambda: len(_many(shop))),
    "a write to a table that nothing follows": lambda shop: shop.write("rename label", next(_numbers), 1),
    "a save of a followed row": lambda shop: shop.write("save", 1, next(_numbers)),
    "that, and the reload of its entry": lambda shop: (shop.write("save", 2, next(_numbers)), _live(shop)),
}


def _times(orm: str, database: str, location: str | bool) -> list[float]:
    with open_shop(orm, database, location, views={"shop": "live"}) as shop:
        shop.fill()
        shop.sql("INSERT INTO review (item_id, stars) SELECT 1, n FROM generate_series(1, 1000) n")
        medians = []
        for work in WORK.values():
            moments = [(work(shop), perf_counter())[1] for _ in range(300)]
            medians.append(statistics.median(later - earlier for earlier, later in itertools.pairwise(moments)))
        return medians


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.sites.django_settings"
    rows = []
    with Postgres() as postgres, Redis() as server:
        for orm, name in (("django", "Django"), ("sqlalchemy", "Flask, SQLAlchemy")):
            rounds = []
            for _ in range(3):
                server.client.flushall()
                rounds.append([_times(orm, postgres.new_database(), each) for each in (False, server.url)])
            for index, work in enumerate(WORK):
                plain, ours = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
                rows.append((name, work, report.duration(plain), report.duration(ours), report.times(plain / ours)))
    print(report.table(("Interface", "Work", "Without", "With cacheguard", "Speed"), rows))


if __name__ == "__main__":
    main()
