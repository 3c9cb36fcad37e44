"""Values that depend on the user or the language, in both frameworks."""

import asyncio
import contextlib
import datetime

import flask
import flask_babel
import pytest
from django.test import AsyncClient
from django.utils import timezone, translation

import cacheguard_django
from cacheguard import ConfigurationError, testing
from tests.helpers import Source, make_local, results, start, waiting
from tests.servers import free_port

pytestmark = pytest.mark.django_db(transaction=True)


def signed_in(site, name):
    visitor = site.visitor()
    visitor(f"/remember?name={name}")
    if not hasattr(site, "app"):
        visitor(f"/login?name={name}")
    return visitor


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
