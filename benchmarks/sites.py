"""The same small site in Django and Flask, without middleware. /renders tells how often a source was reached."""

import sys
from collections import Counter
from types import ModuleType
from typing import Any

from .values import PAGE, value

_reached: Counter[str] = Counter()


def _render() -> bytes:
    _reached["source"] += 1
    return PAGE


def _load() -> Any:
    _reached["source"] += 1
    return value("500 B", 7)


def configure_django(caches: dict[str, Any], ours: bool) -> None:
    import django
    from django.conf import settings

    settings.configure(
        ALLOWED_HOSTS=["localhost"],
        CACHES={"default": caches["default"]} if ours else caches,
        INSTALLED_APPS=["cacheguard_django"] if ours else [],
        ROOT_URLCONF="benchmark_urls",
        SECRET_KEY="benchmark",
    )
    sys.modules["benchmark_urls"] = ModuleType("benchmark_urls")
    django.setup()


def django_site(cache_view: Any) -> tuple[Any, Any]:
    from django.core.cache import cache
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.http import HttpResponse
    from django.urls import path

    # Without CommonMiddleware nothing else sets the length, which the benchmark's client relies on.
    def respond(body: bytes) -> Any:
        return HttpResponse(body, headers={"Content-Length": len(body)})

    async def apage(request: Any) -> Any:
        return respond(_render())

    async def aproduct(request: Any) -> Any:
        return respond((await cache.aget_or_set("product", _load))["name"].encode())

    views = {
        "bare": lambda request: HttpResponse(PAGE),
        "page": cache_view(lambda request: respond(_render())),
        "apage": cache_view(apage),
        "product": lambda request: respond(cache.get_or_set("product", _load)["name"].encode()),
        "aproduct": aproduct,
        "renders": lambda request: respond(b"%d" % _reached["source"]),
    }
    sys.modules["benchmark_urls"].urlpatterns = [path(name, view, name=name) for name, view in views.items()]
    return WSGIHandler(), ASGIHandler()


def flask_site(app: Any, cache_view: Any) -> None:
    app.add_url_rule("/bare", "bare", lambda: PAGE)
    app.add_url_rule("/page", "page", cache_view(_render))
    app.add_url_rule("/renders", "renders", lambda: b"%d" % _reached["source"])
