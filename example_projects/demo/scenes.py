"""The disasters. Each has products of its own, and sends both shops the same requests."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from .traffic import measure, send

TTL = 4
RATE = 200  # requests a second


class Scene(NamedTuple):
    name: str
    story: str
    play: Callable
    needs_redis: bool = False


def pages(ids):
    return [f"/products/{pk}/" for pk in ids]


def browse(shop, ids, seconds):
    return measure(shop, pages(random.Random(0).choices(ids, k=int(RATE * seconds))), seconds)


def warm(shop, ids):
    if any(status != 200 for status, _ in send(shop, pages(ids))):
        raise shop.failure("does not serve its products")


def open_shop(shop):
    """Workers' first requests compile templates and open connections, which is no part of any disaster."""
    shop.wait_for_port(shop.port)
    warm(shop, range(401, 441))
    shop.settle()


def penetration(shop, redis):
    return measure(shop, pages(random.Random(0).sample(range(10**6, 10**9), 300)), 300 / RATE, expect=404)


def breakdown(shop, redis):
    return measure(shop, pages([1] * 100))


def mass_expiry(shop, redis):
    began = time.monotonic()
    warm(shop, range(101, 201))
    # The traffic starts before the first page is due, and lasts until the last one is.
    time.sleep(max(began + TTL - 1 - time.monotonic(), 0))
    return browse(shop, range(101, 201), 2.5)


def redis_down(shop, redis):
    warm(shop, range(201, 211))
    redis.kill()
    result = browse(shop, range(201, 211), 300 / RATE)
    redis.start()
    return result


SCENES = [
    Scene("Penetration", f"300 requests, {RATE} a second, each for another product that does not exist", penetration),
    Scene("Breakdown", "100 requests at once for one page that is not in the cache (a stampede)", breakdown),
    Scene("Mass expiry", f"100 pages, cached in one burst, expire under {RATE} requests a second", mass_expiry),
    Scene("Redis down", f"Redis is killed; then 300 requests, {RATE} a second, for 10 pages", redis_down, True),
]
