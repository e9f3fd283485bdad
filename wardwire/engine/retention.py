"""Letting go of old messages and decisions, and of one patient altogether.

An erased entry keeps its row and its digest, so a resend of it is still known for one.
"""

import re
from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, delete, func, select, update

from wardwire.engine.charts import find_patient
from wardwire.engine.clock import wall_time
from wardwire.engine.site import Site
from wardwire.engine.store import audit, tables
from wardwire.engine.store.journal import filed_through, mentions
from wardwire.engine.store.outbox import DEAD
from wardwire.engine.store.statements import chunks, put_setting
from wardwire.engine.store.tables import decision, finding, journal, mention, outbox
from wardwire.timeline.instants import DAY, Instant

INCOMPLETE = "journal_is_incomplete"  # a setting: some facts can no longer be made again from it
_AT_ONCE = 500
_HELD = select(finding.c.seq).where(finding.c.is_held)


def _erase(connection: Connection, seqs: Iterable[int]) -> None:
    for some in chunks(seqs, _AT_ONCE):
        connection.execute(
            update(journal).where(journal.c.seq.in_(some)).values(raw=b"", request="", origin="", control_id="")
        )
        connection.execute(update(finding).where(finding.c.seq.in_(some)).values(is_held=False))


def prune(site: Site, now: Instant) -> tuple[int, int]:
    """How many messages and decisions went. Timelines stay. It works in short transactions, beside the feed."""
    keep, database = site.config.retention, site.database
    numbers, seqs = [], []
    if keep.decision_days:
        waiting = select(outbox.c.decision).where(outbox.c.state.in_(("pending", *DEAD)))
        with database.read() as connection:
            numbers = list(
                connection.scalars(
                    select(decision.c.number).where(
                        decision.c.expires_at < now - keep.decision_days * DAY, decision.c.number.not_in(waiting)
                    )
                )
            )
        for some in chunks(numbers, _AT_ONCE):
            with database.write() as connection:
                connection.execute(delete(outbox).where(outbox.c.decision.in_(some)))
                connection.execute(delete(decision).where(decision.c.number.in_(some)))
    if keep.message_days:
        with database.read() as connection:
            kept = set(connection.scalars(_HELD))
            for cited in connection.scalars(select(decision.c.entries), execution_options={"yield_per": _AT_ONCE}):
                kept.update(msgspec.msgpack.decode(cited))
            old = select(journal.c.seq).where(
                journal.c.received_at < now - keep.message_days * DAY, func.length(journal.c.raw) > 0
            )
            seqs = [
                seq
                for seq in connection.scalars(old.where(journal.c.seq <= filed_through(connection)))
                if seq not in kept
            ]
        for some in chunks(seqs, _AT_ONCE):
            with database.write() as connection:
                _erase(connection, some)
                put_setting(connection, INCOMPLETE, "yes")
    if seqs or numbers:
        site.audit("prune", detail=f"{len(seqs)} messages, {len(numbers)} decisions")
    return len(seqs), len(numbers)


def purge(site: Site, name: str) -> int:
    """Remove a patient, with every record that was ever joined to theirs. Returns how many messages were erased."""
    with site.database.write() as connection:
        patients = site.patients(connection)
        alias = find_patient(patients, name)
        ids, relatives, link = patients.relative_ids(alias), patients.register.relatives(alias), tables.link.c
        seqs = set(connection.scalars(select(mention.c.seq).where(mention.c.alias_id.in_(ids))))
        if any(row.alias_id not in ids for row in mentions(connection, seqs)):
            put_setting(connection, INCOMPLETE, "yes")
        # What was refused, or is not yet filed, has no patient. It is known by having one of their identifiers in it.
        unfiled = journal.c.seq.in_(select(finding.c.seq)) | journal.c.seq.in_(select(tables.backlog.c.seq))
        pattern = re.compile(
            rb"(?<![A-Za-z0-9])(?:%s)(?![A-Za-z0-9])" % b"|".join(re.escape(it.value.encode()) for it in relatives)
        )
        found = connection.execute(
            select(journal.c.seq, journal.c.raw).where(unfiled, journal.c.seq.not_in(select(mention.c.seq)))
        )
        seqs.update(seq for seq, raw in found if pattern.search(raw))
        _erase(connection, seqs)
        connection.execute(
            delete(tables.backlog).where(
                tables.backlog.c.seq.in_(
                    select(journal.c.seq).where(journal.c.seq == tables.backlog.c.seq, func.length(journal.c.raw) == 0)
                )
            )
        )

        theirs, keys = decision.c.alias_id.in_(ids), select(tables.fact.c.key).where(tables.fact.c.alias_id.in_(ids))
        connection.execute(delete(outbox).where(outbox.c.decision.in_(select(decision.c.number).where(theirs))))
        connection.execute(
            delete(tables.task).where(tables.task.c.episode.in_(select(decision.c.episode).where(theirs)))
        )
        connection.execute(delete(tables.waiting).where(tables.waiting.c.fact_key.in_(keys)))
        connection.execute(delete(tables.referent).where(tables.referent.c.key.in_(keys)))
        # Account and social security numbers, unless another patient has them too.
        others = (
            select(link.alias_id).where(link.to_id.not_in(ids)).union(select(link.to_id), select(mention.c.alias_id))
        )
        ids += connection.scalars(select(link.alias_id).where(link.to_id.in_(ids), link.alias_id.not_in(others))).all()
        connection.execute(delete(tables.link).where(link.to_id.in_(ids) | link.alias_id.in_(ids)))
        for table in (decision, mention, tables.fact, tables.tube, tables.due, tables.trained_on, tables.wanted):
            connection.execute(delete(table).where(table.c.alias_id.in_(ids)))
        connection.execute(delete(tables.alias).where(tables.alias.c.id.in_(ids)))
        put_setting(connection, "purged_at", str(wall_time()))
        audit.record(connection, "purge", patients.register.person(alias).name)
    site.database.forget_deleted()
    return len(seqs)
