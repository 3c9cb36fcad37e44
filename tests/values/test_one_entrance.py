"""Whoever reads a key gets the same policy, and no two different calls share an entry."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheguard import ConfigurationError, Guard, Unavailable, testing
from cacheguard.config.arguments import key_template
from tests.helpers import Source, make_local


def test_a_function_reads_a_key_that_keys_makes_strong(url, make_guard):
    guard, balances = make_guard(url, keys={"balance:*": "strong"}), {1: 100}
    balance = guard.cached(600, key="balance:{u}", stale=60)(lambda u: balances[u])
    assert [balance(1) for _ in range(20)] == [100] * 20
    with guard.updating("balance:1"):
        balances[1] = 40
    assert balance(1) == 40


def test_an_untagged_reads_local_copy_is_not_served_to_a_tagged_reader(server, make_guard):
    guard, source = make_guard(server.url), Source("new")
    make_local(guard, lambda: guard.get_or_load("k", lambda: "old"))
    guard.invalidate_tags("t")
    tagged = guard.cached(key="k", tags=["t"])(lambda: source())
    assert tagged() == "new"
    for read in (tagged, lambda: guard.get_or_load("k", source), tagged):  # one copy then serves both
        make_local(guard, read)
    assert source.calls == 1


def test_two_calls_that_share_a_key_and_differ_in_tags(server, make_guard):
    guard, source = make_guard(server.url), Source("old")
    read = guard.cached(key="k", tags=["shop:{shop}"])(lambda shop: source())
    make_local(guard, lambda: read(1))
    source.value = "new"
    guard.invalidate_tags("shop:2")
    assert read(2) == "new"


@pytest.mark.parametrize("policy", [60, "hot", {"tags": ["own"]}], ids=str)
def test_a_callers_policy_adds_to_the_keys_rule(url, make_guard, policy):
    guard = make_guard(url, keys={"price:{pk}": {"tags": ["product:{pk}"], "validate": {"pk": "integer"}}})
    source = Source()
    function = guard.cached(policy, key="price:{number}")(lambda number: source())
    for read in (lambda pk: guard.get_or_load(f"price:{pk}", source, policy), function):
        source.value = "old"
        guard.invalidate("price:1")
        assert [read(1) for _ in range(5)] == ["old"] * 5 and read("x") is None
        source.value = "new"
        guard.invalidate_tags("product:1")
        assert read(1) == "new"


def test_the_callers_ttl_beats_the_rules_and_the_rules_other_fields_stay(url, make_guard):
    guard = make_guard(url, keys={"k": {"ttl": 1000, "stale_if_error": 100}})
    guard.get_or_load("k", lambda: "old", 10)
    testing.advance(guard, 11)
    assert [guard.get_or_load("k", source, 10) for source in (Source(OSError()), Source("new"))][0] == "old"
    testing.advance(guard, 2)
    assert guard.get_or_load("k", lambda: "new", 10) == "new"


@pytest.mark.parametrize("limit", [{"breaker": True}, {"rate": "20/minute"}], ids=str)
def test_each_family_of_keys_has_its_own_breaker_and_rate(guard, limit):
    for number in range(20):
        with pytest.raises(Unavailable):
            guard.get_or_load(f"weather:{number}", Source(OSError()), **limit)
    source = Source()
    with pytest.raises(Unavailable, match="weather"):
        guard.get_or_load("weather:day-21", source, **limit)
    assert (guard.get_or_load("product:1", source, **limit), source.calls) == ("v1", 1)


def test_visitors_cannot_make_up_families_and_loaders_tell_the_rest_apart(guard):
    def profile(name):
        return guard.get_or_load(f"{name}:profile", lambda: name, rate="2/minute")

    assert [profile("ann"), profile("bob")] == ["ann", "bob"]
    with pytest.raises(Unavailable):
        profile("cy")
    assert guard.get_or_load("cy:orders", lambda: [], rate="2/minute") == []


def test_the_callers_fields_beat_a_rules_and_the_defaults_do_not(make_guard):
    guard = make_guard(
        policies={"default": {"missing": KeyError, "ttl": 60}}, keys={"k*": {"missing": OSError, "ttl": 5}}
    )
    source = Source(OSError())
    for _ in range(2):
        with pytest.raises(OSError):
            guard.get_or_load("k1", source, stale=1)
    guard.get_or_load("k2", lambda: "kept", 60)
    testing.advance(guard, 30)
    assert (source.calls, guard.get_or_load("k2", list)) == (1, "kept")


def test_a_rules_tags_get_the_argument_that_the_key_escapes(make_guard):
    guard, source = make_guard(keys={"doc:{org}:{pk}": {"tags": "org:{org}"}}), Source()
    doc = guard.cached(key="doc:{org}:{pk}")(lambda org, pk: source())
    doc("acme:eu", 1)
    guard.invalidate_tags("org:acme:eu")
    doc("acme:eu", 1)
    assert source.calls == 2


def test_equal_fallbacks_of_different_types_stay_apart(guard):
    fallbacks = [0, False, 0.0, (0,), (False,), [0], [False], {1: 0}, {True: 0}, frozenset({1}), frozenset({True})]
    for policy in (lambda each: {"fallback": each}, lambda each: {"policy": {"fallback": each}}):
        got = [guard.get_or_load("k", Source(OSError()), **policy(each)) for each in fallbacks]
        assert list(map(repr, got)) == list(map(repr, fallbacks))


def test_the_embedded_store_works_with_any_local_memory():
    guard, small = Guard(local_memory=0), Guard(local_memory=1000)
    assert [guard.get_or_load("k", lambda n=n: n) for n in (1, 2)] == [1, 1]
    assert [small.get_or_load("k", lambda n=n: [n] * 1000) for n in (1, 2)] == [[1] * 1000, [2] * 1000]


def price(pk, factor=1):
    return pk * factor


def times(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(pk):
            return function(pk) * factor

        return wrapper

    return decorate


def negated(function):
    return functools.wraps(function)(lambda pk: -function(pk))


def by_default(factor):
    return functools.wraps(price)(lambda pk, *, factor=factor: pk * factor)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: functools.partial(price, factor=n),
        lambda n: functools.partial(price, n),
        lambda n: functools.update_wrapper(functools.partial(price, factor=n), price),
        lambda n: times(n)(price),
        lambda n: times(1)(times(n)(price)),
        lambda n: negated(price) if n == 2 else price,
        by_default,
    ],
)
def test_functions_made_from_one_function_have_an_entry_each(guard, make):
    functions = [make(2), make(3)]
    assert [guard.cached(function)(7) for function in functions * 2] == [function(7) for function in functions * 2]


class Prices:
    guard = Guard()

    def _price(pk):
        return pk

    net, gross = guard.cached(times(1)(_price)), guard.cached(times(2)(_price))


def test_wrappers_in_a_class_body_have_an_entry_each():
    assert [Prices.net(7), Prices.gross(7)] == [7, 14]


@Guard().cached
@times(2)
def decorated(pk):
    return pk


def test_the_keys_of_format_1_stay():
    assert decorated.key(7) == f"{__name__}.decorated(7)"
    assert Guard().cached(key="search:{a}:{b}")(lambda a, b: 1).key("tea pot", "x:y") == "search:tea pot:x:y"


def test_separators_in_arguments_do_not_join_two_keys(guard):
    search = guard.cached(key="search:{a}:{b}")(lambda a, b: (a, b))
    assert [search("x:y", "z"), search("x", "y:z")] == [("x:y", "z"), ("x", "y:z")]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.sampled_from(["{a}:{b}", "{a}{b}", "{a}::{b}:", "{{{a}}}0{b}", "{a}\\{b}"]), st.text(":\\03a;}", max_size=5))
def test_a_template_gives_each_pair_of_arguments_its_own_key(template, text):
    filled = key_template(template)
    texts = {text[:cut] for cut in range(6)} | {text[cut:] for cut in range(6)} | {"\\00003a", ":"}
    assert len({filled({"a": a, "b": b}) for a in texts for b in texts}) == len(texts) ** 2


def test_per_user_outside_a_request_is_a_clear_error(guard):
    with pytest.raises(ConfigurationError, match="needs a user"):
        guard.get_or_load("cart", Source(), "per_user")
