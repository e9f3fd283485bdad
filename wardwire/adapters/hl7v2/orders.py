"""ORC, OBR, SPM and SAC: orders, and the groups of segments that belong to each."""

from dataclasses import dataclass, field
from functools import cached_property

from wardwire.adapters.hl7v2.message import ABSENT, Segment
from wardwire.adapters.hl7v2.section import Section, refusal
from wardwire.timeline.facts import Details, Fact, Term
from wardwire.timeline.instants import When

# ORC-1, table 0119. Any other code leaves the order as it was, or as ORC-5 says.
_CONTROL = {
    **dict.fromkeys(("NW", "SN", "RO", "CH", "RL", "OR", "OE", "UC", "UD"), "active"),
    **dict.fromkeys(("CA", "CR", "OC", "DC", "DR", "OD", "UA", "RP", "RU", "RQ", "DE"), "cancelled"),
    **dict.fromkeys(("HD", "HR", "OH"), "on-hold"),
}
# ORC-5, table 0038.
_ORDER_STATUS = {"CA": "cancelled", "DC": "cancelled", "RP": "cancelled", "CM": "completed", "HD": "on-hold"}
_ORDER_STATUS |= {"IP": "active", "SC": "active"}
# The specimen comes before its orders in these, and after its order in the rest.
_SPECIMEN_FIRST = frozenset({"R21", "R22", "R23", "O33", "O34", "O35", "O36"})
# Table 0369: blind, calibrator, electronic QC, proficiency, operator proficiency, control, verifying calibrator.
_NOT_A_PATIENT = frozenset("BCEFOQV")
_GROUPING = frozenset({"ORC", "OBR", "SPM", "SAC", "SGH", "SGT"})


@dataclass
class Order:
    orc: Segment = ABSENT
    obr: Segment = ABSENT
    spm: Segment = ABSENT
    sac: Segment = ABSENT
    segments: list[Segment] = field(default_factory=list)  # the rest, such as OBX and RXA
    is_prior: bool = False  # an earlier result that trails a new order

    def all(self, name: str) -> list[Segment]:
        return [segment for segment in self.segments if segment.name == name]

    def first(self, name: str) -> Segment:
        return next((segment for segment in self.segments if segment.name == name), ABSENT)

    @cached_property
    def numbers(self) -> Details:
        placer, filler = self.orc.get(2) or self.obr.get(2), self.orc.get(3) or self.obr.get(3)
        specimen = self.spm.get(2) or self.spm.get(2, 2) or self.sac.get(3) or filler
        said = {"placer": placer, "filler": filler, "specimen": specimen}
        return {name: number for name, number in said.items() if number}

    @property
    def specimen_type(self) -> str:
        return self.spm.get(4, 2) or self.spm.get(4) or self.obr.get(15)

    @property
    def is_quality_control(self) -> bool:
        return not _NOT_A_PATIENT.isdisjoint((self.spm.get(11), self.obr.get(15, 7), self.sac.get(6, 7)))

    @cached_property
    def tcds(self) -> dict[int, Segment]:
        """By the line of the OBX that each follows. One that comes before any OBX is for them all, at line 0."""
        found, line = {}, 0
        for segment in self.segments:
            line = segment.line if segment.name == "OBX" else line
            if segment.name == "TCD":
                found[line] = segment
        return found

    def dilution_of(self, obx: Segment) -> int | None:
        """What a result says that it was run at: on board (TCD-2), times beforehand (TCD-4, or else SAC-29)."""
        tcd = self.tcds.get(obx.line) or self.tcds.get(0, ABSENT)
        on_board, beforehand = _factor(tcd, 2), _factor(tcd, 4) or _factor(self.sac, 29)
        return (on_board or 1) * (beforehand or 1) if on_board or (beforehand or 1) > 1 else None

    @property
    def status(self) -> str:
        control = _CONTROL.get(self.orc.get(1).upper(), "")
        if control == "cancelled" or self.obr.get(25) == "X":
            return "cancelled"
        return _ORDER_STATUS.get(self.orc.get(5).upper(), control)


def _factor(segment: Segment, field: int) -> int | None:
    """Of ^1^:^5, the 5. Analyzers have been seen to send ^1^:^0."""
    parts = segment.get(field, 4)
    is_ratio = (segment.get(field, 2), segment.get(field, 3)) == ("1", ":") and parts.isascii() and parts.isdigit()
    return int(parts) or None if is_ratio and len(parts) < 8 else None


def order_groups(section: Section) -> list[Order]:
    specimen_first = section.envelope.event in _SPECIMEN_FIRST
    groups = [Order()]
    spm = sac = ABSENT
    in_prior_results = False
    for segment in section.segments:
        order = groups[-1]
        if segment.name not in _GROUPING:
            order.segments.append(segment)
        elif segment.name in ("ORC", "OBR"):
            is_orc = segment.name == "ORC"
            if (order.orc if is_orc else order.obr) or order.first("OBX") or not (order.orc or order.obr):
                order = Order(spm=spm, sac=sac, is_prior=in_prior_results)
                groups.append(order)
            order.orc, order.obr = (segment, order.obr) if is_orc else (order.orc, segment)
        elif segment.name in ("SPM", "SAC") and specimen_first:
            spm, sac = (segment, ABSENT) if segment.name == "SPM" else (spm, segment)
            groups.append(Order(spm=spm, sac=sac))
        elif segment.name == "SPM":
            order.spm = order.spm or segment
        elif segment.name == "SAC":
            order.sac = order.sac or segment
        else:
            in_prior_results = segment.name == "SGH"
    return groups


def read_order(section: Section, order: Order, previous: Order) -> None:
    """An order in an order message. Its OBX segments are answers to questions, or prior results, and never new."""
    answers = order.all("OBX")
    if not order.orc and order.obr and previous.orc and not answers and not order.is_prior:
        # Some placers list several tests under one ORC.
        order.orc = previous.orc
    is_prior = order.is_prior or (bool(order.obr) and not order.orc) or order.orc.get(1) in ("PR", "RE")
    for _ in answers:
        section.skip("OBX: prior result in an order" if is_prior else "OBX: order question or detail")
    if not order.orc or (is_prior and section.envelope.message_type != "RDE"):
        return
    if order.is_quality_control:
        section.skip("order: quality control")
        return
    details: Details = {f"answer:{obx.get(3)}": obx.get(5) for obx in answers if obx.get(3) and len(obx.raw(5)) < 200}
    state_order(section, order, details)


def state_order(section: Section, order: Order, details: Details) -> None:
    orc, obr = order.orc, order.obr
    term = _ordered(section, order)
    number = order.numbers.get("placer") or order.numbers.get("filler") or order.numbers.get("specimen")
    if not number and not term.codings:
        raise refusal("missing", "an order needs a number or a code", orc or obr, 2)
    priority = order.first("TQ1").get(9) or orc.get(7, 6) or obr.get(27, 6) or obr.get(5)
    said = {
        "placer_authority": orc.get(2, 2) or obr.get(2, 2),
        "filler_authority": orc.get(3, 2) or obr.get(3, 2),
        "container": order.sac.get(3),
        "specimen_type": order.spm.get(4),
        "priority": {"S": "stat", "A": "asap", "R": "routine"}.get(priority, priority),
        "location": section.first("PV1").get(3),
    }
    details |= order.numbers | {name: detail for name, detail in said.items() if detail}
    moment: When | None = None
    if orc.get(1).upper() in ("NW", "SN", "RO", "CH"):
        moment = section.time(orc, 9) or section.time(obr, 6)
    moment = section.time_or_message(moment, orc or obr)
    key = f"hl7|order|{number or f'{section.patient}|{moment.at}'}|{term.coding.code}"
    section.add(Fact("order", key, term, order.status, details=details), moment)


def _ordered(section: Section, order: Order) -> Term:
    if rxe := order.first("RXE"):
        return section.term("drug", rxe, 2)
    if rxo := order.first("RXO"):
        return section.term("drug", rxo, 1)
    return section.term("test", order.obr, 4, specimen=order.specimen_type)
