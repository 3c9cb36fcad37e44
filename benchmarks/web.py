"""Whole requests over HTTP, to one gunicorn or uvicorn worker, eight at a time."""

import os
import socket
import sys
from time import perf_counter
from typing import Any

from .contenders import CONTENDERS
from .servers import free_port, serve
from .timers import Sample, Timer
from .values import PAGE, value
from .workloads import WrongResult

CONNECTIONS = 8
_COMMANDS = {
    "gunicorn": "--bind 127.0.0.1:{port} --threads 4 --keep-alive 600 --no-control-socket benchmarks.web:wsgi()",
    "uvicorn": "--host 127.0.0.1 --port {port} --timeout-keep-alive 600 --lifespan off --factory benchmarks.web:asgi",
}


def wsgi() -> Any:
    return CONTENDERS[os.environ["BENCH_CONTENDER"]].set_up(os.environ["BENCH_URL"]).wsgi


def asgi() -> Any:
    return CONTENDERS[os.environ["BENCH_CONTENDER"]].set_up(os.environ["BENCH_URL"]).asgi


def served(api: Any, server: str, path: str) -> Timer:
    port = free_port()
    command = [sys.executable, "-m", server, "--log-level", "error", *_COMMANDS[server].format(port=port).split()]
    api.cleanup.enter_context(serve(command, port, {"BENCH_CONTENDER": api.name, "BENCH_URL": api.url}))
    clients = [_Client(port) for _ in range(CONNECTIONS)]
    for client in clients:
        api.cleanup.callback(client.close)
        client.fetch(path)
    expected = PAGE if path.endswith("page") else value("500 B", 7)["name"].encode()
    renders = clients[0].fetch("/renders")

    def timer(duration: float) -> Sample:
        began, done = perf_counter(), 0
        while perf_counter() < began + 2 * duration:
            for client in clients:
                client.send(path)
            if any(client.read() != expected for client in clients):
                raise WrongResult(f"for {path}")
            done += CONNECTIONS
        sample = Sample((perf_counter() - began) / done, done)
        if clients[0].fetch("/renders") != renders:
            raise WrongResult("the source was reached again")
        return sample

    return timer


class _Client:
    """http.client would take about as long as the server does, and hide the differences."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self._file = self._socket.makefile("rb", 1 << 16)

    def send(self, path: str) -> None:
        self._socket.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())

    def read(self) -> bytes:
        status, length = self._file.readline(), 0
        if not status.startswith(b"HTTP/1.1 200"):
            raise WrongResult(repr(status))
        while line := self._file.readline().strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        return self._file.read(length)

    def fetch(self, path: str) -> bytes:
        self.send(path)
        return self.read()

    def close(self) -> None:
        self._file.close()
        self._socket.close()
