"""Puts a visitor's own tokens, nonces and blocks into the gaps of a page."""

from cacheguard.config.codecs import Codec
from cacheguard.pages.gaps import CSRF, decoded, in_header, is_token
from cacheguard.pages.mappings import own_dict
from cacheguard.pages.page import Page, charset
from cacheguard.pages.visit import Visit
from cacheguard.runtime.interruptions import reraise_interruption


def filled(page: Page, visit: Visit, codec: Codec) -> Page | None:
    """None if this request has nothing to put into a gap."""
    try:
        return _filled(page, visit, codec)
    except Exception as error:  # a class has been renamed, or a block fails, which its view may well catch
        reraise_interruption(error)
        return None


def _filled(page: Page, visit: Visit, codec: Codec) -> Page | None:
    blocks = [gap.values is not None and decoded(gap, codec) for gap in page.gaps]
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
                visit.render_block(block).encode(charset(headers)) if block else tokens[gap.name].encode(),
            ]
            start = gap.offset
    return page._replace(headers=headers, body=b"".join([*parts, page.body[start:]]))
