"""The Flask extension."""

import asyncio
import functools
import secrets
import threading
import types

import flask
import flask_babel
import flask_caching
import flask_login
import jinja2
import pytest
from flask.views import MethodView
from werkzeug.exceptions import NotFound

from cacheguard import ConfigurationError, testing
from cacheguard_flask import CacheGuard, cached, cached_view
from tests.helpers import Source, results, start, waiting
from tests.sites.flask_site import cache, create_app

STORED, HIT = "cacheguard; fwd=uri-miss; stored", "cacheguard; hit"


@pytest.fixture
def make_app(url):
    apps = []

    def make(**config):
        apps.append(create_app(URL=url, **config))
        return apps[-1]

    yield make
    for app in apps:
        app.extensions["cacheguard"].guard.close()


def within(app, function, *args):
    with app.app_context():
        return function(*args)


def test_the_plain_api(make_app):
    with make_app().app_context():
        assert [cache.add("k", 0), cache.add("k", 1), cache.get("k"), cache.get("no", 7)] == [True, False, 0, 7]
        cache.set_many({"a": None, "b": [1]}, ttl=10)
        assert cache.get_many(["a", "b", "no"]) == {"a": None, "b": [1]}
        testing.advance(cache.guard, 10)
        assert [cache.get_many(["a", "b"]), cache.delete("k"), cache.delete_many(["k"])] == [{}, True, 0]
        assert cache.get_or_load("l", lambda: 1) == cache.get("l") == 1
        cache.clear()
        assert cache.get("l") is None
        with pytest.raises(ValueError, match="None to keep"):
            cache.set("k", 1, 0)


def test_several_apps_have_caches_of_their_own(make_app):
    @cached
    def name():
        return flask.current_app.config["CACHEGUARD_PREFIX"]

    apps = [make_app(PREFIX=prefix) for prefix in "ab"]
    assert [within(app, name) for app in apps * 2] == ["a", "b"] * 2
    with pytest.raises(RuntimeError, match="app context"):
        name()
    with pytest.raises(RuntimeError, match="init_app"):
        within(flask.Flask("bare"), name)


def test_settings_from_the_environment(monkeypatch, make_app):
    monkeypatch.setenv("SITE_CACHEGUARD_POLICIES__catalog__TTL", "60")
    monkeypatch.setenv("SITE_CACHEGUARD_POLICIES__catalog__background", "False")
    monkeypatch.setenv("SITE_CACHEGUARD_LOCAL_MEMORY", "1000000")
    policy = make_app(CODEC="signed").extensions["cacheguard"].guard.engine.policies.resolve("catalog")
    assert (policy.ttl, policy.background) == (60, False)
    with pytest.raises(ConfigurationError, match="Did you mean 'VIEWS'"):
        make_app(VIEW={})


def test_not_found_is_remembered_and_a_background_refresh_has_an_app_context(make_app):
    source = Source(NotFound("no such thing"))
    missing, torn_down = cached(key="missing")(lambda: source()), []

    @cached(ttl=10, stale=100, background=True)
    def app_name():
        return flask.current_app.name, len(torn_down), source.calls

    app = make_app()
    app.teardown_appcontext(torn_down.append)
    with app.app_context():
        app_name()
        for _ in range(3):
            with pytest.raises(NotFound, match="no such thing"):
                missing()
        testing.advance(cache.guard, 11)
        app_name()
        testing.settle(cache.guard)
        assert (app_name(), len(torn_down)) == (("site", 0, 1), 1)


def test_keys_protects_code_that_gets_computes_and_sets(make_app):
    app, source = make_app(KEYS={"named:*": 60}), Source(held=True)

    def read():
        if (value := cache.get("named:k")) is None:
            cache.set("named:k", value := source())
        return value

    crowd = [start(within, app, read) for _ in range(10)]
    waiting(guard := app.extensions["cacheguard"].guard, 9)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 10, 1)
    within(app, cache.get, "named:never-set")
    assert not guard.engine.leases.watchdog.kept


def test_the_jinja_tag_is_guarded_and_keeps_escaping(make_app):
    app, source = make_app(), Source("<b>", held=True)

    def render(part):
        return flask.render_template_string(
            "{% cache 60, 'menu', part %}<i>{{ load() }}{{ part }}{% endcache %}", load=source, part=part
        )

    crowd = [start(within, app, render, 1) for _ in range(10)]
    waiting(app.extensions["cacheguard"].guard, 9)
    source.release()
    assert (results(crowd), source.calls) == (["<i>&lt;b&gt;1"] * 10, 1)
    assert within(app, render, 2) == "<i>&lt;b&gt;2"


@pytest.mark.parametrize("ours_first", [True, False])
def test_it_runs_beside_flask_caching(ours_first):
    app, theirs, source = flask.Flask("both"), flask_caching.Cache(config={"CACHE_TYPE": "SimpleCache"}), Source()
    for extension in [CacheGuard(), theirs][:: 1 if ours_first else -1]:
        extension.init_app(app)
    text = "{% cache 60, 'a' %}{{ load() }}{% endcache %}{% guarded_cache 60, 'b' %}{{ load() }}{% endguarded_cache %}"
    with app.app_context():
        assert [flask.render_template_string(text, load=source) for _ in range(2)] == ["v1v1"] * 2 and source.calls == 2
        assert theirs.get(flask_caching.make_template_fragment_key("a")) == "v1"


def test_blueprints_method_views_async_views_and_return_forms(make_app):
    app, shop = make_app(VIEWS={"shop.named": 60}), flask.Blueprint("shop", __name__)

    class Plain(MethodView):
        def get(self):
            return {"a": 1}, 200, {"X-Own": "1"}

    class OnMethod(MethodView):
        get = cached_view(Plain.get)

    async def later():
        return Plain().get()

    views = {
        "named": Plain.as_view("named"),
        "class": cached_view(type("Decorated", (Plain,), {})).as_view("class"),
        "listed": type("Listed", (Plain,), {"decorators": [cached_view(60)]}).as_view("listed"),
        "method": OnMethod.as_view("method"),
        "async": cached_view(later),
    }
    for name, view in views.items():
        shop.add_url_rule(f"/{name}", name, view)
    app.register_blueprint(shop)
    for name in views:
        responses = [app.test_client().get(f"/{name}") for _ in range(2)]
        assert [(r.json, r.headers["X-Own"], r.headers["Cache-Status"]) for r in responses] == [
            ({"a": 1}, "1", each) for each in (STORED, HIT)
        ]


def test_a_name_that_matches_no_view_is_reported(make_app, caplog):
    make_app(VIEWS={"itme": 60}).test_client().get("/item/1")
    assert "Did you mean 'item'" in caplog.text


def test_flask_login(make_app):
    class User(flask_login.UserMixin):
        def __init__(self, id):
            self.id, self.role = id, roles[id]

    app, roles = make_app(), {"a": "admin", "b": "guest"}
    login = flask_login.LoginManager(app)
    login.user_loader(User)
    login.request_loader(lambda request: User(key) if (key := request.headers.get("X-Key")) else None)

    def hello():
        return flask.render_template_string("{{ current_user.role or 'Log in' }}")

    app.add_url_rule("/page", "page", cached_view(hello))
    app.add_url_rule("/public", "public", cached_view(scope="public")(lambda: flask.render_template_string("same")))
    app.add_url_rule("/not-public", "not-public", cached_view(scope="public")(hello))
    app.add_url_rule("/mine", "mine", flask_login.login_required(cached_view("per_user")(hello)))
    app.add_url_rule("/inside-out", "inside-out", cached_view("per_user")(flask_login.login_required(hello)))

    def get(path, **headers):
        response = app.test_client().get(
            path, headers={name.replace("_", "-"): value for name, value in headers.items()}
        )
        return response.text, response.headers.get("Cache-Status")

    assert [get("/page", User_Agent=agent) for agent in "xy"] == [("Log in", STORED), ("Log in", HIT)]
    assert get("/page", X_Key="a")[0] == "admin"
    assert [get("/mine", X_Key=key) for key in "aab"] == [("admin", STORED), ("admin", HIT), ("guest", STORED)]
    assert [get("/public", X_Key=key)[1] for key in "ab"] == [STORED, HIT]
    assert [get("/not-public", X_Key=key)[0] for key in "ab"] == ["admin", "guest"]
    roles["a"] = "demoted"
    assert get("/mine", X_Key="a")[0] == "demoted"
    assert [get("/inside-out", X_Key="a")[1] for _ in range(2)] == [STORED, HIT] and "401" in get("/inside-out")[0]


def test_a_cookie_set_by_after_this_request_keeps_the_page_out(make_app):
    app = make_app()

    @app.get("/page")
    @cached_view
    def page():
        flask.after_this_request(lambda response: response.set_cookie("a", "b") or response)
        return "page"

    assert all("a=b" in app.test_client().get("/page").headers["Set-Cookie"] for _ in range(2))


def test_hooks_that_inject_arguments_or_make_sessions_permanent(make_app):
    app = make_app()
    app.add_url_rule("/page", "page", cached_view(lambda name: name))

    @app.before_request
    def before():
        flask.session.permanent = True
        flask.request.view_args["name"] = flask.request.headers["X-Name"]

    client = app.test_client()
    responses = [client.get("/page", headers={"X-Name": name}) for name in "aba"]
    assert [response.text for response in responses] == list("aba") and responses[2].headers["Cache-Status"] == HIT


def test_a_page_that_reads_a_server_side_sessions_id_is_not_stored(make_app):
    class Session(flask.sessions.SecureCookieSession):
        def __init__(self, *args):
            super().__init__(*args)
            self.sid = secrets.token_hex()

    app = make_app()
    app.session_interface = type(
        "Interface", (flask.sessions.SecureCookieSessionInterface,), {"session_class": Session}
    )()
    app.add_url_rule("/page", "page", cached_view(lambda: flask.session.sid))
    assert app.test_client().get("/page").text != app.test_client().get("/page").text


def test_a_revoked_key_is_refused_by_a_decorator_inside_the_cache(make_app):
    app, keys = make_app(VIEWS={"page": 60}), {"k"}

    @app.get("/page", endpoint="page")
    @functools.wraps(print)
    def checked():
        return "secret" if flask.request.headers.get("X-Key") in keys else ("", 401)

    assert app.test_client().get("/page", headers={"X-Key": "k"}).text == "secret"
    keys.clear()
    assert app.test_client().get("/page", headers={"X-Key": "k"}).status_code == 401


@pytest.mark.parametrize("chosen", ["in a hook", "by the template", "by the view"])
def test_pages_differ_by_babels_locale_and_not_by_all_that_was_read_for_it(make_app, chosen):
    app = make_app()
    flask_babel.Babel(
        app, locale_selector=lambda: flask.g.get("language") or flask.request.accept_languages.best_match(["en", "de"])
    )
    app.before_request(lambda: chosen == "in a hook" and flask_babel.get_locale() and None or None)

    @app.get("/page")
    @cached_view
    def page():
        flask.g.language = flask.request.args.get("language") if chosen == "by the view" else None
        return flask_babel.format_decimal(1.5)

    def get(accepted, query=""):
        response = app.test_client().get(f"/page{query}", headers={"Accept-Language": accepted})
        return response.text, response.headers["Cache-Status"]

    assert [get("de"), get("en"), get("de-AT,de;q=0.9")] == [("1,5", STORED), ("1.5", STORED), ("1,5", HIT)]
    if chosen == "by the view":
        assert [get("en", "?language=de"), get("en", "?language=de")] == [("1,5", STORED), ("1,5", HIT)]


def test_a_parsed_header_that_a_hook_replaces(make_app):
    app, agents = make_app(), iter("aba")
    app.before_request(lambda: setattr(flask.request, "user_agent", next(agents)))
    app.add_url_rule("/page", "page", cached_view(lambda: flask.request.user_agent))
    assert [app.test_client().get("/page").text for _ in range(3)] == list("aba")


def with_name():
    return flask.render_template_string("{% uncached 'name.html' %}")


async def with_name_later():
    await asyncio.sleep(0)
    return with_name()


@pytest.mark.parametrize(
    "body", [with_name, lambda: flask.Response(with_name()), lambda: (with_name(), 200)], ids=range(3)
)
def test_a_decorator_outside_the_cache_gets_the_gaps_filled(make_app, body):
    app = make_app()
    app.jinja_loader = jinja2.DictLoader({"name.html": "{{ request.args.name }}"})
    view = cached_view(body)
    app.add_url_rule("/page", "page", functools.wraps(view)(lambda: flask.make_response(view()).get_data().upper()))
    responses = [app.test_client().get(f"/page?name={name}") for name in ("a", "bc")]
    assert [(r.text, r.headers["Cache-Status"], r.headers["Cache-Control"]) for r in responses] == [
        ("A", STORED, "private"),
        ("BC", HIT, "private"),
    ]


class WithName(flask.views.MethodView):
    async def get(self):
        return with_name()


@pytest.mark.parametrize("view", [with_name_later, WithName.as_view("page")], ids=range(2))
def test_an_async_view_shares_the_page_around_a_block(make_app, view):
    app = make_app(VIEWS={"page": 60})
    app.jinja_loader = jinja2.DictLoader({"name.html": "{{ request.args.name }}"})
    app.add_url_rule("/page", "page", view)
    responses = [app.test_client().get(f"/page?name={name}") for name in "ab"]
    assert [(r.text, r.headers["Cache-Status"]) for r in responses] == [("a", STORED), ("b", HIT)]


@pytest.mark.parametrize("text", ["{% include 'part' without context %}", "{% import 'part' as part %}{{ part }}"])
def test_a_block_whose_output_jinja_would_keep_for_all_is_an_error(make_app, text):
    app = make_app()
    app.jinja_loader = jinja2.DictLoader({"part": "{% uncached 'name.html' %}", "name.html": "{{ request.args.name }}"})
    with app.test_request_context("/?name=a"), pytest.raises(jinja2.TemplateRuntimeError, match="with context"):
        flask.render_template_string(text)


def german_in(place):
    """A view whose block is in German, though its request is not."""
    if place == "forced":
        with flask_babel.force_locale("de"):
            return with_name()
    flask.g.language = "de"
    if place == "chosen by the view":
        flask_babel.get_locale()
    return with_name()


@pytest.mark.parametrize("place", ["forced", "chosen by the view", "chosen by the block"])
def test_a_block_in_another_language_than_a_hit_would_choose(make_app, place):
    app = make_app()
    flask_babel.Babel(app, locale_selector=lambda: flask.g.get("language", "en"))
    app.jinja_env.globals["decimal"] = flask_babel.format_decimal
    app.jinja_loader = jinja2.DictLoader({"name.html": "{{ decimal(1.5) }}"})
    app.add_url_rule("/page", "page", cached_view(lambda: german_in(place)))
    assert [app.test_client().get("/page").text for _ in range(2)] == ["1,5"] * 2


def test_a_view_may_choose_translations_in_an_app_without_babel(make_app):
    (app := make_app()).add_url_rule("/page", "page", cached_view(lambda: flask_babel.Domain().as_default() or "ok"))
    assert app.test_client().get("/page").text == "ok"


def test_a_block_with_the_translations_that_its_view_chose(make_app):
    def view():
        flask_babel.Domain(domain="shop").as_default()
        return with_name()

    flask_babel.Babel(app := make_app())
    app.jinja_env.globals["domain"] = flask_babel.get_domain
    app.jinja_loader = jinja2.DictLoader({"name.html": "{{ domain().domain[0] }}"})
    app.add_url_rule("/page", "page", cached_view(view))
    assert [app.test_client().get("/page").text for _ in range(2)] == ["shop"] * 2


@pytest.mark.parametrize("text", ["{{ _('a') }}{{ decimal(1.5) }}{% uncached 'b' %}", "{% uncached 'b' %}"])
def test_a_translated_page_is_shared_around_a_translated_block(make_app, text):
    def view():
        return flask.render_template_string(text), {"A": flask_babel.format_decimal(1.5)}

    flask_babel.Babel(app := make_app(), locale_selector=lambda: flask.request.headers["Language"])
    app.jinja_env.globals["decimal"] = flask_babel.format_decimal
    app.jinja_loader = jinja2.DictLoader({"b": "{{ _('b') }}{{ decimal(2.5) }}"})
    app.add_url_rule("/page", "page", cached_view(view))
    seen = [app.test_client().get("/page", headers={"Language": each}) for each in ("de", "en", "de", "en")]
    assert [(r.text[-3:], r.headers["A"]) for r in seen] == [("2,5", "1,5"), ("2.5", "1.5")] * 2
    assert [r.headers["Cache-Status"] for r in seen] == [STORED, STORED, HIT, HIT]


@pytest.mark.parametrize("order", [1, -1])
def test_a_cache_above_the_route_is_told_of(make_app, caplog, order):
    decorators = "".join(["@cached_view(60)\n", "@app.route('/page')\n"][::order])
    exec(f"{decorators}def page(): return ''", {"app": (app := make_app()), "cached_view": cached_view})
    app.test_client().get("/page")
    assert ("The view page is not cached: put @cached_view below" in caplog.text) == (order == 1)


def test_no_marker_reaches_jinjas_finalize(make_app):
    app = make_app()
    app.jinja_loader, app.jinja_env.finalize = jinja2.DictLoader({"name": "{{ request.args.name }}"}), str.upper
    app.add_url_rule("/page", "page", cached_view(lambda: flask.render_template_string("{% uncached 'name' %}")))
    assert [app.test_client().get(f"/page?name={name}").text for name in "ab"] == ["A", "B"]


local = threading.local()


@pytest.mark.parametrize("hands_on", [False, True])
def test_members_whom_a_hook_finds_share_a_public_page_unless_a_hook_hands_them_on(make_app, hands_on):
    app, local.shop = make_app(), "same"

    @app.before_request
    def find_user():
        flask.g.user = types.SimpleNamespace(shop=flask.session["user_id"]) if "user_id" in flask.session else None

    def choose_shop():
        local.shop = flask.g.user and flask.g.user.shop

    app.before_request(choose_shop if hands_on else lambda: None)
    app.add_url_rule("/page", "page", cached_view(scope="public")(lambda: local.shop))
    clients = {name: app.test_client() for name in "ab"}
    responses = [client.get(f"/sign-in?name={name}") and client.get("/page") for name, client in clients.items()]
    assert (responses[1].text, responses[1].headers["Cache-Status"]) == (("b", STORED) if hands_on else ("same", HIT))


def test_what_a_view_leaves_for_a_signal_receiver(make_app):
    def mark(sender, response):
        response.headers["X-Robots-Tag"] = flask.g.get("robots", "all")

    app = make_app()
    app.add_url_rule("/page", "page", cached_view(lambda: setattr(flask.g, "robots", "none") or ""))
    with flask.request_finished.connected_to(mark, app):
        assert [app.test_client().get("/page").headers["X-Robots-Tag"] for _ in range(2)] == ["none"] * 2


def test_where_the_url_comes_from(server, caplog):
    def guard_for(**config):
        (app := flask.Flask("shop")).config.update(config)
        guard = CacheGuard(app) and app.extensions["cacheguard"].guard
        guard.get_or_load("k", lambda: 1), guard.close()
        return server.client.delete("cacheguard:shop:k")

    assert [guard_for(CACHE_REDIS_URL=server.url), guard_for(), "URL is empty" in caplog.text] == [1, 0, False]
    assert guard_for(CACHEGUARD_URL=" ", CACHE_REDIS_URL=server.url) == 0 and "URL is empty" in caplog.text


def test_a_server_may_leave_out_an_empty_query_string(make_app):
    app = make_app()
    app.add_url_rule("/page", "page", cached_view(vary={"ignore_query": ["utm"]})(lambda: "text"))
    wsgi_app = app.wsgi_app

    def server(environ, start_response):
        del environ["QUERY_STRING"]
        return wsgi_app(environ, start_response)

    app.wsgi_app = server
    responses = [app.test_client().get("/page") for _ in range(2)]
    assert [(r.text, r.headers["Cache-Status"]) for r in responses] == [("text", STORED), ("text", HIT)]
