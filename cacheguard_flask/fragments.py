"""The Jinja tags: {% cache ttl_or_policy, "name", value, … %} … {% endcache %}, and {% uncached %}."""

from collections.abc import Callable
from typing import Any

from flask import render_template
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from markupsafe import Markup

from cacheguard.adapter import Block, digest, jinja_extension, key_text, note_body, obstacle_in_jinja, uncached

from . import private
from .host import current_site


class CacheTag(Extension):
    tags = {"cache", "guarded_cache"}
    priority = 50  # the last extension to claim a tag gets it, so Flask-Caching (100) keeps {% cache %} if it is there

    def parse(self, parser: Parser) -> nodes.Node:
        opening = next(parser.stream)
        policy, parts = parser.parse_expression(), []
        while parser.stream.skip_if("comma"):
            parts.append(parser.parse_expression())
        if not parts:
            if not parser.name:
                parser.fail("A cached fragment outside a template file needs a name.", opening.lineno)
            parts = [nodes.Const(f"{parser.name}:{opening.lineno}:{parser.free_identifier().name}")]
        body = parser.parse_statements((f"name:end{opening.value}",), drop_needle=True)
        return nodes.CallBlock(self.call_method("render", [policy, nodes.List(parts)]), [], [], body).set_lineno(
            opening.lineno
        )

    def render(self, policy: Any, parts: list[Any], caller: Callable[[], str]) -> Markup:
        key = f"template.cache.{parts[0]}" + (f".{digest(key_text(parts[1:]))}" if parts[1:] else "")
        # A fragment is a closure over one request's template context, so it never renders in the background.
        fields: Any = {"background": False, **({"ttl": None} if policy is None else {})}
        return Markup(current_site().guard.get_or_load(key, lambda: str(caller()), policy, **fields))


def render_block(block: Block) -> str:
    return render_template(block.template, **block.values)


UncachedTag = jinja_extension(lambda block: uncached(block, render_block, obstacle_in_jinja))
private.watch_bodies(note_body)
