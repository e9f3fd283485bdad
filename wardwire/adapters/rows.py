"""One row of a warehouse extract to a Reading. A row is journaled with its columns already named by their meaning."""

import msgspec
from msgspec import Struct

from wardwire.adapters.sources import Sources
from wardwire.timeline.facts import Alias, Coding, Domain, Fact, Kind, Term
from wardwire.timeline.identity import Identifier
from wardwire.timeline.instants import DAWN, MINUTE, NEVER, When, parse_iso
from wardwire.timeline.reading import Chart, Reading, Referent
from wardwire.timeline.systems import system_uri

_DOMAINS: dict[Kind, Domain] = {
    "medication": "drug",
    "order": "test",
    "condition": "diagnosis",
    "appointment": "visit",
    "patient": "patient",
    "encounter": "encounter",
    "observation": "observation",
    "procedure": "procedure",
}
# The first of each is the default.
STATUSES: dict[Kind, tuple[str, ...]] = {
    "patient": ("", "deceased"),
    "encounter": ("in-progress", "finished", "planned", "cancelled"),
    "observation": ("final", "preliminary", "corrected", "cancelled", "withdrawn"),
    "medication": ("completed", "cancelled", "withdrawn"),
    "order": ("active", "completed", "cancelled"),
    "condition": ("active", "resolved", "provisional", "withdrawn"),
    "procedure": ("completed", "planned", "cancelled", "withdrawn"),
    "appointment": ("booked", "arrived", "completed", "cancelled"),
}
DETAILS = (
    "placer",
    "filler",
    "specimen",
    "location",
    "class",
    "route",
    "sex",
    "birth_date",
    "race",
    "ethnicity",
    "marital_status",
    "zip",
)


class Row(Struct, omit_defaults=True):
    """Times are in ISO 8601."""

    source: str
    kind: Kind
    patient: str
    authority: str = ""
    id: str = ""
    encounter: str = ""
    system: str = ""
    code: str = ""
    name: str = ""
    specimen_type: str = ""
    status: str = ""
    value: float | None = None
    comparator: str | None = None
    text: str | None = None
    unit: str = ""
    observed_at: str = ""
    ended_at: str = ""
    known_at: str = ""
    details: dict[str, str | None] = {}


_ROW = msgspec.json.Decoder(Row)


def read(raw: bytes, sources: Sources) -> Reading:
    row = _ROW.decode(raw)
    source = sources.get(row.source)
    reading = Reading(row.source, f"row of {row.kind}")
    began, ended, recorded = (
        parse_iso(text, sources.zone(source)) if text else None
        for text in (row.observed_at, row.ended_at, row.known_at)
    )
    authority = row.authority or source.authority
    alias = Alias(sources.authorities.get(authority, authority), row.patient, "" if authority else row.source)
    codings = (Coding(system_uri(row.system), row.code, row.name),) if row.code or row.name else ()
    term = Term(_DOMAINS[row.kind], row.source, codings, (row.unit,) if row.unit else (), row.specimen_type)
    if row.kind in ("patient", "encounter"):
        name = f"{alias}|{row.encounter or row.observed_at}" if row.kind == "encounter" else str(alias)
    else:
        # With no id of its own, a row is known by what it says.
        said = row.code or row.name, row.observed_at or row.encounter, row.value, row.text
        name = f"{row.code}|{row.id}" if row.id else "|".join(map(str, (alias, *said)))
    implied = {"patient": "deceased", "encounter": "finished"}.get(row.kind) if ended else None
    fact = Fact(
        row.kind,
        f"row|{row.source}|{row.kind}|{name}",
        term,
        row.status or implied or STATUSES[row.kind][0],
        value=row.value,
        comparator=row.comparator,
        text=row.text,
        encounter=row.encounter or None,
        details=row.details,
    )
    _date(fact, began, ended, recorded, source.delay_minutes * MINUTE)
    visit = f"row|{row.source}|visit|{alias}|{row.encounter}"
    if row.kind == "encounter":
        fact.flags += ("admission",)
        reading.referents.append(Referent(visit, started_at=fact.observed_at, ended_at=ended.until if ended else None))
    elif row.encounter and not began and row.kind != "patient":
        fact.references, fact.flags = {"encounter": visit}, (*fact.flags, "undated")
    reading.charts.append(Chart([Identifier(alias)], [fact]))
    return reading


def _date(fact: Fact, began: When | None, ended: When | None, recorded: When | None, delay: int) -> None:
    if began:
        fact.observed_at, fact.flags = began.at, began.flags
    if recorded:
        fact.known_at = fact.revised_at = recorded.until
    else:
        fact.known_at = DAWN if fact.kind == "patient" else began.until + delay if began else NEVER
        fact.flags += ("known_at_estimated",)
    if ended:
        fact.ended_at = ended.at
        if ended.until > fact.known_at and fact.kind not in ("observation", "appointment"):
            fact.opened_at, fact.known_at = fact.known_at, ended.until + (0 if recorded else delay)
