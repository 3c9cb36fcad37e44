"""Each workload takes a contender's calls and yields steps without end: (call, arguments, expected result).

Making a step is not timed, and neither is checking it. An expected result that is callable is a test of the result.
"""

import io
import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .values import PAGE, value

Step = tuple[Callable[..., Any], tuple[Any, ...], Any]
Steps = Iterator[Step]

KEYS = 2_000
MEMBERS = 100_000
_ids = itertools.count(1)  # never reused, so that no case meets another's local copies


class WrongResult(Exception):
    pass


def _once(result: Any) -> Callable[..., Any]:
    """A source for a hot key. A second load would mean that misses are being timed."""
    left = [result]

    def load(*args: Any) -> Any:
        if not left:
            raise WrongResult("a hot key was loaded twice")
        return left.pop()

    return load


def hot(api: Any, call: str = "get_or_set", size: str = "500 B") -> Steps:
    expected = value(size, pk := next(_ids))
    return itertools.repeat((getattr(api, call), (f"product:{pk}", _once(value(size, pk))), expected))


def decorated(api: Any, call: str = "cached") -> Steps:
    expected = value("500 B", number := next(_ids))
    load = _once(value("500 B", number))

    def product(pk: int) -> Any:
        return load()

    async def aproduct(pk: int) -> Any:
        return load()

    return itertools.repeat((getattr(api, call)(aproduct if call == "acached" else product), (number,), expected))


def new_keys(api: Any, call: str = "get_or_set", size: str = "500 B") -> Steps:
    for pk in _ids:
        yield getattr(api, call), (f"product:{pk}", partial(value, size, pk)), value(size, pk)


def first_reads(api: Any) -> Steps:
    """Keys that are in Redis, but that this process has never read."""
    for pk in _ids:
        api.set(f"product:{pk}", expected := value("500 B", pk))
        yield api.get_or_set, (f"product:{pk}", lambda: None), expected


def mixed(api: Any, exponent: float) -> Steps:
    """Reads with 2% deletes, over keys of Zipf popularity. The exponent 0 makes it uniform."""
    reads = list(itertools.islice(new_keys(api), KEYS))
    for call, arguments, _ in reads * 3:
        call(*arguments)
    chance = random.Random(0)
    drawn = chance.choices(reads, [rank**-exponent for rank in range(1, KEYS + 1)], k=200_000)
    return itertools.cycle(
        [
            (api.delete, read[1][:1], lambda existed: existed in (0, 1)) if chance.random() < 0.02 else read
            for read in drawn
        ]
    )


def get(api: Any, call: str = "get", size: str = "500 B") -> Steps:
    api.set(key := f"product:{(pk := next(_ids))}", value(size, pk))
    return itertools.repeat((getattr(api, call), (key,), value(size, pk)))


def set_(api: Any, call: str = "set", size: str = "500 B") -> Steps:
    """Each write has a key of its own, so that reading it back proves it."""

    def stored(key: str, written: Any, result: Any) -> bool:
        found = api.get(key)
        api.delete(key)  # or else the time would be that of Redis getting fresh memory
        return found == written

    for pk in _ids:
        arguments = (f"product:{pk}", value(size, pk))
        yield getattr(api, call), arguments, partial(stored, *arguments)


def incr(api: Any) -> Steps:
    api.set(key := f"counter:{next(_ids)}", 0)
    return ((api.incr, (key,), total) for total in itertools.count(1))


def get_many(api: Any) -> Steps:
    expected = {f"product:{pk}": value("500 B", pk) for pk in itertools.islice(_ids, 20)}
    for key, each in expected.items():
        api.set(key, each)
    return itertools.repeat((api.get_many, (list(expected),), expected))


def flood(api: Any) -> Steps:
    """Ids that do not exist. A peer has no filter, and only looks each one up."""
    chance = random.Random(0)
    absent = (chance.randrange(MEMBERS, 2**40) for _ in itertools.count())
    if not hasattr(api, "guard"):
        yield from ((api.get, (f"product:{pk}",), None) for pk in absent)
    api.guard.filter("products", members=lambda: range(MEMBERS), capacity=2 * MEMBERS).rebuild()
    reached = []

    @api.guard.cached(key="product:{pk}", filters={"pk": "products"})
    def product(pk: int) -> None:
        reached.append(pk)

    for count, pk in enumerate(absent):
        if len(reached) > 100 + count / 100:
            raise WrongResult("the filter lets the flood through")
        yield product, (pk,), None


def requests(api: Any, path: str) -> Steps:
    """Whole requests, straight into the WSGI application."""
    environ = {"REQUEST_METHOD": "GET", "SERVER_NAME": "localhost", "SERVER_PORT": "80", "HTTP_HOST": "localhost"}
    environ |= {"SERVER_PROTOCOL": "HTTP/1.1", "REMOTE_ADDR": "127.0.0.1", "SCRIPT_NAME": "", "QUERY_STRING": ""}
    environ |= {"wsgi.url_scheme": "http", "wsgi.input": io.BytesIO()}

    def fetch(path: str) -> bytes:
        response = api.wsgi({**environ, "PATH_INFO": path}, lambda status, headers: None)
        body = b"".join(response)
        response.close()
        return body

    for _ in range(5):
        fetch(path)
    renders = fetch("/renders")
    while fetch("/renders") == renders:
        yield from itertools.repeat((fetch, (path,), PAGE), 200)
    raise WrongResult("a cached page was rendered again")


def batches(api: Any, is_warm: bool, call: str = "get_or_load_many", count: int = 50) -> Steps:
    """Lists of products. A peer that has no such call gets them, loads those that are missing, and sets those."""

    def get_or_load_many(keys: list[str], load: Callable[..., Any]) -> Any:
        found = api.get_many(keys)
        if missing := [key for key in keys if key not in found]:
            api.set_many(loaded := load(missing))
            found.update(loaded)
        return found

    async def aget_or_load_many(keys: list[str], load: Callable[..., Any]) -> Any:
        found = await api.aget_many(keys)
        if missing := [key for key in keys if key not in found]:
            await api.aset_many(loaded := load(missing))
            found.update(loaded)
        return found

    read = getattr(api, call, aget_or_load_many if call.startswith("a") else get_or_load_many)
    while True:
        expected = {f"product:{pk}": value("500 B", pk) for pk in itertools.islice(_ids, count)}
        load = _once(expected) if hasattr(api, "guard") else partial(lambda found, keys: found, expected)
        step = read, (list(expected), load), expected
        yield from itertools.repeat(step) if is_warm else [step]
