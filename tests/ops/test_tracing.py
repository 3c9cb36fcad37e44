"""Spans, beside the real OpenTelemetry SDK and Sentry."""

import pytest

from tests.helpers import run_script

pytestmark = pytest.mark.slow


def test_loads_waits_and_redis_calls_are_spans_of_the_callers_trace(server):
    program = """
import sys, cacheguard
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.helpers import Source, start, waiting
guard, slow = cacheguard.Guard(sys.argv[1]), Source(held=True)
spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
start(guard.get_or_load, "slow", slow), slow.entered.wait()
assert not spans.get_finished_spans()
start(lambda: waiting(guard, 1) and False or slow.release())
with trace.get_tracer("site").start_as_current_span("request") as request:
    guard.get_or_load("session:hunter2", lambda: "hunter3"), guard.get_or_load("slow", slow)
    guard.get_or_load_many(["a", "b"], lambda keys: {})
seen = spans.get_finished_spans()
assert {span.context.trace_id for span in seen} == {request.context.trace_id}
print(sorted(span.name for span in seen), [dict(span.attributes) for span in seen])
"""
    output = run_script(program, server.url).stdout
    assert (output.count("'cacheguard load'"), "'cacheguard wait'" in output, "'EVALSHA'" in output) == (2, True, True)
    assert "session…" in output and "hunter" not in output


def test_sentrys_cache_spans(server):
    program = """
import sys, django, sentry_sdk
from django.conf import settings
from sentry_sdk.integrations.django import DjangoIntegration
settings.configure(CACHES={"default": {"BACKEND": "cacheguard_django.GuardedCache", "LOCATION": sys.argv[1]}})
sentry_sdk.init(dsn="", traces_sample_rate=1.0, integrations=[DjangoIntegration(cache_spans=True)])
django.setup()
from django.core.cache import cache
spans, original = [], sentry_sdk.start_span
with original(name="request"):
    sentry_sdk.start_span = lambda **given: spans.append(original(**given)) or spans[-1]
    cache.set("k", 1), cache.get("k"), cache.get_many(["no"])
    assert [cache.get_or_set("loaded", lambda: 5) for _ in range(2)] == [5, 5]
print([(span.get_attributes()["sentry.op"], span.get_attributes().get("cache.hit")) for span in spans])
"""
    gets = [("cache.get", is_hit) for is_hit in (True, False, False, True)]
    assert run_script(program, server.url).stdout.strip() == str([("cache.put", None), *gets])
