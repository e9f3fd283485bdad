"""ICU stays, and the breathing support within them."""

import re
from datetime import UTC
from typing import NamedTuple

from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, NEVER, Instant, parse_iso

HFNC, NIV, VENTILATION = "HFNC", "NIV", "Invasive ventilation"
SUPPORT_GROUPS = {
    "high_flow_oxygen": HFNC,
    "noninvasive_ventilation": NIV,
    "intubation": VENTILATION,
    "invasive_ventilation": VENTILATION,
}
SURGERY_GROUPS = frozenset({"surgery", "colorectal_surgery"})
CONTRAINDICATIONS = frozenset({"contraindication_niv", "contraindication_hfnc"})
DNR = "do_not_resuscitate"
ICU_NAMES = re.compile(
    r"(?<![a-z])(?:[a-z]{0,4}icu|ccu|itu)(?![a-z])|(?:intensive|critical|coronary) care", re.IGNORECASE
)
_NOT_FOLLOWED = 90 * DAY  # a stay this old was never closed by its sender
_ENDINGS = re.compile(r"^(?:20|4[012]|5[01]|exp)$|expired|died|death|hospice", re.IGNORECASE)


class Support(NamedTuple):
    at: Instant
    kind: str


def arrival(stay: Fact) -> Instant:
    moved_at = stay.details.get("moved_at")
    return parse_iso(moved_at, UTC).at if moved_at else stay.known_at if stay.observed_at is None else stay.observed_at


def is_open(stay: Fact, now: Instant) -> bool:
    has_ended = stay.status in ("finished", "planned") or (stay.ended_at or NEVER) <= now
    return not has_ended and now - arrival(stay) < _NOT_FOLLOWED


def holds(admission: Fact, stay: Fact) -> bool:
    """Whether the admission's time on its present unit is also given as that stay."""
    is_part = "part_of" in stay.details and stay.details["part_of"] == admission.encounter and stay is not admission
    return is_part and (stay.ended_at or NEVER) > arrival(admission)


def _span(fact: Fact) -> tuple[Instant, Instant]:
    began = fact.known_at if fact.observed_at is None else fact.observed_at
    return began, (fact.ended_at or began) + (DAY if "date_only" in fact.flags else 0)


def support(timeline: Timeline, since: Instant) -> list[Support]:
    """Each record of HFNC, NIV or ventilation from then on, oldest first. What was under way counts from then."""
    found = [
        Support(it.observed_at or DAWN, it.text)
        for it in timeline.series("oxygen_device")
        if it.text in (HFNC, NIV, VENTILATION)
    ]
    found = [it for it in found if it.at >= since]
    dated: list[Support] = []
    for fact in timeline.of_kind("procedure"):
        began, ended = _span(fact)
        if (
            fact.status != "planned"
            and began <= timeline.now
            and (ended >= since or (fact.status == "in-progress" and since - began < 14 * DAY))
        ):
            kinds = {SUPPORT_GROUPS[group] for group in fact.groups & SUPPORT_GROUPS.keys()}
            (dated if "date_only" in fact.flags else found).extend(Support(max(began, since), kind) for kind in kinds)
    # A billing code has only its day. Where the chart has the time, that is the onset.
    timed = {it.kind for it in found}
    return sorted(found + [it for it in dated if it.kind not in timed])


def ventilated_at(timeline: Timeline, stay: Fact) -> Instant | None:
    """From the day before the stay on."""
    return next((it.at for it in support(timeline, arrival(stay) - DAY) if it.kind == VENTILATION), None)


def is_near_surgery(timeline: Timeline, at: Instant) -> bool:
    operations = (
        _span(it)
        for it in timeline.milestones
        if it.groups & SURGERY_GROUPS and it.observed_at is not None and it.kind != "order"
    )
    return any(began - DAY <= at <= ended + DAY for began, ended in operations)


def in_force(timeline: Timeline, groups: frozenset[str], since: Instant) -> list[Fact]:
    found = (it for it in timeline.milestones if it.groups & groups and it.status not in ("resolved", "planned"))
    return [it for it in found if _span(it)[1] >= since and (it.kind != "order" or it.status != "completed")]


def died_or_hospice(later: Timeline, stay: Fact) -> bool | None:
    """At the end of the admission that holds this stay; None until it has ended."""
    began = arrival(stay)
    around = [it for it in later.of_kind("encounter") if (it.observed_at or DAWN) <= began <= (it.ended_at or DAWN)]
    left = max((it.ended_at or DAWN for it in around), default=None)
    if later.patient and later.has_died and (later.patient.ended_at or DAWN) <= (left or NEVER):
        return True
    return None if left is None else any(_ENDINGS.search(it.details.get("disposition") or "") for it in around)
