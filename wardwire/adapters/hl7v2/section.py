"""The segments about one patient, with all that the message says about how to read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any

from wardwire.adapters.hl7v2 import datatypes
from wardwire.adapters.hl7v2.message import ABSENT, Segment
from wardwire.adapters.sources import Source, Sources
from wardwire.timeline.facts import Domain, Fact, Term
from wardwire.timeline.instants import DAWN, MINUTE, NEVER, Instant, When
from wardwire.timeline.reading import Cause, Reading, Refusal


def refusal(cause: Cause, text: str, segment: Segment, field: int = 0) -> Refusal:
    return Refusal(cause, text, segment.place(field), segment.line)


@dataclass
class Envelope:
    reading: Reading
    sources: Sources
    source: Source
    zone: tzinfo
    has_offset: bool  # in MSH-7, which makes it the default for the whole message
    message_type: str
    event: str
    known_at: Instant | None  # by the message's own account
    arrived_at: Instant | None  # None for history


@dataclass
class Section:
    envelope: Envelope
    segments: list[Segment]
    facts: list[Fact] = field(default_factory=list)
    patient: str = ""  # stands in a key for a missing order or visit number
    visit: str | None = None
    account: str = ""
    _keys: dict[object, int] = field(default_factory=dict)

    def first(self, name: str) -> Segment:
        for segment in self.segments:
            if segment.name == name:
                return segment
        return ABSENT

    def each(self, name: str, read: Callable[["Section", Segment], None]) -> None:
        for segment in self.segments:
            if segment.name == name:
                self.attempt(read, segment)

    def attempt(self, read: Callable[..., None], *arguments: Any) -> None:
        """Read one part. If it is refused, its neighbours are still read."""
        try:
            read(self, *arguments)
        except Refusal as refused:
            self.envelope.reading.problems.append(refused.problem)

    def skip(self, reason: str) -> None:
        self.envelope.reading.skipped[reason] += 1

    def note(self, oddity: str) -> None:
        self.envelope.reading.notes[oddity] += 1

    def time(self, segment: Segment, field: int, component: int = 1) -> When | None:
        text = segment.get(field, component)
        if not text:
            return None
        envelope = self.envelope
        try:
            moment, offset = datatypes.read_time(text, envelope.zone, envelope.reading.sent_at or envelope.arrived_at)
        except ValueError:
            raise refusal("datatype", "is not a time of the form YYYYMMDDHHMMSS+ZZZZ", segment, field) from None
        if not (offset or envelope.has_offset or envelope.source.timezone or envelope.sources.timezone):
            envelope.reading.notes["times without a zone, read as UTC"] = 1
        return moment

    def side_time(self, segment: Segment, field: int, component: int = 1) -> When | None:
        """A time that nothing clinical rests on, and so is not worth refusing its fact for."""
        try:
            return self.time(segment, field, component)
        except Refusal:
            self.note(f"{segment.name}-{field} is not a time, and was ignored")
            return None

    def time_or_message(self, moment: When | None, segment: Segment) -> When:
        if moment:
            return moment
        fallback = self.envelope.reading.sent_at or self.envelope.arrived_at
        if fallback is None:
            raise refusal("missing", "has no time, and neither has MSH-7", segment)
        return When(fallback, fallback, ("time_of_message",))

    def term(self, domain: Domain, segment: Segment, field: int, unit_field: int = 0, specimen: str = "") -> Term:
        unit = segment.raw(unit_field) if unit_field else ""
        source = self.envelope.reading.source
        return datatypes.term(domain, source, segment.delimiters, segment.raw(field), unit, specimen)

    def key(self, *parts: str, at: Instant | None = None) -> str:
        """A key for a fact. One that recurs in the message at the same time is numbered, so that both are kept."""
        key = "|".join(("hl7", *parts))
        self._keys[key, at] = count = self._keys.get((key, at), 0) + 1
        return key if count == 1 else f"{key}|#{count}"

    def add(self, fact: Fact, moment: When | None, revised_at: Instant | None = None) -> None:
        """Date a fact and put it in the chart."""
        envelope = self.envelope
        if moment:
            fact.observed_at = moment.at
            fact.flags += moment.flags
        if envelope.known_at is not None:
            fact.known_at = envelope.known_at
        elif moment or fact.kind == "patient":
            fact.known_at = moment.until + envelope.source.delay_minutes * MINUTE if moment else DAWN
            fact.flags += ("known_at_estimated",)
        else:
            fact.known_at = NEVER
        if fact.ended_at is not None and fact.ended_at > fact.known_at and fact.kind != "appointment":
            fact.opened_at, fact.known_at = fact.known_at, fact.ended_at
        fact.revised_at = revised_at or envelope.reading.sent_at or DAWN
        if fact.kind != "patient":
            fact.encounter = self.visit
            if self.account:
                fact.details["account"] = self.account
        self.facts.append(fact)
