"""The parts of a page that are each visitor's own: CSRF tokens, CSP nonces and `uncached` blocks.

A gap is cut only where the page holds a random text that was made for this very render. Nobody could have known it
before, so no text that a visitor sends or has saved can pass for a gap.
"""

import base64
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from cacheguard.config.codecs import Codec
from cacheguard.runtime.interruptions import reraise_interruption

CSRF = "csrf"
AROUND_A_BLOCK = "caches or changes the text around an uncached block"
OTHER_LOCALE = "has an uncached block in another language or time zone than the request's"
NOT_STORABLE = "gives {} a value that cannot be stored"
is_token = re.compile(r"[A-Za-z0-9+/=._-]{16,}").fullmatch  # so it needs no escaping, in HTML or in a header
_PIECE = 12  # letters of a token that are taken to be a part of it, and not chance


class Gap(NamedTuple):
    offset: int  # in the body. -1 if it is only in a header, or asked for just to have its cookie set
    name: str  # CSRF, a nonce's attribute, or a template
    values: str | None = None  # of a template, encoded


class Block(NamedTuple):
    template: str
    values: Mapping[str, Any]


class Output(NamedTuple):
    """Of a template that has blocks."""

    marked: str
    filled: str  # with the texts that they have for this visitor
    stack: dict[FrameType, int]  # at the template's end: see output.py


class NotCut(Exception):
    """Its text says why the page cannot be stored."""


class Gaps:
    """Those of one render."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec  # the site's, for the values of blocks
        self.tokens: dict[str, str] = {}  # the name of each
        self.optional: set[str] = set()  # tokens that the page need not hold
        self.unprinted: set[str] = set()  # names that must be asked for on a hit all the same
        self.forbidden: set[str] = set()  # the visitor's own, but not made for this render
        self.blocks: dict[str, Block] = {}  # by marker
        self._encoded: dict[str, str | None] = {}  # their values. None if they cannot be stored
        self.beside_page: Callable[[], AbstractContextManager[object]] = nullcontext  # see Visit.for_the_page
        self._texts: set[str] = set()  # that the blocks have for this visitor
        self.outputs: list[Output] = []
        self.body = Output("", "", {})  # the one that a response was made of

    def add_block(self, marker: str, block: Block) -> None:
        self.blocks[marker], self._encoded[marker] = block, _encoded(block, self.codec)

    def texts_of(self, blocks: list[Callable[[], str]]) -> list[str]:
        with self.beside_page():
            texts = [render() for render in blocks]
        self._texts.update(map(str.strip, texts))
        return texts

    def with_markers(self, body: bytes, charset: str, rest: str) -> bytes:
        """The body must be the output of one template that had all the blocks, and the `rest` hold none of them."""
        if not self.blocks:
            return body
        marked, filled, _ = self.body
        is_whole = filled.encode(charset, "replace") == body and all(each in marked for each in self.blocks)
        if not is_whole or any(len(text) > 2 and text in rest for text in self._texts):
            raise NotCut(AROUND_A_BLOCK)
        return marked.encode(charset)

    def cut(self, body: bytes, headers: list[tuple[str, str]]) -> tuple[bytes, list[tuple[str, str]], tuple[Gap, ...]]:
        """The body and the headers without the visitor's own parts, and where those were."""
        kinds = {text.encode(): Gap(0, name) for text, name in self.tokens.items()}
        for text, block in self.blocks.items():
            if self._encoded[text] is None:
                raise NotCut(NOT_STORABLE.format(block.template))
            kinds[text.encode()] = Gap(0, block.template, self._encoded[text])
        pieces = re.split(b"(%s)" % b"|".join(map(re.escape, kinds)), body) if kinds else [body]
        gaps, offset = [Gap(-1, name) for name in sorted(self.unprinted)], 0
        for before, found in zip(pieces[::2], pieces[1::2], strict=False):
            gaps.append(kinds[found]._replace(offset=(offset := offset + len(before))))
        for token, name in self.tokens.items():
            if any(token in value for _, value in headers):
                headers = [(header, value.replace(token, in_header(name))) for header, value in headers]
                gaps.append(Gap(-1, name))
            elif token not in self.optional and token.encode() not in pieces:
                raise NotCut(_changes(name))
        body = b"".join(pieces[::2])
        given = pickle.dumps([block.values for block in self.blocks.values()])  # the site's codec may compress
        rest = (body + repr(headers).encode() + given).lower()
        for token, name in {**dict.fromkeys(self.forbidden, CSRF), **self.tokens}.items():
            if any(trace in rest for trace in _traces(token)):
                raise NotCut(_changes(name))
        return body, headers, tuple(gaps)


def in_header(name: str) -> str:
    return f"\n{name}\n"  # no framework lets a header hold a line break


def _changes(name: str) -> str:
    return f"changes or hides a {'CSRF token' if name == CSRF else 'CSP nonce'}"


def _traces(token: str) -> Iterator[bytes]:
    """Pieces by which it is still known after it was escaped, split, reversed or encoded. In lower case."""
    text = token.encode()
    forms = [text, text[::-1], text.hex().encode(), *(base64.b64encode(text[skip:])[:-4] for skip in range(3))]
    for form in forms:
        # Two letters of hex say as little as one of the others.
        size = 2 * _PIECE if form is forms[2] else _PIECE
        yield from [piece.lower() for piece in re.findall(b"[A-Za-z0-9]{%d}" % size, form)][: 8 if form is text else 2]
    yield from (text.lower(), text[::-1].lower())  # its dashes may leave no piece that is long enough


def _encoded(block: Block, codec: Codec) -> str | None:
    if not block.values:
        return ""
    try:
        copy = codec.loads(data := codec.dumps(dict(block.values)))
    except Exception as error:
        reraise_interruption(error)
        copy = {}
    # JSON would turn a text that is marked as safe into one that is not.
    if any(name not in copy or _kind(copy[name]) != _kind(value) for name, value in block.values.items()):
        return None
    return base64.b64encode(data).decode()


def _kind(value: object) -> object:
    if type(value) is dict:
        return {key: _kind(each) for key, each in value.items()}
    return list(map(_kind, value)) if type(value) is list else value.__class__


def decoded(gap: Gap, codec: Codec) -> Block:
    return Block(gap.name, codec.loads(base64.b64decode(gap.values)) if gap.values else {})
