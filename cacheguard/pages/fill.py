"""Puts a visitor's own tokens, nonces and blocks into the gaps of a page."""

import re
from collections.abc import Mapping

from cacheguard.config.codecs import Codec
from cacheguard.pages.gaps import CSRF, Block, decoded, in_header, is_token
from cacheguard.pages.page import Headers, Page
from cacheguard.pages.visit import Visit
from cacheguard.pages.watch import own_dict
from cacheguard.runtime.interruptions import reraise_interruption

_CHARSET = re.compile(r'charset="?([\w-]+)', re.I).search


def filled(page: Page, visit: Visit, codec: Codec) -> Page | None:
    """None if this request has nothing to put into a gap."""
    try:
        blocks = [gap.values is not None and decoded(gap, codec) for gap in page.gaps]
    except Exception as error:  # a class has been renamed
        reraise_interruption(error)
        return None
    tokens = {gap.name: "" for gap in page.gaps if gap.values is None}
    for name in tokens:
        owner, _, attribute = name.partition(":")
        tokens[name] = visit.csrf_token() if name == CSRF else str(own_dict(visit.holders()[owner]).get(attribute))
        if not is_token(tokens[name]):
            return None
    parts, start, headers = [], 0, page.headers
    for gap, block in zip(page.gaps, blocks, strict=True):
        if gap.offset < 0:
            headers = tuple((name, value.replace(in_header(gap.name), tokens[gap.name])) for name, value in headers)
        else:
            parts += [
                page.body[start : gap.offset],
                _text(block, visit, headers) if block else tokens[gap.name].encode(),
            ]
            start = gap.offset
    return page._replace(headers=headers, body=b"".join([*parts, page.body[start:]]))


def with_blocks(body: bytes, headers: Headers, blocks: Mapping[str, Block], visit: Visit) -> bytes:
    """The body of the view's own response, which has its tokens already."""
    texts = {marker.encode(): _text(block, visit, headers) for marker, block in blocks.items()}
    return re.sub(b"|".join(map(re.escape, texts)), lambda marker: texts[marker[0]], body)


def _text(block: Block, visit: Visit, headers: Headers) -> bytes:
    charset = _CHARSET(next((value for name, value in headers if name.lower() == "content-type"), ""))
    return visit.render_block(block).encode(charset[1] if charset else "utf-8")
