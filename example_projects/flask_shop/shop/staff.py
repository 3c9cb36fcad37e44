"""Logging in, and editing products."""

import secrets

from flask import Blueprint, abort, current_app, flash, redirect, render_template, request, session, url_for

from .models import Product, Session

blueprint = Blueprint("staff", __name__)


def allow():
    """True for staff, and for everyone else a redirect to the login page."""
    return True if session.get("staff") else redirect(url_for("staff.login"))


def matches(given, secret):
    return bool(secret) and secrets.compare_digest(given.encode(), secret.encode())


@blueprint.app_template_global()
def csrf_token():
    return session.setdefault("csrf_token", secrets.token_urlsafe())


@blueprint.before_request
def check_access():
    if request.method == "POST" and not matches(request.form["csrf_token"], session.get("csrf_token")):
        abort(403)
    if request.endpoint != "staff.login" and (verdict := allow()) is not True:
        return verdict


@blueprint.route("/login/", methods=["GET", "POST"])
def login():
    if request.method == "POST":
        if matches(request.form["password"], current_app.config["STAFF_PASSWORD"]):
            session.clear()
            session["staff"] = True
            return redirect(url_for("shop.home"))
        flash("Wrong password.")
    return render_template("login.html")


@blueprint.post("/logout/")
def logout():
    session.clear()
    flash("You are logged out.")
    return redirect(url_for("shop.home"))


@blueprint.post("/products/")
@blueprint.post("/products/<int:pk>/")
def save(pk=None):
    name, price = request.form["name"].strip(), request.form.get("price", type=int)
    if not 0 < len(name) <= 100 or price is None or not 0 <= price < 1_000_000:
        abort(400)
    with Session.begin() as db:
        product = Product() if pk is None else db.get(Product, pk) or abort(404)
        product.name, product.price = name, price
        db.add(product)
    flash(f"Saved {name}.")
    return redirect(url_for("shop.product", pk=product.id))
