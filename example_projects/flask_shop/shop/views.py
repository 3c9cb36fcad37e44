"""The public pages. CACHEGUARD_VIEWS caches them, so they need no decorator."""

from flask import Blueprint, abort, render_template
from sqlalchemy import select

from .models import Product, Session

blueprint = Blueprint("shop", __name__)


def newest():
    with Session() as db:
        return db.scalars(select(Product).order_by(Product.id.desc()).limit(20)).all()


@blueprint.get("/")
def home():
    return render_template("home.html", products=newest())


@blueprint.get(f"/products/<int(max={2**63 - 1}):pk>/")  # SQLite raises an error for a larger number
def product(pk):
    with Session() as db:
        return render_template("product.html", product=db.get(Product, pk) or abort(404))


def front_pages():
    """What the warm-up loads: the home page and the pages that it links to."""
    return ["/", *(f"/products/{each.id}/" for each in newest())]
