"""A dilution as an OML^O33 that changes the existing order.

The factor goes in TCD-2, "run this test at this dilution". TCD-4 and SAC-29 state that the tube is already diluted:
on a neat tube they would multiply the result, so nothing here writes them.
"""

from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.message import escape
from wardwire.adapters.outbound import Letterhead
from wardwire.adapters.sources import APPLICATION
from wardwire.timeline.identity import Identifier
from wardwire.timeline.results import Decision, Dilution
from wardwire.timeline.systems import hl7_system


def join(*components: str | None) -> str:
    return "^".join(escape(component or "") for component in components).rstrip("^")


def segment(name: str, fields: dict[int, str]) -> str:
    """`fields` are already escaped, and numbered as the standard numbers them."""
    first = 2 if name == "MSH" else 1
    return "|".join([name, *(fields.get(number, "") for number in range(first, max(fields) + 1))]).rstrip("|")


def write_instruction(decision: Decision, letterhead: Letterhead, control_id: str, receiver: tuple[str, str]) -> bytes:
    """Any result but a dilution takes an earlier instruction back, by asking for 1:1."""
    order, details = decision.anchor, decision.anchor.details
    factor = decision.result.factor if isinstance(decision.result, Dilution) else 1
    now = write_time(decision.decided_at)
    test = join(*(part for it in order.term.codings[:2] for part in (it.code, it.display, hl7_system(it.system))))
    placer = join(details.get("placer"), details.get("placer_authority"))
    filler = join(details.get("filler"), details.get("filler_authority"))
    # The identifier on the order comes first: the LIS may not have heard of a merge.
    names = sorted(decision.person.identifiers, key=lambda it: (it.alias.is_resource, it.alias != order.alias))
    names = [it for it in names if it.alias == order.alias or it.alias not in decision.person.retired]
    names = [it for it in names if not it.alias.is_resource] or names[:1]
    header = {2: "^~\\&", 3: APPLICATION, 5: escape(receiver[0]), 6: escape(receiver[1]), 7: now}
    header |= {9: "OML^O33^OML_O33", 10: control_id, 11: "T" if letterhead.is_test else "P", 12: "2.5.1"}
    specimen_type = join(details.get("specimen_type")) or "UNK"
    segments = [
        segment("MSH", header | {18: "UNICODE UTF-8"}),
        # PID-5 is required; name type U says that none is given.
        segment(
            "PID", {1: "1", 3: "~".join(map(_cx, names)), 5: join(*decision.patient_name.split(", ", 1)) or "^^^^^^U"}
        ),
        segment("SPM", {1: "1", 2: join(details.get("specimen")), 4: specimen_type, 11: "P^Patient^HL70369"}),
        *([segment("SAC", {3: join(details["container"])})] if details.get("container") else []),
        segment("ORC", {1: "XO", 2: placer, 3: filler, 9: now}),
        segment("OBR", {1: "1", 2: placer, 3: filler, 4: test}),
        segment("TCD", {1: test, 2: f"^1^:^{factor}"}),
    ]
    return ("\r".join(segments) + "\r").encode()


def _cx(identifier: Identifier) -> str:
    alias = identifier.alias
    authority = "" if alias.source else escape(alias.authority)
    if not alias.source and ":" in alias.authority:
        # CX-4.1 is for a short name. A URI or an OID is a universal id.
        oid = alias.authority.removeprefix("urn:oid:")
        authority = f"&{escape(oid)}&{'URI' if oid == alias.authority else 'ISO'}"
    return f"{escape(alias.value)}^^^{authority}^{escape(identifier.type[:5])}".rstrip("^")
