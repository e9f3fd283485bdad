"""The guards and modes that all models share."""

import logging
from datetime import UTC, datetime

import pytest

from tests.builders import adt, at, order, pulse, surgery, troponin
from wardwire.api import Engine
from wardwire.engine import explaining, monitoring
from wardwire.engine.connections import SiteError
from wardwire.engine.roster import Refused, Roster
from wardwire.engine.service import Service
from wardwire.models.bundle import MANIFEST, Bundle
from wardwire.timeline.instants import HOUR, to_datetime
from wardwire.timeline.results import Risk


def said(ward):
    return [it["note"][0]["text"] if "prediction" not in it else "risk" for it in ward.assessments]


def altered(ward, name, change):
    """A copy of the bundle in use, with a changed manifest."""
    roster = Roster(ward.site)
    old = roster.usable(name, None)
    manifest = old.manifest.model_copy(update=change(old.manifest)).model_dump_json().encode()
    roster.add(new := Bundle(manifest, {it: content for it, content in old.files.items() if it != MANIFEST}))
    return new.id


def with_threshold(ward, name, threshold):
    return altered(ward, name, lambda it: {"parameters": it.parameters | {"threshold": threshold}})


def test_when_vitals_stop_and_adt_goes_on_scoring_ends_with_that_reason(ward):
    ward.feed(1, surgery(0.1), pulse(1))
    for hours in range(2, 25):
        ward.feed(hours, adt("A08", hours))
    assert said(ward) == ["risk"] * 3 + ["Not scored, because there are no vital signs from the last 12 hours."]
    ward.feed(25, pulse(25))
    assert said(ward)[-1] == "risk"


def test_a_feed_that_the_site_names_stops_scoring_sooner(make_ward):
    ward = make_ward("[models.ileus]\nfeeds = { LAB = 240 }")
    ward.feed(1, surgery(0.1), pulse(1))
    for hours in range(2, 9):
        ward.feed(hours, adt("A08", hours))
    assert said(ward) == ["risk", "Not scored, because a feed has gone silent: LAB."]


@pytest.mark.parametrize("outage", ["ours", "the sender's", "the receiver's"])
def test_eight_hours_of_backlog_sends_one_score_for_each_patient_and_no_old_dilution(ward, outage):
    for patient in "AB":
        ward.feed(1, surgery(0.1, patient=patient), pulse(1, patient=patient))
    ward.wait_until(3)
    backlog = [(hours, pulse(hours, patient=patient)) for hours in range(4, 13) for patient in "AB"]
    backlog[2:2] = [(5, troponin(5, 90)), (5, order(5))]
    if outage == "ours":
        ward.clock.time = at(12.5)
        ward.restart()
    for hours, raw in backlog:
        if outage == "the receiver's":
            ward.feed(hours, raw, deliver=False)
        elif outage == "ours":
            ward.accept(12.5, raw)
            ward.worker.drain()
            ward.deliver()
        else:
            ward.accept(hours, raw)
    ward.wait_until(12.6)
    sent = [(it["subject"]["identifier"]["value"], it["occurrenceDateTime"][11:13]) for it in ward.assessments]
    assert (sorted(sent), said(ward), ward.instructions) == ([("A", "12"), ("B", "12")], ["risk"] * 2, [])


def test_the_cool_down_survives_a_restart(make_ward):
    ward = make_ward('[models.ileus]\nsend = "alerts"')
    Roster(ward.site).promote("ileus", with_threshold(ward, "ileus", 0), "")
    ward.feed(1, surgery(0.1))
    for hours in range(3, 33, 4):
        ward.feed(hours, pulse(hours))
        ward.wait_until(hours + 1)
        ward.restart()
    assert [it["occurrenceDateTime"][8:13] for it in ward.assessments] == ["01T04", "02T04"]
    assert sum(isinstance(it.result, Risk) for it in ward.decisions()) == 8


def test_inputs_far_from_the_training_data_are_not_scored(ward):
    far = {"low": 50, "high": 51}
    other = altered(
        ward, "dilution", lambda it: {"reference": {k: v.model_copy(update=far) for k, v in it.reference.items()}}
    )
    Roster(ward.site).promote("dilution", other, "")
    ward.feed(6, troponin(1, 90), order(6))
    assert (ward.instructions, ward.decisions()[0].result.reason[:22]) == ([], "the inputs are far fro")


def test_a_candidate_scores_beside_the_live_bundle_and_sends_nothing_until_it_is_promoted(ward):
    roster, candidate = Roster(ward.site), with_threshold(ward, "ileus", 0.5)
    starter = roster.state("ileus").bundle
    with pytest.raises(Refused, match="no promotion to roll back"):
        roster.rollback("ileus")
    roster.shadow("ileus", candidate)
    ward.feed(3, surgery(0.1), pulse(3))
    ward.wait_until(4)
    roster.promote("ileus", None, "")
    ward.wait_until(8)
    roster.rollback("ileus")
    ward.wait_until(12)
    assert [(it.bundle, it.is_told) for it in ward.decisions()] == [
        *((starter, True), (candidate, False)),
        *((candidate, True), (starter, True)),
    ]
    assert len(ward.assessments) == 3


def test_stop_drops_what_is_waiting_and_scores_no_more(ward):
    ward.feed(6, troponin(1, 90), order(6), deliver=False)
    Roster(ward.site).stop("dilution")
    ward.feed(6.1, order(6.1, "2"))
    assert (ward.instructions, len(ward.decisions())) == ([], 1)


def test_explain_says_why_a_patient_has_no_result(ward):
    ward.feed(1, adt("A01", 0))
    assert [it["why_no_score"] for it in explaining.explain_patient(ward.site, "1001")] == [
        "no recent troponin I order is open",
        "there is no eye-clinic visit today or tomorrow",
        "no colorectal resection is known",
        "no ICU stay is known",
    ]


def test_monitoring_sees_drift_and_calls_for_retraining_when_outcomes_disagree(ward, caplog):
    for number in range(70):
        # A high prior is followed by a low result and a low one by a high, which no model of troponin expects.
        prior, then, patient = (90, 5, str(number)) if number % 2 else (12, 90, str(number))
        ward.accept(6, troponin(1, prior, patient=patient), order(6, patient, patient=patient))
        ward.accept(6.1, troponin(6.1, then, patient=patient, filler=f"F{patient}"))
    ward.wait_until(7)
    dilution, _, ileus, _ = monitoring.monitor(ward.site, at(7))
    kinds = {alarm.partition(":")[0] for alarm in dilution["alarms"]}
    assert ({"retrain", "drift"} <= kinds, dilution["performance"]["counts"]["events"]) == (True, 35)
    assert (ileus["alarms"], ileus["performance"]["verdict"]) == ([], "insufficient evidence")

    with Service(ward.site, ward.clock) as service, caplog.at_level(logging.WARNING):
        service.watch()
        service.watch()
    assert caplog.text.count("drift:") == 1  # once a day


def test_the_python_api_gives_results_per_message_and_on_schedule():
    now = [to_datetime(at(1))]
    with Engine(clock=lambda: now[0]) as engine:
        outcome = engine.feed(surgery(1) + pulse(1) + troponin(1, 90) + order(1))
        assert [(it.model, it.patient, it.dilution) for it in outcome.results] == [("dilution", "GENHOSP|1001", 5)]
        assert (outcome.problems, len(engine.feed(b"junk").problems), engine.poll()) == ([], 1, [])
        now[0] = datetime(2026, 3, 1, 4, 1, tzinfo=UTC)
        (risk,) = engine.poll()
        assert risk.resource["prediction"][0]["probabilityDecimal"] == pytest.approx(100 * risk.probability, abs=0.1)
        assert {it["value"] for it in engine.timeline("1001") if it["kind"] == "observation"} == {80, 90}


def test_the_python_api_keeps_a_production_site_in_shadow_and_on_the_wall_clock(make_ward):
    folder = make_ward(is_test=False).folder
    with pytest.raises(SiteError, match="only a test site"):
        Engine(folder, clock="messages")
    now = (datetime.now(UTC).timestamp() * 1e6 - at(0)) / HOUR
    with Engine(folder) as engine:
        assert engine.feed(troponin(now, 90, drawn=now - 4) + order(now)).results == []
        assert engine.orders("F1")[0]["dilution"] == 1
