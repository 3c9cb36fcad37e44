"""The guarded read's promises, through Django's get_or_set and Flask's @cached on Redis."""

from collections import Counter

import pytest

from cacheguard import testing
from tests.helpers import Source, start


@pytest.fixture
def make_cache(make_site):
    """Gives the guard, and the framework's own ways to read and to delete a key."""

    def make(**policy):
        site = make_site(POLICIES={"default": policy})
        if not hasattr(site, "app"):
            return site.guard, site.cache.get_or_set, site.cache.delete

        @site.cached(key="{key}")
        def function(key, load):
            return load()

        def in_context(action):
            def call(key, load=None):
                with site.app.app_context():
                    return action(key, load)

            return call

        return site.guard, in_context(function), in_context(function.invalidate)

    return make


@pytest.mark.parametrize("background", [False, True])
def test_through_its_expiries_at_most_the_refreshing_caller_waits(make_cache, background):
    guard, read, _ = make_cache(ttl=1000, jitter=0, background=background)
    guard.engine.local.pinned = lambda key: True  # hot, so due in the last tenth of its life
    read("k", lambda: 0)
    for version in range(1, 4):
        testing.advance(guard, 950)
        source = Source(version, held=True)
        refresher = start(read, "k", source)
        assert source.entered.wait(5)
        assert [read("k", source) for _ in range(20)] == [version - 1] * 20
        if background:
            assert refresher.result(5) == version - 1
        source.release()
        refresher.result(5)
        testing.settle(guard)
        assert (read("k", source), source.calls) == (version, 1)


def test_a_delete_during_a_load_leaves_no_old_value(make_cache):
    _, read, delete = make_cache()
    old = Source("old", held=True)
    slow = start(read, "k", old)
    old.entered.wait()
    delete("k")
    assert read("k", lambda: "new") == "new"
    old.release()
    assert (slow.result(5), read("k", old)) == ("old", "new")


@pytest.mark.slow
def test_of_5000_keys_at_most_3_percent_expire_in_one_second_and_none_late(make_cache, server):
    guard, read, _ = make_cache(ttl=600)
    keys = [f"k{number}" for number in range(5000)]
    for key in keys:
        read(key, lambda: 1)
    lives = [server.client.pttl(guard.engine.make_key(key)) for key in keys]
    ends = Counter(server.client.pexpiretime(guard.engine.make_key(key)) // 1000 for key in keys)
    assert min(lives) > 0 and max(lives) <= 600_000 and max(ends.values()) <= 150
