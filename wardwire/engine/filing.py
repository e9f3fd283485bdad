"""From readings to stored facts, a batch at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace
from sqlalchemy import Connection

from wardwire.engine.intake import Arrival
from wardwire.engine.store import facts as stored
from wardwire.engine.store import journal, strays, tables, tubes
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.journal import Entry
from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import count, insert_rows
from wardwire.mappings.mapper import Mapper
from wardwire.timeline.facts import Alias, Fact, Kind
from wardwire.timeline.identity import AsOf, Identifier, Link
from wardwire.timeline.instants import DAWN, MINUTE, NEVER
from wardwire.timeline.reading import Chart, Problem, Referent, Refusal
from wardwire.timeline.references import complete
from wardwire.timeline.registration import qualified, register_chart
from wardwire.timeline.versions import revision_order

_REMEMBERED_PATIENTS = 50_000
# These say that something has happened. An order, an appointment or a planned stay may well lie ahead.
_EVENTS = frozenset({"observation", "medication"})


@dataclass
class Filed:
    """What one entry added."""

    entry: Entry
    facts: list[Fact] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    revised: set[str] = field(default_factory=set)  # keys that already had a version
    new_kinds: list[Kind] = field(default_factory=list)  # of the facts that had none
    problems: list[Problem] = field(default_factory=list)
    about: set[Alias] = field(default_factory=set)

    @property
    def relinked(self) -> list[Alias]:
        return [end for link in self.links if link.joins for end in (link.alias, link.to)]

    @property
    def aliases(self) -> list[Alias]:
        """Those whose timelines it may change."""
        return list(dict.fromkeys([fact.alias for fact in self.facts] + self.relinked))


class Filer:
    """Remembers what it has stored. After a rollback, make a new one."""

    def __init__(self, future_minutes: float) -> None:
        self.facts = Facts()
        self._leeway = round(future_minutes * MINUTE)
        self._restated: dict[Alias, Fact] = {}

    def file(
        self, connection: Connection, patients: Patients, mapper: Mapper, arrivals: Sequence[Arrival]
    ) -> list[Filed]:
        charts = [chart for _, reading in arrivals for chart in reading.charts]
        patients.load(alias for chart in charts for alias in _aliases(chart))
        arrived = {referent.key: referent for _, reading in arrivals for referent in reading.referents}
        referents = dict(arrived)
        wanted = {key for chart in charts for fact in chart.earlier + chart.facts for key in fact.references.values()}
        stored.load_referents(connection, wanted, referents)

        identifiers: list[Identifier] = []
        bench = tubes.Bench(connection, patients)
        batch = [self._register(arrival, patients, referents, identifiers, bench) for arrival in arrivals]
        patients.save(identifiers, [link for filed in batch for link in filed.links])
        counts = Counter[tuple[str, str]]()
        self._relate_versions(connection, patients, arrivals, batch, counts)
        self._complete_waiting(connection, patients, arrivals, batch, referents, arrived)
        self.facts.add(connection, [fact for filed in batch for fact in filed.facts], patients.ids)

        counts.update(("facts", kind) for filed in batch for kind in filed.new_kinds)
        facts = [fact for filed in batch for fact in filed.facts]
        unmapped = [(fact, reason) for fact in facts if (reason := mapper.why_unmapped(fact))]
        counts.update(("set_aside", reason) for _, reason in unmapped)
        orders = (
            it
            for it in facts
            if it.kind == "order" and it.term.domain == "test" and not mapper.meaning(it.term).concept
        )
        strays.add(connection, self.facts, [*(fact for fact, _ in unmapped), *orders])
        mentions = {
            (patients.ids[alias], filed.entry.seq)
            for filed in batch
            for alias in filed.about.union([it.alias for it in filed.facts])
        }
        insert_rows(connection, tables.mention, ("alias_id", "seq"), sorted(mentions))
        for entry, reading in arrivals:
            if entry.repeats is None and (reading.skipped or reading.notes):
                counts.update({("skipped", reason): n for reason, n in reading.skipped.items()})
                counts.update({("notes", note): n for note, n in reading.notes.items()})
        journal.add_findings(
            connection, ((it.entry.seq, problem) for it in batch for problem in it.problems), is_held=True
        )
        self._flag(connection, batch, counts)
        count(connection, counts)
        return batch

    def _register(
        self,
        arrival: Arrival,
        patients: Patients,
        referents: dict[str, Referent],
        identifiers: list[Identifier],
        bench: tubes.Bench,
    ) -> Filed:
        entry, reading = arrival
        filed = Filed(entry)
        for chart in reading.charts:
            facts = [
                self._dated(fact, entry) for fact in (chart.facts if entry.is_live else chart.earlier + chart.facts)
            ]
            own = next((fact for fact in facts if fact.kind == "patient"), None)
            # What joins identifiers is known when the message is; for a Patient in history, that is always.
            known_at = entry.received_at if entry.is_live else chart.known_at
            stated_at = own.revised_at if own and own.revised_at != DAWN else entry.received_at
            try:
                if chart.specimen:
                    chart = bench.identify(
                        chart, entry.received_at if entry.is_live else reading.sent_at or entry.received_at
                    )
                registration = register_chart(patients.register, chart, AsOf(known_at, entry.seq), stated_at)
            except Refusal as refused:
                filed.problems.append(refused.problem)
                continue
            identifiers += registration.identifiers
            filed.links += registration.links
            filed.about.add(registration.alias)
            for fact in facts:
                fact.alias = registration.alias
                if problem := self._from_the_future(fact, entry, chart):
                    filed.problems.append(problem)
                elif not (fact.kind == "patient" and self._is_repeated(fact)):
                    filed.facts.append(complete(fact, referents) if fact.references else fact)
        bench.note(filed.facts)
        return filed

    def _dated(self, fact: Fact, entry: Entry) -> Fact:
        """A reader dates a fact as history. Live, we know better: it is known when it arrives."""
        fact = replace(fact, entry=entry.repeats or entry.seq, seq=entry.seq)
        if entry.is_live:
            fact.known_at, fact.opened_at = entry.received_at, None
            if "known_at_estimated" in fact.flags:
                fact.flags = tuple(flag for flag in fact.flags if flag != "known_at_estimated")
            if fact.revised_at == DAWN:
                fact.revised_at = entry.received_at
            if fact.observed_at is None and fact.kind == "observation" and entry.received_at != DAWN:
                fact.observed_at, fact.flags = entry.received_at, (*fact.flags, "time_of_message")
        elif fact.known_at == NEVER:
            fact.known_at, fact.flags = entry.received_at, (*fact.flags, "known_at_import")
        return fact

    def _from_the_future(self, fact: Fact, entry: Entry, chart: Chart) -> Problem | None:
        if not entry.is_live or fact.kind not in _EVENTS or fact.observed_at is None or fact.status == "withdrawn":
            return None
        ahead = fact.observed_at - entry.received_at
        if ahead <= self._leeway:
            return None
        text = f"{fact.kind} {fact.term.coding.code} is dated {ahead // MINUTE} minutes after it arrived"
        return Problem(
            "future", f"{text}; check the sender's clock and time zone", chart.place if fact.is_resource else ""
        )

    def _is_repeated(self, fact: Fact) -> bool:
        """Every message has a PID. One that says what the last one did, and no earlier, adds nothing."""
        last = self._restated.get(fact.alias)
        if "restated" not in fact.flags:
            return False
        if last and last.details == fact.details and last.known_at <= fact.known_at and last.seq <= fact.seq:
            return True
        if len(self._restated) >= _REMEMBERED_PATIENTS:
            self._restated.clear()
        self._restated[fact.alias] = fact
        return False

    def _relate_versions(
        self,
        connection: Connection,
        patients: Patients,
        arrivals: Sequence[Arrival],
        batch: list[Filed],
        counts: Counter[tuple[str, str]],
    ) -> None:
        """Note which facts are revisions. A resource that is deleted, or moved, leaves its chart."""
        keys = {fact.key for filed in batch for fact in filed.facts} | {
            key for _, it in arrivals for key in it.deletions
        }
        holders = stored.holders(connection, keys)
        unsaved: defaultdict[str, list[Fact]] = defaultdict(list)

        def versions(key: str) -> list[Fact]:
            return self.facts.by_key(connection, patients, [key]) + unsaved[key]

        for (entry, reading), filed in zip(arrivals, batch, strict=True):
            markers: list[Fact] = []
            filed.revised = {
                fact.key
                for fact in filed.facts
                if (held_by := holders.get(fact.key)) and (fact.is_resource or patients.ids[fact.alias] in held_by)
            }
            filed.new_kinds = [
                fact.kind for fact in filed.facts if fact.key not in filed.revised and not fact.moves_later
            ]
            for fact in filed.facts:
                held_by, alias_id = holders.setdefault(fact.key, set()), patients.ids[fact.alias]
                if held_by and fact.is_resource and held_by != {alias_id}:
                    markers += _moved(fact, versions(fact.key))
                held_by.add(alias_id)
                unsaved[fact.key].append(fact)
            for key in reading.deletions:
                markers += (found := _deleted(versions(key), entry))
                counts["skipped", "delete of a resource that is not on a timeline"] += not found
            filed.facts += markers
            filed.revised.update(marker.key for marker in markers)
            for marker in markers:
                unsaved[marker.key].append(marker)

    def _complete_waiting(
        self,
        connection: Connection,
        patients: Patients,
        arrivals: Sequence[Arrival],
        batch: list[Filed],
        referents: dict[str, Referent],
        arrived: dict[str, Referent],
    ) -> None:
        """Add a fuller version of each stored fact that waited for a referent in this batch."""
        waited = stored.save_referents(connection, arrived)
        if not waited:
            return
        bringer = {
            it.key: filed for (_, reading), filed in zip(arrivals, batch, strict=True) for it in reading.referents
        }
        # Of a version that has been completed before, only the fullest copy.
        fullest = {
            (it.key, it.entry, it.part, it.moves_later, it.alias): it
            for it in self.facts.by_key(connection, patients, waited)
        }
        stored.load_referents(connection, (key for it in fullest.values() for key in it.references.values()), referents)
        still_waiting = []
        for fact in fullest.values():
            fuller = complete(fact, referents)
            if fuller == fact:
                still_waiting.append(fact)
                continue
            filed = max((bringer[key] for key in waited[fact.key]), key=lambda it: it.entry.seq)
            fuller.seq = max(fact.seq, filed.entry.seq)
            if filed.entry.is_live:
                fuller.known_at, fuller.opened_at = max(fuller.known_at, filed.entry.received_at), None
            filed.facts.append(fuller)
            filed.revised.add(fuller.key)
        stored.keep_waiting(connection, still_waiting)

    def _flag(self, connection: Connection, batch: list[Filed], counts: Counter[tuple[str, str]]) -> None:
        """Oddities for a person to look at, in entries that were used all the same."""
        reused = journal.reused_control_ids(connection, [filed.entry for filed in batch])
        flags = [
            (
                seq,
                Problem(
                    "structure", f"the control id was used before, by entry {first}, on other content", "MSH[1]-10"
                ),
            )
            for seq, first in reused.items()
        ]
        disputes = [
            (
                it.seq,
                Problem(
                    "identity", f"its {it.alias.authority} identifier is another patient's too; they were not joined"
                ),
            )
            for filed in batch
            for it in filed.links
            if it.kind == "disputed"
        ]
        counts.update({("notes", "reused control id"): len(flags), ("notes", "shared identifier"): len(disputes)})
        journal.add_findings(connection, flags + disputes, is_held=False)


def _aliases(chart: Chart) -> Iterator[Alias]:
    for identifier in (*chart.identifiers, *(other for change in chart.changes for other in change.others)):
        yield identifier.alias
        if identifier.issuer:
            yield qualified(identifier).alias


def _moved(fact: Fact, earlier: list[Fact]) -> list[Fact]:
    """Tell each chart of the version that the other has. Whichever version is the later then wins in both."""
    theirs = {old.alias: old for old in sorted(earlier, key=revision_order) if old.alias != fact.alias}
    markers = [replace(fact, alias=alias) for alias in theirs]
    markers += [
        replace(old, alias=fact.alias, seq=fact.seq, known_at=max(old.known_at, fact.known_at))
        for old in theirs.values()
        if revision_order(old) > revision_order(fact)
    ]
    return [
        replace(it, flags=("elsewhere",), value=None, text=None, details={}, references={}, opened_at=None)
        for it in markers
    ]


def _deleted(earlier: list[Fact], entry: Entry) -> list[Fact]:
    last = {old.alias: old for old in sorted(earlier, key=revision_order)}
    return [
        replace(
            old,
            status="withdrawn",
            known_at=max(entry.received_at, old.known_at),
            opened_at=None,
            revised_at=max(entry.received_at, *(it.revised_at for it in earlier)),
            entry=entry.seq,
            seq=entry.seq,
            references={},
        )
        for old in last.values()
    ]
