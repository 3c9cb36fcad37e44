"""Warm-up: reads functions and pages as a visitor would, under the same leases, and says what came of each."""

import asyncio
import contextvars
import math
import pkgutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit
from xml.etree import ElementTree

from . import settings
from .decorator import CachedFunction
from .errors import ConfigurationError
from .http.probe import Probe, send
from .reading.job import Job
from .waiting import run

if TYPE_CHECKING:
    from .guard import Guard

MAX_TARGETS = 1_000_000


class WarmSettings(NamedTuple):
    base_url: str | None = None
    urls: Any = ()  # a list, or a callable that gives one
    sitemaps: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    hot: int = 0

    @classmethod
    def parse(cls, given: Any) -> "WarmSettings":
        fields = settings.fields("WARM field", given, cls._fields)
        for name in {"sitemaps", "languages", "modules"} & fields.keys():
            fields[name] = settings.names(f"WARM[{name!r}]", fields[name])
        if "hot" in fields:
            fields["hot"] = settings.count("WARM['hot']", fields["hot"], positive=False)
        return cls(**fields)

    def absolute(self, url: str, base_url: str | None = None) -> str:
        """Pages are cached by host and scheme, so a path alone is not enough, and guessing would warm nothing."""
        base = (base_url or self.base_url or "").strip().rstrip("/")
        if base and not base.startswith(("http://", "https://")):
            raise ValueError("The base URL must start with http:// or https://.")
        if url.startswith("/") and not base:
            raise ValueError(f"{url!r} has no host. Give a whole URL, --base-url or WARM['base_url'].")
        parts = urlsplit(base + url if url.startswith("/") else url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("It is neither an http(s) URL without a password, nor a path that starts with a slash.")
        default_port = ":443" if parts.scheme == "https" else ":80"
        return parts._replace(netloc=parts.netloc.lower().removesuffix(default_port), fragment="").geturl()


class Result(NamedTuple):
    target: str
    outcome: str  # "loaded", "fresh", "not stored", "failed", or in a dry run "listed"
    reason: str = ""
    life: float = math.inf  # how long until it needs another look


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[Result] = field(default_factory=list)
    shortest_life: float = math.inf

    @property
    def ok(self) -> bool:
        return not self.counts["failed"]


Target = tuple[str, Callable[[float | None], Result]]


class WarmUp:
    """With no urls, files, sitemaps or hot given, it warms what the settings and the decorators register."""

    def __init__(
        self,
        guard: "Guard",
        *,
        urls: Iterable[str] = (),
        files: Iterable[str | Path] = (),
        sitemaps: Iterable[str] = (),
        hot: int = 0,
        base_url: str | None = None,
        languages: Iterable[str] = (),
        concurrency: int = 4,
        rate: float | None = None,
        force: bool = False,
        ahead: float | None = None,
        dry_run: bool = False,
    ) -> None:
        self._guard, self._base_url, self._dry_run = guard, base_url, dry_run
        self._urls, self._files, self._sitemaps = list(settings.names("urls", urls)), list(files), list(sitemaps)
        self._hot = settings.count("hot", hot, positive=False)
        self._languages = tuple(languages) or guard.warm_settings.languages or ("",)
        self._concurrency = int(settings.number("concurrency", concurrency, positive=True, most=256)) or 1
        self._pause = 1 / settings.number("rate", rate, positive=True) if rate is not None else 0.0
        self._lead = math.inf if force else None if ahead is None else settings.number("ahead", ahead)
        self.stopping = threading.Event()

    def targets(self) -> list[Target]:
        """A source of targets that fails becomes a target that fails, so that the rest go on."""
        guard, configured, found = self._guard, self._guard.warm_settings, {}
        sources: list[tuple[str, Callable[[], Iterable[Target]]]] = []
        urls, sitemaps, hot = self._urls, self._sitemaps, self._hot
        if not (urls or self._files or sitemaps or hot):
            for module in configured.modules:
                pkgutil.resolve_name(module)
            sources += [(name, partial(self._calls, each)) for name, each in guard.functions.warmable.items()]
            sources.append(("WARM['urls']", self._configured_pages))
            sitemaps, hot = list(configured.sitemaps), configured.hot
        sources.append(("the URLs", lambda: self._pages(urls)))
        sources += [(str(path), partial(self._file, Path(path))) for path in self._files]
        sources += [(sitemap, partial(self._sitemap, sitemap, set())) for sitemap in sitemaps]
        if hot:
            sources.append(("the hot pages", lambda: self._pages(guard.monitor.hot_pages()[:hot])))
        for name, source in sources:
            try:
                for target, action in source():
                    found[target] = action
                    if len(found) > MAX_TARGETS:
                        raise ConfigurationError(f"There are more than {MAX_TARGETS:,} targets.")
            except Exception as error:
                found[name] = _failure(name, error)
        return list(found.items())

    def run(self, targets: list[Target] | None = None, on_result: Callable[[Result], None] | None = None) -> Report:
        report, lock, remaining = Report(), threading.Lock(), iter(self.targets() if targets is None else targets)
        next_load = 0.0

        def work() -> None:
            nonlocal next_load
            while True:
                with lock:
                    name, action = next(remaining, ("", None))
                    turn = max(next_load, time.monotonic())
                    next_load = turn + self._pause
                if action is None or self.stopping.wait(turn - time.monotonic()):
                    return
                try:
                    result = contextvars.Context().run(action, self._lead)
                except Exception as error:
                    result = _failure(name, error)(None)
                with lock:
                    report.counts[result.outcome] += 1
                    report.shortest_life = min(report.shortest_life, result.life)
                    if result.reason:
                        report.problems.append(result)
                    if on_result:
                        on_result(result)

        with ThreadPoolExecutor(self._concurrency, "cacheguard-warm") as pool:
            try:
                for worker in [pool.submit(work) for _ in range(self._concurrency)]:
                    worker.result()
            except BaseException:
                self.stopping.set()
                raise
        return report

    def keep(self, on_pass: Callable[[Report], None]) -> None:
        """Go round until `stopping` is set, refreshing whatever would fall due before the round after next."""
        targets, listed_at, unstorable = self.targets(), time.monotonic(), set[str]()
        self._lead = 0.0 if self._lead is None else self._lead
        while not self.stopping.is_set():
            began = time.monotonic()
            if began - listed_at > 60:
                targets, listed_at, unstorable = self.targets(), began, set()
            report = self.run([target for target in targets if target[0] not in unstorable])
            on_pass(report)
            # Rendering these again on every round would only load the site.
            unstorable |= {result.target for result in report.problems if result.outcome == "not stored"}
            pause = min(max(report.shortest_life / 10, 0.05), 1.0 if report.ok else 5.0)
            self._lead = time.monotonic() - began + pause
            self.stopping.wait(pause)

    def _calls(self, function: CachedFunction) -> Iterator[Target]:
        for args, kwargs in function.warm_targets():
            name = f"{function.name}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
            # Two objects can have one repr, so the key tells targets apart.
            yield f"{name} [{function.key(args, kwargs)}]", partial(self._call, name, function, args, kwargs)

    def _call(self, name: str, function: CachedFunction, args: Any, kwargs: Any, lead: float | None) -> Result:
        if self._dry_run:
            return Result(name, "listed")
        with self._guard.reader.host.background():
            warming = function.warm(self._guard, args, kwargs, lead)
            return _judge(name, asyncio.run(warming) if function.io.is_async else run(warming))

    def _configured_pages(self) -> Iterator[Target]:
        urls = self._guard.warm_settings.urls
        if callable(urls) or (isinstance(urls, str) and "/" not in urls):
            urls = settings.function("WARM['urls']", urls)()
        return self._pages([urls] if isinstance(urls, str) else urls)

    def _pages(self, urls: Iterable[Any], where: str = "") -> Iterator[Target]:
        for given in urls:
            try:
                url = self._guard.warm_settings.absolute(str(given).strip(), self._base_url)
            except ValueError as error:
                name = where or str(given).rpartition("@")[2]
                yield name, _failure(name, error)
                continue
            for language in self._languages:
                name = f"{url} [{language}]" if language else url
                yield name, partial(self._page, name, url, language)

    def _page(self, name: str, url: str, language: str, lead: float | None) -> Result:
        if self._dry_run:
            return Result(name, "listed")
        headers = {"HTTP_ACCEPT": "*/*", **({"HTTP_ACCEPT_LANGUAGE": language} if language else {})}
        probe = send(self._guard.reader.host, url, Probe(lead=lead), headers)
        if probe.error or probe.status >= 400:
            return Result(name, "failed", probe.answer + (f": {probe.error!r}" if probe.error else ""))
        if not probe.source:
            return Result(name, "not stored", f"it reaches no cached view ({probe.answer})")
        if probe.reason or not probe.job:
            return Result(
                name, "not stored", f"it {probe.reason}" + (f" to {probe.location}" if probe.location else "")
            )
        return _judge(name, probe.job)

    def _file(self, path: Path) -> Iterator[Target]:
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise ValueError("The file is not UTF-8 text. Save it as UTF-8.") from None
        for number, line in enumerate(lines, 1):
            if (url := line.strip().strip("\"'")) and not url.startswith("#"):
                yield from self._pages([url], f"{path}, line {number}")

    def _sitemap(self, sitemap: str, seen: set[str]) -> Iterator[Target]:
        """A file, or a URL of this site, which is rendered in this process like the pages."""
        seen.add(sitemap)
        if len(seen) == 1 and Path(sitemap).is_file():
            content = Path(sitemap).read_bytes()
        elif not sitemap.startswith(("/", "http://", "https://")):
            raise ValueError("There is no such file.")
        else:
            url = self._guard.warm_settings.absolute(sitemap, self._base_url)
            probe = send(self._guard.reader.host, url, Probe(), {})
            if probe.status != 200:
                raise ValueError(f"{url} answers with {probe.answer}.")
            content = probe.body
        root = ElementTree.fromstring(content.strip())
        for inner in root.iterfind("{*}sitemap/{*}loc"):
            if (location := (inner.text or "").strip()) not in seen:
                yield from self._sitemap(location, seen)
        yield from self._pages(element.text or "" for element in root.iterfind("{*}url/{*}loc"))


def _judge(name: str, job: Job) -> Result:
    life = job.source.policy.refresh_every or job.ttl or math.inf
    if job.error:
        cause = job.error.__cause__ or job.error
        return Result(name, "failed", f"{cause!r}" + ("; the old value stays" if job.old else ""), life)
    if job.outcome == "denied":
        return Result(name, "not stored", "it is not found")
    if job.outage:
        return Result(name, "failed", "Redis is unavailable")
    if job.outcome == "miss" and not job.stored:
        return Result(name, "failed", "it was invalidated while it loaded, or Redis did not take it", life)
    return Result(name, "loaded" if job.outcome == "miss" else "fresh", "", life)


def _failure(name: str, error: Exception) -> Callable[[float | None], Result]:
    return lambda lead: Result(name, "failed", str(error) if type(error) is ValueError else repr(error))
