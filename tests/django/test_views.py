"""Kinds of view and of check that only Django has."""

import asyncio
import logging
import re
import threading
import unittest.mock

import django
import jinja2
import pytest
import rest_framework.response
from asgiref.sync import sync_to_async
from django import shortcuts
from django.contrib.auth.decorators import login_required, permission_required, user_passes_test
from django.contrib.auth.mixins import UserPassesTestMixin
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.http import HttpResponse, JsonResponse
from django.middleware.csrf import get_token, rotate_token
from django.template import engines
from django.template.loader import render_to_string
from django.template.response import TemplateResponse
from django.test import AsyncClient, Client, RequestFactory
from django.utils import timezone, translation
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject
from django.utils.module_loading import import_string
from django.views import View
from django.views.decorators.cache import cache_page
from django.views.decorators.clickjacking import xframe_options_exempt
from django.views.decorators.csrf import csrf_protect, ensure_csrf_cookie
from rest_framework import authentication, exceptions, permissions, viewsets
from rest_framework.decorators import api_view
from rest_framework.renderers import TemplateHTMLRenderer
from rest_framework.response import Response
from rest_framework.views import APIView

from cacheguard_django import cached_view
from tests.sites import django_urls

pytestmark = pytest.mark.django_db(transaction=True)
STORED, HIT = "cacheguard; fwd=uri-miss; stored", "cacheguard; hit"


@pytest.fixture(autouse=True)
def cache(configure):
    return configure(VIEWS={"named*": 60, "per-user*": "per_user"})


def status(client=None, path="/page", **options):
    return (client or Client()).get(path, **options).get("Cache-Status")


def member(name, client_class=Client):
    client = client_class()
    client.force_login(User.objects.get_or_create(username=name)[0])
    return client


def template(request, text):
    return TemplateResponse(request, engines["django"].from_string(text))


def view_kinds():
    class Plain(View):
        def get(self, request):
            return template(request, "page")

    class Async(View):
        async def get(self, request):
            return template(request, "page")

    class OnMethod(View):
        @cached_view(60)
        def get(self, request):
            return HttpResponse("page")

    class Rest(APIView):
        def get(self, request):
            return Response("page")

    class RestOnMethod(APIView):
        @method_decorator(cached_view(60))
        def get(self, request):
            return Response("page")

    class Things(viewsets.ViewSet):
        def list(self, request):
            return Response("page")

    async def function(request):
        return HttpResponse("page")

    bare = {
        "class": Plain.as_view(),
        "async class": Async.as_view(),
        "async function": function,
        "rest class": Rest.as_view(),
        "rest function": api_view()(lambda request: Response("page")),
        "rest viewset": Things.as_view({"get": "list"}),
    }
    return {
        **{f"{name}, decorated": ("page", cached_view(view)) for name, view in bare.items()},
        **{f"{name}, in VIEWS": ("named", view) for name, view in bare.items()},
        "decorated class": ("page", cached_view(type("Decorated", (Plain,), {})).as_view()),
        "dispatch": ("named", method_decorator(cached_view(5), "dispatch")(type("Wrapped", (Plain,), {})).as_view()),
        "rest dispatch": ("page", method_decorator(cached_view(5), "dispatch")(type("Wrapped", (Rest,), {})).as_view()),
        "method": ("page", OnMethod.as_view()),
        "rest method": ("page", RestOnMethod.as_view()),
        "inside api_view": ("page", api_view()(cached_view(lambda request: Response("page")))),
    }


@pytest.mark.slow
@pytest.mark.parametrize("asgi", [False, True], ids=["wsgi", "asgi"])
@pytest.mark.parametrize("kind", view_kinds())
def test_every_kind_of_view_is_cached(route, kind, asgi):
    name, view = view_kinds()[kind]
    route("page", view, name)
    responses = [asyncio.run(AsyncClient().get("/page")) if asgi else Client().get("/page") for _ in range(3)]
    assert [response["Cache-Status"] for response in responses] == [STORED, HIT, HIT]
    assert (
        len({(r.content, r["Content-Type"], r.get("Vary")) for r in responses}) == 1 and b"page" in responses[0].content
    )


def test_languages_and_time_zones_have_entries_of_their_own(route):
    route(
        "page",
        cached_view(
            lambda request: HttpResponse(f"{translation.get_language()} {timezone.get_current_timezone_name()}")
        ),
    )
    headers = [{}, {"Accept-Language": "de"}, {"X-Zone": "Asia/Tokyo"}] * 2
    assert [Client().get("/page", headers=each).content for each in headers] == [
        b"en UTC",
        b"de UTC",
        b"en Asia/Tokyo",
    ] * 2


@pytest.mark.parametrize("text", ["{{ user }}", "{{ request.session.session_key }}", "{{ perms.a }}"])
def test_a_public_page_that_reads_the_visitor_is_not_stored(route, text):
    loads_the_user_first = user_passes_test(lambda user: user.pk)
    route("page", loads_the_user_first(cached_view(scope="public")(lambda request: template(request, text))))
    route("other", cached_view(scope="public")(lambda request: template(request, "{% if messages %}{% endif %}")))
    assert 'detail="reads the' in status(member("a"))
    assert [status(member("a"), "/other"), status(member("b"), "/other")] == [STORED, HIT]


@pytest.mark.parametrize("decorator", [csrf_protect, ensure_csrf_cookie])
def test_a_decorator_inside_the_cache_that_sets_the_csrf_cookie(route, decorator):
    text = "{% csrf_token %}" if decorator is csrf_protect else "page"
    route("page", cached_view(decorator(lambda request: template(request, text))))
    responses = [Client().get("/page", headers={"Cookie": f"other={n}"}) for n in range(3)]
    assert [response["Cache-Status"] for response in responses] == [STORED, HIT, HIT]
    assert len({response.cookies["csrftoken"].value for response in responses}) == 3
    assert all("Cookie" in response["Vary"] for response in responses)


def test_a_view_that_rotates_the_csrf_secret_or_prints_it(route):
    route("page", cached_view(lambda request: HttpResponse(rotate_token(request) or get_token(request))))
    route("secret", cached_view(lambda request: HttpResponse(get_token(request) + request.META["CSRF_COOKIE"])))
    for client in (Client(), Client()):
        assert client.get("/secret").content.decode().endswith(old := client.cookies["csrftoken"].value)
        assert "stored=?0" in status(client) and client.cookies["csrftoken"].value != old


@pytest.mark.skipif(django.VERSION < (6, 0), reason="Django has CSP nonces from 6.0")
def test_djangos_csp_nonce_counts_only_if_it_is_used(route, settings):
    settings.MIDDLEWARE = ["django.middleware.csp.ContentSecurityPolicyMiddleware", *settings.MIDDLEWARE]
    engine = settings.TEMPLATES[0]
    settings.TEMPLATES = [{**engine, "OPTIONS": {"context_processors": ["django.template.context_processors.csp"]}}]
    route("page", cached_view(lambda request: template(request, "{{ csp_nonce }}")))
    route("other", cached_view(lambda request: template(request, "none")))
    settings.SECURE_CSP = {"script-src": [import_string("django.utils.csp.CSP").NONCE]}
    responses = [Client().get("/page") for _ in range(3)]
    assert [r["Content-Security-Policy"] for r in responses] == [f"script-src 'nonce-{r.text}'" for r in responses]
    assert responses[2]["Cache-Status"] == HIT and len({r.text for r in responses}) == 3
    assert [Client().get("/other").get("Content-Security-Policy", "") for _ in range(2)] == ["", ""]


def test_a_user_whom_middleware_authenticated_without_a_session_gets_no_shared_page(route):
    def by_header(view):
        def authenticate(request):
            if "X-User" in request.headers:
                request.user = User.objects.get_or_create(username=request.headers["X-User"])[0]
            return view(request)

        return authenticate

    route("page", by_header(cached_view(lambda request: HttpResponse(request.user.username))))
    assert [Client().get("/page", headers=h).content for h in ({}, {"X-User": "a"}, {})] == [b"", b"a", b""]


@pytest.mark.parametrize("asgi", [False, True], ids=["wsgi", "asgi"])
def test_each_user_has_one_entry(route, settings, asgi):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.db"

    async def view(request):
        return HttpResponse((await request.auser()).username)

    route("page", cached_view("per_user")(view))
    clients = [member(name, AsyncClient if asgi else Client) for name in "aab"]
    responses = [asyncio.run(client.get("/page")) if asgi else client.get("/page") for client in clients]
    assert [(r.content, r["Cache-Status"]) for r in responses] == [(b"a", STORED), (b"a", HIT), (b"b", STORED)]


@pytest.mark.parametrize(
    "check", ["permission_required", "user_passes_test", "mixin", "in the view", "rest", "own decorator"]
)
def test_a_cached_page_never_gets_a_user_past_a_check(route, check):
    def allowed(user):
        return user.is_authenticated and user.user_permissions.exists()

    def secret(request):
        return HttpResponse("secret")

    class Guarded(UserPassesTestMixin, View):
        def test_func(self):
            return allowed(self.request.user)

        def get(self, request):
            return secret(request)

    class Allowed(permissions.BasePermission):
        def has_permission(self, request, view):
            return allowed(request.user)

    class Rest(APIView):
        permission_classes = [Allowed]

        def get(self, request):
            return Response("secret")

    def own(request):
        return secret(request) if allowed(request.user) else HttpResponse(status=403)

    own.__wrapped__ = secret
    views = {
        "permission_required": login_required(permission_required("auth.view_user")(secret)),
        "user_passes_test": user_passes_test(allowed)(secret),
        "mixin": Guarded.as_view(),
        "in the view": lambda request: (
            secret(request) if request.user.has_perm("auth.view_user") else HttpResponse(status=403)
        ),
        "rest": Rest.as_view(),
        "own decorator": own,
    }
    route("page", views[check], "per-user")
    client = member("a")
    user = User.objects.get()
    user.user_permissions.add(Permission.objects.get(codename="view_user"))
    assert b"secret" in client.get("/page").content
    assert status(client) == HIT or (check == "own decorator" and "decorator inside" in status(client))
    assert b"secret" not in Client().get("/page").content + member("b").get("/page").content
    user.user_permissions.clear()
    assert b"secret" not in client.get("/page").content


def test_login_required_middleware_runs_before_a_public_page(route, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE[:-1],
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        settings.MIDDLEWARE[-1],
    ]
    settings.CACHEGUARD = {"VIEWS": {"page": {"scope": "public"}}}
    route("page", lambda request: HttpResponse("members only"))
    assert [status(member("a")), status(member("b")), Client().get("/page").status_code] == [STORED, HIT, 302]


def test_rest_framework_keys_formats_and_not_found(route):
    class ByKey(authentication.BaseAuthentication):
        def authenticate(self, request):
            key = request.headers.get("X-Key")
            return key and (None, key)

    calls = []

    class Rest(APIView):
        authentication_classes = [ByKey]

        def get(self, request):
            calls.append(1)
            if "gone" in request.query_params:
                raise exceptions.NotFound("it is gone")
            return Response({"key": request.auth})

    route("page", Rest.as_view(), "named")
    assert [Client().get("/page", headers=h).json()["key"] for h in ({}, {"X-Key": "a"}, {})] == [None, "a", None]
    assert b"\n" in Client().get("/page", headers={"Accept": "application/json; indent=2"}).content
    calls.clear()
    assert [Client().get("/page?gone").json() for _ in range(2)] == [{"detail": "it is gone"}] * 2 and len(calls) == 1


class Meddling(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.context_data = {"name": request.headers.get("X-Name")}
        return response

    def process_exception(self, request, error):
        return HttpResponse("handled")


def test_other_middleware_still_changes_templates_and_handles_errors(route, settings):
    settings.MIDDLEWARE = [f"{__name__}.Meddling", *settings.MIDDLEWARE]
    route("page", lambda request: template(request, "{{ name }}"), "named")
    route("fails", lambda request: 1 / 0, "named2")
    assert [Client().get("/page", headers={"X-Name": name}).content for name in "ab"] == [b"a", b"b"]
    assert Client().get("/fails").content == b"handled"


def test_arguments_that_an_outer_decorator_injects_are_part_of_the_key():
    view = cached_view(lambda request, tenant: HttpResponse(tenant))
    assert [view(RequestFactory().get("/"), tenant).content for tenant in "aba"] == [b"a", b"b", b"a"]


def test_what_dispatch_or_a_hook_hands_to_the_handler_is_part_of_the_key(route, settings):
    @method_decorator(cached_view(60), name="get")
    class Prices(View):
        tenant = None

        def dispatch(self, request):
            self.tenant = request.headers["X-Name"]
            return super().dispatch(request)

        def get(self, request):
            return HttpResponse(self.tenant)

    settings.MIDDLEWARE = [f"{__name__}.Injecting", *settings.MIDDLEWARE]
    route("page", Prices.as_view(tenant="nobody"))
    route("injected", cached_view(lambda request, name: HttpResponse(name)))
    for path in ("/page", "/injected"):
        responses = [Client().get(path, headers={"X-Name": name}) for name in "aba"]
        assert [response.content for response in responses] == [b"a", b"b", b"a"] and responses[2][
            "Cache-Status"
        ] == HIT


class Injecting(MiddlewareMixin):
    def process_view(self, request, view, args, kwargs):
        if request.path == "/injected":
            kwargs["name"] = request.headers["X-Name"]


def test_views_in_settings_keep_what_a_decorator_on_the_handler_declares(route):
    class Tuned(View):
        @cached_view(vary=["X-Name"])
        def get(self, request):
            return HttpResponse()

    route("page", Tuned.as_view(), "named")
    route("rest", api_view()(cached_view(vary=["X-Name"])(lambda request: Response())), "named2")
    for path in ("/page", "/rest"):
        assert [status(path=path, headers={"X-Name": name}) for name in "aba"] == [STORED, STORED, HIT]


def test_two_sessions_with_equal_contents_do_not_share_a_page_that_reads_the_session(route, settings):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.db"
    route("page", lambda request: HttpResponse(request.session.session_key), "per-user")
    for client in (Client(), Client()):
        client.get("/remember?name=same")
        assert client.get("/page").content.decode() == client.cookies["sessionid"].value


def test_checks_that_cannot_be_run_from_outside_keep_a_users_page_out(route):
    class Owner(permissions.BasePermission):
        def has_object_permission(self, request, view, thing):
            return True

    class Detail(APIView):
        permission_classes = [Owner]

        def get(self, request, pk):
            return Response()

    route("thing/<int:pk>", Detail.as_view(), "per-user2")
    assert "object permissions" in status(member("a"), "/thing/1")


def test_a_subclass_can_edit_what_a_cached_handler_returns(route):
    class Base(APIView):
        @cached_view
        def get(self, request):
            return Response({"a": 1})

    class Extended(Base):
        def get(self, request):
            response = super().get(request)
            response.data["b"] = 2
            return response

    route("page", Extended.as_view())
    assert [Client().get("/page").json() for _ in range(2)] == [{"a": 1, "b": 2}] * 2


def test_a_hit_keeps_what_decorators_tell_middleware_and_cookies_are_a_real_dict(route, settings):
    settings.MIDDLEWARE = ["django.middleware.clickjacking.XFrameOptionsMiddleware", *settings.MIDDLEWARE]
    route("page", cached_view(xframe_options_exempt(lambda request: JsonResponse(request.COOKIES))))
    responses = [Client().get("/page", headers={"Cookie": cookie}) for cookie in ("", "a=1", "a=1")]
    assert [response.json() for response in responses] == [{}, {"a": "1"}, {"a": "1"}]
    assert responses[2]["Cache-Status"] == HIT and "X-Frame-Options" not in responses[2]


@pytest.mark.parametrize("name", ["page", "named"])
def test_with_atomic_requests_a_hit_needs_no_database(route, monkeypatch, django_assert_num_queries, name):
    def view(request):
        return HttpResponse(str(connection.in_atomic_block))

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    route("page", cached_view(view) if name == "page" else view, name)
    assert Client().get("/page").content == Client().post("/page").content == b"True"
    with django_assert_num_queries(0):
        assert status() == HIT


def test_a_dispatch_of_the_sites_own_can_still_change_the_context(route):
    class Greeting(View):
        def dispatch(self, request):
            response = super().dispatch(request)
            response.context_data = {"name": "set late"}
            return response

        def get(self, request):
            return template(request, "{{ name }}")

    route("page", Greeting.as_view(), "per-user")
    assert [Client().get("/page").content for _ in range(2)] == [b"set late"] * 2


class Counting(MiddlewareMixin):
    calls = []

    def process_template_response(self, request, response):
        self.calls.append(response.is_rendered)
        return response


@pytest.mark.parametrize("asgi", [False, True], ids=["wsgi", "asgi"])
@pytest.mark.parametrize("kind", ["class, in VIEWS", "async class, decorated", "rest class, in VIEWS"])
def test_a_template_hook_runs_once_before_the_render_and_the_page_is_stored(route, settings, kind, asgi):
    settings.MIDDLEWARE, Counting.calls[:] = [f"{__name__}.Counting", *settings.MIDDLEWARE], []
    name, view = view_kinds()[kind]
    route("page", view, name)
    responses = [asyncio.run(AsyncClient().get("/page")) if asgi else Client().get("/page") for _ in range(2)]
    assert [response["Cache-Status"] for response in responses] == [STORED, HIT] and Counting.calls == [False]


@pytest.mark.parametrize("is_async", [False, True])
def test_under_asgi_sessions_and_blocks_may_query(route, settings, is_async):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.db"
    django_urls.templates["account.html"] = "{{ user.username }} "

    def view(request):
        return template(request, "{% load cacheguard %}{{ request.session.a }}{% uncached 'account.html' %}")

    async def later(request):
        return view(request)

    route("page", cached_view(scope="public")(later if is_async else view))
    responses = [asyncio.run(member(name, AsyncClient).get("/page")) for name in "ab"]
    assert [(r.content, r["Cache-Status"]) for r in responses] == [(b"a ", STORED), (b"b ", HIT)]


@pytest.mark.parametrize("makes", ["a response", "a text"])
def test_an_async_view_that_renders_its_blocks_in_a_thread(route, makes):
    django_urls.templates.update({"page": "{% load cacheguard %}{% uncached 'name' %}", "name": "{{ user.username }}"})

    async def searched(request):
        text = await sync_to_async(render_to_string)("page", request=request)
        return text, 403 if re.search("b", text) else 200

    async def view(request):
        if makes == "a response":
            return await sync_to_async(shortcuts.render)(request, "page")
        text, status = await searched(request)
        return HttpResponse(text, status=status)

    route("page", cached_view(scope="public")(view))
    second = [asyncio.run(member(name, AsyncClient).get("/page")) for name in "ab"][1]
    expected = (200, True) if makes == "a response" else (403, False)
    assert (second.status_code, second["Cache-Status"] == HIT) == expected and second.content == b"b"


def test_under_rest_framework_a_block_gets_djangos_request(route):
    django_urls.templates["page"] = "{% load cacheguard %}{% uncached 'b' %}"
    django_urls.templates["b"] = "{{ request.GET.q }}{{ request.query_params.q }}"

    class Html(APIView):
        renderer_classes = [TemplateHTMLRenderer]

        def get(self, request):
            return rest_framework.response.Response({}, template_name="page")

    route("page", cached_view(Html.as_view())), route("bare", Html.as_view())
    responses = [Client().get(f"{path}?q=1") for path in ("/page", "/page", "/bare")]
    assert [r.content for r in responses] == [b"1"] * 3 and responses[1]["Cache-Status"] == HIT


def test_a_user_whom_middleware_keeps_in_a_thread_local_is_seen_there(route):
    kept = []
    django_urls.hooks.append(lambda request: kept.append(request.user))
    route("page", cached_view(scope="public")(lambda request: HttpResponse(kept[-1].username)))
    assert [member(name).get("/page").content for name in "ab"] == [b"a", b"b"]


def test_a_page_that_read_a_guests_session_ends_with_its_rows(route):
    route("page", cached_view(lambda request: HttpResponse(User.objects.get(username=request.session["name"]).email)))
    User.objects.create(username="basket", email="old")
    (client := Client()).get("/remember?name=basket")
    assert [status(client), status(client)] == [STORED, HIT]
    User.objects.update(email="new")
    assert client.get("/page").content == b"new"


def test_a_view_that_leaves_another_language_active(route):
    route("page", cached_view(lambda request: translation.activate("de") or HttpResponse()))
    assert [Client().get("/page")["Content-Language"] for _ in range(2)] == ["de"] * 2


@pytest.mark.parametrize("around", ["language", "cache_page"])
def test_a_block_that_a_hit_could_not_render_the_same(route, settings, around):
    settings.CACHES = {**settings.CACHES, "other": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    django_urls.templates["day.html"] = "{% load i18n %}{% translate 'Monday' %}"
    text = "{% uncached 'day.html' %}"
    text = f"{{% language 'de' %}}{text}{{% endlanguage %}}" if around == "language" else text

    def view(request):
        return template(request, "{% load i18n cacheguard %}" + text).render()

    route("page", cached_view(view if around == "language" else cache_page(60, cache="other")(view)))
    assert {Client().get("/page").content for _ in range(3)} == {b"Montag" if around == "language" else b"Monday"}


def test_a_block_in_djangos_jinja_backend(route, settings):
    loader = jinja2.DictLoader({"page": "{% uncached 'name' mark='<' %}", "name": "{{ mark }}{{ request.user }}"})
    options = {"loader": loader, "extensions": ["cacheguard_django.jinja.UncachedTag"]}
    settings.TEMPLATES = [{"BACKEND": "django.template.backends.jinja2.Jinja2", "OPTIONS": options}]
    route("page", cached_view(scope="public")(lambda request: TemplateResponse(request, "page")))
    responses = [member(name).get("/page") for name in "ab"]
    assert [(r.content, r["Cache-Status"]) for r in responses] == [(b"&lt;a", STORED), (b"&lt;b", HIT)]


def test_rows_that_a_lazy_attribute_has_loaded_are_part_of_it(route):
    def hook(request):
        def load():
            user = User.objects.get(username=request.GET["name"])
            len(user.__dict__.setdefault("_lines", user.groups.all()))
            return user

        request.basket = SimpleLazyObject(load)

    django_urls.hooks.append(hook)
    route("page", cached_view("live")(lambda request: HttpResponse(len(request.basket._lines))))
    users = [User.objects.create(username=name) for name in "ab"]
    assert [status(path=f"/page?name={name}")[:15] for name in "abb"] == [STORED[:15], STORED[:15], HIT]
    users[1].groups.create(name="tea")
    assert Client().get("/page?name=b").content == b"1"


local = threading.local()


class Tenants(MiddlewareMixin):
    def process_request(self, request):
        local.value = request.user.username


class Scopes:
    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        with unittest.mock.patch.object(local, "value", request.user.username, create=True):
            return self.get_response(request)


class Flags(MiddlewareMixin):
    def process_request(self, request):
        local.value = request.user.is_authenticated
        logging.getLogger(__name__).info("%s", request.user.username)


@pytest.mark.parametrize(
    ("hook", "texts", "hits"),
    [("Tenants", ["a", "b", ""], 0), ("Scopes", ["a", "b", ""], 0), ("Flags", [True, True, False], 1)],
)
def test_what_middleware_works_out_from_the_user_keeps_public_pages_apart(route, settings, hook, texts, hits):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE[:-1], f"{__name__}.{hook}", settings.MIDDLEWARE[-1]]
    route("page", cached_view(scope="public")(lambda request: JsonResponse(local.value, safe=False)))
    responses = [client.get("/page") for client in (member("a"), member("b"), Client())]
    assert [r.json() for r in responses] == texts and [r["Cache-Status"] for r in responses].count(HIT) == hits


def test_middleware_that_reads_the_asgi_scope(route):
    django_urls.hooks.append(lambda request: kept.append(dict(request.scope["headers"])[b"shop"]))
    route("page", cached_view(lambda request: HttpResponse(kept[-1])))
    kept = []
    responses = [asyncio.run(AsyncClient().get("/page", headers={"Shop": shop})) for shop in "aba"]
    assert [r.content for r in responses] == [b"a", b"b", b"a"] and responses[2]["Cache-Status"] == HIT


def remembering(get_response):
    def middleware(request):
        request.currency = request.COOKIES.get("currency")
        response = get_response(request)
        response.set_cookie("currency", request.currency)
        return response

    return middleware


def test_an_attribute_that_middleware_sets_and_reads_again_after_the_view(route, settings):
    settings.MIDDLEWARE = [f"{__name__}.remembering", *settings.MIDDLEWARE]
    route("page", cached_view(lambda request: setattr(request, "currency", "CHF") or HttpResponse()))
    assert [Client().get("/page").cookies["currency"].value for _ in range(2)] == ["CHF"] * 2
