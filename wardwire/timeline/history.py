"""All that we ever heard about a patient, and the timeline that it made at any one point."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from msgspec import structs

from wardwire.timeline.facts import VOID, Alias, Fact, Kind
from wardwire.timeline.identity import EVERYTHING, AsOf, Person, Register
from wardwire.timeline.instants import DAWN, DAY, MINUTE, Instant
from wardwire.timeline.twins import Lineage, shared_minutes, without_twins
from wardwire.timeline.versions import current, overlay, revision_order, threads

# Attaches concepts and converts units. One fact can become two, as "120/80" does.
Mapping: TypeAlias = Callable[[Fact], Sequence[Fact]]
T = TypeVar("T")
_MEASURED = frozenset({"observation", "medication"})
_COUNTLESS = _MEASURED | {"condition", "procedure"}


@dataclass(frozen=True)
class Timeline:
    """One person's current facts as they were known at `as_of`, in the order that they happened."""

    person: Person
    as_of: AsOf
    facts: Sequence[Fact]
    changed_at: Instant = DAWN  # when the last version or link behind it became known

    @property
    def now(self) -> Instant:
        return self.as_of.time

    @cached_property
    def _by_concept(self) -> dict[str | None, list[Fact]]:
        index: defaultdict[str | None, list[Fact]] = defaultdict(list)
        now = self.now
        for fact in self.facts:
            if fact.kind == "observation" and (fact.observed_at or DAWN) <= now:
                index[fact.concept].append(fact)
        return index

    @cached_property
    def _remembered(self) -> dict[object, Any]:
        return {}

    def remember(self, key: object, work_out: Callable[[], T]) -> T:
        """For an index of these facts that is asked for again and again."""
        if key not in self._remembered:
            self._remembered[key] = work_out()
        found: T = self._remembered[key]
        return found

    def series(self, concept: str) -> Sequence[Fact]:
        """The usable results of one concept."""
        return self._by_concept.get(concept, ())

    def latest(self, concepts: Iterable[str]) -> Instant:
        """When any of them was last measured; DAWN if never."""
        return max((it[-1].observed_at or DAWN for it in map(self.series, concepts) if it), default=DAWN)

    @cached_property
    def milestones(self) -> list[Fact]:
        """All but the results and doses, which are most of a chart."""
        return [fact for fact in self.facts if fact.kind not in _MEASURED]

    def of_kind(self, kind: Kind, group: str | None = None) -> list[Fact]:
        facts = self.facts if kind in _MEASURED else self.milestones
        return [fact for fact in facts if fact.kind == kind and (group is None or group in fact.groups)]

    @cached_property
    def patient(self) -> Fact | None:
        return next((fact for fact in self.milestones if fact.kind == "patient"), None)

    @property
    def has_died(self) -> bool:
        return bool(self.patient and self.patient.status == "deceased" and (self.patient.ended_at or DAWN) <= self.now)

    @cached_property
    def _born_on(self) -> int | None:
        """In days since 1970."""
        born = self.patient.details.get("birth_date") if self.patient else None
        return (date.fromisoformat((born + "-01-01")[:10]) - date(1970, 1, 1)).days if born else None

    def age_at(self, instant: Instant) -> float | None:
        return None if self._born_on is None else (instant // DAY - self._born_on) / 365.25

    def rewound(self, time: Instant) -> "Timeline":
        """The same facts at an earlier time: `time`, or when they last changed if that is later."""
        time = min(self.now, max(time, self.changed_at))
        return self if time == self.now else replace(self, as_of=AsOf(time, self.as_of.seq))


@dataclass
class History:
    """Every version filed under an alias or its relatives."""

    alias: Alias
    register: Register
    versions: Sequence[Fact]
    mapping: Mapping
    # A replay asks for hundreds of timelines from one history, and one differs little from the last.
    _mapped: dict[int, tuple[Fact, list[Lineage]]] = field(default_factory=dict)
    _last: dict[Alias, tuple[Person, list[Fact], list[Fact]]] = field(default_factory=dict)

    def timeline(self, as_of: AsOf = EVERYTHING) -> Timeline:
        (time, seq), person, (loners, others) = as_of, self.register.person(self.alias, as_of), self._sorted_out
        known, last = list(self._known(others, as_of)), self._last.get(self.alias)
        if last is None or last[:2] != (person, known):
            last = self._last[self.alias] = person, known, self._current(person, known)
        facts = [fact for fact in loners if fact.seq <= seq and fact.known_at <= time]
        if len(person.aliases) < len(self.register.relatives(self.alias)):
            facts = [fact for fact in facts if fact.alias in person.aliases]
        links = self.register.links(self.alias, as_of)
        changed_at = max([DAWN, *[fact.known_at for fact in facts + known], *(link.known_at for link in links)])
        # These are few, so looking up the place of each is quicker than a sort.
        merged, start = [], 0
        for fact in last[2]:
            at = 0 if fact.kind == "patient" else bisect_left(facts, _clinical_order(fact), start, key=_clinical_order)
            merged += [*facts[start:at], fact]
            start = at
        return Timeline(person, as_of, merged + facts[start:], changed_at)

    @cached_property
    def _sorted_out(self) -> tuple[list[Fact], Sequence[Fact]]:
        """Most facts have one version and can have no twin. These are mapped and put in order once; then the rest."""
        if any(link.kind == "move" for link in self.register.links(self.alias)):
            return [], self.versions
        copies, shared = Counter([fact.key for fact in self.versions]), shared_minutes(self.versions)
        loners: list[Fact] = []
        others = []
        for fact in self.versions:
            is_alone = (
                fact.kind in _COUNTLESS and copies[fact.key] == 1 and fact.opened_at is None and fact.status not in VOID
            )
            if (
                is_alone
                and "elsewhere" not in fact.flags
                and not (shared and (fact.kind, (fact.observed_at or 0) // MINUTE) in shared)
            ):
                loners += self.mapping(fact)
            else:
                others.append(fact)
        loners.sort(key=_clinical_order)
        return loners, others

    def _current(self, person: Person, known: list[Fact]) -> list[Fact]:
        lineages: list[Lineage] = []
        demographics: list[Fact] = []
        for thread in threads(known):
            if thread[0].kind == "patient":
                demographics += current(thread)
                continue
            for part in current(thread):
                if len(thread) == 1:
                    lineages += self._map(part)
                    continue
                earlier = [old.fact for version in thread for old in self._map(version)]
                lineages += [lineage for it in self._map(part) for lineage in _lineages(it.fact, earlier)]
        facts = [fact for fact in without_twins(lineages) if fact.status not in VOID]
        facts.sort(key=_clinical_order)
        if demographics := [fact for fact in demographics if fact.status not in VOID]:
            facts.insert(0, _one_patient(demographics, person))
        return facts

    @property
    def was_never_revised(self) -> bool:
        """Whether each earlier timeline is the last one, less what was not yet known."""
        first = min((it.known_at for it in self.versions if it.kind != "patient"), default=DAWN)
        keys = [(it.key, it.part) for it in self.versions if it.kind != "patient"]
        records = [it for it in self.versions if it.kind == "patient"]
        return (
            len(set(keys)) == len(keys)
            and all(link.kind == "same" and link.known_at <= first for link in self.register.links(self.alias))
            and all((it.details, it.status) == (records[0].details, records[0].status) for it in records)
            and min((it.known_at for it in records), default=first) <= first
        )

    def known(self, as_of: AsOf = EVERYTHING) -> Iterator[Fact]:
        """The person's versions, after any moves of a visit or an account between patients."""
        return self._known(self.versions, as_of)

    def _known(self, versions: Sequence[Fact], as_of: AsOf) -> Iterator[Fact]:
        time, seq = as_of
        facts: Iterable[Fact] = (
            fact if fact.known_at <= time else fact.unfinished()
            for fact in versions
            if fact.seq <= seq and fact.first_known_at <= time
        )
        for move in self.register.links(self.alias, as_of):
            if move.kind == "move":
                donor = self.register.person(move.alias, as_of).aliases
                facts = [
                    structs.replace(
                        fact,
                        alias=fact.alias if move.to in donor else move.to,
                        encounter=move.new_visit or fact.encounter,
                    )
                    if fact.alias in donor and _is_part_of(fact, move.visit, move.account)
                    else fact
                    for fact in facts
                ]
        aliases = self.register.person(self.alias, as_of).aliases
        return (fact for fact in facts if fact.alias in aliases)

    def _map(self, fact: Fact) -> list[Lineage]:
        """Holding the fact keeps its id() its own."""
        cached = self._mapped.get(id(fact))
        if cached is None:
            cached = self._mapped[id(fact)] = fact, [Lineage(it, []) for it in self.mapping(fact)]
        return cached[1]


def _lineages(fact: Fact, earlier: list[Fact]) -> list[Lineage]:
    if fact.status not in VOID or not earlier:
        return [Lineage(fact, [old for old in earlier if old.part == fact.part])]
    # A withdrawal need not repeat the parts that it takes back, and each of them may have a twin.
    parts = dict.fromkeys(old.part for old in earlier)
    return [Lineage(fact, [old for old in earlier if old.part == part]) for part in parts]


def _is_part_of(fact: Fact, visit: str, account: str) -> bool:
    return fact.encounter == visit if visit else fact.details.get("account") == account


def _clinical_order(fact: Fact) -> tuple[int, int, str, str]:
    return DAWN if fact.observed_at is None else fact.observed_at, fact.revised_at, fact.key, fact.part


def _one_patient(records: list[Fact], person: Person) -> Fact:
    """The surviving record's demographics, with gaps filled from the others. A death on any record stands."""
    records.sort(key=lambda fact: (fact.alias not in person.retired, revision_order(fact)))
    patient = overlay(records)
    death = next((fact for fact in reversed(records) if fact.status == "deceased"), None)
    return structs.replace(patient, status="deceased", ended_at=death.ended_at) if death else patient
