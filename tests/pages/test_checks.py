"""Checks and limits run on every request, and API frameworks answer as they would. With the real packages."""

import asyncio
import contextlib
import contextvars
import functools
import itertools

import flask
import flask_jwt_extended as jwt
import flask_limiter
import flask_restx
import flask_smorest
import marshmallow
import pytest
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import AsyncClient, Client
from django.urls import path
from django.utils.decorators import decorator_from_middleware, method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django_ratelimit.core import is_ratelimited
from django_ratelimit.decorators import ratelimit
from flask.views import MethodView
from ninja import NinjaAPI
from ninja.decorators import decorate_view
from ninja.errors import HttpError
from ninja.security import APIKeyHeader, HttpBearer
from ninja.throttling import AnonRateThrottle
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework_simplejwt.authentication import JWTAuthentication, JWTStatelessUserAuthentication
from rest_framework_simplejwt.tokens import AccessToken

import cacheguard_django
import cacheguard_flask
from cacheguard import Unavailable
from tests.sites import django_urls
from tests.sites.flask_site import create_app

pytestmark = pytest.mark.slow
HIT = "cacheguard; hit"
numbers = itertools.count()


def outcomes(get, times=4):
    responses = [get() for _ in range(times)]
    return [response.status_code for response in responses], responses[2].headers.get("Cache-Status")


def page(*args):
    return TemplateResponse(args[-1], engines["django"].from_string("page"))


def three_times():
    """A check that reads nothing of the request."""
    left = [3]

    def allows():
        left[0] -= 1
        return left[0] >= 0

    return allows


def checking(allows, refusal):
    def decorate(view):
        @functools.wraps(view)
        def wrapper(*args, **kwargs):
            return view(*args, **kwargs) if allows() else refusal()

        return wrapper

    return decorate


def django_limits():
    limit, allows = ratelimit(key="ip", rate="3/1000d", group="g"), three_times()
    check = checking(allows, lambda: HttpResponse(status=403))

    class Mixin(View):
        get = page

        def dispatch(self, request):
            if not allows():
                return HttpResponse(status=403)
            return super().dispatch(request)

    class Middleware(MiddlewareMixin):
        def process_request(self, request):
            return None if allows() else HttpResponse(status=403)

    def must_allow():
        if not allows():
            raise PermissionDenied
        return "client"

    def setup(self, request):
        View.setup(self, request), must_allow()

    def with_a_result(view):
        @functools.wraps(view)
        def wrapper(request):
            client = must_allow()
            (response := view(request))["X-Client"] = client
            return response

        return wrapper

    def on(name):
        return method_decorator(limit, name)(type("Page", (View,), {"get": page})).as_view()

    return {
        "ratelimit": limit(page),
        "around a class": limit(type("Page", (View,), {"get": page}).as_view()),
        "on dispatch": on("dispatch"),
        "on get": on("get"),
        "on an API view": method_decorator(limit, "get")(type("Api", (APIView,), {"get": page})).as_view(),
        "own": check(page),
        "own dispatch": Mixin.as_view(),
        "without wraps": (lambda view: lambda r: view(r) if allows() else HttpResponse(status=403))(
            lambda request: page(request)
        ),
        "in setup": type("Page", (View,), {"get": page, "setup": setup}).as_view(),
        "with a result": with_a_result(lambda request: HttpResponse()),
        "from middleware": decorator_from_middleware(Middleware)(lambda request: HttpResponse()),
    }


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize("kind", django_limits())
def test_a_django_limit_counts_hits_too(configure, route, kind, decorated):
    configure(VIEWS={"named": 60})
    view = django_limits()[kind]
    route("page", *((cacheguard_django.cached_view(view),) if decorated else (view, "named")))
    assert outcomes(lambda: Client().get("/page")) == ([200, 200, 200, 403], HIT)


def test_a_limit_that_the_cache_cannot_get_beneath_keeps_the_page_out(configure, route):
    class Limited:
        def __init__(self, view):
            self.allows = three_times()
            functools.update_wrapper(self, view)

        def __call__(self, request):
            return self.__wrapped__(request) if self.allows() else HttpResponse(status=403)

    @contextlib.contextmanager
    def counted(allows):
        assert allows()
        yield

    def in_its_body(request):
        return HttpResponse(
            status=403 if is_ratelimited(request, "g", key="ip", rate="3/1000d", increment=True) else 200
        )

    configure(VIEWS={"named*": 60})
    for number, view in enumerate([Limited(page), in_its_body, counted(three_times())(page)]):
        route(str(number), view, f"named{number}")
        statuses, _ = outcomes(lambda number=number: Client(raise_request_exception=False).get(f"/{number}"))
        assert statuses == [200, 200, 200, 500 if number == 2 else 403]


def test_a_decorator_that_makes_the_response_stays_inside(configure, route):
    def as_text(view):
        @functools.wraps(view)
        def wrapper(request):
            return HttpResponse(str(view(request)))

        return wrapper

    configure(VIEWS={"named": 60})
    route("page", as_text(lambda request: object), "named")
    assert outcomes(lambda: Client().get("/page")) == ([200] * 4, HIT)


@pytest.fixture
def ninja(configure, route):
    configure(VIEWS={"*:named": {"scope": "public"}, "*:mine": "per_user"})
    api = NinjaAPI(urls_namespace=f"api{next(numbers)}")

    def serve():
        django_urls.urlpatterns.append(path("", api.urls))
        route("unused", page)

    return api, serve


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("decorated", [False, True])
def test_ninja_keys_and_throttles(ninja, decorated, is_async):
    (api, serve), keys = ninja, {"a", "b"}

    class Key(APIKeyHeader):
        param_name = "X-Key"

        def authenticate(self, request, key):
            return key in keys and key

    class Bearer(HttpBearer):
        authenticate = Key.authenticate

    def add(route, name, **options):
        async def later(request):
            return {"for": name == "mine" and request.auth}

        view = later if is_async else lambda request: {"for": name == "mine" and request.auth}
        if decorated:
            view = decorate_view(cacheguard_django.cached_view(scope="user" if name == "mine" else "public"))(view)
        api.get(route, url_name=route if decorated else name, **options)(view)

    def get(route, **headers):
        return (
            asyncio.run(AsyncClient().get(route, headers=headers)) if is_async else Client().get(route, headers=headers)
        )

    add("/key", "named", auth=Key()), add("/mine", "mine", auth=Bearer())
    add("/limited", "named", throttle=AnonRateThrottle("3/d"))
    serve()
    assert [get("/key", x_key=key)["Cache-Status"] for key in "ab"][1] == HIT
    mine = [get("/mine", authorization=f"Bearer {key}") for key in "aba"]
    assert [each.json()["for"] for each in mine] == list("aba") and mine[2]["Cache-Status"] == HIT
    keys.remove("a")
    assert [get("/key", x_key="a").status_code, get("/mine", authorization="Bearer a").status_code] == [401, 401]
    assert outcomes(lambda: get("/limited")) == ([200, 200, 200, 429], HIT)


def refused(*args):
    raise Unavailable("no", retry_after=7)


@pytest.mark.parametrize("debug", [False, True])
def test_ninja_keeps_its_errors_and_answers_refusals(ninja, settings, debug):
    (api, serve), settings.DEBUG = ninja, debug

    def absent(request):
        raise HttpError(404, "no such tea")

    api.get("/absent", url_name="named")(absent), api.get("/refused", url_name="r")(lambda request: refused())
    api.get("/rated/{pk}")(decorate_view(cacheguard_django.cached_view(rate="1/minute"))(lambda request, pk: pk))
    serve()
    assert [Client().get("/absent").json() for _ in range(2)] == [{"detail": "no such tea"}] * 2
    Client().get("/rated/1")
    for response in (Client().get("/refused"), Client().get("/rated/2")):
        assert (response.status_code, response.json()) == (503, {"detail": "Temporarily unavailable."})
        assert int(response["Retry-After"]) > 1


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("check", [JWTAuthentication, JWTStatelessUserAuthentication])
def test_rest_framework_tokens_get_hits(configure, route, check):
    class Api(APIView):
        authentication_classes = [check]

        def get(self, request):
            return Response(str(request.user.id) if "who" in request.query_params else "all")

    def get(route, user):
        response = Client().get(route, headers={"Authorization": f"Bearer {tokens[user]}"})
        return response.json(), response["Cache-Status"] == HIT

    configure(VIEWS={"public": {"scope": "public"}, "mine": "per_user", "rated": {"rate": "1/minute"}})
    for name in ("public", "mine", "rated"):
        route(name, Api.as_view())
    a, b = User.objects.create(username="a", pk=1), User.objects.create(username="b", pk=2)
    tokens = {user: AccessToken.for_user(user) for user in (a, b)}
    assert [get("/public", user) for user in (a, b)] == [("all", False), ("all", True)]
    assert [get("/public?who", user) for user in (a, b, a)] == [("1", False), ("2", False), ("1", False)]
    assert [get("/mine?who", user) for user in (a, b, a)] == [("1", False), ("2", False), ("1", True)]
    assert Client().get("/public", headers={"Authorization": "Bearer forged"}).status_code == 401
    response = [Client().get(route) for route in ("/rated", "/rated?who")][1]
    assert (response.status_code, response.json()) == (503, {"detail": "Temporarily unavailable."})


@pytest.fixture
def app(server):
    views = {
        "named*": 60,
        "*.named*": 60,
        "public": {"scope": "public"},
        "mine": "per_user",
        "rated": {"rate": "1/minute"},
    }
    app = create_app(URL=server.url, VIEWS=views)
    app.config.update(API_TITLE="shop", API_VERSION="1", OPENAPI_VERSION="3.0.2", JWT_SECRET_KEY="k" * 40)
    yield app
    app.extensions["cacheguard"].guard.close()


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize("kind", ["function", "decorators", "method", "restx", "own", "own dispatch"])
def test_a_flask_limit_counts_hits_too(app, kind, decorated):
    limiter = flask_limiter.Limiter(lambda: "all", app=app, storage_uri="memory://")
    limit, check = limiter.limit("3/day"), checking(three_times(), lambda: ("", 429))
    base = flask_restx.Resource if kind == "restx" else MethodView

    def get(self=None):
        return "page"

    members = {
        "decorators": lambda: {"decorators": [limit]},
        "method": lambda: {"get": limit(get)},
        "restx": lambda: {"method_decorators": [check]},
        "own dispatch": lambda: {"dispatch_request": check(MethodView.dispatch_request)},
    }
    if kind in members:
        view = type("Page", (base,), {"get": get, **members[kind]()}).as_view("page")
    else:
        view = (limit if kind == "function" else check)(get)
    app.add_url_rule("/page", *(("page", cacheguard_flask.cached_view(view)) if decorated else ("named", view)))
    assert outcomes(lambda: app.test_client().get("/page")) == ([200, 200, 200, 429], HIT)


def test_flask_tokens_get_hits(app):
    revoked = set()
    jwt.JWTManager(app).token_in_blocklist_loader(lambda header, claims: claims["sub"] in revoked)
    view = jwt.jwt_required()(lambda: {"for": "who" in flask.request.args and jwt.get_jwt_identity()})
    for name in ("public", "mine"):
        app.add_url_rule(f"/{name}", name, view)
    with app.app_context():
        tokens = {name: {"Authorization": f"Bearer {jwt.create_access_token(name)}"} for name in "ab"}

    def get(route, name):
        response = app.test_client().get(route, headers=tokens[name])
        return response.json.get("for", 401), response.headers.get("Cache-Status") == HIT

    assert [get("/public", name) for name in "ab"] == [(False, False), (False, True)]
    assert [get("/public?who", name) for name in "aba"] == [("a", False), ("b", False), ("a", False)]
    assert [get("/mine?who", name) for name in "aba"] == [("a", False), ("b", False), ("a", True)]
    revoked.add("a")
    assert [get("/public", "a"), get("/mine?who", "a")] == [(401, False)] * 2


def test_a_tenant_that_a_hook_takes_from_a_token(app):
    tenant = contextvars.ContextVar("tenant")

    @app.before_request
    def choose():
        jwt.verify_jwt_in_request()
        tenant.set(jwt.get_jwt()["sub"])

    jwt.JWTManager(app)
    app.add_url_rule("/public", "public", lambda: tenant.get())
    with app.app_context():
        tokens = [{"Authorization": f"Bearer {jwt.create_access_token(name)}"} for name in "ab"]
    assert [app.test_client().get("/public", headers=headers).text for headers in tokens] == ["a", "b"]


def same_as_uncached(app, route, **headers):
    def seen(route):
        response = app.test_client().get(route, headers=headers)
        return response.status_code, response.data, response.content_type, response.headers.get("Cache-Status")

    bare, cached = seen(f"/bare{route}"), [seen(f"/named{route}") for _ in range(3)]
    assert {each[:3] for each in cached} == {bare[:3]}
    return cached[2][3]


@pytest.mark.parametrize("etag_outside", [False, True])
def test_smorest_keeps_its_errors_and_etags(app, etag_outside):
    blueprint, schema = (
        flask_smorest.Blueprint("api", __name__),
        marshmallow.Schema.from_dict({"a": marshmallow.fields.Int()}),
    )

    def get(pk):
        return (
            refused() if pk == 3 else flask_smorest.abort(404, message="no such tea") if pk == 2 else {"a": 1, "b": 2}
        )

    for name in ("bare", "named"):
        view = blueprint.response(200, schema)(get)
        view = cacheguard_flask.cached_view(view) if etag_outside and name == "named" else view
        blueprint.route(f"/{name}/<int:pk>", endpoint=name)(blueprint.etag(view))
    flask_smorest.Api(app).register_blueprint(blueprint)
    assert same_as_uncached(app, "/1") == HIT or etag_outside
    etag = app.test_client().get("/bare/1").headers["ETag"]
    assert app.test_client().get("/named/1").headers["ETag"] == etag
    assert app.test_client().get("/named/1", headers={"If-None-Match": etag}).status_code == 304
    same_as_uncached(app, "/2"), same_as_uncached(app, "/3")
    response = app.test_client().get("/named/3")
    assert (response.status_code, response.json["code"], response.headers["Retry-After"]) == (503, 503, "7")


@pytest.mark.parametrize("decorated", [False, True])
def test_restx_keeps_its_errors_and_formats(app, decorated):
    app.config["RESTX_ERROR_404_HELP"], api = False, flask_restx.Api(app)
    api.representation("text/csv")(lambda data, code, headers: flask.make_response(f"csv {data}", code, headers or {}))

    def get(self, pk):
        return refused() if pk == 3 else api.abort(404, "no such tea", kind="tea") if pk == 2 else {"a": 1}

    for name in ("bare", "named", "rated"):
        handler = cacheguard_flask.cached_view(get) if decorated and name == "named" else get
        api.add_resource(type(name, (flask_restx.Resource,), {"get": handler}), f"/{name}/<int:pk>", endpoint=name)
    assert same_as_uncached(app, "/1") == HIT
    for route, accept in itertools.product(["/1", "/2", "/3"], ["text/csv", "application/json"]):
        same_as_uncached(app, route, Accept=accept)
    app.test_client().get("/rated/1")
    for response in map(app.test_client().get, ("/bare/3", "/rated/4")):
        assert (response.status_code, response.json) == (503, {"message": "Temporarily unavailable."})
        assert int(response.headers["Retry-After"]) > 1
