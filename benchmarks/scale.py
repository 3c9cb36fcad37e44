"""How a filter's rebuild grows with its members, and a tag's invalidation with its entries."""

import argparse
import multiprocessing
import resource
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

from cacheguard import Guard

from .report import duration
from .servers import redis_server
from .workloads import WrongResult


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def rebuild(url: str, members: int) -> str:
    """The first build is not told the size, and so streams the members twice."""
    known = Guard(url).filter(f"members-{members}", members=lambda: range(members))
    before, seconds = _peak_memory(), []
    for _ in range(2):
        began = perf_counter()
        known.rebuild()
        seconds.append(perf_counter() - began)
    peak = _peak_memory()
    denied = sum(pk not in known for pk in range(members, members + 1000))
    if denied < 980 or not all(pk in known for pk in range(0, members, max(members // 1000, 1))):
        raise WrongResult("the filter does not match its members")
    return (
        f"filter of {members:>10,}: first build {duration(seconds[0])}, rebuild {duration(seconds[1])} "
        f"({duration(seconds[1] / members)} a member), bitmap {known.info()['bytes'] / 1e6:.1f} MB, "
        f"peak memory {peak / 1e6:.0f} MB ({(peak - before) / 1e6:.1f} MB above the start)"
    )


def invalidate(url: str, entries: int) -> str:
    guard, seconds = Guard(url), []
    tag = f"entries-{entries}"

    def read(pk: int, turn: int) -> int:
        return guard.get_or_load(f"{tag}:{pk}", lambda: turn, ttl=3600, tags=[tag])

    for turn in range(3):
        if any(read(pk, turn) != turn for pk in range(entries)):
            raise WrongResult("an entry outlived its tag")
        guard.invalidate_tags("unused")  # so that only the size differs, not how recently this code ran
        began = perf_counter()
        guard.invalidate_tags(tag)
        seconds.append(perf_counter() - began)
    if read(0, -1) != -1:
        raise WrongResult("an entry outlived its tag")
    return f"tag on {entries:>13,}: invalidated in {duration(statistics.median(seconds))}"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench scale", description=__doc__)
    parser.add_argument("--members", type=int, nargs="*", default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--entries", type=int, nargs="*", default=[10, 100_000])
    options = parser.parse_args()
    # A process for each, since peak memory never goes down.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with redis_server() as (port, _), pool:
        for measure, sizes in ((rebuild, options.members), (invalidate, options.entries)):
            for size in sizes:
                print(pool.submit(measure, f"redis://127.0.0.1:{port}/0", size).result(), flush=True)


if __name__ == "__main__":
    main()
