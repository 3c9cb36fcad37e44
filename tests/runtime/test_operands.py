"""Whether a function only hands a text on. Each gets it from `made()` or as `text`, and gives it to `respond`."""

import contextlib
import sys

import pytest

from cacheguard.runtime.flow import returns_result_of
from cacheguard.runtime.operands import only_hands_on

HANDS_ON = [
    "respond(made())",
    "return respond(made(), 404 if flag else 200, headers={'a': [flag, *flag]})",
    "respond((made(), 200))",
    "html = made(); other = html; respond(other)",
    "html = made(); html = respond(html); look(html)",
    "html = made()\nif flag: return look(html)\nrespond(html)",
    "html = made()\nif html is not None and isinstance(html, str): respond(html)",
    "with nothing(): html = made()\nrespond(html)",
    "for _ in 'ab': return respond(made())",
    "respond(text)",
    "text = respond(text); look(text)",
]
READS = [
    "respond(look(made()))",
    "respond(made().upper())",
    "respond(f'{made()}')",
    "respond(html := made(), look(html))",
    "html = made(); look([html]); respond(html)",
    "html = made(); respond(html); look(html)",
    "html = made(); respond(html); return html",
    "html = made(); flag.append(html); respond(html)",
    "html = made()\nif html: respond(html)",
    "html = made()\ntry: fail(html)\nexcept ValueError: respond(html)",
    "html = made()\ntry: respond(html)\nfinally: look(html)",
    "html = made(); look(lambda: html); respond(html)",
    "html = made(); look(locals()); respond(html)",
    "html = made(); isinstance(html.count('a') or None, int); respond(html)",
    "html = made()\nfor step in (look, respond): step(html)",
    "look(text); respond(text)",
    "html = text; text = text.lower(); look(text); respond(html)",
    "look(lambda: text); respond(text)",
]


@pytest.mark.parametrize("body", HANDS_ON + READS)
def test_only_hands_on(body):
    offsets = {}

    def noting(name):
        return lambda *args, **kwargs: offsets.update({name: sys._getframe(1).f_lasti}) or "text"

    names = {name: noting(name) for name in ("made", "respond")}
    names |= {"look": lambda thing: thing, "fail": int, "nothing": contextlib.nullcontext}
    exec("def view(text, flag):\n " + body.replace("\n", "\n "), names)
    names["view"]("text", [])
    assert only_hands_on(names["view"].__code__, offsets.get("made", ("text",)), offsets["respond"]) == (
        body in HANDS_ON
    )


@pytest.mark.parametrize(
    ("result", "is_untouched"), [("await view(*args)", True), ("(await view(*args)).upper()", False)]
)
def test_an_awaited_result_is_known_to_be_returned_untouched(result, is_untouched):
    exec(f"async def wrapper(*args): return {result}", names := {})
    assert returns_result_of(names["wrapper"].__code__, "view") == is_untouched
