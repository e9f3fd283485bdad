"""A fact as the JSON that users see."""

from typing import Any

from wardwire.timeline.facts import Alias, Fact
from wardwire.timeline.instants import NEVER, Instant, iso

_SHOWN_FLAGS = frozenset({"date_only", "repeated_hour", "time_of_message", "known_at_estimated", "known_at_import"})


def _time(instant: Instant | None) -> str | None:
    return None if instant is None or instant == NEVER else iso(instant)


def fact_document(patient: Alias, fact: Fact) -> dict[str, Any]:
    coding = fact.term.coding
    document = {
        "patient": str(patient),
        "kind": fact.kind,
        "concept": fact.concept,
        "code": coding.code or None,
        "system": coding.system or None,
        "value": fact.value,
        "comparator": fact.comparator,
        "unit": fact.unit,
        "text": fact.text,
        "status": fact.status or None,
        "observed_at": _time(fact.observed_at),
        "known_at": _time(fact.known_at),
    }
    further = {
        "ended_at": _time(fact.ended_at),
        "display": coding.display or fact.term.display,
        "source": fact.term.source,
        "encounter": fact.encounter,
        "groups": sorted(fact.groups),
        "set_aside": fact.set_aside,
        "details": {name: detail for name, detail in fact.details.items() if detail},
        "flags": [flag for flag in fact.flags if flag in _SHOWN_FLAGS],
        "entry": fact.entry,
    }
    return document | {name: value for name, value in further.items() if value}
