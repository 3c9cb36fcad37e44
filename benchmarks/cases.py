"""What is timed, beside whom, and the goals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import workloads as work
from .stampede import stampede
from .timers import calls, page_hits, threads
from .values import SIZES
from .web import served


@dataclass(frozen=True)
class Goal:
    """One row of the report: us against the fastest of `among`, or of all the case's peers."""

    ratio: float | None = None
    among: tuple[str, ...] = ()
    label: str = ""
    within: float | None = None  # seconds, with one load


@dataclass(frozen=True)
class Case:
    name: str
    timer: Callable[..., Any]
    contenders: tuple[str, ...]  # ours comes first
    goals: tuple[Goal, ...] = (Goal(),)
    hot: str = ""  # "sync" or "async": a contender with a local tier for such calls must answer from it
    pinned: bool = True
    delay: float = 0  # added to each round trip
    unused: bool = False  # needs a process that has not used its cache


EXACT = ("django-redis", "RedisCache", "django-vcache", "django-cachex")
DJANGO = ("cacheguard_django", *EXACT, "django-vcache local", "django-cachex local")
PLAIN = ("cacheguard_django", *EXACT)
FLASK = ("cacheguard_flask", "Flask-Caching")
CORE = ("cacheguard", "dogpile.cache")
CASHEWS = ("cashews", "cashews local")


def _calls(workload: Any, **options: Any) -> Any:
    awaited = options.get("call", "").startswith("a")
    batch = {"1 MB": 1, "30 kB": 5, "30 kB of text": 5}.get(options.get("size", ""), 50)
    return partial(calls, workload=workload, awaited=awaited, **{"batch": batch, **options})


def _plain_read(ratio: float) -> tuple[Goal, ...]:
    """Our plain reads always ask Redis, so the goal is against peers that do too. The second row shows the price."""
    return Goal(ratio, EXACT), Goal(label="against local tiers")


_HOT = (Goal(1), Goal(10, ("django-redis",), "against django-redis"), Goal(2, DJANGO[-1:], "against django-cachex"))
_BATCH = (Goal(1, DJANGO[1:]), Goal(2, ("django-redis",), "against django-redis"))
_WARM = partial(_calls, work.batches, is_warm=True, batch=5)
_COLD = partial(_calls, work.batches, is_warm=False, batch=1)

CASES = [
    Case("django page hit, added", page_hits, DJANGO, (Goal(2),), hot="sync"),
    Case("django hot get_or_set", _calls(work.hot), DJANGO, _HOT, hot="sync"),
    Case("django hot get_or_set, cache proxy", _calls(work.hot, call="proxied_get_or_set"), DJANGO, hot="sync"),
    Case("django hot aget_or_set", _calls(work.hot, call="aget_or_set"), DJANGO, (Goal(2),), hot="async"),
    Case("django Zipf get_or_set, 2% deletes", _calls(work.mixed, exponent=1), DJANGO, (Goal(1),)),
    Case("django uniform get_or_set, 2% deletes", _calls(work.mixed, exponent=0), DJANGO),
    Case("django new key get_or_set", _calls(work.new_keys), DJANGO, (Goal(1),)),
    Case("django new key aget_or_set", _calls(work.new_keys, call="aget_or_set"), DJANGO),
    Case("django first read get_or_set", _calls(work.first_reads), DJANGO),
    Case("django get", _calls(work.get), DJANGO, _plain_read(1.2)),
    Case("django set", _calls(work.set_), DJANGO, (Goal(1.2),)),
    Case("django incr", _calls(work.incr), DJANGO, (Goal(1.1),)),
    Case("django get_many of 20", _calls(work.get_many, batch=5), DJANGO, _plain_read(1.1)),
    Case("django batch of 50, warm", _WARM(), DJANGO, _BATCH, hot="sync"),
    Case("django batch of 50, cold", _COLD(), (*DJANGO, "leases alone"), _BATCH),
    Case("django batch of 1,000, warm", _WARM(count=1000, batch=1), DJANGO),
    Case("django batch of 1,000, cold", _COLD(count=1000), DJANGO),
    Case("django async batch of 50, warm", _WARM(call="aget_or_load_many"), DJANGO),
    Case("django async batch of 50, cold", _COLD(call="aget_or_load_many"), DJANGO),
    Case("django aget", _calls(work.get, call="aget"), DJANGO, _plain_read(1)),
    Case("django aget, not pinned", _calls(work.get, call="aget"), PLAIN, pinned=False),
    Case("django aset", _calls(work.set_, call="aset"), DJANGO),
    Case("django @cached", _calls(work.decorated), DJANGO, hot="sync"),
    Case("django @cached async", _calls(work.decorated, call="acached"), DJANGO, hot="async"),
    Case("django filter denial, against a get", _calls(work.flood), DJANGO[:2], (Goal(1),)),
    Case("flask page hit, added", page_hits, FLASK, (Goal(2),), hot="sync"),
    Case("flask get", _calls(work.get), FLASK),
    Case("flask set", _calls(work.set_), FLASK),
    Case("flask batch of 50, warm", _WARM(), FLASK, hot="sync"),
    Case("flask batch of 50, cold", _COLD(), FLASK),
    Case("flask @cached", _calls(work.decorated), (*FLASK, "dogpile.cache"), hot="sync"),
    Case("flask memoize, with CACHE_TYPE", _calls(work.decorated, call="memoized"), FLASK, hot="sync"),
    Case("flask @cached async", _calls(work.decorated, call="acached"), (FLASK[0], *CASHEWS), hot="async"),
    Case("core hot get_or_load", _calls(work.hot), CORE, hot="sync"),
    Case("core hot get_or_load, local=False", _calls(work.hot, call="remote_get_or_set"), CORE),
    Case("core hot aget_or_load", _calls(work.hot, call="aget_or_set"), (CORE[0], *CASHEWS), hot="async"),
    Case("core new key get_or_load", _calls(work.new_keys), CORE),
    Case("core new key aget_or_load", _calls(work.new_keys, call="aget_or_set"), (CORE[0], *CASHEWS)),
    Case("core batch of 50, warm", _WARM(), CORE, hot="sync"),
    Case("core batch of 50, cold", _COLD(), CORE),
    Case("core @cached", _calls(work.decorated), CORE, hot="sync"),
    Case("core @cached async", _calls(work.decorated, call="acached"), (CORE[0], *CASHEWS), hot="async"),
]
for size in (size for size in SIZES if size != "500 B"):
    CASES += [
        Case(f"size {size}, hot get_or_set", _calls(work.hot, size=size), DJANGO, hot="sync"),
        Case(f"size {size}, get", _calls(work.get, size=size), PLAIN),
        Case(f"size {size}, set", _calls(work.set_, size=size), DJANGO),
    ]
for count in (1, 16):
    _threads = partial(threads, count=count)
    CASES += [
        Case(
            f"threads {count}, hot get_or_set", partial(_threads, workload=work.hot), DJANGO, hot="sync", pinned=False
        ),
        Case(f"threads {count}, get", partial(_threads, workload=work.get), PLAIN, pinned=False),
    ]
CASES += [
    Case(name, partial(served, server=name.split()[0], path=path), contenders, hot=hot, pinned=False)
    for name, path, contenders, hot in (
        ("gunicorn django page", "/page", DJANGO, "sync"),
        ("gunicorn django view with get_or_set", "/product", DJANGO, "sync"),
        ("gunicorn flask page", "/page", FLASK, "sync"),
        ("uvicorn django page", "/apage", DJANGO, "sync"),
        ("uvicorn django view with aget_or_set", "/aproduct", DJANGO, "async"),
    )
]
CASES += [
    Case("delay 1 ms, hot get_or_set", _calls(work.hot), DJANGO, hot="sync", delay=0.001),
    Case("delay 1 ms, new key get_or_set", _calls(work.new_keys, batch=5), DJANGO, delay=0.001),
    Case("delay 1 ms, get", _calls(work.get, batch=5), PLAIN, delay=0.001),
    Case("delay 1 ms, set", _calls(work.set_, batch=5), DJANGO, delay=0.001),
]
CASES += [
    Case(
        f"stampede {name}, {'open connections' if warm else 'cold processes'}",
        partial(stampede, decorated=decorated, warm=warm),
        (*contenders, "dogpile.cache"),
        (Goal(among=("dogpile.cache",), within=0.01), Goal(among=contenders[1:], label="against no lock")),
        pinned=False,
        unused=True,
    )
    for name, decorated, contenders in (("django get_or_set", False, DJANGO[:2]), ("flask @cached", True, FLASK))
    for warm in (True, False)
]
