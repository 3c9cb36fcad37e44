"""Runs work that no caller waits for, on the bounded pool or in a task, inside the framework's context."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from cacheguard.runtime.host import Host
from cacheguard.runtime.io import IO, SYNC, Event, run
from cacheguard.runtime.process import PerProcess, check_fork
from cacheguard.runtime.threads import Ticker, Workers

_Work = Callable[[], Coroutine[Any, Any, None]]


class Background(PerProcess):
    def __init__(self, host: Host, tenant: Callable[[], str] | None) -> None:
        self._host, self._workers, self._tenant = host, Workers(), tenant
        self._own_tenant: str | None = None  # what a thread of ours gets, outside any request
        self._timer = Ticker("timer", 0.05, self._start_due)
        super().__init__()

    def _start_afresh(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._later: dict[Callable[[], object], float] = {}

    @property
    def busy(self) -> bool:
        return bool(self._workers.busy or self.tasks or self._later)

    def call(self, function: Callable[[], object]) -> bool:
        """False if the pool is full."""

        def hosted() -> None:
            with self._host.background():
                function()

        return self._workers.submit(lambda: contextvars.Context().run(hosted))

    def makes_same_keys(self) -> bool:
        """Whether work in the background is for the caller's tenant."""
        if self._tenant and self._own_tenant is None:
            tenant, known = self._tenant, Event()

            def ask() -> None:
                with contextlib.suppress(Exception):  # a key function may refuse to work without a tenant
                    self._own_tenant = ""
                    self._own_tenant = tenant()
                known.fire()

            if self.call(ask):
                run(SYNC.wait(known, 0.1))
        return not self._tenant or self._tenant() == self._own_tenant

    def later(self, delay: float, function: Callable[[], object]) -> None:
        """Call a function, async or not, after a delay. It is dropped if too many are waiting."""

        def call() -> None:
            if inspect.iscoroutine(result := function()):
                asyncio.run(result)

        check_fork()
        if len(self._later) < 10_000:
            self._later[call] = monotonic() + delay + 0.005
            self._timer.start()

    def stop(self) -> None:
        self._timer.stop()

    def _start_due(self) -> None:
        for function, due in self._later.copy().items():
            if due <= monotonic() and self.call(function):
                del self._later[function]

    def start(self, io: IO, work: _Work) -> bool:
        if not io.is_async:
            return self.call(lambda: run(work()))
        if len(self.tasks) >= Workers.QUEUE:
            return False

        async def hosted() -> None:
            async with self._host.background_task():
                await work()

        def done(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                # Its loop lived for one call, as Flask's and async_to_sync's do. Give the work a loop of its own.
                self._workers.submit(lambda: contextvars.Context().run(asyncio.run, hosted()))
            self.tasks.discard(task)

        task = asyncio.get_running_loop().create_task(hosted(), context=contextvars.Context())
        self.tasks.add(task)
        task.add_done_callback(done)
        return True
