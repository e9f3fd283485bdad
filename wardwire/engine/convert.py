"""Files to facts without a store: every version as it was sent, mapped, under the name that its patient has."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from wardwire.adapters.files import Item
from wardwire.adapters.sources import Sources
from wardwire.engine.reader import OnProblem, Reader, Summary
from wardwire.mappings.mapper import Mapper
from wardwire.timeline.facts import Alias, Fact
from wardwire.timeline.identity import AsOf, Register
from wardwire.timeline.instants import DAWN
from wardwire.timeline.reading import Referent, Refusal
from wardwire.timeline.references import complete
from wardwire.timeline.registration import register_chart

_REFERRED_TO = (b'"Patient"', b'"Encounter"', b'"Medication"', b'"Specimen"', b'"Location"')


class Converter:
    def __init__(self, sources: Sources, priority: Sequence[str], mapper: Mapper, source: str) -> None:
        self._reader = Reader(sources, takes_test_data=True)
        self._register = Register(priority)
        self._referents: dict[str, Referent] = {}
        self._mapper, self._source = mapper, source
        self.summary = Summary()

    def look_ahead(self, items: Iterable[Item]) -> None:
        """Learn the patients, drugs and encounters that others refer to, so that no fact need be held back."""
        for item in items:
            if item.format == "row" or any(kind in item.raw for kind in _REFERRED_TO):
                reading = self._reader.read(item, self._source)
                self._referents.update({referent.key: referent for referent in reading.referents})
                for chart in reading.charts:
                    with suppress(Refusal):  # the second pass reports it
                        register_chart(self._register, chart, AsOf(DAWN, 0), DAWN)

    def convert(self, items: Iterable[Item], on_problem: OnProblem) -> Iterator[tuple[Alias, Fact]]:
        summary = self.summary
        for number, item in enumerate(items, 1):
            reading = self._reader.read(item, self._source)
            for chart in reading.charts:
                try:
                    alias = register_chart(self._register, chart, AsOf(DAWN, number), reading.sent_at or DAWN).alias
                except Refusal as refused:
                    reading.problems.append(refused.problem)
                    continue
                name = self._register.person(alias).name
                for fact in chart.facts:
                    summary.facts[fact.kind] += 1
                    for mapped in self._mapper(complete(fact, self._referents) if fact.references else fact):
                        yield name, mapped
            summary.read += bool(item.raw)
            summary.refused += bool(reading.problems)
            summary.add(reading)
            for problem in reading.problems:
                on_problem(item, problem)
