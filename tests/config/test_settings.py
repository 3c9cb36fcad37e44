import datetime
import subprocess
import sys

import pytest

from cacheguard import ConfigurationError, Guard, Policy
from cacheguard.config.policies import compile_glob


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "localhost:6379"}, "must start with redis://"),
        ({"url": "redis://:hunter2@localhost:port/0"}, "wrong port"),
        ({"url": "redis://:hunter2/x@localhost/0"}, "Percent-encode"),
        ({"url": "redis://:hunter2@localhost/zero"}, "database number"),
        ({"url": "redis://:hunter2@localhost/0?socket_timeut=1"}, "socket_timeut"),
        ({"url": "redis+sentinel://:hunter2@localhost"}, "names its service"),
        ({"url": "redis+cluster://:hunter2@localhost/3"}, "only database 0"),
        ({"policies": {"a": {"stael": 1}}}, r"POLICIES\['a'\].*Did you mean 'stale'"),
        ({"policies": {"a": {"ttl": -1}}}, "ttl must be 0 or more"),
        ({"policies": {"a": {"ttl": "soon"}}}, "ttl must be a number"),
        ({"policies": {"a": {"ttl": float("nan")}}}, "ttl must be a number"),
        ({"policies": {"a": {"jitter": 2}}}, "jitter must be at most 1"),
        ({"policies": {"a": {"scope": "pubic"}}}, "Did you mean 'public'"),
        ({"policies": {"a": {"rate": "often"}}}, "100/minute"),
        ({"policies": {"a": {"breaker": {"slo": 1}}}}, "Did you mean 'slow'"),
        ({"policies": {"a": {"validate": {"pk": {"pattern": "("}}}}}, "is no check"),
        ({"policies": {"a": {"missing": "os.path"}}}, "missing must be"),
        ({"keys": {"a:*": "hto"}}, r"KEYS\['a:\*'\].*Did you mean 'hot'"),
        ({"keys": {"a:*": {"tags": ["a:{pk}"]}}}, "Unknown argument 'pk'"),
        ({"views": ["a"]}, "VIEWS must be a dict"),
        ({"alerts": {"load_sruge": 2}}, "Did you mean 'load_surge'"),
        ({"etcd": "localhost"}, "ETCD must be like"),
    ],
)
def test_a_wrong_setting_is_named_and_no_password_is(options, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        Guard(**options)
    assert "hunter2" not in str(raised.value) and (raised.value.__suppress_context__ or not raised.value.__context__)


def test_settings_from_the_environment_equal_clean_ones(server, make_guard):
    typed = Policy(TTL=" 60\r\n", stale="1.5", background="False", local="on", max_loads="3", rate="10", wait="none")
    clean = Policy(
        ttl=datetime.timedelta(minutes=1),
        stale=1.5,
        background=False,
        local=True,
        max_loads=3,
        rate="10/second",
        wait=None,
    )
    assert typed.given == clean.given
    make_guard(f"\ufeff {server.url}\r\n").get_or_load("k", lambda: 1)
    assert server.client.exists("k")


def test_policies_build_on_the_default_and_on_the_built_in_ones():
    policies = Guard(policies={"default": {"stale": 7}, "hot": {"ttl": 5}, "mine": {"ttl": 9}}).engine.policies
    hot, mine, strong = (policies.resolve(name) for name in ("hot", "mine", "strong"))
    assert (hot.ttl, hot.background, mine.ttl, mine.stale) == (5, True, 9, 7)
    assert (strong.stale, strong.local) == (0, False)
    assert (
        policies.resolve("mine", {"ttl": 1}).ttl
        == policies.resolve(Policy(ttl=1)).ttl
        == policies.resolve("1").ttl
        == 1
    )


@pytest.mark.parametrize(
    ("glob", "key", "matched"),
    [
        ("a:*", "a:1:2", {}),
        ("*:x", "a:x:x", {}),
        ("a.b", "axb", None),
        ("a?c*d", "abcdd", {}),
        ("p:{pk}:{part}", "p:7:a:b", {"pk": "7", "part": "a:b"}),
        ("*a*a*a*a*b", "a" * 100_000, None),
    ],
    ids=range(6),
)
def test_globs(glob, key, matched):
    found = compile_glob(glob).fullmatch(key)
    assert (found and found.groupdict()) == matched


def test_importing_and_constructing_open_no_socket_start_no_thread_and_need_no_framework():
    program = """
import sys, threading
sys.modules["django"] = sys.modules["flask"] = None
sys.addaudithook(lambda event, args: event == "socket.connect" and sys.exit("connected"))
import cacheguard
for url in ("redis://127.0.0.1:1", "redis+sentinel://127.0.0.1:1/a", "redis+cluster://127.0.0.1:1"):
    cacheguard.Guard(url)
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
