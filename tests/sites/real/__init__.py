"""django-oscar and Wagtail, unmodified, for the tests and the benchmarks. Each runs in a process of its own."""

import importlib
import os
import re


def environment(kind, database, redis_url, contender):
    """`kind` is "oscar" or "wagtail". `contender` is "no cache", "cacheguard", "cachalot" or "cacheops"."""
    given = {"KIND": kind, "DATABASE": database, "REDIS": redis_url, "CONTENDER": contender}
    return {"DJANGO_SETTINGS_MODULE": f"{__name__}.settings", **{f"SITE_{name}": given[name] for name in given}}


def open_site(kind, *arguments):
    """Gives a module with `fill()`, `paths()`, `visitors()` and `edit(number)`."""
    os.environ.update(environment(kind, *arguments))
    importlib.import_module("django").setup()
    return importlib.import_module(f"{__name__}.{kind}_site")


def comparable(page):
    """Without the CSRF tokens and the time of day."""
    return re.sub(r'(csrfmiddlewaretoken" value="|"created" content=")[^"]+', r"\1", page)
