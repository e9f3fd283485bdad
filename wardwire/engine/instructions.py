"""Turning a decision about an order into work for the LIS, an analyzer or a person."""

import hashlib
from collections.abc import Collection

from wardwire.adapters.analyzers import Work
from wardwire.adapters.astm import records as astm
from wardwire.adapters.hl7v2 import writer as hl7
from wardwire.engine.site import Site
from wardwire.timeline.orders import tube_numbers
from wardwire.timeline.results import Decision, Dilution, Rerun, Withdrawn


def as_work(decision: Decision) -> Work:
    """What has not been told to the lab, as in shadow, is no instruction."""
    result = decision.result
    work = Work(decision.anchor, decision.person, patient_name=decision.patient_name, decision=decision.id)
    if isinstance(result, Rerun):
        return work._replace(
            factor=result.factor, by_hand=result.by_hand, is_rerun=True, is_held=result.is_held, note=result.rationale
        )
    if not isinstance(result, Dilution) or not decision.is_told:
        return work
    if result.made_by_hand:
        return work._replace(note=result.rationale)
    note = f"A 1:{result.by_hand} dilution by hand would save time. It has not been made." if result.by_hand else ""
    return work._replace(factor=result.factor, by_hand=result.by_hand, note=note)


def stamp_of(site: Site, decision: Decision) -> hl7.Stamp:
    """The same after a crash, so that the receiver can tell a resend from a new message."""
    control_id = hashlib.sha256(f"{decision.id}|{decision.seq}|{decision.result}".encode()).hexdigest()[:20]
    return hl7.Stamp(control_id, decision.decided_at, site.is_test)


def letters(site: Site, decision: Decision, destinations: Collection[str]) -> dict[str, bytes]:
    """By destination. A rerun also goes to the analyzer that reported the result, if we give it its work."""
    work, config, found = as_work(decision), site.config, {}
    if work.is_rerun and work.by_hand:
        return {}  # nothing can run until a person has made the dilution
    stamp, lis = stamp_of(site, decision), config.lis or hl7.LisDialect()
    # Placing a cancelled order anew, to undo its dilution, would bring it back.
    if "lis" in destinations and not (isinstance(decision.result, Withdrawn) and lis.change == "cancel_and_new"):
        found["lis"] = hl7.write_instruction(work, lis, stamp)
    name = decision.result.reported_by.partition("@")[0] if isinstance(decision.result, Rerun) else ""
    if (
        (analyzer := config.analyzers.get(name))
        and analyzer.can_make(work.factor)
        and analyzer_destination(name) in destinations
    ):
        tube = work.order.details.get("container") or min(tube_numbers(work.order))
        if analyzer.protocol == "law":
            found[analyzer_destination(name)] = hl7.write_work(tube, [work], name, analyzer, stamp)
        else:
            zone = config.senders.zone(config.senders.get(name))
            found[analyzer_destination(name)] = astm.write_work(
                tube, [work], analyzer, stamp.at, zone, is_test=site.is_test
            )
    return found


def analyzer_destination(name: str) -> str:
    return f"analyzer:{name}"
