"""One face for both frameworks, so that a table of cases runs against each.

A test's view takes a `Req` and returns text, a `Reply`, or one of the framework's own responses.
"""

import contextlib
import io
from typing import NamedTuple

import django.http
import django.test
import flask
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.management import call_command
from django.middleware.csrf import CsrfViewMiddleware, get_token
from django.template import engines
from flask_wtf.csrf import generate_csrf, validate_csrf
from jinja2 import DictLoader
from wtforms import ValidationError

import cacheguard_django
import cacheguard_flask

from . import django_urls, flask_site


class Reply(NamedTuple):
    body: str = "page"
    status: int = 200
    headers: tuple = ()


class Seen(NamedTuple):
    status: int
    body: str
    headers: object
    cookies: str

    @property
    def cache(self):
        return self.headers.get("Cache-Status", "").removeprefix("cacheguard; ")


class DjangoReq:
    def __init__(self, request, arguments):
        self.request, self.arguments, self.holder = request, arguments, request

    parameters = property(lambda self: self.request.GET)
    whole_session = property(lambda self: self.request.session)
    url = property(lambda self: self.request.get_full_path())

    def session(self):
        return self.request.session.get("name")

    def write_session(self):
        self.request.session["seen"] = True

    def cookie(self, name):
        return self.request.COOKIES.get(name)

    def address(self):
        return self.request.META["REMOTE_ADDR"]

    def accepts_html(self):
        return self.request.accepts("text/html")

    def tenant(self):
        return getattr(self.request, "tenant", None)

    def opaque(self):
        return bool(self.request.opaque)

    def query(self):
        return self.request.GET.urlencode()

    def csrf(self):
        return get_token(self.request)

    def accepts_token(self, token):
        request = django.test.RequestFactory().post("/", {"csrfmiddlewaretoken": token})
        request.COOKIES = self.request.COOKIES
        return CsrfViewMiddleware(print).process_view(request, print, (), {}) is None

    def render(self, text, **context):
        loads = "" if text.startswith("{% extends") else "{% load cacheguard cache %}"
        return engines["django"].from_string(loads + text).render(context, self.request)

    def respond(self, text, status=200, headers=None):
        return django.http.HttpResponse(text, status=status, headers=headers)

    def add_message(self):
        messages.info(self.request, "added")

    def base_template(self):
        text = "{% if request.session.name %}{{ request.session.name }}"
        text += "{% elif not user.is_authenticated %}Log in{% endif %}"
        text += "{% if messages %}{% for message in messages %} {{ message }}{% endfor %}{% endif %}"
        return engines["django"].from_string(text).render(request=self.request)

    def stream(self):
        return django.http.StreamingHttpResponse(iter([b"a", b"b"]))

    def file(self):
        return django.http.FileResponse(io.BytesIO(b"ab"))

    def with_cookie(self):
        response = django.http.HttpResponse("page")
        response.set_cookie("a", "b")
        return response

    def abort(self, status):
        raise django.http.Http404("no such thing") if status == 404 else PermissionDenied()


class FlaskReq:
    def __init__(self, arguments):
        self.request, self.arguments, self.holder = flask.request, arguments, flask.g

    parameters = property(lambda self: self.request.args)
    whole_session = property(lambda self: flask.session)
    url = property(lambda self: self.request.url)

    def session(self):
        return flask.session.get("name")

    def write_session(self):
        flask.session["seen"] = True

    def cookie(self, name):
        return self.request.cookies.get(name)

    def address(self):
        return self.request.remote_addr

    def accepts_html(self):
        return self.request.accept_mimetypes.accept_html or not self.request.accept_mimetypes

    def tenant(self):
        return flask.g.get("tenant")

    def opaque(self):
        return bool(flask.g.opaque)

    def query(self):
        return "&".join(f"{name}={value}" for name, value in self.request.args.items(multi=True))

    def csrf(self):
        return generate_csrf()

    def accepts_token(self, token):
        try:
            return validate_csrf(token) is None
        except ValidationError:
            return False

    def render(self, text, **context):
        return flask.render_template_string(text, **context)

    def respond(self, text, status=200, headers=None):
        return flask.make_response(text, status, headers)

    def add_message(self):
        flask.flash("added")

    def base_template(self):
        text = "{{ session.name or 'Log in' }}{% for message in get_flashed_messages() %} {{ message }}{% endfor %}"
        return flask.render_template_string(text)

    def stream(self):
        return flask.Response(iter([b"a", b"b"]))

    def file(self):
        return flask.send_file(io.BytesIO(b"ab"), "text/plain")

    def with_cookie(self):
        response = flask.make_response("page")
        response.set_cookie("a", "b")
        return response

    def abort(self, status):
        flask.abort(status, "no such thing")


class Site:
    renders = 0

    def get(self, path="/page", **options):
        """As a new guest."""
        return self.visitor()(path, **options)

    def guest(self, name):
        """One with a session."""
        visitor = self.visitor()
        visitor(f"/remember?name={name}")
        return visitor

    def member(self, name):
        visitor = self.guest(name)
        visitor(f"/sign-in?name={name}")
        return visitor

    def page(self, view, *policy, path="page", cached=True, **fields):
        """Add a view, whose name is its path up to the first slash."""
        decorate = self.cached_view(*policy, **fields) if cached else lambda view: view

        def counted(request):
            self.renders += 1
            return view(request)

        self.route(path, path.partition("/")[0], counted, decorate)


class DjangoSite(Site):
    cached_view = staticmethod(cacheguard_django.cached_view)
    cached = staticmethod(cacheguard_django.cached)
    host = "testserver"
    context = contextlib.nullcontext
    request = staticmethod(lambda request: DjangoReq(request, {}))

    def __init__(self, configure, **config):
        self.cache = configure(**config)
        self.guard, self.templates = self.cache.guard, django_urls.templates

    def before(self, hook):
        django_urls.hooks.append(lambda request: hook(DjangoReq(request, {})))

    def route(self, path, name, view, decorate):
        def django_view(request, **arguments):
            reply = view(DjangoReq(request, arguments))
            if isinstance(reply, str):
                return django.http.HttpResponse(reply)
            if not isinstance(reply, Reply):
                return reply
            response = django.http.HttpResponse(reply.body, status=reply.status)
            for header, value in reply.headers:
                response[header] = f"{response[header]}, {value}" if header in response else value
            return response

        django_urls.route(path, decorate(django_view), name)

    def visitor(self):
        client = django.test.Client(raise_request_exception=False)

        def get(path="/page", headers=None, cookies=None, method="GET", address="127.0.0.1", secure=False):
            client.cookies.load(cookies or {})
            response = client.generic(method, path, headers=headers, REMOTE_ADDR=address, secure=secure)
            return Seen(response.status_code, response.getvalue().decode(), response.headers, str(response.cookies))

        return get

    def command(self, *arguments):
        out, status = io.StringIO(), 0
        try:
            call_command("cacheguard", *map(str, arguments), stdout=out)
        except SystemExit as exit:
            status = exit.code
        return status, out.getvalue()


class FlaskSite(Site):
    cached_view = staticmethod(cacheguard_flask.cached_view)
    cached = staticmethod(cacheguard_flask.cached)
    cache = flask_site.cache
    host = "localhost"
    request = staticmethod(lambda: FlaskReq({}))

    def __init__(self, location, **config):
        self.app = flask_site.create_app(URL=location, **config)
        self.guard, self.context = self.app.extensions["cacheguard"].guard, self.app.app_context
        self.app.jinja_loader = DictLoader(templates := {})
        self.templates = templates

    def before(self, hook):
        self.app.before_request(lambda: hook(FlaskReq({})) and None)

    def route(self, path, name, view, decorate):
        def flask_view(**arguments):
            reply = view(FlaskReq(arguments))
            if isinstance(reply, Reply):
                return reply.body, reply.status, list(reply.headers)
            return reply

        self.app.add_url_rule(f"/{path}", name, decorate(flask_view), methods=["GET", "POST"])

    def visitor(self):
        client = self.app.test_client()

        def get(path="/page", headers=None, cookies=None, method="GET", address="127.0.0.1", secure=False):
            for name, value in (cookies or {}).items():
                client.set_cookie(name, value)
            base = f"{'https' if secure else 'http'}://{(headers or {}).get('Host', 'localhost')}"
            response = client.open(path, base, method=method, headers=headers, environ_base={"REMOTE_ADDR": address})
            return Seen(
                response.status_code, response.text, response.headers, str(response.headers.getlist("Set-Cookie"))
            )

        return get

    def command(self, *arguments):
        with self.app.app_context():
            result = self.app.test_cli_runner().invoke(
                args=["cacheguard", *map(str, arguments)], catch_exceptions=False
            )
        return result.exit_code, result.output
