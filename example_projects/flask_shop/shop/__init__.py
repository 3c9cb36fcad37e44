import click
from flask import Flask
from flask.cli import with_appcontext
from sqlalchemy import create_engine, func, select

from cacheguard_flask import CacheGuard, dashboard_blueprint

from . import settings, staff, views
from .models import Base, Product, Session

cache = CacheGuard()


def create_app():
    app = Flask(__name__)
    app.config.from_object(settings)
    Session.configure(bind=create_engine(f"sqlite:///{app.config['DATABASE']}"))
    cache.init_app(app)
    app.register_blueprint(views.blueprint)
    app.register_blueprint(staff.blueprint)
    app.register_blueprint(dashboard_blueprint(allow=staff.allow))
    app.cli.add_command(seed)
    return app


@click.command
@with_appcontext
def seed():
    """Make the table, and fill an empty shop with products."""
    with Session.begin() as db:
        Base.metadata.create_all(db.connection())
        count = select(func.count(Product.id))
        if not db.scalar(count):
            db.add_all(Product(name=f"Teapot {n}", price=10 + n % 40) for n in range(1, 501))
        total = db.scalar(count)
    cache.guard.filter("products").rebuild()
    click.echo(f"The shop has {total} products.")
