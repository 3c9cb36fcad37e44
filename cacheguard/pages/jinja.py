"""`{% uncached %}` in Jinja, for both frameworks."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from cacheguard.pages.blocks import fill_blocks_after, fill_blocks_in
from cacheguard.pages.callers import frames_from, is_jinja_template
from cacheguard.pages.gaps import Block
from cacheguard.runtime.flow import is_yielded_after_one_call

_SUPER, _KEEPS_OUTPUT = "BlockReference.__call__", "_get_default_module"
_WITHOUT_CONTEXT = (
    "The uncached block {!r} is in a template that is included or imported without context. Jinja would show one "
    "visitor's output to all: include it with context."
)


def jinja_extension(render: Callable[[Block], str]) -> type:
    from jinja2 import TemplateRuntimeError, ext, nativetypes, nodes

    class UncachedTag(ext.Extension):
        tags = {"uncached"}

        def __init__(self, environment: Any) -> None:
            super().__init__(environment)
            join = environment.concat

            def concat(pieces: Iterable[str]) -> str:
                if type(pieces) is list:  # the end of a macro, a `{% set %}` or a `{% filter %}`
                    return fill_blocks_in(join(pieces))
                return join(pieces) if _is_printed_super(sys._getframe(1)) else fill_blocks_after(join, pieces)

            if not isinstance(environment, nativetypes.NativeEnvironment):  # that would parse a marker
                environment.concat = concat

        def parse(self, parser: Any) -> nodes.Node:
            line, template, pairs = next(parser.stream).lineno, parser.parse_expression(), []
            while parser.stream.current.type != "block_end":
                parser.stream.skip_if("comma")
                name = parser.stream.expect("name").value
                parser.stream.expect("assign")
                pairs.append(nodes.Pair(nodes.Const(name), parser.parse_expression()))
            call = self.call_method("render", [template, nodes.Dict(pairs)])
            return nodes.CallBlock(call, [], [], []).set_lineno(line)  # unlike an Output, it skips `finalize`

        def render(self, template: str, values: dict[str, Any], caller: object) -> str:
            if any(frame.f_code.co_name.startswith(_KEEPS_OUTPUT) for frame in frames_from(sys._getframe())):
                raise TemplateRuntimeError(_WITHOUT_CONTEXT.format(template))
            return render(Block(str(template), values))

    return UncachedTag


def obstacle_in_jinja(frames: list[FrameType]) -> str:
    """A template, its blocks and its includes are generators. Anything else returns its text to an expression."""
    for frame in itertools.dropwhile(lambda frame: not is_jinja_template(frame), frames):
        if is_jinja_template(frame):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                return "a macro"
        elif not (_is_printed_super(frame) or _is_call(frame) or frame.f_globals is globals()):
            return frame.f_code.co_qualname
    return "" if any(map(is_jinja_template, frames)) else "another template language"


def _is_call(frame: FrameType) -> bool:
    return frame.f_code.co_qualname in ("Context.call", "SandboxedEnvironment.call")


def _is_printed_super(frame: FrameType) -> bool:
    """Whether this is a plain `{{ super() }}`."""
    if frame.f_code.co_qualname != _SUPER:
        return False
    caller = frame.f_back
    while caller and _is_call(caller):
        caller = caller.f_back
    return bool(caller and is_jinja_template(caller) and is_yielded_after_one_call(caller.f_code, caller.f_lasti))
