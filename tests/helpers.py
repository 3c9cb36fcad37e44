import contextlib
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import Future

from cacheguard.stores.memory import MemoryStore

from .servers import ROOT, until

spawn = multiprocessing.get_context("spawn")


class Source:
    """A loader that counts its calls. If `held`, each call reads the value and then waits for `release`."""

    def __init__(self, value="v1", held=False):
        self.value, self.calls = value, 0
        self.entered, self._released = threading.Event(), threading.Event()
        if not held:
            self.release()

    def __call__(self, *args):
        self.calls += 1
        value = self.value
        self.entered.set()
        assert self._released.wait(30)
        if isinstance(value, BaseException):
            raise value
        return value

    def release(self):
        self._released.set()


def start(function, *args, **kwargs):
    """Call it in a thread."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def results(futures):
    return [future.result(30) for future in futures]


def counted(guard, name):
    """This process's own count."""
    guard.engine.local.settle()
    return sum(getattr(counts, name) for counts in list(guard.engine.counters.sources.values()))


def waiting(guard, count):
    until(lambda: counted(guard, "waits") >= count)


def queued(guard):
    """The loads that wait for a slot in an outage."""
    return sum(getattr(held, "awaits_slot", False) for held in [*guard.engine.leases.watchdog.kept])


def healthy(guard):
    return all(guard.engine.store.servers().values()) and not guard.engine.store.backlog.active


def run_script(program, *arguments, check=True, **options):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT, **options)
    assert done.returncode == 0 or not check, done.stderr
    return done


def make_local(guard, read):
    """Read until the answer comes from the local tier. The embedded store has none, so there one read is enough."""

    def is_local():
        before = counted(guard, "local_hits")
        read()
        return counted(guard, "local_hits") > before or isinstance(guard.engine.store, MemoryStore)

    until(is_local)


@contextlib.contextmanager
def processes(count, target, *args):
    started = [spawn.Process(target=target, args=args, daemon=True) for _ in range(count)]
    for process in started:
        process.start()
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.join()
