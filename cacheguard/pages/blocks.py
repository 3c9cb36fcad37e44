"""`{% uncached %}`, for both template languages."""

from collections.abc import Callable, Mapping
from typing import Any

from cacheguard.pages.callers import is_called_by
from cacheguard.pages.gaps import Block
from cacheguard.pages.packages import FRAGMENT_CACHES
from cacheguard.pages.recorder import rendering
from cacheguard.read.leases import note_unshared, running_loads


def uncached(template: str, values: Mapping[str, Any], render: Callable[[], str], can_wait: bool = True) -> str:
    """A marker if a page is being rendered for the cache, or else the block's text."""
    recorder, loads = rendering.get(), running_loads()
    if recorder:
        is_in_fragment = (loads and not loads[-1].for_page) or is_called_by(FRAGMENT_CACHES)  # on any backend
        if can_wait and recorder.gaps.takes_blocks and not is_in_fragment:
            return recorder.gaps.marker(Block(str(template), values))
        recorder.refuse("caches or changes the text around an uncached block")
    note_unshared()
    return render()


def jinja_extension(render: Callable[[str, dict[str, Any]], str]) -> type:
    from jinja2 import ext, nodes
    from markupsafe import Markup

    class UncachedTag(ext.Extension):
        tags = {"uncached"}

        def parse(self, parser: Any) -> nodes.Node:
            line, template, pairs = next(parser.stream).lineno, parser.parse_expression(), []
            while parser.stream.current.type != "block_end":
                parser.stream.skip_if("comma")
                name = parser.stream.expect("name").value
                parser.stream.expect("assign")
                pairs.append(nodes.Pair(nodes.Const(name), parser.parse_expression()))
            return nodes.Output([self.call_method("render", [template, nodes.Dict(pairs)])]).set_lineno(line)

        def render(self, template: str, values: dict[str, Any]) -> Markup:
            return Markup(render(template, values))

    return UncachedTag
