import contextlib

from prometheus_client.parser import text_string_to_metric_families
from redis import RedisError

from cacheguard import prometheus
from cacheguard.runtime.io import SYNC, run


class Fleet:
    """Workers whose ticks the test drives, so that a second of traffic takes no second."""

    def __init__(self, *guards):
        self.guards, self.guard, self.alerts = list(guards), guards[0], []
        for guard in guards:
            guard.engine.reader.on_first_use = guard.engine.store.events.on_outage = lambda: None
            guard.parts.monitor._on_alert = self.alerts.append

    def ticks(self, count, traffic=lambda guard: None):
        for _ in range(count):
            for guard in self.guards:
                traffic(guard)
                guard.engine.clock.offset += 1
            with contextlib.suppress(RedisError):
                run(guard.engine.store.expire(SYNC, f"~cg:fleet1:{guard.engine.namespace}:turn", 0))
            for guard in self.guards:
                guard.parts.monitor.tick()

    def told(self, kind):
        return [alert.resolved for alert in self.alerts if alert.kind == kind]


def samples(guard, name):
    families = text_string_to_metric_families(prometheus.render(guard).decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def metric(guard, name):
    """Its samples, by the values of their labels other than the ledger's name."""
    return {
        " ".join(value for label, value in sample.labels.items() if label != "ledger"): sample.value
        for sample in samples(guard, name)
    }
