"""Finding a message, and showing it field by field."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from sqlalchemy import select, true

from wardwire.adapters.hl7v2.header import decode
from wardwire.engine.charts import NotFound, patients_of
from wardwire.engine.site import Site
from wardwire.engine.store import journal, tables
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.journal import Entry
from wardwire.timeline.reading import Refusal

_PAGE = 50
_STRETCH = 5000  # a filter by source looks through this many entries for each page
_MOST_FIELDS, _LONGEST_SHOWN = 1500, 200_000


def search(site: Site, text: str, source: str, held: bool, before: int) -> dict[str, Any]:
    """By patient, control id or entry number, each of which has an index."""
    entries, mention, finding = tables.journal.c, tables.mention.c, tables.finding.c
    with site.database.read() as connection:
        before, patients = before or journal.last_seq(connection) + 1, site.patients(connection)
        query = select(
            entries.seq,
            entries.received_at,
            entries.source,
            entries.message_type,
            entries.control_id,
            entries.is_refused,
        )
        query, floor = query.where(entries.seq < before, *([entries.source == source] if source else [])), 0
        if text:
            ids = [number for alias in patients.find(text) for number in patients.relative_ids(alias)]
            theirs = select(mention.seq).where(mention.alias_id.in_(ids), mention.seq < before)
            seqs = {
                *connection.scalars(
                    theirs.order_by(mention.seq.desc()).limit(_STRETCH if source or held else _PAGE + 1)
                )
            }
            seqs |= {*connection.scalars(select(entries.seq).where(entries.control_id == text).limit(_STRETCH))}
            query = query.where(entries.seq.in_(seqs | ({int(text)} if text.isdecimal() and len(text) < 18 else set())))
        if held:
            query = query.where(
                entries.seq.in_(
                    select(finding.seq)
                    .where(finding.is_held == true(), finding.seq < before)
                    .order_by(finding.id.desc())
                    .limit(_STRETCH)
                )
            )
        if source and not text and not held:
            query = query.where(entries.seq >= (floor := max(before - _STRETCH, 0)))
        rows = connection.execute(query.order_by(entries.seq.desc()).limit(_PAGE + 1)).all()
        older, rows = rows[_PAGE - 1].seq if len(rows) > _PAGE else floor, rows[:_PAGE]
        about = patients_of(site, connection, [it.seq for it in rows])
        problems = journal.findings(connection, is_held=True, seqs=[it.seq for it in rows])
        sources = connection.scalars(select(tables.feed.c.source).order_by(tables.feed.c.source)).all()
    site.audit("search messages", *(name for names in about.values() for name in names))
    return {
        "q": text,
        "source": source,
        "held": held,
        "sources": sources,
        "rows": rows,
        "about": about,
        "problems": problems,
        "older": older,
    }


def message(site: Site, seq: int) -> dict[str, Any]:
    with site.database.read() as connection:
        if not (found := journal.fetch(connection, [seq])):
            raise NotFound(f"there is no entry {seq}")
        patients, mapper, about = (
            site.patients(connection),
            site.mapper(connection),
            patients_of(site, connection, [seq])[seq],
        )
        facts = [it for fact in Facts().of_entry(connection, patients, seq)[:_MOST_FIELDS] for it in mapper(fact)]
        held, remarks = (journal.findings(connection, is_held=it, seqs=[seq]).get(seq, []) for it in (True, False))
    site.audit("read message", *about, detail=f"entry {seq}")
    entry = found[0]
    text = "\n".join(line.decode("utf-8", "replace") for line in entry.raw[:_LONGEST_SHOWN].splitlines())
    return {
        "entry": entry,
        "about": about,
        "facts": facts,
        "held": held,
        "remarks": remarks,
        "text": text,
        "fields": list(islice(_fields(site, entry), _MOST_FIELDS)),
    }


@cache
def _field_names(segment: str) -> dict[str, str]:
    from hl7apy import load_library

    fields = load_library("2.5.1").SEGMENTS.get(segment, ((), ()))[1]
    return {
        name.rpartition("_")[2]: (described[3] or "").replace("_", " ").capitalize() for name, described, *_ in fields
    }


def _fields(site: Site, entry: Entry) -> Iterator[tuple[str, str, str]]:
    """The place, name and value of each. None for what cannot be read, which is still shown as it came."""
    try:
        if len(entry.raw) > _LONGEST_SHOWN or entry.format == "astm":
            return
        if entry.format != "hl7":
            yield from _elements("", json.loads(entry.raw))
            return
        for segment in decode(entry.raw, site.config.senders).segments:
            names = _field_names(segment.name)
            yield from (
                (segment.place(at), names.get(str(at), ""), it)
                for at, it in enumerate(segment.first_fields(0))
                if at and it
            )
    except (Refusal, ValueError, RecursionError):
        return


def _elements(path: str, value: object) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _elements(f"{path}.{name}".removeprefix("."), inner)
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from _elements(f"{path}[{at}]", inner)
    else:
        yield path.rpartition(".")[0], path.rpartition(".")[2], str(value).encode("utf-8", "replace").decode()
