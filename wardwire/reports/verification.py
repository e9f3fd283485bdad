"""Boundary cases for a dilution model, run as HL7 messages through the real engine with a site's own settings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from wardwire.adapters.files import Item
from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.writer import join, segment
from wardwire.engine.clock import FeedClock, wall_time
from wardwire.engine.intake import Intake, admit
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.engine.worker import Worker
from wardwire.engine.worklist import Worklist
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import Bundle
from wardwire.models.dilution.assay import Assay
from wardwire.models.dilution.model import DilutionSettings, SampleDilution
from wardwire.timeline.instants import HOUR, MINUTE, iso
from wardwire.timeline.systems import CONCEPTS, hl7_system

UNDILUTED, NOTHING, HOLD = "run undiluted", "nothing further", "hold, and rerun undiluted"
_MILLIS = {"ng/mL": "ng/L", "mg/dL": "ug/dL", "mmol/L": "umol/L", "U/L": "mU/L", "m[IU]/mL": "mIU/L"}


class _Step(NamedTuple):
    hours: float  # after the order
    kind: str  # prior, order, cancel or result
    value: str = ""
    status: str = "F"
    unit: str | None = None


def _cases(settings: DilutionSettings, assay: Assay, unit: str) -> Iterator[tuple[str, str, list[_Step]]]:
    """Each with what the rules require of it."""
    first = assay.factors[0]
    high, floor, lowest = (
        assay.range_top * min(2.25, first / 2),
        assay.range_top * settings.prior_floor,
        assay.lowest_valid(first),
    )
    order, prior = _Step(0, "order"), _Step(-4, "prior", f"{high:g}")
    dilute = f"run at 1:{first}" if first in assay.on_board else f"{UNDILUTED}; task: dilute 1:{first} by hand"
    yield "A first sample", UNDILUTED, [order]
    yield f"Prior of {high:g} {unit}, 4 hours old", dilute, [prior, order]
    if other := _MILLIS.get(unit):
        yield (
            f"The same prior, sent as {1000 * high:.0f} {other}",
            dilute,
            [_Step(-4, "prior", f"{1000 * high:.0f}", unit=other), order],
        )
        yield f"Prior of {high:g} {other}", UNDILUTED, [prior._replace(unit=other), order]
    yield (
        f"Prior of {floor:g} {unit}, the highest that is too low",
        UNDILUTED,
        [_Step(-4, "prior", f"{floor:g}"), order],
    )
    yield f"Prior of <{high:g} {unit}", UNDILUTED, [prior._replace(value=f"<{high:g}"), order]
    yield "High prior with no unit", UNDILUTED, [prior._replace(unit=""), order]
    yield "High prior, preliminary", UNDILUTED, [prior._replace(status="P"), order]
    yield (
        f"High prior, one minute past {settings.prior_max_hours:g} hours old",
        UNDILUTED,
        [prior._replace(hours=-settings.prior_max_hours - 1 / 60), order],
    )
    yield "High prior, then a low one", UNDILUTED, [prior, _Step(-1, "prior", f"{floor / 10:g}"), order]
    yield "High prior, withdrawn before the order", UNDILUTED, [prior, prior._replace(status="W"), order]
    yield "High prior, withdrawn after the order", UNDILUTED, [prior, order, prior._replace(status="W")]
    yield "High prior, and the order is cancelled", NOTHING, [prior, order, _Step(0.05, "cancel")]
    late = _Step((settings.deadline_minutes + 1) / 60, "ask")
    yield (
        f"High prior, and the tube is asked about after {settings.deadline_minutes:g} minutes",
        UNDILUTED,
        [prior, order, late],
    )
    if first in assay.on_board:
        yield (
            f"Result at 1:{first} of {lowest:g} {unit}, the lowest that is valid",
            NOTHING,
            [prior, order, _Step(0.4, "result", f"{lowest:g}")],
        )
        for value in (f"{lowest * 0.99:g}", f"<{lowest:g}"):
            yield f"Result at 1:{first} of {value} {unit}", HOLD, [prior, order, _Step(0.4, "result", value)]
        further, over = assay.next_factor(first), f">{assay.range_top * first:g}"
        again = (
            NOTHING
            if not further
            else f"rerun at 1:{further}"
            if further in assay.on_board
            else f"task: dilute 1:{further} by hand"
        )
        yield f"Result at 1:{first} of {over} {unit}", again, [prior, order, _Step(0.4, "result", over)]


def verify(site: Site, model: SampleDilution, bundle: Bundle) -> dict[str, Any]:
    settings, now = model.settings, wall_time()
    unit, rows = shipped().concepts[settings.analyte].unit, list[dict[str, Any]]()
    # Without destinations or feeds to depend on, so that nothing is sent and no other system matters.
    own = {model.name: {**site.config.models.get(model.name, {}), "feeds": {}}}
    with Site.temporary(
        site.config.model_copy(update={"lis": None, "fhir": None, "analyzers": {}, "models": own})
    ) as scratch:
        roster, clock = Roster(scratch), FeedClock()
        roster.add(bundle)
        roster.promote(model.name, bundle.id, "")
        intake, worker = Intake(scratch, clock), Worker(scratch, clock, [])
        analyzers = {
            "any other": ("", settings),
            **{name: (min(it.locations), it) for name, it in settings.analyzers.items()},
        }
        for analyzer, (location, assay) in analyzers.items():
            for text, expected, steps in _cases(settings, assay, unit):
                case, sent_at = f"V{len(rows)}", now - 200 * HOUR
                for step in steps:
                    sent_at = max(sent_at + MINUTE // 60, now + round(step.hours * HOUR))
                    if step.kind != "ask":
                        raw = _message(case, step, settings.analyte, unit, location, now, sent_at)
                        with scratch.database.write() as connection:
                            admit(connection, [intake.receive(Item("hl7", raw))])
                        worker.drain()
                actual = _outcome(scratch, case, sent_at)
                rows.append(
                    {
                        "analyzer": analyzer,
                        "case": text,
                        "expected": expected,
                        "actual": actual,
                        "agrees": actual == expected,
                    }
                )
    return {
        "site": "test" if site.is_test else "production",
        "model": model.name,
        "analyte": model.analyte_name,
        "unit": unit,
        "bundle": bundle.id,
        "at": iso(now)[:16].replace("T", " ") + " UTC",
        "assays": {name: assay for name, (_, assay) in analyzers.items()},
        "cases": rows,
    }


def _message(case: str, step: _Step, analyte: str, unit: str, location: str, now: int, sent_at: int) -> bytes:
    is_order, test = step.kind in ("order", "cancel"), join(analyte, "", hl7_system(CONCEPTS))
    number = f"{case}-{step.hours}" if step.kind == "prior" else case
    segments = [
        segment(
            "MSH",
            {
                2: "^~\\&",
                3: "VERIFY",
                7: write_time(sent_at),
                9: "ORM^O01" if is_order else "ORU^R01",
                11: "T",
                12: "2.5.1",
            },
        ),
        segment("PID", {3: f"{case}^^^VERIFY^MR"}),
        segment("PV1", {3: join(location)}),
        segment("ORC", {1: {"order": "NW", "cancel": "CA"}.get(step.kind, "RE"), 2: number, 3: number}),
        segment("OBR", {4: test, 7: write_time(now + round(step.hours * HOUR))}),
    ]
    value = {2: "ST", 3: test, 5: step.value, 6: join(unit if step.unit is None else step.unit), 11: step.status}
    return "\r".join(segments if is_order else [*segments, segment("OBX", value)]).encode()


def _outcome(scratch: Site, specimen: str, now: int) -> str:
    for work in Worklist(scratch).work(specimen, now):
        task = f"task: dilute 1:{work.by_hand} by hand" if work.by_hand else ""
        if work.is_rerun:
            return HOLD if work.is_held else task or f"rerun at 1:{work.factor}"
        return "; ".join(filter(None, (f"run at 1:{work.factor}" if work.factor > 1 else UNDILUTED, task)))
    return NOTHING
