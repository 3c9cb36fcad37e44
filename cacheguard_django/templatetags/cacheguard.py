"""{% load cacheguard %}{% uncached "template" name=value %}"""

from typing import Any

from django import template
from django.utils.safestring import mark_safe

from cacheguard.adapter import Block

from ..blocks import obstacle_in_django, uncached_block

register = template.Library()


@register.simple_tag(takes_context=True)
def uncached(context: Any, name: str, /, **values: object) -> str:
    return mark_safe(uncached_block(Block(str(name), values), getattr(context, "request", None), obstacle_in_django))
