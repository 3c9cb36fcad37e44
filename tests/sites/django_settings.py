import json
import os
import tempfile

SECRET_KEY = "tests" * 8
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.sites.django_urls"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
STATIC_URL = "/static/"
LOGIN_URL = "/login"
LANGUAGES = [("en", "English"), ("de", "German")]
LANGUAGE_CODE = "en"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SESSION_ENGINE = os.environ.get("SITE_SESSIONS", "django.contrib.sessions.backends.signed_cookies")
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "rest_framework",
    "cacheguard_django",
    "tests.sites",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "tests.sites.django_urls.site_middleware",
    "cacheguard_django.middleware.CacheGuardMiddleware",
]
_processors = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
_loaders = ["tests.sites.django_urls.Loader", "django.template.loaders.app_directories.Loader"]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "OPTIONS": {"context_processors": _processors, "loaders": _loaders},
    }
]
DATABASES = {
    alias: {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SITE_DATABASE", ":memory:"),
        "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"},
        # A file, so that threads have connections and transactions of their own.
        "TEST": {"NAME": f"{tempfile.gettempdir()}/cacheguard-{alias}-{os.getpid()}.sqlite3"},
    }
    for alias in ("default", "other")
}
CACHES = {
    "default": {
        "BACKEND": os.environ.get("SITE_BACKEND", "cacheguard_django.GuardedCache"),
        "LOCATION": os.environ.get("SITE_REDIS", ""),
    }
}
CACHEGUARD = json.loads(os.environ.get("SITE_CACHEGUARD", "{}"))
