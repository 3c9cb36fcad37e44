"""Spans for OpenTelemetry. They are made only inside a span of the site's that is being recorded."""

import contextlib
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

_API, _modules = "opentelemetry.trace", sys.modules
NO_SPAN = contextlib.nullcontext()


def is_recording() -> bool:
    return (
        _API in _modules
        and hasattr(api := _modules[_API], "set_tracer_provider")
        and api.get_current_span().is_recording()
    )


def span(name: str, attributes: Mapping[str, Any], is_client: bool = False) -> AbstractContextManager[object]:
    if not is_recording():
        return NO_SPAN
    api = _modules[_API]
    kind = api.SpanKind.CLIENT if is_client else api.SpanKind.INTERNAL
    return api.get_tracer("cacheguard").start_as_current_span(name, kind=kind, attributes=attributes)
