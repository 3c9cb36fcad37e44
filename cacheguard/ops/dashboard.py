"""The dashboard: one read-only page for both frameworks, which check the visitor's rights before they call this.

It is drawn on the server, where everything is escaped in one place. Its script only fetches it again.
"""

import html
import math
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from cacheguard.ops.figures import amount, duration, mean, percent, size
from cacheguard.ops.parts import Parts
from cacheguard.pages.page import Page

_CSP = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_ASSETS = {"dashboard.css": "text/css", "dashboard.js": "text/javascript"}
_WIDTH, _HEIGHT, _TICKS = 600, 140, 120


class _Html(str):
    """Text that is already markup."""


def _tag(element: str, /, *children: Any, **attributes: Any) -> _Html:
    listed = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for name, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, _Html) else html.escape(str(child)) for child in children)
    return _Html(f"<{element}{listed}>{inner}</{element}>")


def dashboard(parts: Parts, asset: str | None) -> Page:
    """`asset` is the query parameter of that name: the page's style and script share its URL and its access check."""
    if asset in _ASSETS:
        kind, body = _ASSETS[asset], (resources.files(__package__) / asset).read_text("utf-8")
    else:
        kind, body = "text/html", _document(parts)
    headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Security-Policy": _CSP, "Cache-Control": "no-store"}
    return Page(200, (*headers.items(), ("X-Content-Type-Options", "nosniff")), body.encode(errors="replace"))


def _document(parts: Parts) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<title>cacheguard</title><link rel="icon" href="data:,"><link rel="stylesheet" href="?asset=dashboard.css">'
        '<script src="?asset=dashboard.js" defer></script>'
    )
    header = _tag("header", _tag("h1", "cacheguard"), _tag("span", "Live", id="live"))
    main = _main(parts.monitor.stats(), [each.info() for each in parts.filters.by_name.values()])
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{header}{main}</body></html>'


def _main(stats: dict[str, Any], filters: list[dict[str, Any]]) -> _Html:
    rates, history, workers = stats["rates"], stats["history"], stats["workers"]
    by_kind: dict[str, list[str]] = {}
    for alert in stats["alerts"]:
        by_kind.setdefault(alert["kind"], []).append(alert["message"])
    # One line for each kind, so that a hundred keys do not push the charts off the screen.
    alerts = [
        _tag(
            "p",
            first,
            *([_tag("small", f" And {len(more)} more like it.")] if more else []),
            class_="alert",
            role="alert",
        )
        for first, *more in by_kind.values()
    ]
    if not stats["complete"]:
        alerts.append(_tag("p", "Redis cannot be reached, so these figures are this worker's alone.", class_="alert"))
    tiles = [
        ("Hit rate", percent(rates["hit_rate"])),
        ("Reads a second", amount(rates["reads"])),
        ("Database loads a second", amount(rates["loads"])),
        *([("Queries spared a second", amount(rates["spared"]))] if rates["spared"] else []),
        ("Turned away a second", amount(rates["refused"] + rates["denied"] + rates["invalid"])),
        ("Workers", len(workers)),
        ("Local memory", size(sum(worker["local_bytes"] for worker in workers))),
    ]
    loads = [tick["loads"] for tick in history]
    top = max([10, *loads])
    step = 10 ** math.floor(math.log10(top))
    top = math.ceil(top / step) * step
    hit_rates = [tick["hits"] / tick["reads"] if tick["reads"] else None for tick in history]
    hot = [
        (_code(k["key"]), amount(k["reads"]), _rate(k["hit_rate"]), amount(k["misses"])) for k in stats["hot_keys"][:12]
    ]
    slow = [(_code(load["key"]), duration(load["seconds"])) for load in stats["slowest"][:5]]
    breakers = [(f"Redis {name}", _state("up" if up else "down", up)) for name, up in stats["servers"].items()]
    breakers += [(name, _state("open" if on else "closed", not on)) for name, on in stats["breakers"].items()]
    return _tag(
        "main",
        _tag("section", *alerts or [_tag("p", "No alerts. The cache is holding.", class_="calm")], id="alerts"),
        _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in tiles), class_="tiles"),
        _chart("Hit rate", hit_rates, 1, "100%", "hits"),
        _chart("Database loads a second", loads, top, amount(top), "loads"),
        _table("Hot keys", ("Key", "Reads/s", "Hit rate", "Misses/s"), hot, "No key is read 10 times a second."),
        _tag(
            "div",
            _table("Breakers", ("Name", "State"), breakers, "No policy has a breaker."),
            _table("Filters", ("Name", "State", "Members", "Fill", "Age"), map(_filter_row, filters), "No filters."),
            _table("Slowest loads", ("Key", "Time"), slow, "No recent loads."),
            class_="stack",
        ),
        _table(
            "Views, functions and keys",
            ("Source", "Policy", "Reads/s", "Hit rate", "Local", "Redis", "Stale", "Not found", "Loads", "Load time",
             "Waits", "Denied", "Refused"),
            map(_source_row, sorted(stats["sources"], key=lambda each: -each["rates"]["reads"])[:50]),
            "Nothing has been read yet.",
            wide=True,
        ),
    )  # fmt: skip


def _source_row(source: dict[str, Any]) -> Sequence[Any]:
    counts = source["counts"]
    return (
        _code(source["source"]), source["policy"], amount(source["rates"]["reads"]), _rate(counts["hit_rate"]),
        *(amount(counts[name]) for name in ("local_hits", "store_hits", "stale", "missing", "loads")),
        mean(counts["load_seconds"], counts["loads"]), amount(counts["waits"]),
        amount(counts["denied"] + counts["invalid"]), amount(counts["refused"]),
    )  # fmt: skip


def _filter_row(info: dict[str, Any]) -> Sequence[Any]:
    if info["state"] != "ready":
        return (info["name"], _state(info["state"], False), "", "", "")
    return (info["name"], _state("ready", True), amount(info["members"]), percent(info["fill"]), duration(info["age"]))


def _code(text: str) -> _Html:
    return _tag("code", re.sub(r"(:[0-9a-f]{32})+$", "", text), title=text)  # a page's digest says nothing


def _state(text: str, good: bool) -> _Html:
    return _tag("span", text, class_="good" if good else "bad")


def _rate(rate: float | None) -> Any:
    return _state(percent(rate), False) if rate is not None and rate < 0.8 else percent(rate)


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], empty: str, wide: bool = False) -> _Html:
    body = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    table = _tag("table", _tag("thead", _tag("tr", *(_tag("th", name) for name in columns))), _tag("tbody", *body))
    content = table if body else _tag("p", empty, class_="empty")
    return _tag("section", _tag("h2", title), content, class_="card wide" if wide else "card")


def _chart(title: str, values: Sequence[float | None], top: float, top_label: str, kind: str) -> _Html:
    """The newest value is at the right edge. A value of None breaks the line."""
    runs: list[list[tuple[float, float]]] = [[]]
    for index, value in enumerate(values, _TICKS - len(values)):
        if value is None:
            runs.append([])
        else:
            runs[-1].append((index * _WIDTH / (_TICKS - 1), _HEIGHT - value / top * (_HEIGHT - 2)))
    shapes = [_tag("line", x1=0, x2=_WIDTH, y1=y, y2=y) for y in (2, _HEIGHT / 2 + 1, _HEIGHT)]
    for points in filter(None, runs):
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        shapes.append(_tag("polygon", points=f"{points[0][0]:.1f},{_HEIGHT} {line} {points[-1][0]:.1f},{_HEIGHT}"))
        shapes.append(_tag("polyline", points=line))
    svg = _tag(
        "svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", preserveAspectRatio="none", role="img", aria_label=title
    )
    scale = _tag("div", _tag("span", top_label), _tag("span", "0"), class_="scale")
    times = _tag("div", _tag("span", "2 minutes ago"), _tag("span", "now"), class_="times")
    return _tag("section", _tag("h2", title), _tag("div", scale, svg, times, class_=f"chart {kind}"), class_="card")
