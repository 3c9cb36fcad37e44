"""What the Django and the Flask test sites have in common."""

import os
import time

import redis


def slow_render():
    """For sites in other processes: counts the render in Redis, and lasts until the test lets it go."""
    client = redis.Redis.from_url(os.environ["SITE_REDIS"])
    client.incr("test:renders")
    deadline = time.monotonic() + 20
    while not client.exists("test:go") and time.monotonic() < deadline:
        time.sleep(0.02)
    return "rendered"
