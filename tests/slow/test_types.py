"""What a user's type checker sees. Each line with a comment must give that error, and no other line any."""

import re
import subprocess
import sys

from tests.servers import ROOT

PROGRAM = """
from typing import assert_type

import cacheguard_django
import cacheguard_flask
from cacheguard import Guard, Policy

guard, cache = Guard(), cacheguard_flask.CacheGuard()


@guard.cached(60, key="price:{pk}", tags=["catalog"])
def price(pk: int, currency: str = "EUR") -> float:
    return 1.0


@cacheguard_django.cached("hot", models=["shop.Product"])
async def stock(pk: int) -> int:
    return 1


@cacheguard_flask.cached
def menu() -> list[str]:
    return []


class Shop:
    @cache.cached(stale=5)
    def name(self, language: str) -> str:
        return ""

    @cache.cached(5)
    @classmethod
    def count(cls, city: str) -> int:
        return 1

    @cache.cached(5)
    @staticmethod
    def rate(year: int) -> float:
        return 1.0


@cacheguard_django.cached_view(60, scope="public")
def home(request: object, pk: int) -> bytes:
    return b""


@cacheguard_flask.cached_view
def show(pk: int) -> str:
    return ""


async def load() -> bytes:
    return b""


async def main(backend: cacheguard_django.GuardedCache) -> None:
    assert_type(price(1), float)
    assert_type(price.refresh(1, currency="USD"), float)
    assert_type(price.key(1), str)
    assert_type(await stock(1), int)
    await stock.invalidate(1)
    assert_type(menu(), list[str])
    assert_type(Shop().name("de"), str)
    Shop().name.invalidate("de")
    assert_type(Shop.name(Shop(), "de"), str)
    assert_type(Shop.count("Bonn") + Shop().count("Bonn"), int)
    Shop.count.invalidate("Bonn")
    assert_type(Shop.rate(1), float)
    assert_type(home(None, 1), bytes)
    assert_type(show(1), str)
    assert_type(guard.get_or_load("k", lambda: 1, ttl=None), int)
    assert_type(await guard.aget_or_load("k", load), bytes)
    assert_type(await guard.aget_or_load("k", menu), list[str])
    assert_type(cache.get_or_load("k", menu, "hot"), list[str])
    assert_type(backend.get_or_set("k", menu), list[str])
    assert_type(await backend.aget_or_set("k", load), bytes)

    price("one")  # arg-type
    price.invalidate()  # call-arg
    Shop().name.invalidate(7)  # arg-type
    stock(1) + 1  # operator
    show("one")  # arg-type
    guard.get_or_load("k", menu).upper()  # attr-defined
    guard.get_or_load("k", menu, tll=60)  # call-arg
    guard.get_or_load("k", menu, stale=[1])  # arg-type
    guard.cached(tll=60)  # call-overload
    cacheguard_django.cached(60, model=[])  # call-overload
    cacheguard_flask.cached_view(scope="everyone")  # call-overload
    Policy(jiter=0)  # call-arg
"""


def test_a_users_mistakes_are_found_and_nothing_else(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "shop.py", "--follow-imports", "silent"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {(int(line), code) for line, code in re.findall(r"shop\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.M)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {(number, line.partition("  # ")[2]) for number, line in lines if "  # " in line}, output
