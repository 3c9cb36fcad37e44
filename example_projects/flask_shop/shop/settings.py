import os
from pathlib import Path

# Without a URL the cache lives in the process, which suits one worker only.
CACHEGUARD_URL = os.environ.get("SHOP_REDIS_URL")
CACHEGUARD_SQLALCHEMY = "shop.models.Session"  # Flask-SQLAlchemy would be found without this
CACHEGUARD_POLICIES = {
    # An old price may be shown while a page is refreshed, but not after an edit: that ends stale copies too.
    "catalog": {"live": True, "ttl": 300, "jitter": 0.2, "stale": 60, "stale_if_error": 600, "background": True},
}
CACHEGUARD_VIEWS = {
    "shop.home": "catalog",
    "shop.product": {"policy": "catalog", "validate": {"pk": "integer"}, "filters": {"pk": "products"}},
}
CACHEGUARD_FILTERS = {"products": {"model": "shop.models.Product"}}
CACHEGUARD_WARM = {"base_url": os.environ.get("SHOP_URL", "http://127.0.0.1:5000"), "urls": "shop.views.front_pages"}

SECRET_KEY = os.environ["SHOP_SECRET_KEY"]
STAFF_PASSWORD = os.environ.get("SHOP_PASSWORD")  # without one, nobody can log in
DATABASE = os.environ.get("SHOP_DATABASE", Path(__file__).resolve().parent.parent / "shop.sqlite3")
SESSION_COOKIE_SAMESITE = "Lax"
TRUSTED_HOSTS = ["127.0.0.1", "localhost"]
