"""`{% uncached %}` for Django's Jinja2 backend."""

from cacheguard.adapter import jinja_extension

from .visit import uncached_block

UncachedTag = jinja_extension(uncached_block)
