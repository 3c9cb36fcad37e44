"""The example shops and the demo, run as their users run them: in processes of their own, over HTTP."""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.servers import ROOT, Process, Redis, free_port, listening, program, until

EXAMPLES = ROOT / "example_projects"


class Answer(NamedTuple):
    status: int
    url: str
    text: str
    cache: str

    @property
    def hit(self):
        return "; hit" in self.cache


class Browser:
    def __init__(self, url):
        self._url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)

    def get(self, path, form=None):
        try:
            response = self._opener.open(self._url + path, form and urllib.parse.urlencode(form).encode(), 30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            cache = response.headers.get("Cache-Status", "")
            return Answer(response.status, response.url.removeprefix(self._url), response.read().decode(), cache)

    def submit(self, page, action=None, **fields):
        name, token = re.search(r'name="(csrf\w+)" value="([^"]+)"', self.get(page).text).groups()
        return self.get(action or page, {name: token, **fields})


class Shop(contextlib.ExitStack):
    """Set up by the commands in the examples' README, and served by two workers."""

    def open(self, directory):
        port, self.password, self.database = free_port(), secrets.token_urlsafe(), directory / "shop.sqlite3"
        self.url, self.home = f"http://127.0.0.1:{port}", EXAMPLES / self.name
        self.env = {
            **{name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"},
            "SHOP_REDIS_URL": self.enter_context(Redis()).url,
            "SHOP_DATABASE": str(self.database),
            "SHOP_URL": self.url,
            "SHOP_SECRET_KEY": secrets.token_urlsafe(40),
            "SHOP_PASSWORD": self.password,
            "DJANGO_SUPERUSER_PASSWORD": self.password,
        }
        for command in self.set_up:
            self.manage(*command.split())
        server = [sys.executable, "-m", "gunicorn", "--no-control-socket", "--preload", "--workers=2", "--threads=4"]
        self.enter_context(
            Process([*server, f"--bind=127.0.0.1:{port}", "--chdir", self.home, self.app], port, self.env)
        )
        return self

    def python(self, *arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.home, env=self.env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def manage(self, *arguments):
        return self.python(*self.manager, *arguments)

    def get(self, path):
        return Browser(self.url).get(path)

    def staff(self):
        browser = Browser(self.url)
        assert "Log out" in browser.submit("/login/", username="admin", password=self.password).text
        return browser

    def sql(self, statement):
        """A change that the cache does not hear of."""
        with contextlib.closing(sqlite3.connect(self.database)) as db, db:
            return db.execute(statement.format(table=self.table)).lastrowid


class DjangoShop(Shop):
    name, app, manager, table = "django_shop", "config.wsgi", ["manage.py"], "shop_product"
    set_up = ["migrate", "seed", "createsuperuser --no-input --username=admin --email="]
    dashboard = "/admin/cacheguard_django/dashboard/"

    def save(self, pk, **fields):
        self.staff().submit(f"/admin/shop/product/{f'{pk}/change' if pk else 'add'}/", **fields)


class FlaskShop(Shop):
    name, app, manager, table = "flask_shop", "shop:create_app()", ["-m", "flask", "--app", "shop"], "product"
    set_up = ["seed"]
    dashboard = "/cacheguard/"

    def save(self, pk, **fields):
        self.staff().submit("/", f"/products/{pk}/" if pk else "/products/", **fields)


@pytest.fixture(scope="module")
def django_shop(tmp_path_factory):
    with DjangoShop() as shop:
        yield shop.open(tmp_path_factory.mktemp("django_shop"))


@pytest.fixture(scope="module")
def flask_shop(tmp_path_factory):
    with FlaskShop() as shop:
        yield shop.open(tmp_path_factory.mktemp("flask_shop"))


@pytest.fixture(params=["django_shop", "flask_shop"])
def shop(request):
    return request.getfixturevalue(request.param)


def test_the_warm_up_fills_the_pages_that_visitors_get(shop):
    shop.manage("cacheguard", "purge", "/")
    report = shop.manage("cacheguard", "warm")
    assert sum(map(int, re.findall(r"(\d+) (?:loaded|fresh)", report))) == 21, report
    home = shop.get("/")
    links = re.findall(r'href="(/products/\d+/)"', home.text)
    assert home.hit and len(links) == 20
    assert all(shop.get(link).hit for link in links)


def test_a_page_with_a_login_link_and_messages_is_cached_for_guests(shop):
    first = shop.get("/products/1/")
    assert "Log in" in first.text and not first.hit
    shop.sql("UPDATE {table} SET name = 'Unannounced' WHERE id = 1")
    for _ in range(5):
        again = shop.get("/products/1/")
        assert again.hit and again.text == first.text


def test_staff_pages_and_messages_reach_only_their_visitor(shop):
    shop.get("/")
    staff = shop.staff()
    own = staff.get("/products/2/")
    assert "Log out" in own.text and not own.hit
    assert "Log out" not in shop.get("/products/2/").text
    assert "You are logged out." in staff.submit("/", "/logout/").text
    for later in (shop.get("/"), staff.get("/")):
        assert later.hit and "logged out" not in later.text


def test_an_edit_drops_only_the_pages_that_show_the_product(shop):
    for path in ("/", "/products/500/", "/products/3/"):
        shop.get(path)
    shop.save(500, name="Samovar", price=99)
    until(lambda: "Samovar" in shop.get("/products/500/").text and "Samovar" in shop.get("/").text)
    assert shop.get("/products/3/").hit


def test_a_new_product_is_found_though_it_was_missing_before(shop):
    pk = int(re.search(r"/products/(\d+)/", shop.staff().get("/").text)[1]) + 1
    assert shop.get(f"/products/{pk}/").status == 404
    shop.save(None, name="Kettle", price=25)
    until(lambda: "Kettle" in shop.get(f"/products/{pk}/").text and "Kettle" in shop.get("/").text)


def test_a_row_from_another_program_is_found(shop):
    pk = shop.sql("INSERT INTO {table} (name, price) VALUES ('Strainer', 3)")
    until(lambda: "Strainer" in shop.get(f"/products/{pk}/").text)


def test_the_filter_answers_for_products_that_do_not_exist(shop):
    assert {shop.get(f"/products/{pk}/").status for pk in (0, 10**30, *range(10**6, 10**6 + 100))} == {404}

    def denied():
        return sum(
            each["counts"]["denied"] for each in json.loads(shop.manage("cacheguard", "stats", "--json"))["sources"]
        )

    until(denied)


def test_the_dashboard_is_for_staff(shop):
    guest = Browser(shop.url)
    guest.submit("/login/", username="admin", password="wrong")
    refused = guest.get(shop.dashboard)
    assert "/login/" in refused.url and "Hit rate" not in refused.text
    shown = shop.staff().get(shop.dashboard)
    assert "Hit rate" in shown.text and "products" in shown.text


def test_flask_edits_need_a_login_and_a_csrf_token(flask_shop):
    guest = Browser(flask_shop.url)
    assert guest.submit("/login/", "/products/4/", name="Defaced", price=1).url == "/login/"
    assert flask_shop.staff().get("/products/4/", {"csrf_token": "", "name": "Defaced", "price": 1}).status == 403
    assert "Teapot 4" in flask_shop.staff().get("/products/4/").text


def test_django_checks_pass_and_the_migration_is_current(django_shop):
    django_shop.manage("check", "--fail-level=WARNING")
    django_shop.manage("makemigrations", "--check", "--dry-run")


class Figures(NamedTuple):
    queries_without: int
    queries_with: int
    errors_without: int
    errors_with: int
    p99_without: int
    p99_with: int


class Demo:
    """scripts/demo, on a PATH that holds only the given programs."""

    def __init__(self, directory, programs, options):
        # An environment that counts as installed, and leads to the one that runs the tests.
        self.scratch, self._log, tools = directory / "scratch", directory / "output", directory / "bin"
        self.scratch.mkdir()
        tools.mkdir()
        shutil.copy(ROOT / "pyproject.toml", directory / "installed-demo")
        for name, arguments in (("python", ""), ("pip", "-m pip")):
            (tools / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            (tools / name).chmod(0o755)
        for name in ("bash", "cmp", "dirname", *programs):
            (tools / name).symlink_to(program(name))
        env = {**os.environ, "PATH": str(tools), "VENV": str(directory), "PYTHON": sys.executable}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [ROOT / "scripts/demo", *options], env=env | {"TMPDIR": str(self.scratch)}, stdout=log, stderr=log
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        until(lambda: text in self.output or self.process.poll() is not None, 120, 0.05)
        assert text in self.output

    def figures(self):
        rows = re.findall(r"^(\w[\w ]*?)((?: +\d+){6})$", self.output, re.MULTILINE)
        return {name: Figures(*map(int, numbers.split())) for name, numbers in rows}

    def servers(self):
        """The processes that work in the demo's directory. Without /proc, none are seen."""
        found = []
        for link in Path("/proc").glob("[0-9]*/cwd"):
            with contextlib.suppress(OSError):
                if link.readlink().is_relative_to(self.scratch):
                    found.append(int(link.parent.name))
        return found

    def ends_cleanly(self, status):
        assert self.process.wait(120) == status and "Traceback" not in self.output, self.output
        until(lambda: not self.servers())
        assert not list(self.scratch.iterdir())


@pytest.fixture
def demo(tmp_path):
    started = []

    def start(*options, programs=()):
        started.append(Demo(tmp_path, programs, options))
        return started[-1]

    yield start
    for each in started:
        each.process.terminate()
        each.process.wait(30)


def assert_protected(figures):
    """Only counts are judged, and loosely where a busy machine could shift them."""
    assert all(row.errors_without == row.errors_with == 0 and row.p99_with > 0 for row in figures.values())
    assert figures["Penetration"].queries_without == 300
    assert figures["Penetration"].queries_with < 150
    assert figures["Breakdown"].queries_with == 1 < figures["Breakdown"].queries_without
    assert figures["Mass expiry"].queries_without > 0 and figures["Mass expiry"].queries_with > 0


def test_the_demo_on_redis_and_the_shop_that_it_leaves_running(demo):
    run = demo("--keep", programs=["redis-server"])
    run.wait_for("Ctrl-C stops the shop")
    figures = run.figures()
    assert list(figures) == ["Penetration", "Breakdown", "Mass expiry", "Redis down"]
    assert_protected(figures)
    assert figures["Redis down"].queries_without == 300
    assert figures["Redis down"].queries_with < 150
    assert "django-redis" in run.output and "Simulated: each query takes" in run.output

    url, port, path = re.search(r"Dashboard: (http://127.0.0.1:(\d+))(\S+)", run.output).groups()
    user, password = re.search(r"Log in as (\S+) with the password (\S+)", run.output).groups()
    browser = Browser(url)
    assert "Hit rate" in browser.submit(browser.get(path).url, username=user, password=password).text
    run.process.send_signal(signal.SIGINT)
    run.ends_cleanly(130)
    until(lambda: not listening(int(port)))


def test_the_demo_without_redis_says_so(demo):
    run = demo()
    run.ends_cleanly(0)
    assert list(run.figures()) == ["Penetration", "Breakdown", "Mass expiry"]
    assert_protected(run.figures())
    assert "embedded store" in run.output and "Redis goes down is left out" in run.output


def test_ctrl_c_in_a_scene_leaves_nothing_behind(demo):
    run = demo(programs=["redis-server"])
    run.wait_for("database queries")
    assert run.servers() or not Path("/proc").exists()
    run.process.send_signal(signal.SIGINT)
    run.ends_cleanly(130)
