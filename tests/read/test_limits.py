"""Protection of a struggling source: the breaker, limits and fallbacks."""

import time

import pytest

from cacheguard import Unavailable, testing
from tests.helpers import Source, queued, results, start
from tests.servers import Redis, free_port, until


def outcomes(guard, source, count, **policy):
    seen = []
    for _ in range(count):
        try:
            seen.append(guard.get_or_load(f"k{time.monotonic_ns()}", source, **policy))
        except Unavailable:
            seen.append("unavailable")
    return seen


def test_a_failing_source_sees_only_trials_while_its_breaker_is_open(guard):
    source = Source(OSError("down"))
    assert set(outcomes(guard, source, 100, breaker=True)) == {"unavailable"} and source.calls == 20
    testing.advance(guard, 10)
    outcomes(guard, source, 50, breaker=True)
    assert source.calls == 21
    source.value = "v"
    testing.advance(guard, 10)
    assert outcomes(guard, source, 50, breaker=True) == ["v"] * 50


def test_a_slow_source_opens_the_breaker(guard):
    rule = {"slow": 0.001, "min_calls": 3}
    assert outcomes(guard, lambda: time.sleep(0.005) or "v", 5, breaker=rule) == ["v"] * 3 + ["unavailable"] * 2


def test_not_found_and_old_errors_do_not_open_it(guard):
    assert outcomes(guard, lambda: None, 30, breaker=True) == [None] * 30
    for _ in range(30):
        with pytest.raises(KeyError):
            guard.get_or_load(f"k{time.monotonic_ns()}", Source(KeyError()), breaker=True, missing=KeyError)
    outcomes(guard, Source(OSError()), 2, breaker=True)
    testing.advance(guard, 11)
    outcomes(guard, lambda: "v", 30, breaker=True)
    outcomes(guard, Source(OSError()), 1, breaker=True)
    assert outcomes(guard, lambda: "v", 1, breaker=True) == ["v"]


def test_a_refused_load_gives_the_stale_value_else_the_fallback_which_is_never_stored(guard):
    @guard.cached(ttl=10, stale_if_error=100, rate="1/minute", fallback=lambda pk: f"fallback {pk}")
    def thing(pk):
        return f"real {pk}"

    thing(1)
    testing.advance(guard, 20)
    assert (thing(1), thing(2)) == ("real 1", "fallback 2")
    testing.advance(guard, 41)
    assert thing(2) == "real 2"


def test_rate_and_max_loads_hold_for_the_fleet(server, make_guard):
    policies = {"rated": {"rate": "5/minute"}, "capped": {"max_loads": 2}}
    first, second = (make_guard(server.url, policies=policies) for _ in range(2))
    assert (outcomes(first, Source(), 3, policy="rated") + outcomes(second, Source(), 4, policy="rated")).count(
        "v1"
    ) == 5
    source = Source(held=True)
    running = [start(guard.get_or_load, f"k{id(guard)}", source, "capped") for guard in (first, second)]
    until(lambda: source.calls == 2)
    assert outcomes(first, Source(), 1, policy="capped") == ["unavailable"]
    source.release()
    results(running)
    assert outcomes(first, Source(), 1, policy="capped") == ["v1"]


def test_limits_hold_for_each_process_while_redis_is_away(make_guard):
    with Redis() as server:
        server.kill()
        assert outcomes(make_guard(server.url), Source(), 5, rate="2/minute").count("v1") == 2


@pytest.mark.parametrize("keys", [["menu"], ["other", "menu"]], ids=len)
def test_in_an_outage_a_load_does_not_wait_for_one_that_waits_for_its_slot(make_guard, keys):
    guard, first = make_guard(f"redis://127.0.0.1:{free_port()}", outage_loads=1), Source(held=True)
    outer = start(guard.get_or_load, "page", lambda: first() and guard.get_or_load("menu", lambda: "menu"))
    assert first.entered.wait(10)
    inner = start(guard.get_or_load_many, keys, lambda keys: {key: key for key in keys})
    until(lambda: queued(guard))
    first.release()
    assert [outer.result(10), inner.result(10)["menu"]] == ["menu"] * 2
