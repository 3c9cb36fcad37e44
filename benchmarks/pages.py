"""Pages with a form, a nonce and a greeting, on the tests' two busy sites, against the same sites uncached."""

import importlib
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

from tests.helpers import spawn
from tests.servers import Redis
from tests.sites import busy

from . import report

REQUESTS = 4000


def _row(framework: str) -> tuple[str, ...]:
    with Redis() as server, tempfile.TemporaryDirectory() as directory:
        module = importlib.import_module(f"{busy.__name__}.{framework.lower()}_site")
        site = module.Site(server.url, directory)
        statuses = busy.run(site, 1, REQUESTS)["pages"]
        clients, times = [site.client(cached) for cached in (False, True)], ([], [])
        for number in range(600):
            began = perf_counter()
            clients[number % 2].get(f"/search?q=tea&gclid={number}", {"X-Shop": "north"})
            times[number % 2].append(perf_counter() - began)
    plain, ours = map(statistics.median, times)
    hits = sum(status.startswith("cacheguard; hit") for status in statuses) / len(statuses)
    return framework, f"{hits:.1%}", report.duration(plain), report.duration(ours), report.times(plain / ours)


def main() -> None:
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        rows = list(processes.map(_row, ("Django", "Flask")))
    print(report.table(("Site", "Hits", "A page without", "A hit", "Speed"), rows))


if __name__ == "__main__":
    main()
