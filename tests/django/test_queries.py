"""Shared queries, in what only Django has: late renders, middleware, async views, and tools that watch queries."""

import asyncio
import functools
import re
import unittest

import pytest
from django.db import connection
from django.http import HttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import AsyncClient, Client, RequestFactory, TestCase
from django.test.utils import CaptureQueriesContext

from cacheguard_django import cached_view
from tests.helpers import run_script
from tests.servers import until
from tests.sites.models import Item, Shelf
from tests.web import site_environment

pytestmark = pytest.mark.django_db(transaction=True)
MEMBER = {"Authorization": "Bearer member"}


@pytest.fixture(autouse=True)
def cache(configure):
    Item.objects.create(sku="tea")
    return configure(VIEWS={"shop": "live"})


def third(path="/shop"):
    """The response to the third request, and the queries that Django counted in it."""
    for _ in range(3):
        with CaptureQueriesContext(connection) as queries:
            response = Client().get(path, headers=MEMBER)
            counted = len(queries)
    return response, counted


def skus(request):
    return HttpResponse(" ".join(Item.objects.values_list("sku", flat=True)))


class Querying:
    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        Item.objects.count()
        response = self.get_response(request)
        response["X-Shelves"] = Shelf.objects.count()
        return response

    def process_view(self, *arguments):
        Item.objects.exists()


def test_a_late_render_and_the_middleware_share_theirs_too(route, settings):
    settings.MIDDLEWARE = [f"{__name__}.Querying", *settings.MIDDLEWARE]
    template = engines["django"].from_string("{{ items.first.sku }}")
    route("shop", lambda request: TemplateResponse(request, template, {"items": Item.objects}))
    route("other", skus)
    response, counted = third()
    assert (response.text, counted) == ("tea", 0) and response["Cache-Status"].endswith("; spared=3; sent=0")
    assert third("/other")[1] == 4


def test_a_limit_never_refuses_the_middleware(route, settings, configure):
    configure(VIEWS={"shop": {"live": True, "rate": "1/minute"}})
    settings.MIDDLEWARE = [f"{__name__}.Querying", *settings.MIDDLEWARE]
    route("shop", skus)
    assert Client().get("/shop", headers=MEMBER).text == "tea"


class Timer:
    def __call__(self, execute, sql, params, many, context):
        try:
            return execute(sql, params, many, context)
        finally:
            self.last = sql.upper()


def reassigns(execute, sql, params, many, context):
    sql += " WHERE sku = 'pot'"
    return execute(sql, params, many, context)


def set_role(context):
    context["cursor"].cursor.execute("SELECT 1")


class Roles:
    def __call__(self, execute, sql, params, many, context):
        self.enter(context)
        return execute(sql, params, many, context)

    def enter(self, context):
        set_role(context)


WRAPPERS = {
    "runs SQL in a helper": (lambda run, *given: set_role(given[3]) or run(*given), False),
    "runs SQL in a method": (Roles(), False),
    "an object": (Timer(), True),
    "a method": (Timer().__call__, True),
    "a partial": (functools.partial(lambda seen, run, *given: seen.append(given) or run(*given), []), True),
    "reassigns": (reassigns, False),
    "builds": (lambda run, sql, *rest: run(f"{sql} WHERE sku = 'pot'", *rest), False),
    "delegates": (lambda run, sql, params, many, context: reassigns(run, sql, params, many, context), False),
    "runs its own": (lambda run, *given: given[3]["cursor"].cursor.execute("SELECT 1") and run(*given), False),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_hit_skips_only_wrappers_that_leave_the_query_alone(route, kind):
    wrapper, only_watches = WRAPPERS[kind]
    route("shop", skus)
    third()
    with connection.execute_wrapper(wrapper):
        assert Client().get("/shop", headers=MEMBER)["Cache-Status"].endswith("sent=0") == only_watches


def test_the_rollback_after_a_test_case_ends_its_queries(route):
    class Case(TestCase):
        def runTest(self):
            Item.objects.update(sku="pot")
            assert third()[0].text == "pot"

    route("shop", skus)
    assert unittest.TestSuite([Case()]).run(unittest.TestResult()).wasSuccessful()
    assert Client().get("/shop", headers=MEMBER).text == "tea"


def test_the_decorator_alone_is_enough(route, settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    route("page", view := cached_view("live")(skus))
    assert third("/page")[1] == 0
    with CaptureQueriesContext(connection) as queries:
        assert view(RequestFactory().get("/page", headers=MEMBER)).text == "tea"
        assert (len(queries), Item.objects.count(), len(queries)) == (0, 1, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda: Item.objects.get_or_create(sku="tea"),
        lambda: Item.objects.filter(sku="none").delete(),
        lambda: Item.objects.update_or_create(sku="tea"),
    ],
)
def test_a_read_in_order_to_write_goes_to_the_database(route, write):
    route("shop", lambda request: HttpResponse(str(write())))
    assert third()[0]["Cache-Status"].endswith("; spared=0; sent=1")


def test_a_request_of_hits_opens_no_connection(route):
    route("shop", skus)
    third()
    connection.close()
    assert (Client().get("/shop", headers=MEMBER).text, connection.connection) == ("tea", None)


def test_an_async_view(route):
    async def view(request):
        return HttpResponse(f"{await Item.objects.acount()} {[item.sku async for item in Item.objects.all()]}")

    async def main():
        responses = [await AsyncClient().get("/shop", headers=MEMBER) for _ in range(2)]
        await Item.objects.aupdate(sku="pot")
        return [*responses, await AsyncClient().get("/shop", headers=MEMBER)]

    route("shop", view)
    seen = [(each.text, each["Cache-Status"].split("; ")[-1]) for each in asyncio.run(main())]
    assert seen == [("1 ['tea']", "sent=2"), ("1 ['tea']", "sent=0"), ("1 ['pot']", "sent=2")]


@pytest.mark.slow
@pytest.mark.parametrize("make_site", ["django"], indirect=True)
def test_explain_and_the_stats_say_how_many_were_spared(route, make_site):
    site = make_site(VIEWS={"shop": "live"})
    route("shop", skus)
    third()
    assert "1 spared, 0 sent" in site.command("explain", "http://testserver/shop")[1]
    assert until(lambda: re.search(r"was spared: [1-9]", site.command("stats")[1]), pause=0.2)


@pytest.mark.slow
def test_the_debug_toolbar_and_sentry_show_what_reached_the_database(server):
    environment = site_environment(server.url, CACHEGUARD={"VIEWS": {"shop": "live"}})
    seen = run_script("import tests.sites.watched", env=environment).stdout.splitlines()
    assert seen == ["sent=2 2 2", "sent=0 0 1"]  # the toolbar wraps the cursor, so it still lists the raw query
