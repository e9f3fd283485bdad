"""Handing each item to its adapter, and keeping count."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from wardwire.adapters import rows
from wardwire.adapters.astm import records as astm
from wardwire.adapters.fhir import reader as fhir
from wardwire.adapters.files import Item, is_too_intricate
from wardwire.adapters.hl7v2 import reader as hl7
from wardwire.adapters.hl7v2.header import peek, sender
from wardwire.adapters.sources import Sources
from wardwire.engine.faults import describe
from wardwire.timeline.instants import Instant
from wardwire.timeline.reading import Chart, Problem, Reading

log = logging.getLogger(__name__)

OnProblem: TypeAlias = Callable[[Item, Problem], None]

_TEST_MARKS = {"hl7": "MSH[1]-11", "fhir": "meta.security", "astm": "H[1]-12"}
_TEST_DATA = "the message is marked as test data, and this is a production site"


@dataclass
class Summary:
    read: int = 0
    resent: int = 0
    refused: int = 0  # in whole or in part
    facts: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, reading: Reading) -> None:
        if reading.skipped or reading.notes:
            self.skipped.update(reading.skipped)
            self.notes.update(reading.notes)


class Reader:
    def __init__(self, sources: Sources, *, takes_test_data: bool) -> None:
        self._sources = sources
        self._takes_test_data = takes_test_data

    def read(self, item: Item, source: str, request: str = "", arrived_at: Instant | None = None) -> Reading:
        """Never raises. An HL7 message names its own source."""
        if problem := item.problem or is_too_intricate(item.format, item.raw):
            return Reading(sender(peek(item.raw)) if item.format == "hl7" else source).refuse(problem)
        try:
            if item.format == "hl7":
                reading = hl7.read(item.raw, self._sources, arrived_at)
            elif item.format == "fhir":
                reading = fhir.read(item.raw, self._sources, source, request)
            elif item.format == "astm":
                reading = astm.read(item.raw, self._sources, source, arrived_at)
            elif item.format == "row":
                reading = rows.read(item.raw, self._sources)
            else:
                reading = Reading(source, "operator", charts=[msgspec.json.decode(item.raw, type=Chart)])
        except Exception as error:  # a fault of ours on one message must not stop the feed
            log.error("reading a message failed: %s", describe(error))
            return Reading(source).refuse(Problem("structure", f"Wardwire failed to read it: {describe(error)}"))
        if reading.is_test and not self._takes_test_data:
            reading.refuse(Problem("processing", _TEST_DATA, _TEST_MARKS.get(item.format, "")))
        return reading
