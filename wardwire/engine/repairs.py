"""What an operator does when a feed was wrong: reprocess, merge, unmerge, rebuild."""

from collections.abc import Iterable, Iterator

import msgspec
from sqlalchemy import Connection, delete, func, select, update

from wardwire.adapters.files import Item
from wardwire.engine.charts import NotFound, find_patient
from wardwire.engine.clock import Clock, wall_time
from wardwire.engine.connections import SiteError
from wardwire.engine.filing import Filer
from wardwire.engine.intake import Arrival, Intake, record
from wardwire.engine.retention import INCOMPLETE
from wardwire.engine.site import Site
from wardwire.engine.store import audit, decisions, journal, tables
from wardwire.engine.store.journal import Entry
from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import chunks, get_setting
from wardwire.timeline.facts import Coding, Fact, Term
from wardwire.timeline.identity import Change, Identifier
from wardwire.timeline.instants import DAWN
from wardwire.timeline.reading import Chart, Problem
from wardwire.timeline.systems import CONCEPTS

_WALL = Clock()


def quarantined(site: Site, *, is_held: bool = True) -> list[tuple[Entry, list[Problem]]]:
    with site.database.read() as connection:
        held = journal.findings(connection, is_held=is_held)
        return [(entry, held[entry.seq]) for entry in journal.fetch(connection, held)]


def reprocess(site: Site, seqs: Iterable[int]) -> dict[int, list[Problem]]:
    """Read each entry again under today's settings, as a new entry, and say what is still wrong with it."""
    intake, outcome = Intake(site), {}
    for seq in seqs:
        with site.database.write() as connection:
            held = journal.findings(connection, is_held=True, seqs=[seq]).get(seq)
            if not held:
                raise NotFound(f"entry {seq} is not in quarantine")
            (entry,) = journal.fetch(connection, [seq])
            reading = intake.read_again(entry).reading
            if entry.is_damaged or reading.refused:
                outcome[seq] = held if entry.is_damaged else reading.problems
                continue
            again = msgspec.structs.replace(
                entry, repeats=entry.repeats or seq, received_at=wall_time(), is_refused=False
            )
            journal.release(connection, seq)
            audit.record(connection, "reprocess", detail=f"entry {seq}")
            _file(site, connection, Arrival(again, reading))
            outcome[seq] = journal.findings(connection, is_held=True, seqs=[again.seq]).get(again.seq, [])
    return outcome


def dismiss(site: Site, seqs: Iterable[int]) -> None:
    """Take entries off the quarantine list. They stay in the journal."""
    with site.database.write() as connection:
        for seq in seqs:
            if not journal.findings(connection, is_held=True, seqs=[seq]):
                raise NotFound(f"entry {seq} is not in quarantine")
            journal.release(connection, seq)
            audit.record(connection, "dismiss from quarantine", detail=f"entry {seq}")


def relink(site: Site, retired: str, survivor: str, *, undo: bool, clock: Clock = _WALL) -> None:
    """Merge one record into another, or undo that. It is journaled like a message that said so."""
    with site.database.write() as connection:
        patients = site.patients(connection)
        other, main = (Identifier(find_patient(patients, name)) for name in (retired, survivor))
        is_joined = other.alias in patients.register.person(main.alias).aliases
        if is_joined != undo or other == main:
            raise NotFound(f"{retired} and {survivor} are {'already' if is_joined else 'not'} one patient")
        audit.record(connection, "unmerge" if undo else "merge", other.alias, main.alias)
        chart = Chart([main], changes=[Change("unmerge" if undo else "merge", (other,))])
        patients = _file(
            site, connection, Intake(site, clock).receive(Item("operator", msgspec.json.encode(chart)), "operator")
        )
        if undo and other.alias in patients.register.person(main.alias).aliases:
            raise NotFound(f"{retired} and {survivor} are joined through another record; undo that merge instead")


def opt_out(site: Site, name: str, *, undo: bool, clock: Clock = _WALL) -> None:
    """Record that a patient declines screening, or no longer does."""
    with site.database.write() as connection:
        now = site.now(connection) if clock is _WALL else clock.now()
        term = Term("observation", "operator", (Coding(CONCEPTS, "screening_opt_out"),))
        answer = Fact(
            "observation", f"operator|opt out|{clock.now()}", term, "final", now, text="No" if undo else "Yes"
        )
        chart = Chart([Identifier(find_patient(site.patients(connection), name))], [answer])
        audit.record(connection, "undo opt-out" if undo else "opt out", chart.identifiers[0].alias)
        _file(site, connection, Intake(site, clock).receive(Item("operator", msgspec.json.encode(chart)), "operator"))


def _file(site: Site, connection: Connection, arrival: Arrival) -> Patients:
    """File at once, and have the service look again at each patient who has a current result."""
    patients = site.patients(connection)
    filer = Filer(site.config.limits.future_minutes)
    for filed in filer.file(connection, patients, site.mapper(connection), record(connection, [arrival])):
        ends = (end for link in filed.links if link.joins for end in (link.alias, link.to))
        for alias in {*ends, *(fact.alias for fact in filed.facts)}:
            for name in site.models:
                decisions.schedule_by(connection, patients.ids[alias], name, DAWN)
    return patients


def rebuild(site: Site) -> Iterator[int]:
    """Make the timelines again from the journal, under today's settings. All or nothing, and nothing is sent.

    Yields each entry's seq as it goes.
    """
    intake, filer = Intake(site), Filer(site.config.limits.future_minutes)
    entries = tables.journal.c
    with site.held(), site.database.write() as connection:
        if journal.waiting(connection, 1):
            raise SiteError("there is a backlog; let `wardwire serve` work through it first")
        if get_setting(connection, INCOMPLETE):
            raise SiteError(
                "messages have been pruned or purged, so a rebuild would lose the facts that came from them"
            )
        audit.record(connection, "rebuild")
        for table in (
            tables.mention,
            tables.stray,
            tables.fact,
            tables.link,
            tables.referent,
            tables.waiting,
            tables.tube,
        ):
            connection.execute(delete(table))
        connection.execute(
            delete(tables.tally).where(tables.tally.c.family.in_(("facts", "stray", "set_aside", "skipped", "notes")))
        )
        connection.execute(update(tables.alias).values(is_known=False))
        mapper = site.mapper(connection)
        for seqs in chunks(
            list(
                connection.scalars(
                    select(entries.seq).where(~entries.is_refused, func.length(entries.raw) > 0).order_by(entries.seq)
                )
            ),
            500,
        ):
            arrivals = [intake.read_again(entry) for entry in journal.fetch(connection, seqs)]
            filer.file(connection, site.patients(connection), mapper, arrivals)
            problems = ((entry.seq, problem) for entry, reading in arrivals for problem in reading.problems)
            journal.add_findings(connection, problems, is_held=True)
            yield from seqs
        journal.drop_repeated_findings(connection)
