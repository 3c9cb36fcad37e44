"""A small site behind `in_front`, for each framework and gateway, with hooks of the test's own."""

import asyncio
import gzip
import sys
import uuid

import flask
import flask_compress
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from werkzeug.test import Client

from cacheguard_django import in_front
from cacheguard_flask import CacheGuard

from . import drivers
from .drivers import DjangoReq, FlaskReq

IN_FRONT = 'hit; detail="in front"'
USUAL = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]


def as_wsgi(application):
    def call(environ, start_response):
        async def receive():
            return requests.pop() if requests else await asyncio.Event().wait()

        async def send(message):
            sent.append(message)

        requests, sent = [{"type": "http.request"}], []
        headers = [(name[5:].replace("_", "-").lower(), text) for name, text in environ.items() if name[:5] == "HTTP_"]
        scope = {
            "type": "http", "method": environ["REQUEST_METHOD"], "scheme": environ["wsgi.url_scheme"],
            "path": environ["PATH_INFO"], "query_string": environ["QUERY_STRING"].encode(),
            "headers": [(name.encode(), text.encode("latin-1")) for name, text in headers],
            "client": (environ["REMOTE_ADDR"], 1), "server": ("localhost", 80),
        }  # fmt: skip
        asyncio.run(application(scope, receive, send))
        start_response(f"{sent[0]['status']} -", [(name.decode(), text.decode()) for name, text in sent[0]["headers"]])
        return [message.get("body", b"") for message in sent[1:]]

    return call


class Fronted:
    """A test's hook takes a `Req` and the response. It returns None, or text with which to answer 503."""

    def get(self, path="/page", headers=None, address="127.0.0.1", application=None, **options):
        client = Client(application or self.application(), use_cookies=False)
        with client.open(path, headers=headers, environ_base={"REMOTE_ADDR": address}, **options) as response:
            body = gzip.decompress(response.data) if response.content_encoding == "gzip" else response.data
        return drivers.Seen(response.status_code, body.decode(), response.headers, response.headers.get("Set-Cookie"))

    def reaches_the_front(self, path="/page", **options):
        return any(self.get(path, **options).cache == IN_FRONT for _ in range(50))


class DjangoFronted(Fronted, drivers.DjangoSite):
    def __init__(self, configure, settings, is_asgi, **config):
        super().__init__(configure, **config)
        self._settings, self._is_asgi, self._application = settings, is_asgi, None
        settings.MIDDLEWARE = [*USUAL, "cacheguard_django.middleware.CacheGuardMiddleware"]

    def application(self):
        if not self._application:
            self.bare = get_asgi_application() if self._is_asgi else get_wsgi_application()
            self._application, self.bare = (
                as_wsgi(each) if self._is_asgi else each for each in (in_front(self.bare), self.bare)
            )
        return self._application

    def hook(self, hook):
        def middleware(get_response):
            def call(request):
                response = get_response(request)
                text = hook(DjangoReq(request, {}), response)
                return HttpResponse(text, status=503) if text else response

            return call

        self.add_middleware(middleware)

    def add_middleware(self, middleware):
        setattr(sys.modules[__name__], name := f"middleware_{uuid.uuid4().hex}", middleware)
        self._settings.MIDDLEWARE = [f"{__name__}.{name}", *self._settings.MIDDLEWARE]


class FlaskFronted(Fronted, drivers.FlaskSite):
    def __init__(self, location, kind=flask.Flask, **config):
        self.app = app = kind("site")
        app.config.update(SECRET_KEY="tests", CACHEGUARD_URL=location, CACHEGUARD_IN_FRONT="true")
        app.config.update({f"CACHEGUARD_{name}": value for name, value in config.items()})
        self.bare = app.wsgi_app
        CacheGuard(app), flask_compress.Compress(app)
        app.add_url_rule("/sign-in", "sign-in", lambda: flask.session.update(user_id=flask.request.args["name"]) or "")
        self.guard = app.extensions["cacheguard"].guard

    def application(self):
        return self.app

    def hook(self, hook):
        @self.app.after_request
        def after(response):
            text = hook(FlaskReq({}), response)
            return flask.Response(text, 503) if text else response
