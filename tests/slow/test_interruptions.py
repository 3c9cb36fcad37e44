"""Signal handlers that raise, or call the cache, at any moment."""

import contextvars
import gc
import random
import signal
import sys
import time
import traceback
import warnings

import pytest

from cacheguard import Guard, testing
from tests.helpers import Source, counted, run_script
from tests.servers import until


class TimeLimit(Exception):
    pass


def interrupt(error):
    def handler(number, frame):
        raise error

    return handler


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def send_signal():
    signal.raise_signal(signal.SIGUSR1)


def without_arguments(number, frame):
    del number, frame
    raise TimeLimit


@pytest.mark.parametrize("handler", [interrupt(TimeLimit), without_arguments, lambda *args: without_arguments(0, 0)])
@pytest.mark.parametrize("policy", [{"stale_if_error": 100}, {"fallback": "fallback"}, {"breaker": True}], ids=str)
def test_an_interrupted_load_is_not_a_failed_one(guard, on_signal, handler, policy):
    guard.get_or_load("k", lambda: "old", ttl=10, **policy)
    testing.advance(guard, 11)
    on_signal(handler)
    with pytest.raises(TimeLimit):
        guard.get_or_load("k", send_signal, ttl=10, **policy)
    assert guard.get_or_load("k", lambda: "new", ttl=10, wait=0, **policy) == "new"
    assert counted(guard, "load_errors") == 0


def test_a_failure_while_an_earlier_interruption_is_handled_is_still_a_failure(guard, on_signal):
    on_signal(interrupt(TimeLimit))
    try:
        send_signal()
    except TimeLimit:
        assert guard.get_or_load("k", Source(OSError()), fallback="fallback") == "fallback"


class Touchy:
    """A signal arrives while it is pickled, or while it is unpickled."""

    def __init__(self, when):
        self.when = when

    def __reduce__(self):
        if self.when == "dumps":
            send_signal()
        return send_signal, ()


def test_an_interrupted_codec_is_not_a_bad_value(guard, on_signal):
    on_signal(lambda *args: None)
    guard.get_or_load("stored", lambda: Touchy("loads"))
    on_signal(interrupt(TimeLimit))
    for key in ("dumps", "loads", "stored"):
        with pytest.raises(TimeLimit):
            guard.get_or_load(key, lambda key=key: Touchy(key))


def work(guard, chance):
    key = f"k{chance.randrange(4)}"
    action = chance.randrange(8)
    if action == 0:
        guard.invalidate(key)
    elif action == 1:
        guard.invalidate_tags("t")
    elif action == 2:
        guard.put(key, [key], tags=["t"])
    else:
        assert guard.get_or_load(key, lambda: [key], tags=["t"], local=action > 4, max_loads=1000) == [key]


def assert_unharmed(guard):
    """Nothing is held, and nothing makes a later caller wait."""
    engine, leases = guard.engine, guard.engine.leases
    until(lambda: not leases.unreleased and not leases.watchdog.kept, 2)
    held = [leases.flights._open, leases.asking, *engine.reader.batcher._asking, engine.outage.cap._tickets]
    assert not any(held), held
    for node in engine.store.topology.primaries() if engine.store.servers() else ():
        until(lambda node=node: not node._slots._tickets)
    for key in [f"k{n}" for n in range(4)]:
        guard.invalidate(key)
        assert guard.get_or_load(key, lambda: "new", wait=0) == "new"


def raise_at_random(url, name):
    """Runs in a process of its own, since a fault here may be a crash."""
    kind = {"TimeLimit": TimeLimit, "TimeoutError": TimeoutError, "KeyboardInterrupt": KeyboardInterrupt}[name]
    guard, chance, raised, swallowed = Guard(url or None), random.Random(1), [], []
    warnings.simplefilter("ignore")
    sys.unraisablehook = swallowed.append
    for _ in range(200):
        work(guard, chance)

    def handler(number, frame):
        raised.append(kind())
        raise raised[-1]

    signal.signal(signal.SIGALRM, handler)
    gc.freeze()
    for _ in range(6000):
        raised.clear()
        gc.collect()  # Python drops what is raised inside a finalizer, such as one of the last round's sockets
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
            while not raised:
                work(guard, chance)
            swallowed.append(traceback.format_exception(raised[0]))
        except kind as error:
            assert raised[0] is error
    assert not swallowed, swallowed
    assert counted(guard, "outage_reads") == 0
    assert_unharmed(guard)


@pytest.mark.parametrize("kind", ["TimeLimit", "TimeoutError", "KeyboardInterrupt"])
def test_a_handler_that_raises_at_random_moments_gets_through_and_harms_nothing(url, kind):
    # A database other than 0, so that each new connection sends SELECT.
    run_script(f"from {__name__} import *; raise_at_random(*sys.argv[1:])", url[:-1] + "3" if url else "", kind)


def call_at_random(url):
    guard, chance, slowest = Guard(url or None), random.Random(2), []

    def handler(number, frame):
        began = time.monotonic()
        work(guard, chance)
        slowest.append(time.monotonic() - began)

    signal.signal(signal.SIGALRM, handler)
    for count in range(30 if "max_connections" in url else 600):
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
        while len(slowest) == count:
            work(guard, chance)
    assert max(slowest) < 0.9, "a handler waited for a timeout"
    assert counted(guard, "outage_reads") == 0
    assert_unharmed(guard)


@pytest.mark.parametrize("query", ["", "?max_connections=1"])
def test_a_handler_may_call_the_cache(url, query):
    run_script(f"from {__name__} import *; call_at_random(sys.argv[1])", url + query if url else "")


def test_a_handler_does_not_wait_for_the_load_below_it_after_a_late_wake_up(guard):
    def load():
        guard.engine.leases.flights.wake("k")
        # A context of its own stands for a handler that came just before the load began.
        return contextvars.Context().run(guard.get_or_load, "k", lambda: "beside", wait=0.2)

    assert guard.get_or_load("k", load) == "beside"


def test_a_loader_that_makes_a_failure_of_its_own_alarm_has_failed(guard, on_signal):
    def load(circular):
        try:
            send_signal()
        except TimeLimit:
            error = OSError("the source is too slow")
            raise error from (error if circular else None)

    on_signal(interrupt(TimeLimit))
    assert [guard.get_or_load("k", lambda c=c: load(c), fallback="fallback") for c in (False, True)] == ["fallback"] * 2
