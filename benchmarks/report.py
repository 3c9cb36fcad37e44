"""Turns results into rows, and rows into the printed table and results.md."""

import contextlib
import datetime
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .cases import Case, Goal
from .contenders import CONTENDERS
from .runner import CORES, Result

HEADINGS = ("work", "cacheguard", "best peer", "its time", "ratio", "goal")
_PACKAGES = (
    "cacheguard-web", "Django", "Flask", "redis", "hiredis", "django-redis", "django-vcache", "django-cachex", "valkey",
    "Flask-Caching", "dogpile.cache", "cashews", "gunicorn", "uvicorn",
)  # fmt: skip
_METHOD = """\
- The ratio is the peer's time over ours: above 1, cacheguard is faster. Each time is the median of {rounds} rounds,
  taken in turns. Every result is checked, and in the hot cases so is that each local tier answers without Redis.
- Each contender has a process and a Redis of its own. {pinning}
- glibc's trim and mmap thresholds are fixed for all, so that large values reuse memory.
- Django calls go to the backend object. The `cache` proxy is used in the row that says so, in views and in stampedes.
- Values are 500-byte dicts unless a size is named; the 30 kB and 1 MB values hold lists of such dicts. The Zipf
  (exponent 1) and uniform cases use 2,000 keys, which fit in every local tier.
- Plain reads are set against peers that also ask Redis each time. "Against local tiers" adds those that do not.
- "Page hit, added" is a hit on a 30 kB page, less a request whose view returns that page ready-made.
- Threads and servers show wall time over the number of calls. Servers have one worker and get 8 requests at a time.
- A stampede is 200 callers in 4 processes on one cold key with a 100 ms load, in at most 5 rounds. Its time is how much
  longer than the load the slowest caller took, and its loads are the most in any round."""


@dataclass
class Row:
    name: str
    goal: Goal
    ours: Result
    peer_name: str
    peer: Result | None

    @property
    def ratio(self) -> float | None:
        """None where there is none, as when noise makes a difference of two times negative."""
        if self.ours.error or not self.peer or min(self.ours.seconds, self.peer.seconds) <= 0:
            return None
        return self.peer.seconds / self.ours.seconds

    def cells(self) -> tuple[str, ...]:
        ratio, goal, verdict = self.ratio, self.goal, ""
        if goal.ratio and ratio:
            verdict = f"{goal.ratio:g}x {'met' if ratio >= goal.ratio else 'MISSED'}"
        if goal.within and not self.ours.error:
            met = self.ours.loads == 1 and self.ours.seconds <= goal.within
            verdict = f"1 load, {goal.within * 1000:g} ms {'met' if met else 'MISSED'}"
        if ratio and round(ratio, 2) < 1 and not verdict:
            verdict = "(slower)"
        return (
            self.name,
            _figure(self.ours),
            self.peer_name,
            _figure(self.peer),
            times(ratio) if ratio else "-",
            verdict,
        )


def rows_of(case: Case, results: dict[str, Result]) -> list[Row]:
    ours, *peers = results
    rows = []
    for goal in case.goals:
        able = [name for name in goal.among or peers if name in results and not results[name].error]
        best = min(able, key=lambda name: results[name].seconds, default="-")
        if able or not rows:
            name = f"{case.name}, {goal.label}" if goal.label else case.name
            rows.append(Row(name, goal, results[ours], best, results.get(best)))
    return rows


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    number = seconds * scale
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"


def line(cells: tuple[str, ...]) -> str:
    return "{:<62} {:>15}  {:<19} {:>18} {:>7}  {}".format(*cells).rstrip()


def markdown(measured: dict[Case, dict[str, Result]], rows: list[Row], command: str, rounds: int) -> str:
    pinning = (
        "Both are pinned to one core, except for threads, servers, stampedes and where a row says so."
        if CORES
        else "None is pinned."
    )
    parts = [
        "# Benchmark results",
        f"Written by `{command}` on {datetime.date.today()}.",
        machine(),
        "![How many times as fast as the best peer cacheguard is, for each row of the table](ratios.svg)",
        table(HEADINGS, [row.cells() for row in rows]),
        "## Method",
        _METHOD.format(rounds=rounds, pinning=pinning),
        table(
            ("contender", "settings"),
            [(name, c.settings if c.installed else "not installed") for name, c in CONTENDERS.items()],
        ),
        "## Every contender",
    ]
    for family in ("cacheguard_django", "cacheguard_flask", "cacheguard"):
        cases = {case.name: results for case, results in measured.items() if case.contenders[0] == family}
        names = [name for name in CONTENDERS if any(name in results for results in cases.values())]
        if cases:
            body = [(case, *(_figure(results.get(name)) for name in names)) for case, results in cases.items()]
            parts.append(table(("work", *names), body))
    return "\n\n".join(parts) + "\n"


def _figure(result: Result | None) -> str:
    if not result or result.error:
        return "failed" if result else "-"
    loads = "" if result.loads is None else f", {result.loads} load{'s' * (result.loads != 1)}"
    return duration(result.seconds) + loads


def table(headings: tuple[str, ...], body: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ("---",) * len(headings), *body))


def machine(packages: tuple[str, ...] = _PACKAGES) -> str:
    processor, versions = platform.processor() or platform.machine(), []
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    server = re.findall(r"v=(\S+)", subprocess.check_output(["redis-server", "--version"], text=True))[0]
    return (
        f"- Hardware: {processor}, {len(CORES) if CORES else os.cpu_count()} cores, {memory:.0f} GiB, "
        f"{platform.system()}.\n- Python {platform.python_version()}, Redis server {server}, {', '.join(versions)}."
    )
