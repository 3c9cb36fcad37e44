"""Tokens, nonces and `uncached` blocks, against Django and Flask."""

import base64
import contextlib
import contextvars
import datetime
import itertools
import json
import pickle
import re
import threading
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import flask
import pytest
import werkzeug
from django.http import HttpResponse
from django.utils.functional import SimpleLazyObject
from flask import Response
from markupsafe import Markup

from cacheguard import testing
from tests.helpers import Source, results, start, waiting
from tests.sites.drivers import DjangoSite, Reply

STORED, HIT = "fwd=uri-miss; stored", "hit"
GREETING = (
    "{{ greeting }} {% if session %}{{ session.name }}{% elif request.META %}{{ request.session.name }}{% endif %}"
)


@pytest.fixture
def accepts(site):
    site.page(lambda r: str(r.accepts_token(r.parameters["token"])), path="submit", cached=False)
    return lambda visitor, token: visitor(f"/submit?token={quote(token)}").body == "True"


@pytest.mark.parametrize("scope", ["anonymous", "public"])
def test_each_visitors_form_submits_and_no_others(site, accepts, scope):
    site.page(lambda r: f"<{r.csrf()}|{r.csrf()}>", scope=scope)
    visitors = [site.visitor(), site.visitor(), site.guest("a")]
    for visitor, other in [*itertools.pairwise(visitors), visitors[::-2]] * 2:
        seen = visitor()
        tokens = seen.body[1:-1].split("|")
        assert [accepts(visitor, token) for token in tokens] == [True, True] and not accepts(other, tokens[0])
        assert "Cookie" in seen.headers["Vary"]
    assert seen.cache == HIT and site.renders == 1 + 6 * 3


def test_those_who_wait_for_a_render_get_their_own(site, accepts):
    source = Source(held=True)
    site.page(lambda r: source() and f"{r.csrf()} {r.request.csp_nonce}")
    visitors = [site.visitor() for _ in range(5)]
    crowd = [start(visitor) for visitor in visitors]
    waiting(site.guard, 4)
    source.release()
    for visitor, seen in zip(visitors, results(crowd), strict=True):
        assert accepts(visitor, seen.body.split()[0]) and seen.body.split()[1] == seen.headers["X-Nonce"]
    assert source.calls == 1


def test_each_response_has_its_own_nonce_in_its_body_and_its_headers(site):
    def view(r):
        return Reply(r.request.csp_nonce, headers=(("Content-Security-Policy", f"'nonce-{r.request.csp_nonce}'"),))

    site.page(view)
    seen = [site.get() for _ in range(3)]
    assert [each.cache for each in seen] == [STORED, HIT, HIT] and len({each.body for each in seen}) == 3
    for each in seen:
        assert (each.headers["X-Nonce"], each.headers["Content-Security-Policy"]) == (each.body, f"'nonce-{each.body}'")


CHANGES = {
    "hidden": lambda token: "",
    "in capitals too": lambda token: token + token.upper(),
    "reversed too": lambda token: token + token[::-1],
    "in base64 too": lambda token: token + base64.b64encode(f"x{token}".encode()).decode(),
    "in hex too": lambda token: token + token.encode().hex(),
    "split": lambda token: f"{token[:20]} {token[20:]}",
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["CSRF token", "CSP nonce"])
def test_a_token_that_the_view_changes_keeps_the_page_out(site, kind, change):
    site.page(lambda r: CHANGES[change](r.csrf() if kind == "CSRF token" else r.request.csp_nonce))
    assert [f"changes or hides a {kind}" in site.get().cache for _ in range(2)] == [True, True]


def test_a_reversed_nonce_is_known_however_many_dashes_it_has(site):
    site.before(lambda r: setattr(r.request, "csp_nonce", "abcdef-ghijkl_mnopqr-st"))
    site.page(lambda r: r.request.csp_nonce + r.request.csp_nonce[::-1])
    assert "changes or hides a CSP nonce" in site.get().cache


def test_a_visitors_own_token_in_a_comment_is_no_gap(site, accepts):
    comments = []
    site.page(lambda r: r.csrf(), path="form", cached=False)
    site.page(lambda r: f"{r.csrf()} {comments[-1]}")
    author, reader = site.visitor(), site.visitor()
    for _ in range(3):  # so that one is within the same second
        comments.append(author("/form").body)
        site.guard.purge_url("/page")
        assert [visitor().body.split()[1] for visitor in (author, reader)] == [comments[-1]] * 2


def test_a_nonce_that_the_visitor_chose_is_no_gap(site):
    site.before(lambda r: setattr(r.request, "csp_nonce", r.request.headers.get("X-Request-Id", r.request.csp_nonce)))
    site.page(lambda r: f"{r.request.csp_nonce} {'a' * 20}")
    site.get(headers={"X-Request-Id": "a" * 20})
    assert site.get().body.split()[1] == "a" * 20


@pytest.mark.parametrize("gap", [lambda r: r.csrf(), lambda r: r.request.csp_nonce, None], ids=range(3))
def test_a_filled_page_is_never_shareable_and_gets_no_304(site, gap):
    site.templates["block.html"] = "block"
    own = {"Cache-Control": "public, max-age=60, s-maxage=60", "ETag": '"a"', "CDN-Cache-Control": "max-age=60"}
    site.page(lambda r: r.respond(gap(r) if gap else r.render("{% uncached 'block.html' %}"), headers=own))
    for status in (STORED, HIT):
        seen = site.get(headers={"If-None-Match": '"a", *'})
        assert (seen.status, seen.cache, seen.headers["Cache-Control"]) == (200, status, "max-age=60, private")
        assert "ETag" not in seen.headers and "CDN-Cache-Control" not in seen.headers


@pytest.mark.parametrize("order", [1, -1])
def test_members_and_guests_share_the_page_around_a_block(site, order):
    site.templates["greeting.html"] = GREETING
    site.page(lambda r: r.render("ä {% uncached 'greeting.html' greeting=word %}.", word="<ö>"), scope="public")
    for visitor, name in [(site.member("<a>"), "&lt;a&gt;"), (site.visitor(), ""), (site.member("b"), "b")][
        ::order
    ] * 2:
        seen = visitor()
        assert seen.body == f"ä &lt;ö&gt; {name}."
        assert int(seen.headers.get("Content-Length", len(seen.body.encode()))) == len(seen.body.encode())
    assert site.renders == 1


def test_a_block_shows_messages_and_holds_a_form(site, accepts):
    is_django = isinstance(site, DjangoSite)
    messages = "messages" if is_django else "get_flashed_messages()"
    site.templates["block.html"] = f"{{% for each in {messages} %}}{{{{ each }}}}{{% endfor %}}"
    site.page(lambda r: r.render("{% uncached 'block.html' %}"))
    visitor = site.visitor()
    for _ in range(2):
        visitor("/flash?text=saved")
        assert [visitor().body, visitor().body, site.get().body] == ["saved", "", ""]
    assert site.renders == 1


@pytest.mark.parametrize("value", [Markup("<b>"), datetime.date(2020, 1, 2), {"a": [1, None]}], ids=repr)
def test_a_block_gets_its_values_as_they_were_given(site, value):
    site.templates["block.html"] = "{{ value }}"
    for path in ("page", "bare"):
        site.page(lambda r: r.render("{% uncached 'block.html' value=v %}", v=value), path=path, cached=path == "page")
    assert [site.get().body, site.get().body] == [site.get("/bare").body] * 2 and site.get().cache == HIT


def test_a_value_that_cannot_be_stored(site):
    site.templates["block.html"] = "{{ value.a }}"
    site.page(lambda r: r.render("{% uncached 'block.html' value=v %}", v={"a": 1, "b": lambda: 2}))
    assert [(seen.body, "cannot be stored" in seen.cache) for seen in (site.get(), site.get())] == [("1", True)] * 2


def test_an_object_that_no_copy_would_equal_is_given_as_it_is_and_never_pickled(site):
    class Tab:
        def __reduce__(self):
            pickled.append(self)

    tab, pickled = Tab(), []
    site.before(lambda r: setattr(r.request, "tab", tab))
    site.templates["b"] = "{% if tab == request.tab %}current{% endif %}"
    for path in ("page", "bare"):
        site.page(lambda r: r.render("{% uncached 'b' tab=tab %}", tab=tab), path=path, cached=path == "page")
    assert [site.get(path).body for path in ("/page", "/page", "/bare")] == ["current"] * 3 and not pickled


def test_a_block_that_fails_for_one_visitor_fails_within_the_view(site):
    class Name:
        def __init__(self, name):
            self.name = name

        def __str__(self):
            return {"a": "a"}[self.name]

    def view(r):
        try:
            return r.render("{% uncached 'b' %}")
        except KeyError:
            return "nobody"

    site.templates["b"] = "{{ request.name }}"
    site.before(lambda r: setattr(r.request, "name", Name(r.request.headers["X-Request-Id"])))
    site.page(view)
    seen = [site.get(headers={"X-Request-Id": name}) for name in "aba"]
    assert [each.body for each in seen] == ["a", "nobody", "a"] and seen[2].cache == HIT


def dialect(r, django, jinja):
    return django if hasattr(r.request, "META") else jinja


def in_template(django, jinja):
    return lambda r, tag: r.render(dialect(r, django, jinja).replace("BLOCK", tag))


def read_back(r, tag):
    response = dialect(r, HttpResponse, Response)(r.render(tag))
    response.headers["A"] = len(response.content if isinstance(response, HttpResponse) else response.data)
    return response


def copy_length(r, tag):
    response = r.respond(r.render(tag))
    response.headers["A"] = response.headers.get("Content-Length", "")
    return response


STAFF = re.compile("yz")


def searched(r, tag):
    text = r.render(tag)
    return r.respond(text, 403 if STAFF.search(text) else 200)


def searched_by_a_helper(r, tag):
    def answer(text):
        return r.respond(text, 403 if STAFF.search(text) else 200)

    return answer(r.render(tag))


def searched_under_another_name(r, tag):
    text = alias = r.render(tag)
    try:
        assert not STAFF.search(alias)
    except AssertionError:
        return r.respond(text, 403)
    return text


def searched_afterwards(r, tag):
    response = r.respond(text := r.render(tag))
    response.status_code = 403 if STAFF.search(text) else 200
    return response


def searched_in_a_closure(r, tag):
    text = r.render(tag)
    return r.respond(text, 403 if any(pattern.search(text) for pattern in [STAFF]) else 200)


def searched_in_another_thread(r, tag):
    def part():
        text = r.render(tag)
        return text, 403 if STAFF.search(text) else 200

    with ThreadPoolExecutor() as pool:
        return r.respond(*pool.submit(contextvars.copy_context().run, part).result())


def searched_by_the_caller(r, tag):
    def page():
        text = r.render(tag)
        return r.respond(text), text

    response, text = page()
    response.status_code = 403 if STAFF.search(text) else 200
    return response


def searched_in_a_pipeline(r, tag):
    for step in (r.render, lambda text: text.upper() if STAFF.search(text) else text, r.respond):
        tag = step(tag)
    return tag


def read_back_as_another_class(r, tag):
    text = r.render(tag)
    response = HttpResponse(text) if hasattr(r.request, "META") else flask.make_response(werkzeug.Response(text))
    response.status_code = 403 if b"yz" in b"".join(getattr(response, "response", response)) else 200
    return response


def read_back_by_a_helper(r, tag):
    def check(answer):
        answer.status_code = 403 if b"yz" in b"".join(getattr(answer, "response", answer)) else 200
        return answer

    return check(r.respond(r.render(tag)))


AROUND = {
    **{
        view.__name__: view
        for view in (
            searched,
            searched_by_a_helper,
            searched_under_another_name,
            searched_afterwards,
            searched_in_a_closure,
            searched_in_another_thread,
            searched_by_the_caller,
            searched_in_a_pipeline,
            read_back_by_a_helper,
            read_back_as_another_class,
        )
    },
    "of its exact type": lambda r, tag: xmlrpc.client.dumps((r.render(tag)[:] if dialect(r, 1, 0) else r.render(tag),)),
    "its length copied": copy_length,
    "pickled": lambda r, tag: pickle.loads(pickle.dumps(HttpResponse(r.render(tag)))).content.decode(),
    "json": lambda r, tag: json.dumps(r.render(tag)),
    "capitals": lambda r, tag: r.render(tag).upper(),
    "once of each": lambda r, tag: (text := r.render(tag)) + text.upper(),
    "dropped": lambda r, tag: r.render(tag) and "",
    "measured": lambda r, tag: f"{(text := r.render(tag))} {len(text)}",
    "given to a template": lambda r, tag: r.render("{{ part }}{{ part|upper }}", part=r.render(tag)),
    "censored": lambda r, tag: r.render(tag).replace("yz", "YZ"),
    "censored by a pattern": lambda r, tag: re.sub("yz", "YZ", r.render(tag)),
    "censored by a filter": in_template(
        "{% filter cut:'-' %}BLOCK{% endfilter %}", "{% filter replace('yz', 'YZ') %}BLOCK{% endfilter %}"
    ),
    "looked into": lambda r, tag: Reply(text := r.render(tag), 403 if "yz" in text else 200),
    "in a header": lambda r, tag: Reply(text := r.render(tag.replace(" %", " greeting='hi' %")), 200, (("A", text),)),
    "read back": read_back,
    "not stored": lambda r, tag: Reply(r.render(tag), 403),
    "a fragment": in_template("{% cache 60 'f' %}BLOCK{% endcache %}", "{% cache 60, 'f' %}BLOCK{% endcache %}"),
    "a filter": in_template(*["<{% filter upper %}BLOCK{% endfilter %}>"] * 2),
    "a filtered include": in_template(*["<{% filter upper %}{% include 'part' %}{% endfilter %}>"] * 2),
    "a variable": in_template(
        "{% uncached 'greeting.html' as text %}{{ text|upper }}", "{% set text %}BLOCK{% endset %}{{ text|upper }}"
    ),
    "a filtered super": in_template(
        "{% extends 'base' %}{% block a %}{{ block.super|upper }}{% endblock %}",
        "{% extends 'base' %}{% block a %}{{ super()|upper }}{% endblock %}",
    ),
    "a kept super or a macro": in_template(
        "{% extends 'base' %}{% block a %}{% with text=block.super %}{{ text|upper }}{% endwith %}{% endblock %}",
        "{% macro text() %}BLOCK{% endmacro %}{{ text()|upper }}",
    ),
    "spaceless or a module": in_template(
        "{% spaceless %}BLOCK{% endspaceless %}", "{% import 'part' as part with context %}{{ part|upper }}"
    ),
}


@pytest.fixture
def parts(site):
    tag = ("{% load cacheguard %}" if isinstance(site, DjangoSite) else "") + "{% uncached 'greeting.html' %}"
    base = f"<{{% block a %}}{tag}{{% endblock %}}{{% block b %}}{{% endblock %}}>"
    site.templates.update({"greeting.html": GREETING, "part": tag, "base": base})


@pytest.mark.parametrize("case", AROUND)
def test_whatever_happens_around_a_block_each_visitor_gets_what_one_call_of_the_bare_view_gives(site, parts, case):
    for path in ("page", "bare"):
        view = lambda r: AROUND[case](r, "{% uncached 'greeting.html' %}")  # noqa: E731
        site.page(view, path=path, cached=path == "page", scope="public")
    for name in ("x", "yz", "x"):
        member, before = site.member(name), site.renders
        seen = member()
        assert site.renders == before + 1 and "stored=?0" in seen.cache
        bare = member("/bare")
        assert (seen.status, seen.body, seen.headers.get("A")) == (bare.status, bare.body, bare.headers.get("A"))
        assert case == "dropped" or name in seen.body.lower() or seen.status == 403


def kept_in_a_variable(r, tag):
    text = r.render(tag)
    if text is None:
        raise ValueError(text)
    if r.parameters.get("gone"):
        return r.respond(text, 410)
    return r.respond(text, 200 if r.parameters.get("a", True) else 201, {})


def made_into_a_response(r, tag):
    answer = r.render(tag)
    answer = r.respond(answer)
    answer.headers["A"] = answer.status_code
    return answer


def returned_from_within(r, tag):
    try:
        with contextlib.nullcontext():
            for _ in range(2):
                return r.render(tag)
    finally:
        r.parameters.get("a")


PRINTED = {
    **{view.__name__: view for view in (kept_in_a_variable, made_into_a_response, returned_from_within)},
    "tags": in_template(
        *["{% for each in 'ab' %}{% if each %}{% with a=1 %}-BLOCK{% endwith %}{% endif %}{% endfor %}"] * 2
    ),
    "an include": in_template(*["<{% include 'part' %}>"] * 2),
    "a layout": in_template(*["{% extends 'base' %}{% block b %}{% include 'part' %}{% endblock %}"] * 2),
    "super": in_template(
        "{% extends 'base' %}{% block a %}-{{ block.super }}{% endblock %}",
        "{% extends 'base' %}{% block a %}-{{ super() }}{% endblock %}",
    ),
    "after another template": lambda r, tag: r.render("{{ part }}" + tag, part=r.render("-")),
}


@pytest.mark.parametrize("case", PRINTED)
def test_a_block_that_is_printed_as_it_is_leaves_the_page_shared(site, parts, case):
    for path in ("page", "bare"):
        view = lambda r: PRINTED[case](r, "{% uncached 'greeting.html' %}")  # noqa: E731
        site.page(view, path=path, cached=path == "page", scope="public")
    for name, status in (("x", STORED), ("yz", HIT)):
        seen = (member := site.member(name))()
        assert (seen.body, seen.cache) == (member("/bare").body, status) and name in seen.body


@pytest.mark.parametrize("text", ["{% uncached 'b' %} {{ request.turn }}", "{{ request.turn }} {% uncached 'b' %}"])
def test_a_block_comes_after_its_page_with_the_cache_and_without(site, text):
    class Turn:
        def __init__(self):
            self.turns = iter(["page", "block"])

        def __str__(self):
            return next(self.turns)

    site.templates["b"] = "<{{ request.turn }}>"
    site.before(lambda r: setattr(r.request, "turn", Turn()))
    for path in ("page", "bare"):
        site.page(lambda r: r.render(text), path=path, cached=path == "page")
    assert {site.get(path).body for path in ("/page", "/page", "/bare")} in ({"<block> page"}, {"page <block>"})


def test_a_block_gets_a_loops_values_as_they_were_at_its_place(site):
    site.templates["b"] = "{{ turn.counter }}{{ turn.index }}"
    loop = "forloop" if isinstance(site, DjangoSite) else "loop"
    text = f"{{% for each in 'ab' %}}{{% uncached 'b' turn={loop} %}}{{% endfor %}}"
    for path in ("page", "bare"):
        site.page(lambda r: r.render(text), path=path, cached=path == "page")
    assert [site.get(path).body for path in ("/page", "/page", "/bare")] == ["12"] * 3


def test_what_the_view_does_after_its_blocks_is_still_watched(site, parts):
    site.page(lambda r: r.respond(r.render("{% include 'part' %}"), 200, {"X-Name": r.session()}), scope="public")
    assert [site.guest(name)().headers["X-Name"] for name in "aba"] == list("aba")


def test_what_another_thread_of_the_view_reads_during_a_block_is_not_shared(site):
    site.templates["b"] = "{{ request.meanwhile }}"

    class Meanwhile:
        def __str__(self):
            (thread := threading.Thread(target=self.read)).start()
            return thread.join() or ""

    def view(r):
        request, seen = getattr(r.request, "_get_current_object", lambda: r.request)(), []
        Meanwhile.read = lambda self: seen.append(request.headers["X-Name"])
        return r.respond(r.render("{% uncached 'b' %}"), headers={"A": seen[0]})

    site.before(lambda r: setattr(r.request, "meanwhile", Meanwhile()))
    site.page(view)
    assert [site.get(headers={"X-Name": name}).headers["A"] for name in "ab"] == ["a", "b"]


def test_a_page_cannot_show_what_a_block_has_kept(site):
    kept = {}
    site.templates["b"] = "{{ request.name }}"

    class Name:
        def __init__(self, request):
            self.request = request

        def __str__(self):
            return kept.get("name") or kept.setdefault("name", self.request.headers["X-Name"])

    site.before(lambda r: kept.clear() or setattr(r.request, "name", Name(r.request)))
    site.page(lambda r: r.render("{% uncached 'b' %} {{ name }}", name=Name(r.request)))
    assert [site.get(headers={"X-Name": name}).body for name in "aba"] == ["a a", "b b", "a a"]


@pytest.mark.parametrize("value", ["user", "csrf_token", "request.csp_nonce"])
def test_a_lazy_value_that_a_block_is_given_is_read_by_the_page(site, value):
    site.templates["b"] = "{{ value }}"
    site.before(
        lambda r: setattr(r.request, "user", SimpleLazyObject(lambda: r.session())) if value == "user" else None
    )
    given = {"user": lambda r: r.request.user, "csrf_token": lambda r: SimpleLazyObject(r.csrf)}
    view = lambda r: r.render("{% uncached 'b' value=v %}", v=given.get(value, lambda r: r.request.csp_nonce)(r))  # noqa: E731
    site.page(view, scope="public")
    assert len({site.guest(name)().body for name in "abc"}) == 3


@pytest.mark.parametrize(("control", "life"), [("s-maxage=100", 100), ("max-age=0, s-maxage=200", 200)])
def test_a_filled_page_lives_as_long_as_its_view_allows(site, control, life):
    site.page(lambda r: Reply(r.csrf(), headers=(("Cache-Control", control),)), jitter=0)
    site.get()
    testing.advance(site.guard, life - 20)
    assert site.get().cache == HIT
    testing.advance(site.guard, 21)
    assert site.get().cache != HIT


def test_a_block_that_reads_what_its_view_left(site):
    site.templates["block.html"] = "{{ request.title }}"
    site.page(lambda r: setattr(r.request, "title", "tea") or r.render("{% uncached 'block.html' %}"))
    assert [(seen.body, "leaves request:title" in seen.cache) for seen in (site.get(), site.get())] == [
        ("tea", True)
    ] * 2


def test_a_block_that_fails_is_the_views_error(site):
    site.page(lambda r: r.render("{% uncached 'absent.html' %}"))
    assert [site.get().status for _ in range(2)] == [500, 500]
