"""A Django site that uses its cache before uWSGI or Celery forks the workers."""

import json
import os
import threading
from urllib.parse import parse_qsl

import django
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

django.setup()

from django.core.cache import cache  # noqa: E402

from cacheguard import Guard  # noqa: E402
from cacheguard.runtime.process import new_token, randomness  # noqa: E402

from .shared import slow_render  # noqa: E402

if os.environ.get("SITE_AT_IMPORT") == "true":
    cache.get("anything")
    for _ in range(20):
        cache.get_or_set("price", lambda: "at import")
    cache.get("named:claimed")  # last, or what is set there would count as made from the price
else:
    cache.close()  # makes the backend, and no call
THREADS_AT_IMPORT = [thread.name for thread in threading.enumerate() if thread.name.startswith("cacheguard")]


def act(do, key="", value=""):
    if do == "get":
        return [cache.get(key) for _ in range(20)]
    if do == "set":
        return cache.set(key, value)
    if do == "load":
        return cache.get_or_set(key, lambda: value)
    if do == "slow":
        return cache.get_or_set(key, slow_render)
    return {"pid": os.getpid(), "token": new_token()[:16].decode(), "jitter": randomness.random()}


def application(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"]))
    result = THREADS_AT_IMPORT if query["do"] == "threads" else act(**query)
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(result).encode()]


app = Celery(broker=os.environ["SITE_REDIS"][:-1] + "5", backend=os.environ["SITE_REDIS"][:-1] + "5")
app.task(act, name="act")


@app.task(name="busy")
def busy():
    """Uses the cache until the soft time limit ends it."""
    try:
        while True:
            cache.delete("busy")
            for _ in range(3):
                assert cache.get_or_set("busy", lambda: ["busy"]) == ["busy"]
            cache.set("plain", 1)
    except SoftTimeLimitExceeded:
        return cache.get_or_set("after", lambda: "limit reached")


@app.task(name="invalidate")
def invalidate(url):
    Guard(url).invalidate("price")
