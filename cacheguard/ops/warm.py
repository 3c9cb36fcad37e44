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
from typing import Any, NamedTuple
from xml.etree import ElementTree

from cacheguard.config import settings
from cacheguard.config.policy import Policy
from cacheguard.errors import ConfigurationError
from cacheguard.ops.parts import Parts
from cacheguard.pages.internal import InternalRequest, send_internal
from cacheguard.read.request import Result
from cacheguard.runtime.io import run
from cacheguard.values.functions import CachedFunction

MAX_TARGETS = 1_000_000


class Warmed(NamedTuple):
    target: str
    outcome: str  # "loaded", "fresh", "not stored", "failed", or in a dry run "listed"
    reason: str = ""
    life: float = math.inf  # how long until it needs another look


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[Warmed] = field(default_factory=list)
    shortest_life: float = math.inf

    @property
    def ok(self) -> bool:
        return not self.counts["failed"]


Target = tuple[str, Callable[[float | None], Warmed]]


class WarmUp:
    """With no urls, files, sitemaps or hot given, it warms what the settings and the decorators register."""

    def __init__(
        self,
        parts: Parts,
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
        self._parts, self._base_url, self._dry_run = parts, base_url, dry_run
        self._urls, self._files, self._sitemaps = list(settings.names("urls", urls)), list(files), list(sitemaps)
        self._hot = settings.count("hot", hot, positive=False)
        self._languages = tuple(languages) or parts.warm_settings.languages or ("",)
        self._concurrency = int(settings.number("concurrency", concurrency, positive=True, most=256)) or 1
        self._pause = 1 / settings.number("rate", rate, positive=True) if rate is not None else 0.0
        self._lead = math.inf if force else None if ahead is None else settings.number("ahead", ahead)
        self.stopping = threading.Event()

    def targets(self) -> list[Target]:
        """A source of targets that fails becomes a target that fails, so that the rest go on."""
        parts, configured, found = self._parts, self._parts.warm_settings, {}
        sources: list[tuple[str, Callable[[], Iterable[Target]]]] = []
        urls, sitemaps, hot = self._urls, self._sitemaps, self._hot
        if not (urls or self._files or sitemaps or hot):
            for module in configured.modules:
                pkgutil.resolve_name(module)
            sources += [(name, partial(self._calls, each)) for name, each in parts.functions.warmable.items()]
            sources.append(("WARM['urls']", self._configured_pages))
            sitemaps, hot = list(configured.sitemaps), configured.hot
        sources.append(("the URLs", lambda: self._pages(urls)))
        sources += [(str(path), partial(self._file, Path(path))) for path in self._files]
        sources += [(sitemap, partial(self._sitemap, sitemap, set())) for sitemap in sitemaps]
        if hot:
            sources.append(("the hot pages", lambda: self._pages(parts.monitor.hot_pages()[:hot])))
        for name, source in sources:
            try:
                for target, action in source():
                    found[target] = action
                    if len(found) > MAX_TARGETS:
                        raise ConfigurationError(f"There are more than {MAX_TARGETS:,} targets.")
            except Exception as error:
                found[name] = _failure(name, error)
        return list(found.items())

    def run(self, targets: list[Target] | None = None, on_result: Callable[[Warmed], None] | None = None) -> Report:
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

    def _call(self, name: str, function: CachedFunction, args: Any, kwargs: Any, lead: float | None) -> Warmed:
        if self._dry_run:
            return Warmed(name, "listed")
        with self._parts.engine.host.background():
            request = function.request(args, kwargs)
            warming = self._parts.engine.warm(function.io, request, lead)
            try:
                result = asyncio.run(warming) if function.io.is_async else run(warming)
            except request.source.missing:
                result = Result(None, "denied")
            return _judge(name, request.source.policy, result)

    def _configured_pages(self) -> Iterator[Target]:
        urls = self._parts.warm_settings.urls
        if callable(urls) or (isinstance(urls, str) and "/" not in urls):
            urls = settings.function("WARM['urls']", urls)()
        return self._pages([urls] if isinstance(urls, str) else urls)

    def _pages(self, urls: Iterable[Any], where: str = "") -> Iterator[Target]:
        for given in urls:
            try:
                url = self._parts.warm_settings.absolute(str(given).strip(), self._base_url)
            except ValueError as error:
                name = where or str(given).rpartition("@")[2]
                yield name, _failure(name, error)
                continue
            for language in self._languages:
                name = f"{url} [{language}]" if language else url
                yield name, partial(self._page, name, url, language)

    def _page(self, name: str, url: str, language: str, lead: float | None) -> Warmed:
        if self._dry_run:
            return Warmed(name, "listed")
        headers = {"HTTP_ACCEPT": "*/*", **({"HTTP_ACCEPT_LANGUAGE": language} if language else {})}
        internal = send_internal(self._parts.engine.host, url, InternalRequest(lead=lead), headers)
        if internal.error or internal.status >= 400:
            return Warmed(name, "failed", internal.answer + (f": {internal.error!r}" if internal.error else ""))
        if not internal.source:
            return Warmed(name, "not stored", f"it reaches no cached view ({internal.answer})")
        if internal.reason or not internal.result:
            return Warmed(
                name, "not stored", f"it {internal.reason}" + (f" to {internal.location}" if internal.location else "")
            )
        return _judge(name, internal.source.policy, internal.result)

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
            url = self._parts.warm_settings.absolute(sitemap, self._base_url)
            internal = send_internal(self._parts.engine.host, url, InternalRequest(), {})
            if internal.status != 200:
                raise ValueError(f"{url} answers with {internal.answer}.")
            content = internal.body
        root = ElementTree.fromstring(content.strip())
        for inner in root.iterfind("{*}sitemap/{*}loc"):
            if (location := (inner.text or "").strip()) not in seen:
                yield from self._sitemap(location, seen)
        yield from self._pages(element.text or "" for element in root.iterfind("{*}url/{*}loc"))


def _judge(name: str, policy: Policy, result: Result) -> Warmed:
    life = policy.refresh_every or policy.ttl or math.inf
    if result.error:
        cause = result.error.__cause__ or result.error
        return Warmed(name, "failed", f"{cause!r}" + ("; the old value stays" if result.replaced else ""), life)
    if result.outcome == "denied" or result.raises:
        return Warmed(name, "not stored", "it is not found")
    if result.in_outage:
        return Warmed(name, "failed", "Redis is unavailable")
    if result.outcome == "miss" and not result.stored:
        return Warmed(name, "failed", "it was invalidated while it loaded, or Redis did not take it", life)
    return Warmed(name, "loaded" if result.outcome == "miss" else "fresh", "", life)


def _failure(name: str, error: Exception) -> Callable[[float | None], Warmed]:
    return lambda lead: Warmed(name, "failed", str(error) if type(error) is ValueError else repr(error))
