"""A site's counts for Prometheus. They are read from the store at each scrape, so a restart does not reset them."""

from collections.abc import Iterator
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from wardwire.engine.site import Site
from wardwire.engine.status import status

_GAUGES = {
    "backlog": "Messages acknowledged and not yet mapped and scored",
    "quarantined": "Messages held, in whole or in part",
    "outbox_pending": "Results waiting to be sent",
    "backlog_seconds": "The age of the oldest message in the backlog",
    "dead_letters": "Results that were refused, or are held",
    "unmapped_codes": "Codes that reach no concept, and that the site has not said to ignore",
}
_COUNTERS = {"received": "Messages journaled", "resent": "Messages that came again unchanged"}
_LABELLED = {
    "facts": ("Facts filed", ("kind",)),
    "set_aside": ("Results that got no concept when they were filed", ("reason",)),
    "decisions": ("Decisions made", ("model", "result")),
    "deliveries": ("Results that have left the outbox", ("destination", "state")),
}


class SiteCollector(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        counts = status(self._site)
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"wardwire_{name}", text, counts[name])
        alarms = GaugeMetricFamily("wardwire_model_alarm", "1 if the last monitoring raised an alarm", labels=["model"])
        for model in counts["models"]:
            alarms.add_metric([model], model in counts["alarms"])
        yield alarms
        heard = GaugeMetricFamily(
            "wardwire_feed_heard_timestamp_seconds", "Each source's last message", labels=["source"]
        )
        for source, at in counts["last_heard"].items():
            heard.add_metric([source], datetime.fromisoformat(at).timestamp())
        yield heard
        yield GaugeMetricFamily(
            "wardwire_failing_connections", "Destinations and servers that are failing", len(counts["failing"])
        )
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"wardwire_{name}", text, counts[name])
        for name, (text, labels) in _LABELLED.items():
            family = CounterMetricFamily(f"wardwire_{name}", text, labels=labels)
            for key, total in counts[name].items():
                family.add_metric(key.split(" ", len(labels) - 1), total)
            yield family
