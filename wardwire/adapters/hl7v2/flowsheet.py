"""A result as an ORU^R01, for a flowsheet row."""

from collections.abc import Sequence

from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.message import NULL, escape
from wardwire.adapters.hl7v2.writer import Stamp, join, patient_segment, segment, whole_message
from wardwire.adapters.outbound import narrative
from wardwire.timeline.results import Decision, Risk, Withdrawn

_OWN_CODES = "99WARDWIRE"


def write_result(decision: Decision, receiver: Sequence[str], row: str, stamp: Stamp) -> bytes:
    """An amendment or a withdrawal keeps the filler number and the time, by which a flowsheet finds its cell."""
    result, time, (system, _, code) = decision.result, write_time(decision.due_at), row.rpartition("|")
    name = f"{decision.outcome.display}: risk"
    test = join(code, name, system or "L") if code else join(f"{decision.model}_risk", name, _OWN_CODES)
    if not isinstance(result, Risk):
        status = "W" if isinstance(result, Withdrawn) else "D" if decision.amends else "X"
        value = {2: "NM", 5: NULL if decision.amends else ""}
    else:
        status = "C" if decision.amends else "F"
        value = (
            {2: "NM", 5: f"{100 * result.probability:.2f}", 6: "%^%^UCUM"}
            if result.is_calibrated
            else {2: "ST", 5: result.band}
        )
        value |= {8: "H"} if decision.is_alert else {}
    order = {1: "1", 3: join(decision.id, "WARDWIRE"), 4: test, 7: time, 22: write_time(decision.decided_at)}
    segments = [
        patient_segment(decision.person, decision.person.name, decision.patient_name),
        *(
            [segment("PV1", {1: "1", 2: "U", 19: join(visit)})]
            if (visit := decision.anchor.encounter) and not decision.anchor.is_resource
            else []
        ),
        segment("OBR", order | {25: "C" if decision.amends else status}),
        segment(
            "OBX",
            {1: "1", 3: test, 11: status, 14: time, 17: join(decision.bundle, f"Wardwire {decision.model}", _OWN_CODES)}
            | value,
        ),
        segment("NTE", {1: "1", 3: escape(narrative(decision))}),
    ]
    return whole_message("ORU^R01", receiver, stamp, segments, security="R PSY" if decision.is_sensitive else "")
