import contextlib
import gc
import uuid

import pytest

from cacheguard import Guard, testing

from .servers import Postgres, Redis


@pytest.fixture(scope="session")
def _shared_server():
    with Redis() as server:
        yield server


@pytest.fixture
def server(_shared_server):
    """An empty Redis. A test that harms its server starts one of its own."""
    _shared_server.client.flushall()
    return _shared_server


@pytest.fixture
def make_guard():
    made = []

    def make(url=None, **options):
        made.append(Guard(url, **options))
        return made[-1]

    yield make
    for guard in made:
        testing.settle(guard)
        guard.close()


@pytest.fixture(params=["embedded", "redis"])
def url(request):
    return request.getfixturevalue("server").url if request.param == "redis" else None


@pytest.fixture
def guard(url, make_guard):
    return make_guard(url)


@pytest.fixture
def configure(settings, server):
    """Points Django's default cache at the server. Keywords in upper case go to CACHEGUARD."""
    from django.core.cache import caches

    def configure(location=server.url, params=None, **config):
        settings.CACHES = {
            "default": {"BACKEND": "cacheguard_django.GuardedCache", "LOCATION": location, **(params or {})}
        }
        settings.CACHEGUARD = config
        return caches["default"]

    return configure


@pytest.fixture
def route():
    from .sites import django_urls

    yield django_urls.route
    django_urls.reset_routes()


@pytest.fixture(params=["django", "flask"])
def make_site(request, configure, server, route):
    from .sites.drivers import DjangoSite, FlaskSite

    made = []

    def make(location=server.url, **config):
        is_django = request.param == "django"
        made.append(DjangoSite(configure, location=location, **config) if is_django else FlaskSite(location, **config))
        return made[-1]

    yield make
    for site in made:
        site.guard.parts.functions.warmable.clear()
        site.guard.close()


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def vendor(request):
    return request.param


@pytest.fixture
def new_database(request, vendor, tmp_path):
    """Gives the URL of an empty one."""
    if vendor == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path / uuid.uuid4().hex}"


@pytest.fixture(params=["django", "sqlalchemy"])
def orm(request):
    return request.param


@pytest.fixture
def make_shop(orm, new_database, server, django_db_blocker):
    from .sites.shops import open_shop

    with django_db_blocker.unblock(), contextlib.ExitStack() as stack:

        def make(location=server.url, **options):
            shop = stack.enter_context(open_shop(orm, new_database(), location, **options))
            shop.fill()
            return shop

        yield make


@pytest.fixture
def shop(make_shop):
    return make_shop()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "slow":
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that has been imported
