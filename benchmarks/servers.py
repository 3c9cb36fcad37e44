"""Throwaway servers on free loopback ports: Redis, and a proxy that delays it."""

import contextlib
import os
import queue
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve(command: list[str], port: int, env: dict[str, str] | None = None) -> Iterator[int]:
    """Gives the process id, once the port answers."""
    process = subprocess.Popen(command, env={**os.environ, **(env or {})}, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 30
        while True:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"This did not start: {' '.join(command)}")
            time.sleep(0.02)
        yield process.pid
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def redis_server() -> Iterator[tuple[int, int]]:
    """Gives the port and the process id."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with serve(command, port) as pid:
            yield port, pid


def delaying_proxy(port: int, round_trip: float) -> int:
    """Gives the proxy's port. It uses threads, because asyncio's timers are rounded up to a millisecond."""
    listener = socket.create_server(("127.0.0.1", 0))

    def spawn(target: Any, *args: Any) -> None:
        threading.Thread(target=target, args=args, daemon=True).start()

    def accept() -> None:
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in ((near, far), (far, near)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Reading goes on while data is held back, so that pipelined commands share one delay.
                held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                spawn(take, source, held)
                spawn(give, target, held)

    def take(source: socket.socket, held: Any) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                held.put((time.monotonic() + round_trip / 2, data))
        held.put(None)

    def give(target: socket.socket, held: Any) -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(held.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    spawn(accept)
    return listener.getsockname()[1]
