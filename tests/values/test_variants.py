"""Values that depend on the user or the language, in both frameworks."""

import asyncio
import contextlib
import datetime
import pickle
import threading
import types

import flask
import flask_babel
import pytest
from django.core import validators
from django.template import Context, Template
from django.test import AsyncClient
from django.utils import timezone, translation

import cacheguard_django
import cacheguard_flask
from cacheguard import ConfigurationError, testing
from cacheguard.runtime.host import Host
from tests.helpers import Source, make_local, results, start, waiting
from tests.servers import free_port

pytestmark = pytest.mark.django_db(transaction=True)


def signed_in(site, name):
    visitor = site.visitor()
    visitor(f"/remember?name={name}")
    visitor(f"/login?name={name}")
    return visitor


@pytest.fixture
def make_site(make_site):
    def make(**config):
        site = make_site(**config)
        if hasattr(site, "app"):
            site.app.add_url_rule(
                "/login", "login", lambda: flask.session.update(user_id=flask.request.args["name"]) or ""
            )
        return site

    return make


def test_each_user_gets_their_own_and_one_invalidation_reaches_all(site):
    loads = []

    @site.cached("per_user", key="cart")
    def cart():
        loads.append(name[0])
        return f"{name[0]}'s cart {len(loads)}"

    @site.cached(key="header")
    def header():
        return f"[{cart()}]"

    def view(request):
        name[:] = [request.session()]
        return f"{cart()} {header()}"

    name = []
    site.page(view, cached=False)
    site.page(lambda request: cart.invalidate() or "", path="empty", cached=False)
    ann, bob = signed_in(site, "ann"), signed_in(site, "bob")
    for _ in range(4):
        assert [ann().body, bob().body] == ["ann's cart 1 [ann's cart 1]", "bob's cart 2 [bob's cart 2]"]
    assert site.get().body == "None's cart 3 [None's cart 4]"  # a guest's is shared with nobody
    site.get("/empty")
    assert [bob().body[:12], ann().body[:12]] == ["bob's cart 5", "ann's cart 6"]
    context = site.app.app_context() if hasattr(site, "app") else contextlib.nullcontext()
    with context, pytest.raises(ConfigurationError, match="needs a user"):
        cart()


def test_per_user_does_not_take_what_another_caller_stored_under_the_key(site):
    site.guard.put("cart", "somebody's")
    site.page(lambda request: site.guard.get_or_load("cart", request.session, "per_user"), cached=False)
    site.page(lambda request: site.guard.put("cart", "put", "per_user") or "", path="put", cached=False)
    ann, bob = signed_in(site, "ann"), signed_in(site, "bob")
    assert [ann().body, bob().body] == ["ann", "bob"]
    ann("/put")
    assert [ann().body, bob().body] == ["put", "bob"]


def test_the_jinja_tag_under_per_user(make_site):
    site = make_site()
    if hasattr(site, "app"):
        text = '{% cache "per_user", "cart" %}{{ session.name }}{% endcache %}'
        site.page(lambda request: flask.render_template_string(text), cached=False)
    else:
        site.page(lambda request: site.guard.get_or_load("cart", request.session, "per_user"), cached=False)
    assert [signed_in(site, name)().body for name in "abab"] == list("abab")


def test_per_user_in_an_async_django_view(configure, route):
    from django.http import HttpResponse

    configure()

    async def view(request):
        async def load():
            return (await request.auser()).username

        return HttpResponse(await cacheguard_django.cached("per_user", key="name")(load)())

    async def visit(name):
        client = AsyncClient()
        await client.get(f"/login?name={name}")
        return (await client.get("/page")).content.decode()

    route("page", view)
    assert [asyncio.run(visit(name)) for name in "aba"] == list("aba")


@pytest.fixture
def in_language(site):
    """A context in that language, and the framework's own ways to read it, at once and lazily."""
    if not hasattr(site, "app"):
        return translation.override, lambda: translation.gettext("Monday"), translation.gettext_lazy
    flask_babel.Babel(site.app)

    @contextlib.contextmanager
    def override(language):
        with site.app.app_context(), flask_babel.force_locale(language):
            yield

    monday = datetime.date(2024, 1, 1)
    return override, lambda: flask_babel.format_date(monday, "EEEE").title(), flask_babel.lazy_gettext


def test_a_function_that_reads_the_language_has_a_result_for_each(site, in_language):
    override, weekday, _ = in_language
    counter, neutral = Source(""), Source()
    day = site.cached(key="day", tags=["t"])(lambda: counter() + weekday().title())
    outer, same = site.cached(key="outer")(lambda: day()), site.cached(key="same")(lambda: neutral())

    def read(language, function=day):
        with override(language):
            return function()

    assert [read(language) for language in ("de", "fr") * 4] == ["Montag", "Lundi"] * 4 and counter.calls == 2
    assert [read(language, outer) for language in ("de", "fr") * 2] == ["Montag", "Lundi"] * 2
    assert [read(language, same) for language in ("de", "fr")] == ["v1"] * 2 and neutral.calls == 1
    make_local(site.guard, lambda: read("fr"))
    for mark, invalidate in enumerate([day.invalidate, lambda: site.guard.invalidate_tags("t"), day.refresh]):
        counter.value = str(mark)
        read("en", invalidate)
        assert [read("de"), read("fr")] == [f"{mark}Montag", f"{mark}Lundi"]


def test_a_lazy_text_as_argument(site, in_language):
    override, _, lazy = in_language
    counter = Source("")
    label = site.cached(key="label:{text}")(lambda text: f"{counter()}{text}")
    for language in ("de", "fr") * 2:
        with override(language):
            assert [label(lazy("Monday")), label(lazy("Friday"))] == [str(lazy("Monday")), str(lazy("Friday"))]
    counter.value = "new "
    with override("de"):
        label.invalidate(lazy("Monday"))
    with override("fr"):
        assert (label(lazy("Monday")), counter.calls) == (f"new {lazy('Monday')}", 5)


def test_a_crowd_in_two_languages_loads_once_for_each_and_an_invalidation_beats_it(configure):
    guard, source = configure().guard, Source("old ", held=True)

    def read(language):
        with translation.override(language):
            return guard.get_or_load("day", lambda: source() + translation.gettext("Monday"))

    crowd = [start(read, language) for language in ("de", "fr") * 5]
    waiting(guard, 9)
    source.release()
    assert (results(crowd), source.calls) == (["old Montag", "old lundi"] * 5, 2)
    guard.invalidate("day")
    source = Source("old ", held=True)
    slow = start(read, "de")
    source.entered.wait()
    guard.invalidate("day")
    source.value = "new "
    source.release()
    assert (slow.result(5), read("de")) == ("old Montag", "new Montag")


@pytest.mark.parametrize("redis_is_up", [True, False])
def test_a_refresh_keeps_its_callers_language_and_time_zone(configure, server, redis_is_up):
    guard = configure(server.url if redis_is_up else f"redis://127.0.0.1:{free_port()}").guard

    def read(language, zone):
        def load():
            return f"{translation.get_language()} {timezone.get_current_timezone_name()}"

        with translation.override(language), timezone.override(zone):
            return guard.get_or_load("k", load, "hot")

    for _ in range(3):
        for place in [("de", "UTC"), ("fr", "UTC"), ("fr", "Asia/Tokyo")] * 2:
            assert read(*place) == " ".join(place)
            testing.settle(guard)
        testing.advance(guard, 61)


def test_djangos_own_api_keeps_the_exact_key(configure):
    cache = configure()
    with translation.override("de"):
        cache.guard.get_or_load("day", lambda: translation.gettext("Monday"))
        assert cache.get("day") is None
        assert cache.get_or_set("day", lambda: translation.gettext("Monday")) == cache.get("day") == "Montag"


def test_a_redirect_is_a_value_that_any_client_can_delete_and_that_survives_a_failure(configure, server):
    cache, source = configure(), Source("old ")
    day = cacheguard_django.cached(key="day", ttl=10, stale_if_error=50, jitter=0)(
        lambda: source() + translation.gettext("Monday")
    )
    make_local(cache.guard, day)
    assert pickle.loads(server.client.get(cache.make_key("day"))) is None  # what django-redis reads
    assert cache.get("day", "absent") == "absent" and cache.get_many(["day"]) == {}
    source.value = "new "
    server.client.delete(cache.make_key("day"))
    assert day() == "new Monday"
    source.value = OSError()
    with pytest.raises(OSError):
        day.refresh()
    assert day() == "new Monday"


def test_a_value_for_one_language_is_refreshed_in_the_background_in_that_language(configure):
    guard, loads = configure().guard, []

    def load():
        loads.append((threading.current_thread() is threading.main_thread(), translation.gettext("Monday")))

        return len(loads)

    with translation.override("de"):
        guard.get_or_load("k", load, "hot")
        testing.advance(guard, 61)
        assert guard.get_or_load("k", load, "hot") == 1
        testing.settle(guard)
        assert (guard.get_or_load("k", load, "hot"), loads) == (2, [(True, "Montag"), (False, "Montag")])


class UserByThread(Host):
    local = threading.local()

    async def user(self, io):
        return self.local.name


def read_as(guard, name, *arguments, **fields):
    UserByThread.local.name = name
    return guard.get_or_load(*arguments, **fields)


def test_no_user_waits_for_anothers_load(url, make_guard):
    guard, slow = make_guard(url, host=UserByThread()), Source("ann's", held=True)
    first = start(lambda: read_as(guard, "ann", "cart", slow, "per_user"))
    slow.entered.wait()
    assert read_as(guard, "bob", "cart", lambda: "bob's", "per_user", wait=0) == "bob's"
    slow.release()
    assert first.result(5) == "ann's"


def test_users_keep_their_values_when_the_redirect_is_renewed(url, make_guard):
    guard, source = make_guard(url, host=UserByThread()), Source()
    for seconds in (295, 4.5, 5, 0):
        read_as(guard, "ann", "cart", source, "per_user", jitter=0)
        testing.advance(guard, seconds)
    assert source.calls == 2


def test_a_key_that_is_no_longer_per_user_is_read_outside_a_request(server, make_guard):
    read_as(make_guard(server.url, host=UserByThread()), "ann", "k", lambda: "ann's", "per_user")
    assert make_guard(server.url).get_or_load("k", lambda: "anybody's") == "anybody's"


@pytest.mark.parametrize("how", ["rule, get_or_set", "rule, get and set", "get_or_set", "get and set", "fragment"])
def test_djangos_api_hands_no_users_value_to_the_next(configure, route, how):
    from django.http import HttpResponse
    from django.test import Client

    cache = configure(KEYS={"k": "per_user" if "rule" in how else 60})

    def view(request):
        def name():
            return request.user.username or "guest"

        load = name if "rule" in how else cacheguard_django.cached("per_user", key="name")(name)
        if how == "fragment":
            return HttpResponse(
                Template("{% load cache %}{% cache 60 k %}{{ load }}{% endcache %}").render(Context({"load": load}))
            )
        if "get_or_set" in how:
            return HttpResponse(cache.get_or_set("k", load))
        if (value := cache.get("k")) is None:
            cache.set("k", value := load())
        return HttpResponse(value)

    route("page", view)
    clients = {name: Client() for name in ("ann", "bob", "guest")}
    for name in ("ann", "bob"):
        clients[name].get(f"/login?name={name}")
    assert [clients[name].get("/page").content.decode() for name in [*clients] * 2] == [*clients] * 2


def test_in_flask_an_equal_session_makes_no_user():
    app = flask.Flask("shop")
    app.secret_key = "secret"
    name = cacheguard_flask.CacheGuard(app).cached("per_user", key="name")(lambda: flask.request.headers["X-Key"])
    for key in "ab":
        with app.test_request_context(headers={"X-Key": key}):
            flask.session["language"] = "de"
            assert name() == key
            flask.g.user = types.SimpleNamespace(name=key)
            assert name() == key
            flask.g.user = object()
            with pytest.raises(ConfigurationError, match="__cache_key__"):
                name()


def test_a_worker_forces_a_language_where_the_sites_selector_needs_a_request():
    app = flask.Flask("shop")
    flask_babel.Babel(app, locale_selector=lambda: flask.request.args["l"], timezone_selector=lambda: flask.g.user.zone)

    @cacheguard_flask.CacheGuard(app).cached
    def number(language):
        with flask_babel.force_locale(language):
            return flask_babel.format_decimal(1.5)

    with app.app_context():
        assert list(map(number, ["de", "en"] * 2)) == ["1,5", "1.5"] * 2


def test_different_lazy_texts_have_different_keys(guard):
    texts = [validators.MinLengthValidator.message, validators.MaxLengthValidator.message]
    texts += [flask_babel.Domain(domain=name).lazy_gettext("Open") for name in ("shop", "blog")]
    assert len(set(map(guard.cached(key="k:{text}")(lambda text: 1).key, texts))) == 4


@pytest.mark.slow
def test_a_get_that_stopped_waiting_stores_no_users_value(configure, route, client):
    from django.http import HttpResponse

    cache = configure(KEYS={"k": 60})
    name = cacheguard_django.cached("per_user", key="name")(lambda: "ann's")
    route("page", lambda request: HttpResponse(f"{cache.get('k')} {cache.set('k', name())}"))
    client.get("/login?name=ann")
    assert start(lambda: cache.get("k")).result(5) is None  # it takes the lease, and never sets
    assert client.get("/page").content == b"None False"
    assert not cache.has_key("k")


@pytest.mark.parametrize("how", ["get_or_set", "get and set"])
def test_what_an_exact_key_holds_in_one_language_is_a_miss_for_a_function(configure, how):
    cache = configure(KEYS={"word": 60})
    word = cacheguard_django.cached(key="word")(lambda: translation.gettext("Yes"))
    with translation.override("de"):
        if how == "get_or_set":
            cache.get_or_set("word", word.__wrapped__)
        else:
            cache.set("word", cache.get("word") or word.__wrapped__())
    make_local(cache.guard, lambda: cache.get_or_set("word", Source()))
    assert (cache.get("word"), word()) == ("Ja", "Yes")


def test_one_users_put_does_not_lift_a_delayed_delete_for_the_others(make_guard, url):
    class Users(Host):
        name = "ann"

        async def user(self, io):
            return self.name

    guard = make_guard(url, host=(host := Users()))
    guard.invalidate("cart", again_after=5)
    guard.put("cart", "ann's", "per_user")
    host.name = "bob"
    assert guard.get_or_load("cart", lambda: "from a replica", "per_user") == "from a replica"
    testing.advance(guard, 6)
    assert guard.get_or_load("cart", lambda: "new", "per_user") == "new"
