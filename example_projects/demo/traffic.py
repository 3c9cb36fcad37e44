"""Sends requests on a schedule. A slow shop does not slow the schedule down, just as it would not stop visitors."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_CONNECTIONS = 200  # macOS allows a process 256 open files by default
_TIMEOUT = 20


class Result(NamedTuple):
    queries: int
    errors: int
    p99: float


def measure(shop, paths, seconds=0.0, expect=200):
    """Spread the requests evenly over `seconds`. An error is any status but the expected one, or no answer."""
    before = shop.queries()
    answers = send(shop, paths, seconds)
    shop.settle()
    times = sorted(took for _, took in answers)
    errors = sum(status != expect for status, _ in answers)
    return Result(shop.queries() - before, errors, times[math.ceil(len(times) * 0.99) - 1])


def send(shop, paths, seconds=0.0):
    """Each request's status, and its time from the moment when it was due."""

    async def visit(path, due, connections):
        await asyncio.sleep(due - time.monotonic())
        try:
            async with asyncio.timeout(_TIMEOUT), connections:
                status = await _get(shop.port, path)
        except (OSError, ValueError):
            status = None
        return status, time.monotonic() - due

    async def crowd():
        began, step, connections = time.monotonic(), seconds / len(paths), asyncio.Semaphore(_CONNECTIONS)
        return await asyncio.gather(*(visit(path, began + n * step, connections) for n, path in enumerate(paths)))

    # On a thread of its own, so that Ctrl-C is raised here and never in the middle of a task.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, crowd()).result()


async def _get(port, path):
    # A client library would cost about as much CPU as the shop does, on the same machine.
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n".encode())
        return int((await reader.read())[9:12])
    finally:
        writer.close()
