"""`{% uncached %}` for Django's Jinja2 backend."""

from cacheguard.adapter import jinja_extension, obstacle_in_jinja

from .blocks import uncached_block

UncachedTag = jinja_extension(lambda block: uncached_block(block, None, obstacle_in_jinja))
