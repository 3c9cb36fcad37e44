"""Whatever stands outside the cache gets what the view returned. Each site is compared with itself uncached."""

import dataclasses
import functools
from collections import OrderedDict
from http import HTTPStatus

import flask
import flask_smorest
import marshmallow
import pytest
from django.contrib.auth.decorators import user_passes_test
from django.http import HttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client
from django.views import View
from flask.views import MethodView
from rest_framework.response import Response
from rest_framework.views import APIView

import cacheguard_django
from cacheguard_flask import cached_view
from tests.sites.flask_site import create_app

HIT = "cacheguard; hit"


@dataclasses.dataclass
class User:
    name: str
    password_hash: str


class UserSchema(marshmallow.Schema):
    name = marshmallow.fields.String()


@pytest.fixture
def app(server):
    app = create_app(URL=server.url)
    yield app
    app.extensions["cacheguard"].guard.close()


def three(app, path="/page", **options):
    return [app.test_client().get(path, **options) for _ in range(3)]


@pytest.mark.parametrize("user", [User("ann", "pbkdf2"), {"name": "ann", "password_hash": "pbkdf2"}], ids=str)
def test_a_smorest_schema_is_applied_and_what_it_drops_is_not_stored(app, server, user):
    app.config.update(API_TITLE="shop", API_VERSION="1", OPENAPI_VERSION="3.0.2")
    users = flask_smorest.Blueprint("users", __name__)
    users.route("/function")(users.response(200, UserSchema)(cached_view(60)(lambda: user)))

    @users.route("/method")
    class Method(MethodView):
        @users.response(201, UserSchema)
        @cached_view(60)
        def get(self):
            return user

    @users.route("/absent")
    @users.response(200, UserSchema)
    @cached_view(60)
    def absent():
        flask_smorest.abort(404, message="no such user")

    users.route("/etag", endpoint="etag")(users.etag(cached_view(60)(users.response(200, UserSchema)(lambda: user))))
    flask_smorest.Api(app).register_blueprint(users)
    assert [(r.status_code, r.json) for r in three(app, "/function")] == [(200, {"name": "ann"})] * 3
    assert [(r.status_code, r.json) for r in three(app, "/method")] == [(201, {"name": "ann"})] * 3
    assert [r.json for r in three(app, "/etag")] == [{"name": "ann"}] * 3
    assert [r.json["message"] for r in three(app, "/absent")] == ["no such user"] * 3
    assert "outside the cache" in three(app, "/function")[2].headers["Cache-Status"]
    assert not any(b"pbkdf2" in (value or b"") for value in server.client.mget(server.client.keys()))


def noting(seen, change=lambda result: result):
    def decorate(view):
        @functools.wraps(view)
        def wrapper(*args, **kwargs):
            seen.append(view(*args, **kwargs))
            return change(seen[-1])

        return wrapper

    return decorate


@pytest.mark.parametrize(
    ("result", "is_cached"),
    [
        ("té", True),
        (b"\xff", True),
        ({"b": [1, 1.0, True], "a": None}, True),
        ([1], True),
        (("text", 200, [("X-Own", "1")]), True),
        (({"a": 1}, {"X-Own": "1"}), True),
        (("text", HTTPStatus.OK), False),
        ({"pair": (1, 2)}, False),
        ({1: 2}, False),
        (OrderedDict(b=1, a=2), True),
    ],
    ids=repr,
)
def test_a_flask_decorator_gets_an_equal_result_on_a_miss_and_on_a_hit(app, result, is_cached):
    seen = []
    app.add_url_rule("/page", "page", noting(seen)(cached_view(60)(lambda: result)))
    app.add_url_rule("/bare", "bare", lambda: result)
    responses, bare = three(app), app.test_client().get("/bare")
    assert list(map(repr, seen)) == [repr(result)] * 3
    for name in ("Content-Type", "X-Own"):
        assert {(r.data, r.headers.get(name)) for r in responses} == {(bare.data, bare.headers.get(name))}
    assert (responses[2].headers["Cache-Status"] == HIT) == is_cached


def test_none_and_responses_reach_a_flask_decorator(app):
    seen = []
    app.add_url_rule("/none", "none", noting(seen, lambda _: ("", 204))(cached_view(60)(lambda: None)))
    app.add_url_rule("/page", "page", noting(seen)(cached_view(60)(lambda: (flask.jsonify(a=1), 200))))
    assert [r.status_code for r in three(app, "/none")] == [204] * 3 and seen == [None] * 3
    assert three(app)[2].headers["Cache-Status"] == HIT
    assert [(response.json, status) for response, status in seen[3:]] == [({"a": 1}, 200)] * 3


@pytest.mark.parametrize("extra", [["x"], [{"id": 1}], "", 1.5, {"a": "b\n"}], ids=repr)
def test_a_tuple_that_is_no_response_reaches_an_envelope(app, extra):
    envelope = noting([], lambda pair: flask.jsonify(items=pair[0], extra=pair[1]))
    app.add_url_rule("/page", "page", envelope(cached_view(60)(lambda: ([1], extra))))
    assert [r.json for r in three(app)] == [{"items": [1], "extra": extra}] * 3


def test_data_that_a_decorator_only_serializes_is_cached(app):
    indented = noting([], lambda data: flask.Response(flask.json.dumps(data, indent=4), mimetype="application/json"))
    app.add_url_rule("/page", "page", indented(cached_view(60)(lambda: {"a": 1})))
    assert three(app)[2].headers["Cache-Status"] == HIT


def test_a_view_that_calls_a_cached_one_gets_its_text(app):
    head = cached_view(60)(lambda: "head")
    foot = cached_view(60)(lambda: "foot")
    app.add_url_rule("/page", "page", lambda: f"{head()}|{foot()}")
    assert [r.text for r in three(app)] == ["head|foot"] * 3


def test_304_and_private_go_by_the_final_response(app):
    greet = noting([], lambda text: text + flask.request.headers.get("X-Name", ""))
    app.add_url_rule("/page", "page", greet(cached_view(60, vary=["X-Shop"])(lambda: "hello")))
    app.add_url_rule("/mine", "mine", greet(cached_view("per_user")(lambda: "hello")))
    never = noting([], lambda text: (text, {"Cache-Control": "no-store"}))
    app.add_url_rule("/never", "never", never(cached_view("per_user")(lambda: "hello")))
    etag = three(app)[2].headers["ETag"]
    assert three(app, headers={"If-None-Match": etag})[2].status_code == 304
    changed = three(app, headers={"If-None-Match": etag, "X-Name": " ann"})[2]
    assert (changed.text, changed.headers.get("ETag"), changed.headers["Vary"]) == ("hello ann", None, "X-Shop")
    member = app.test_client()
    member.get("/remember?name=a")
    assert [member.get("/mine").headers["Cache-Control"] for _ in range(2)] == ["private"] * 2
    assert [member.get("/never").headers["Cache-Control"] for _ in range(2)] == ["no-store, private"] * 2


def hide(response):
    if hasattr(response, "data"):
        response.data["secret"] = ""
    else:
        response.context_data["secret"] = ""
    return response


def template_view(*args):
    return TemplateResponse(args[-1], engines["django"].from_string("[{{ secret }}]"), {"secret": "pbkdf2"})


def test_a_django_decorator_can_still_change_an_unrendered_response(configure, route):
    configure()
    cached, hiding = cacheguard_django.cached_view(60), noting([], hide)
    rest = {"authentication_classes": [], "get": lambda self, request: Response({"secret": "pbkdf2"})}
    views = {
        "function": hiding(cached(template_view)),
        "without-wraps": lambda request: hide(cached(template_view)(request)),
        "as-view": hiding(cached(type("Page", (View,), {"get": template_view}).as_view())),
        "handler": type("Page", (View,), {"get": hiding(cached(template_view))}).as_view(),
        "rest": hiding(cached(type("Api", (APIView,), rest).as_view())),
        "rest-inside": cached(hiding(type("Api", (APIView,), rest).as_view())),
        "rest-handler": type("Api", (APIView,), {**rest, "get": hiding(cached(rest["get"]))}).as_view(),
    }
    for name, view in views.items():
        route(name, view)
        responses = [Client().get(f"/{name}") for _ in range(2)]
        assert [(r.status_code, b"pbkdf2" in r.content) for r in responses] == [(200, False)] * 2, name
    route("checked", user_passes_test(lambda user: True)(cached(template_view)))
    assert [Client().get("/checked")["Cache-Status"] for _ in range(2)][1] == HIT


def test_a_django_route_that_chooses_between_cached_views(configure, route):
    configure()

    def make(text):
        return cacheguard_django.cached_view(60)(lambda request: HttpResponse(text))

    views = {name: make(name) for name in "ab"}
    route("page", lambda request: views[request.headers["X-Variant"]](request))
    assert [Client().get("/page", headers={"X-Variant": name}).content for name in "abab"] == [b"a", b"b"] * 2
