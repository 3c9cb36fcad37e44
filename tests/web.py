"""The test sites under real web servers."""

import http.client
import json
import os
import sys

from .servers import ROOT, Process, free_port

APPS = {"django": "django.core.wsgi:get_wsgi_application()", "flask": "tests.sites.flask_site:create_app()"}


def site_environment(redis_url, **settings):
    given = {f"SITE_{name}": value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "DJANGO_SETTINGS_MODULE": "tests.sites.django_settings",
        "SITE_REDIS": redis_url,
        **given,
    }


class WebServer(Process):
    def __init__(self, framework, kind, redis_url, workers=4, **settings):
        port = free_port()
        if kind == "uvicorn":
            command = [
                "uvicorn",
                "--factory",
                "django.core.asgi:get_asgi_application",
                "--port",
                port,
                "--workers",
                workers,
            ]
        else:
            # No worker takes more than 60 requests, so a crowd of 200 spreads over all four.
            model = ["-k", "gevent"] if kind == "gevent" else ["--threads", 60, "--preload"]
            model += ["--worker-connections", 60, "--no-control-socket"]
            command = ["gunicorn", APPS[framework], "-b", f"127.0.0.1:{port}", "-w", workers, *model]
        super().__init__([sys.executable, "-m", *command], port, site_environment(redis_url, **settings))
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET", path, headers={"Host": "shop.test", **headers})
        return connection

    @staticmethod
    def receive(connection):
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def crowd(self, paths):
        """Open all connections first, so that one quick worker cannot answer them all."""
        connections = [http.client.HTTPConnection("127.0.0.1", self.port, timeout=60) for _ in paths]
        for connection in connections:
            connection.connect()
        for connection, path in zip(connections, paths, strict=True):
            connection.request("GET", path, headers={"Host": "shop.test"})
        return [self.receive(connection) for connection in connections]

    def get(self, path, **headers):
        return self.receive(self.send(path, **headers))
