"""PID, MRG and PV1: who the patient is, and where."""

from collections.abc import Iterator
from datetime import UTC

from wardwire.adapters.hl7v2.datatypes import read_time
from wardwire.adapters.hl7v2.message import NULL, Delimiters, Segment
from wardwire.adapters.hl7v2.section import Section, refusal
from wardwire.timeline.facts import Alias, Coding, Details, Fact, Term
from wardwire.timeline.identity import Change, Identifier
from wardwire.timeline.instants import When, iso

_SEXES = {"M": "male", "F": "female", "O": "other", "A": "other", "U": "unknown", "N": "unknown"}
_CLASSES = {"I": "inpatient", "O": "outpatient", "E": "emergency", "P": "preadmit", "R": "outpatient", "B": "inpatient"}

_MERGES = frozenset({"A18", "A30", "A34", "A36", "A39", "A40", "A46", "A47"})
_VISIT_MOVES = frozenset({"A42", "A45", "A50"})
_ACCOUNT_MOVES = frozenset({"A44"})
# The status that each event leaves a visit in. An empty one is left as it was.
_VISIT_EVENTS = {
    **dict.fromkeys(("A01", "A04", "A06", "A07", "A13"), "in-progress"),
    **dict.fromkeys(("A02", "A08", "A12", "A17", "A21", "A22"), ""),
    **dict.fromkeys(("A05", "A14"), "planned"),
    **dict.fromkeys(("A11", "A23", "A27", "A38"), "cancelled"),
    "A03": "finished",
}


def identifiers(section: Section, segment: Segment, *fields: int) -> list[Identifier]:
    """The CX values of the first of `fields` that has any."""
    envelope = section.envelope
    authorities = envelope.sources.authorities
    for field in fields:
        found = []
        for value, name, issuer, id_type in _read_cx(segment.raw(field), segment.delimiters):
            if issuer in authorities:
                name, issuer = authorities[issuer], ""
            elif not name:
                name, issuer = issuer or envelope.source.authority, ""
            alias = Alias(authorities.get(name, name), value) if name else Alias("", value, envelope.reading.source)
            found.append(Identifier(alias, id_type, issuer))
        if found:
            return found
    return []


def _read_cx(raw: str, marks: Delimiters) -> Iterator[tuple[str, str, str, str]]:
    """The value, the authority's short name and universal id, and the type."""
    for repeat in raw.split(marks.repeat):
        value, _, _, issued_by, id_type = (*repeat.split(marks.component), "", "", "", "")[:5]
        parts = [value, id_type, *(*issued_by.split(marks.subcomponent), "", "")[:3]]
        value, id_type, name, universal, universal_type = [marks.unescape(it).strip() if it else it for it in parts]
        if value:
            is_oid = universal_type == "ISO" and universal[:1].isdigit()
            yield value, name, f"urn:oid:{universal}" if is_oid else universal, id_type.upper()


def read_patient(section: Section, pid: Segment) -> None:
    is_registration = section.envelope.message_type == "ADT"
    name = ", ".join(filter(None, (pid.get(5), pid.get(5, 2))))
    said = {"name": (5, name), "birth_date": (7, _birth_date(section, pid)), "sex": (8, _SEXES.get(pid.get(8).upper()))}
    said |= {
        "race": (10, pid.get(10)),
        "ethnicity": (22, pid.get(22)),
        "marital_status": (16, pid.get(16)),
        "zip": (11, pid.get(11, 5)),
    }
    details: Details = {
        detail: value or None for detail, (field, value) in said.items() if value or pid.raw(field) == NULL
    }
    died = section.side_time(pid, 29)
    expired_at_discharge = section.envelope.event == "A03" and section.first("PV1").get(36) in ("20", "40", "41", "42")
    status = ""
    if died or pid.get(30).upper() == "Y" or expired_at_discharge:
        status = "deceased"
    elif is_registration and (pid.get(30).upper() == "N" or NULL in (pid.raw(29), pid.raw(30))):
        # Only registration can take a death back: a lab's copy of the patient may be older than it.
        status = "alive"
    elif section.envelope.event == "A13":
        status = "alive"
    fact = Fact("patient", f"hl7|patient|{section.patient}", status=status, details=details)
    fact.ended_at = died.at if died else None
    fact.flags = () if is_registration or status else ("restated",)
    recorded = _recorded(section)
    section.add(fact, None, recorded.at if recorded else None)


def _birth_date(section: Section, pid: Segment) -> str:
    text = pid.get(7)[:8]
    try:
        read_time(text, UTC, None)
    except ValueError:
        if text:
            section.note("PID-7 is not a date, and was ignored")
        return ""
    return "-".join(filter(None, (text[:4], text[4:6], text[6:8]))) if text.isdigit() else ""


def _recorded(section: Section) -> When | None:
    recorded = section.side_time(section.first("EVN"), 2)
    return None if recorded is None or "date_only" in recorded.flags else recorded


def read_changes(section: Section, patient: list[Identifier]) -> list[Change]:
    event = section.envelope.event
    if section.envelope.message_type != "ADT" or event not in _MERGES | _VISIT_MOVES | _ACCOUNT_MOVES:
        return []
    changes = []
    visit = section.visit or ""
    for mrg in reversed(section.segments):
        if mrg.name == "PV1":
            visit = mrg.get(19)  # in an A45, each MRG is followed by its own PV1
        if mrg.name != "MRG":
            continue
        others = tuple(_with_authority(other, patient) for other in identifiers(section, mrg, 1, 4, 2))
        if event in _MERGES and others:
            changes.append(Change("merge", others))
        elif event in _VISIT_MOVES and (old_visit := mrg.get(5) or visit):
            changes.append(Change("move", others, visit=old_visit, new_visit=visit if visit != old_visit else ""))
        elif event in _ACCOUNT_MOVES and (account := mrg.get(3) or section.account):
            changes.append(Change("move", others, account=account))
        else:
            field = 1 if event in _MERGES else 5 if event in _VISIT_MOVES else 3
            raise refusal("missing", f"an {event} needs the prior identifier", mrg, field)
    if not changes:
        raise refusal("missing", f"an {event} needs an MRG segment after this one", section.first("PID"))
    return changes[::-1]


def _with_authority(prior: Identifier, patient: list[Identifier]) -> Identifier:
    """A prior number without an authority is of the same kind as the patient's, if the patient has just one."""
    names = [identifier for identifier in patient if identifier.identifies]
    if prior.alias.authority or len(names) != 1:
        return prior
    return Identifier(Alias(names[0].alias.authority, prior.alias.value, names[0].alias.source), names[0].type)


def read_visit(section: Section, pv1: Segment) -> None:
    event = section.envelope.event
    if event not in _VISIT_EVENTS:
        return
    status = _VISIT_EVENTS[event]
    began, ended = section.side_time(pv1, 44), section.side_time(pv1, 45)
    recorded = _recorded(section)
    occurred = section.side_time(section.first("EVN"), 6) or recorded
    if event == "A03":
        ended = section.time_or_message(ended or occurred, pv1)
    elif event == "A08" and ended:
        status = "finished"
    else:
        ended = None
    if event in ("A01", "A04"):
        began = began or occurred
    said = {"class": (2, _CLASSES.get(pv1.get(2), pv1.get(2))), "location": (3, pv1.get(3))}
    said |= {"room": (3, pv1.get(3, 2)), "bed": (3, pv1.get(3, 3)), "disposition": (36, pv1.get(36))}
    details: Details = {detail: value or None for detail, (field, value) in said.items() if value or pv1.raw(field)}
    if event == "A13":
        details["disposition"] = None
    if event in ("A02", "A06") and occurred:
        details["moved_at"] = iso(occurred.at)
    service = (Coding("", pv1.get(10)),) if pv1.get(10) else ()
    fact = Fact(
        "encounter",
        f"hl7|visit|{section.visit or section.patient}",
        Term("encounter", section.envelope.reading.source, service),
        status,
        ended_at=ended.at if ended else None,
        details=details,
        flags=("admission",) if event in ("A01", "A04") else (),
    )
    section.add(fact, section.time_or_message(began, pv1), recorded.at if recorded else None)
