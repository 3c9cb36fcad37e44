"""A request's class, or that of Flask's `g`, declares an attribute that a hook then sets for some visitors."""

import functools
import weakref

import flask
import pytest
import werkzeug.utils
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils.functional import cached_property

import cacheguard_django
import cacheguard_flask

elsewhere = weakref.WeakKeyDictionary()
DECLARATIONS = {
    "a default": lambda: {"tenant": None},
    "a slot": lambda: {"__slots__": ("tenant",)},
    "a method": lambda: {"tenant": lambda self: None},
    "functools.cached_property": lambda: {"tenant": functools.cached_property(lambda self: None)},
    "Django's cached_property": lambda: {"tenant": cached_property(lambda self: None)},
    "werkzeug's cached_property": lambda: {"tenant": werkzeug.utils.cached_property(lambda self: None, "tenant")},
    "a property over a default": lambda: {
        "_tenant": None,
        "tenant": property(lambda self: self._tenant, lambda self, value: setattr(self, "_tenant", value)),
    },
    "a read-only property": lambda: {
        "tenant": type("Own", (property,), {"__set__": lambda _, self, value: vars(self).update(t=value)})(
            lambda self: self.__dict__.get("t")
        )
    },
    "a property over a table": lambda: {"tenant": property(elsewhere.get, elsewhere.__setitem__)},
}


def tenant_of(holder):
    tenant = getattr(holder, "tenant", None)
    return str(tenant() if callable(tenant) else tenant)


@pytest.fixture(params=["django request", "flask request", "flask g"])
def site_for(request, configure):
    def django_site(members):
        configure()
        kind = type("Request", (WSGIRequest,), members)
        view = cacheguard_django.cached_view(lambda request: HttpResponse(tenant_of(request)))

        def get(tenant):
            made = kind(RequestFactory().get("/").environ)
            if tenant:
                made.tenant = tenant
            response = view(made)
            return response.content.decode(), response["Cache-Status"]

        return get

    def flask_site(members):
        app, holder = flask.Flask("site"), flask.g if request.param == "flask g" else flask.request
        cacheguard_flask.CacheGuard(app)
        if holder is flask.g:
            app.app_ctx_globals_class = type("Globals", (app.app_ctx_globals_class,), members)
        else:
            app.request_class = type("Request", (flask.Request,), members)

        @app.before_request
        def set_tenant():
            if tenant := flask.request.headers["X-Tenant"]:
                object.__setattr__(holder._get_current_object(), "tenant", tenant)

        app.add_url_rule("/", "page", cacheguard_flask.cached_view(lambda: tenant_of(holder)))

        def get(tenant):
            response = app.test_client().get("/", headers={"X-Tenant": tenant})
            return response.text, response.headers["Cache-Status"]

        return get

    return django_site if request.param == "django request" else flask_site


@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("tenants", [("a", "b", ""), ("", "a", "b")])
def test_each_tenant_gets_their_own_page_and_it_is_cached(site_for, declaration, tenants):
    get = site_for(DECLARATIONS[declaration]())
    assert [get(tenant)[0] for tenant in tenants] == [tenant or "None" for tenant in tenants]
    assert [get(tenant) for tenant in tenants] == [(tenant or "None", "cacheguard; hit") for tenant in tenants]


def test_a_default_that_was_patched_onto_the_frameworks_own_class(site_for, monkeypatch):
    for kind in (WSGIRequest, flask.Request, flask.Flask.app_ctx_globals_class):
        monkeypatch.setattr(kind, "tenant", None, raising=False)
    get = site_for({})
    assert [get(tenant)[0] for tenant in ("a", "b", "", "a")] == ["a", "b", "None", "a"]
