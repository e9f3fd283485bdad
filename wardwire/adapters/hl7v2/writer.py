"""Work for a laboratory system: a change to an existing order, or the answer to an analyzer's query.

The factor goes in TCD-2, "run this test at this dilution". TCD-4 and SAC-29 state that the tube is already diluted:
on a neat tube they would multiply the result, so nothing here writes them.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from wardwire.adapters.analyzers import Analyzer, Work
from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.message import Message, escape
from wardwire.adapters.sources import APPLICATION
from wardwire.settings import Section
from wardwire.timeline.facts import Alias
from wardwire.timeline.identity import Identifier, Person
from wardwire.timeline.instants import Instant
from wardwire.timeline.systems import hl7_system


class LisDialect(Section):
    """How an LIS or middleware takes a change to an order."""

    application: str = ""  # MSH-5
    facility: str = ""  # MSH-6
    message: Literal["OML^O33", "OML^O21", "ORM^O01"] = "OML^O33"
    change: Literal["XO", "cancel_and_new"] = "XO"
    # ORM has no TCD segment, so the factor goes where the site and its LIS have agreed.
    carrier: Literal["OBX", "NTE"] | None = None
    code: str = "DILUTION"  # OBX-3, or the word that begins the NTE

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.message == "ORM^O01") != (self.carrier is not None):
            raise ValueError('carrier = "OBX" or "NTE" is needed with ORM^O01, and only with it')
        return self


class Stamp(NamedTuple):
    control_id: str
    at: Instant
    is_test: bool


def join(*components: str | None) -> str:
    return "^".join(escape(component or "") for component in components).rstrip("^")


def segment(name: str, fields: dict[int, str]) -> str:
    """`fields` are already escaped, and numbered as the standard numbers them."""
    first = 2 if name == "MSH" else 1
    return "|".join([name, *(fields.get(number, "") for number in range(first, max(fields) + 1))]).rstrip("|")


def whole_message(
    kind: str, receiver: Sequence[str], stamp: Stamp, segments: Sequence[str], profile: str = "", *, security: str = ""
) -> bytes:
    header = {2: "^~\\&", 3: APPLICATION, 5: escape(receiver[0]), 6: escape(receiver[1]), 7: write_time(stamp.at)}
    header |= {
        9: f"{kind}^{kind.replace('^', '_')}",
        10: stamp.control_id,
        11: "T" if stamp.is_test else "P",
        12: "2.5.1",
    }
    header |= {15: "NE", 16: "AL"} if profile == "LAB-28" else {}
    header |= {8: security, 18: "UNICODE UTF-8", 21: profile and f"{profile}^IHE"}
    return ("\r".join([segment("MSH", header), *segments]) + "\r").encode()


def write_instruction(work: Work, lis: LisDialect, stamp: Stamp) -> bytes:
    """A factor of 1 takes an earlier instruction back."""
    specimen, orders = list(_specimen(work)), []
    if lis.change == "cancel_and_new" and not work.is_rerun:
        orders += [*_order("CA", work, _test(work), stamp), *(specimen if lis.message == "OML^O21" else ())]
    orders += _order("XO" if lis.change == "XO" else "NW", work, _test(work), stamp)
    notes = [it for it in (f"{lis.code} 1:{work.factor}" if lis.carrier == "NTE" else "", work.note) if it]
    orders += [] if lis.carrier else [_tcd(work, _test(work))]
    orders += [segment("NTE", {1: str(number), 3: escape(note)}) for number, note in enumerate(notes, 1)]
    if lis.carrier == "OBX":
        orders.append(
            segment("OBX", {1: "1", 2: "SN", 3: join(lis.code, "Run at dilution", "L"), 5: _ratio(work), 11: "O"})
        )
    body = {"OML^O33": specimen + orders, "OML^O21": orders + specimen, "ORM^O01": orders}[lis.message]
    return whole_message(lis.message, (lis.application, lis.facility), stamp, [_pid(work), *body])


def write_work(specimen: str, work: Sequence[Work], name: str, analyzer: Analyzer, stamp: Stamp) -> bytes:
    """IHE LAW LAB-28. With no work, ORC-1 DC says so."""
    container = segment("SAC", {3: join(specimen)})
    if not work:
        nothing = [
            segment("SPM", {1: "1", 4: '""', 11: "U^Unknown^IHELAW"}),
            container,
            segment("ORC", {1: "DC", 9: write_time(stamp.at)}),
        ]
        return whole_message("OML^O33", (name, ""), stamp, nothing, "LAB-28")
    body = [_pid(work[0]), next(_specimen(work[0])), container]
    for it in work:
        test = join(analyzer.test_code(it.order), it.order.term.display, "L") if analyzer.tests else _test(it)
        body += _order("NW", it, test, stamp)
        # Dilution is an option of the profile, so an analyzer that is not asked for one is not sent the segment.
        body += [_tcd(it, test)] if it.factor > 1 or it.is_rerun else []
    return whole_message("OML^O33", (name, ""), stamp, body, "LAB-28")


def write_query_response(query: Message, stamp: Stamp, *, is_accepted: bool) -> bytes:
    """IHE LAW LAB-27. It only acknowledges the query; the work follows in a message of its own."""
    qpd = query.first("QPD")
    echoed = {
        field: join(*(qpd.delimiters.unescape(it) for it in next(iter(qpd.repeats(field)), [])))
        for field in range(1, 10)
    }
    body = [
        segment("MSA", {1: "AA" if is_accepted else "AR", 2: escape(query.msh.get(10))}),
        segment("QAK", {1: echoed[2], 2: "OK" if is_accepted else "AR", 3: echoed[1]}),
        segment("QPD", echoed),
    ]
    return whole_message("RSP^K11", (query.msh.get(3), query.msh.get(4)), stamp, body, "LAB-27")


def _pid(work: Work) -> str:
    # The identifier on the order comes first: the LIS may not have heard of a merge.
    return patient_segment(work.person, work.order.alias, work.patient_name)


def patient_segment(person: Person, sent_as: Alias, name: str) -> str:
    names = sorted(person.identifiers, key=lambda it: (it.alias.is_resource, it.alias != sent_as))
    names = [it for it in names if it.alias == sent_as or it.alias not in person.retired]
    names = [it for it in names if not it.alias.is_resource] or names[:1]
    # PID-5 is required; name type U says that none is given.
    return segment("PID", {1: "1", 3: "~".join(map(_cx, names)), 5: join(*name.split(", ", 1)) or "^^^^^^U"})


def _cx(identifier: Identifier) -> str:
    alias = identifier.alias
    authority = "" if alias.source else escape(alias.authority)
    if not alias.source and ":" in alias.authority:
        # CX-4.1 is for a short name. A URI or an OID is a universal id.
        oid = alias.authority.removeprefix("urn:oid:")
        authority = f"&{escape(oid)}&{'URI' if oid == alias.authority else 'ISO'}"
    return f"{escape(alias.value)}^^^{authority}^{escape(identifier.type[:5])}".rstrip("^")


def _specimen(work: Work) -> Iterator[str]:
    details = work.order.details
    kind = join(details.get("specimen_type")) or "UNK"
    yield segment("SPM", {1: "1", 2: join(details.get("specimen")), 4: kind, 11: "P^Patient^HL70369"})
    if container := details.get("container"):
        yield segment("SAC", {3: join(container)})


def _test(work: Work) -> str:
    return join(*(part for it in work.order.term.codings[:2] for part in (it.code, it.display, hl7_system(it.system))))


def _order(control: str, work: Work, test: str, stamp: Stamp) -> list[str]:
    details = work.order.details
    numbers = {
        field: join(details.get(role), details.get(f"{role}_authority"))
        for field, role in ((2, "placer"), (3, "filler"))
    }
    # An order that is placed anew must keep its urgency. ORM has no TQ1, so OBR-5 says it for all three.
    priority = {"stat": "S", "asap": "A"}.get(details.get("priority") or "", "") if control == "NW" else ""
    return [
        segment("ORC", {1: control, 9: write_time(stamp.at)} | numbers),
        segment("OBR", {1: "1", 4: test, 5: priority} | numbers),
    ]


def _ratio(work: Work) -> str:
    return f"^1^:^{work.factor}"


def _tcd(work: Work, test: str) -> str:
    # TCD-8: R repeats a test undiluted, and D repeats it diluted.
    return segment("TCD", {1: test, 2: _ratio(work), 8: ("D" if work.factor > 1 else "R") if work.is_rerun else ""})
