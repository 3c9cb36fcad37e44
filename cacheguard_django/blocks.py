"""When an `uncached` block can wait for the end of its template."""

from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any

from django.template import Node, defaulttags, library, loader_tags
from django.template.base import FilterExpression, VariableNode
from django.template.loader import render_to_string
from django.templatetags import i18n, l10n, tz
from django.utils.timezone import get_current_timezone
from django.utils.translation import get_language

from cacheguard.adapter import (
    MONITORS,
    OTHER_LOCALE,
    PASS_TEMPLATES_ON,
    Block,
    fill_blocks_after,
    note_body,
    rendering,
    uncached,
)

from . import private
from .host import current_locale, in_locale
from .served import served

_ENGINE = ("django.template.", "django.templatetags.", "django.test.", "cacheguard_", *MONITORS, *PASS_TEMPLATES_ON)
_PRINT_THEIR_CONTENT = frozenset({
    loader_tags.BlockNode, loader_tags.ExtendsNode, loader_tags.IncludeNode, library.InclusionNode,
    defaulttags.AutoEscapeControlNode, defaulttags.ForNode, defaulttags.IfNode, defaulttags.WithNode,
    getattr(defaulttags, "PartialDefNode", None), getattr(defaulttags, "PartialNode", None),  # from Django 6
    i18n.LanguageNode, l10n.LocalizeNode, tz.LocalTimeNode, tz.TimezoneNode, VariableNode,
})  # fmt: skip


def render_block(block: Block, request: Any) -> str:
    return render_to_string(block.template, dict(block.values), request)


def uncached_block(block: Block, request: Any, obstacle: Callable[[list[FrameType]], str]) -> str:
    whole, recorder = served.get(), rendering.get()
    request = private.django_request(request) if request else whole and whole.request  # which a hit has too
    locale = get_language(), get_current_timezone()
    if recorder and recorder.locale != current_locale():
        recorder.refuse(OTHER_LOCALE)

    def any_obstacle(frames: list[FrameType]) -> str:  # a hit renders the block for its own request
        return "another request" if whole and request is not whole.request else obstacle(frames)

    def render(block: Block) -> str:
        with nullcontext() if locale == (get_language(), get_current_timezone()) else in_locale(*locale):
            return render_block(block, request)

    return uncached(block, render, any_obstacle)


def obstacle_in_django(frames: list[FrameType]) -> str:
    """The first tag or function around the block that may not print its content as it is."""
    owners = [frame.f_locals.get("self") for frame in frames]
    tag, *around = dict.fromkeys(each for each in owners if isinstance(each, Node | FilterExpression))
    if getattr(tag, "target_var", None):
        return "a variable"
    for each in around:
        if isinstance(each, FilterExpression):
            if each.token != "block.super" or not any(_prints(node, each) for node in around):
                return each.token
        elif type(each) not in _PRINT_THEIR_CONTENT and not each.__module__.startswith(PASS_TEMPLATES_ON):
            return type(each).__name__
    modules = (f"{frame.f_globals.get('__name__')}." for frame in frames)
    return next((module.rstrip(".") for module in modules if not module.startswith(_ENGINE)), "")


def _prints(node: Any, expression: FilterExpression) -> bool:
    return type(node) is VariableNode and node.filter_expression is expression


private.around_templates(fill_blocks_after)
private.watch_bodies(note_body)
