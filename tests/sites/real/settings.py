import os
import tempfile
from collections import defaultdict
from urllib.parse import urlsplit

KIND, CONTENDER, _redis = (os.environ[f"SITE_{name}"] for name in ("KIND", "CONTENDER", "REDIS"))

SECRET_KEY, ALLOWED_HOSTS, SITE_ID = "tests", ["*"], 1
ROOT_URLCONF = f"{__package__}.{KIND}_site"
STATIC_URL, MEDIA_URL, MEDIA_ROOT = "/static/", "/media/", os.environ.get("SITE_MEDIA", tempfile.gettempdir())
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SESSION_ENGINE = "django.contrib.sessions.backends.cache"
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_processors = ["django.template.context_processors.request", "django.contrib.auth.context_processors.auth"]
_processors += ["django.contrib.messages.context_processors.messages"]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _processors},
    }
]

_url = urlsplit(os.environ["SITE_DATABASE"])
_database = {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"}}
if _url.scheme == "postgresql":
    _database = {"ENGINE": "django.db.backends.postgresql", "HOST": _url.hostname, "PORT": _url.port}
DATABASES = {"default": {**_database, "USER": _url.username, "NAME": _url.path[1:], "CONN_MAX_AGE": None}}

if KIND == "oscar":
    from oscar import INSTALLED_APPS
    from oscar.defaults import *  # noqa: F403

    INSTALLED_APPS = [*INSTALLED_APPS, "sorl.thumbnail"]
    MIDDLEWARE += ["oscar.apps.basket.middleware.BasketMiddleware"]
    MIDDLEWARE += ["django.contrib.flatpages.middleware.FlatpageFallbackMiddleware"]
    _processors += ["oscar.apps.search.context_processors.search_form", "oscar.core.context_processors.metadata"]
    _processors += ["oscar.apps.communication.notifications.context_processors.notifications"]
    _processors += ["oscar.apps.checkout.context_processors.checkout"]
    HAYSTACK_CONNECTIONS = {"default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}}
    DATABASES["default"]["ATOMIC_REQUESTS"] = True  # as Oscar's manual advises
    _views, _apps = ["catalogue:*", "offer:*"], ["catalogue", "partner", "offer", "reviews"]
else:
    INSTALLED_APPS = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions", "messages")]
    INSTALLED_APPS += [f"wagtail.{name}" for name in ("admin", "users", "images", "documents", "search")]
    INSTALLED_APPS += ["wagtail", "taggit", "django.contrib.staticfiles", f"{__package__}.blog"]
    WAGTAIL_SITE_NAME, WAGTAILADMIN_BASE_URL, WAGTAIL_FRONTEND_LOGIN_URL = "blog", "http://testserver", "/login/"
    _views, _apps = ["wagtail_serve"], ["wagtailcore", "blog"]

MIGRATION_MODULES = type("NoMigrations", (defaultdict,), {"__contains__": lambda *given: True})(lambda: None)

CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": _redis}}
if CONTENDER == "cacheguard":
    CACHES["default"]["BACKEND"] = "cacheguard_django.GuardedCache"
    INSTALLED_APPS += ["cacheguard_django"]
    MIDDLEWARE += ["cacheguard_django.middleware.CacheGuardMiddleware"]
    CACHEGUARD = {"VIEWS": dict.fromkeys(_views, "live")}
elif CONTENDER == "cachalot":
    INSTALLED_APPS += ["cachalot"]
elif CONTENDER == "cacheops":
    INSTALLED_APPS += ["cacheops"]
    CACHEOPS_REDIS, CACHEOPS = _redis, {f"{app}.*": {"ops": "all", "timeout": 300} for app in _apps}
