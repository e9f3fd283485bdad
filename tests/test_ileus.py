import math
import re

import httpx
import numpy as np
import pytest
from fhir.resources.R4B.riskassessment import RiskAssessment

from tests.builders import (
    COLECTOMY,
    adt,
    at,
    coded,
    dtm,
    merge,
    message,
    observation,
    obx,
    patient,
    pid,
    pulse,
    resource,
    result,
    seg,
    stamp,
    surgery,
    unlink,
)
from wardwire.models.ileus import features

pytestmark = pytest.mark.both_databases


def operate(ward, **options):
    ward.feed(-5, adt("A01", -5, **options))
    ward.feed(0.1, surgery(0.1, **options))


def run_until(ward, last, first=1):
    for hours in range(first, last + 1):
        ward.feed(hours, *([pulse(hours)] if hours % 4 == 1 else []))


def said(ward):
    return [it["note"][0]["text"] if "prediction" not in it else it["occurrenceDateTime"] for it in ward.assessments]


def test_a_risk_is_sent_every_four_hours_from_the_end_of_surgery(ward):
    operate(ward)
    run_until(ward, 13)
    assert said(ward) == [stamp(4), stamp(8), stamp(12)]
    assert len({it["id"] for it in ward.assessments}) == 3
    sent, decision = ward.assessments[-1], ward.decisions()[-1]
    RiskAssessment.model_validate(sent)
    assert sent["prediction"][0]["probabilityDecimal"] == round(100 * decision.result.probability, 2)
    assert sent["prediction"][0]["whenPeriod"]["end"] == stamp(30 * 24)
    assert sent["meta"]["security"][0]["code"] == "HTEST"
    assert sent["subject"]["identifier"] == {"system": "urn:wardwire:authority:GENHOSP", "value": "1001"}


def test_an_empty_chart_gives_no_probability_and_says_so_once(ward):
    operate(ward)
    for hours in range(4, 30, 4):
        ward.wait_until(hours)
    assert said(ward) == ["Not scored, because there are no observations after surgery."]
    assert len(ward.decisions()) == 7


def test_a_patient_who_was_not_scored_is_scored_when_data_comes(ward):
    operate(ward)
    ward.wait_until(4)
    ward.feed(5, pulse(5))
    assert said(ward)[1:] == [stamp(5)]
    assert [it["status"] for it in ward.assessments] == ["final", "amended"]


def test_a_dead_vitals_feed_ends_scoring_though_adt_and_labs_go_on(ward):
    operate(ward)
    run_until(ward, 1)
    for hours in range(4, 25, 4):
        ward.feed(hours, adt("A08", hours), result(hours, obx(4)))
    assert said(ward) == [
        stamp(4),
        stamp(8),
        stamp(12),
        "Not scored, because there are no vital signs from the last 12 hours.",
    ]


def test_a_corrected_value_amends_the_result_under_the_same_id(ward):
    operate(ward)
    run_until(ward, 4)
    ward.feed(4.5, pulse(4.5, 135, "C", drawn=1))
    first, second = ward.assessments
    assert (second["id"], second["status"]) == (first["id"], "amended")
    assert second["prediction"][0]["probabilityDecimal"] > first["prediction"][0]["probabilityDecimal"]


def test_a_new_value_or_a_correction_of_something_else_waits_for_the_next_step(ward):
    operate(ward)
    ward.feed(2, pulse(1), result(2, obx(1, "X^Other^L")))
    ward.wait_until(4)
    ward.feed(5, pulse(5), result(5, obx(2, "X^Other^L", status="C"), drawn=2), adt("A02", 5, ward="4WEST"))
    assert len(ward.decisions()) == 1


def test_a_wrong_patient_result_takes_the_probability_off_the_chart(ward):
    operate(ward)
    run_until(ward, 4)
    ward.feed(4.5, pulse(4.5, 80, "W", drawn=1))
    assert said(ward) == [stamp(4), "Not scored, because there are no observations after surgery."]
    assert ward.assessments[0]["id"] == ward.assessments[1]["id"]


def test_a_deleted_surgery_withdraws_the_result_and_ends_the_schedule(ward):
    operate(ward)
    run_until(ward, 4)
    ward.feed(4.5, surgery(4.5, action="D"))
    run_until(ward, 13, 5)
    assert [(it["id"], it["status"]) for it in ward.assessments[1:]] == [
        (ward.assessments[0]["id"], "entered-in-error")
    ]


@pytest.mark.parametrize(
    "ending",
    [
        adt("A03", 4.5),
        adt("A08", 4.5, person={"f29": dtm(4.4)}),
        adt("A08", 4.5, seg("DG1", f1=1, f3="K56.7^Ileus^I10C", f5=dtm(4.4))),
    ],
)
def test_discharge_death_and_ileus_each_stop_scoring(ward, ending):
    operate(ward)
    run_until(ward, 4)
    ward.feed(4.5, ending)
    run_until(ward, 13, 5)
    assert said(ward) == [stamp(4)]


def test_a_cancelled_discharge_resumes_scoring(ward):
    operate(ward)
    ward.feed(2, pulse(1), adt("A03", 2))
    ward.wait_until(8)
    ward.feed(9, adt("A13", 9))
    assert said(ward) == [stamp(9)]


def test_scoring_ends_on_day_14(ward):
    operate(ward)
    for hours in (331, 332, 335, 336, 339, 340, 344):
        ward.feed(hours, pulse(hours))
    assert said(ward)[-2:] == [stamp(332), stamp(336)]


def test_a_child_is_not_scored(ward):
    operate(ward, person={"f7": "20150101"})
    run_until(ward, 4)
    assert said(ward) == ["Not scored, because the patient is under 18."]


def test_after_downtime_only_the_current_step_is_decided(ward):
    operate(ward)
    run_until(ward, 1)
    ward.restart()
    ward.wait_until(13)
    assert said(ward) == [stamp(12)]


def test_a_receiver_that_was_down_gets_only_the_current_result(ward):
    operate(ward)
    for hours in (1, 4, 8, 12):
        ward.feed(hours, pulse(hours), deliver=False)
    ward.wait_until(13)
    assert said(ward) == [stamp(12)]


def test_a_merge_and_its_undo_while_a_score_waits_put_nothing_on_the_wrong_chart(ward):
    operate(ward)
    ward.feed(2, pulse(1), merge(2, "1001", "2002"))
    ward.wait_until(4, deliver=False)
    ward.feed(4.1, unlink(4.1, "1001", "2002"))
    assert [it["subject"]["identifier"]["value"] for it in ward.assessments] == ["1001"]


def test_an_id_survives_a_merge_and_differs_between_sites(make_ward):
    wards = make_ward(), make_ward()
    for ward in wards:
        operate(ward)
        run_until(ward, 4)
    wards[0].feed(4.5, merge(4.5, "1001", "2002"))
    before, after = wards[0].assessments
    assert (after["id"], after["subject"]["identifier"]["value"]) == (before["id"], "2002")
    assert wards[1].assessments[0]["id"] != before["id"]


def fhir_course(ward, source):
    period = {"start": stamp(-3), "end": stamp(0)}
    code = coded("43075005", "http://snomed.info/sct")
    operation = resource("Procedure", "x1", status="completed", code=code, performedPeriod=period)
    ward.feed(1, patient(), operation, observation("o1", 1, 80, "8867-4", "/min"), source=source)
    ward.wait_until(4)
    return operation


@pytest.mark.parametrize(("source", "reference"), [("fhir", "Patient/p1"), ("elsewhere", None)])
def test_a_patient_id_is_used_only_at_the_server_that_it_came_from(ward, source, reference):
    fhir_course(ward, source)
    assert ward.assessments[0]["subject"].get("reference") == reference


def test_an_independent_server_accepts_every_kind_of_result(ward, medplum):
    operation = fhir_course(ward, "fhir")
    ward.feed(5, observation("o1", 1, 90, "8867-4", "/min", status="amended"))
    ward.wait_until(16)
    ward.feed(17, operation | {"status": "entered-in-error"})
    kinds = [(it["status"], "prediction" in it) for it in ward.assessments]
    assert kinds == [("final", True), ("amended", True), ("final", False), ("entered-in-error", False)]
    for sent in ward.assessments:
        assert httpx.put(f"{medplum}/RiskAssessment/{sent['id']}", json=sent).status_code in (200, 201)
    spoiled = ward.assessments[0] | {"prediction": [{"probabilityDecimal": 150}]}
    assert httpx.put(f"{medplum}/RiskAssessment/{spoiled['id']}", json=spoiled).status_code == 400


def test_an_imported_patient_who_is_still_in_the_cohort_is_taken_up_by_the_schedule(ward):
    ward.ingest(surgery(0.1), pulse(1), surgery(-900, ended=-900, patient="2002"), pulse(-899, patient="2002"))
    assert ward.status()["outbox_pending"] == 0
    ward.wait_until(5)
    assert said(ward) == [stamp(4)]


def test_each_step_holds_the_last_value_of_its_four_hours(ward):
    operate(ward)
    ward.feed(
        8, *(pulse(hours, value) for hours, value in ((-101, 50), (-96, 60), (0, 70), (1, 75), (4, 80), (4.5, 85)))
    )
    timeline = ward.timeline(hours=12)
    arrays = features.sample(timeline, timeline.of_kind("procedure"), at(0)).arrays
    column = arrays["values"][:, features.SERIES_NAMES.index("heart_rate")]
    assert {step: value for step, value in enumerate(column) if not math.isnan(value)} == {
        0: 60,
        24: 70,
        25: 80,
        26: 85,
    }
    assert len(column) == 28
    static = dict(zip(features.STATIC_NAMES, arrays["static"], strict=True))
    assert np.allclose([static[name] for name in ("age", "male", "open_right")], [0.6616, 0, 1], atol=1e-4)


def booking(hours, ends=0, event="S12", number="B1"):
    """A three-hour colectomy."""
    times = seg("TQ1", f1=1, f7=dtm(ends - 3), f8=dtm(ends))
    return message(f"SIU^{event}", hours, seg("SCH", f2=number), times, pid(), seg("AIS", f1=1, f3=COLECTOMY))


def series(arrays, name):
    """By hours after surgery, where it has a value."""
    hours, values = 24 * arrays["values"][:, 0], arrays["values"][:, features.COLUMN[name]]
    return {round(float(hour)): float(value) for hour, value in zip(hours, values, strict=True) if value == value}


def test_a_booked_surgery_is_scored_from_its_scheduled_end_until_the_real_one_is_known(ward):
    ward.feed(-200, booking(-200))
    ward.feed(-9, pulse(-9))
    for hours in (-8, -4, 0):
        ward.wait_until(hours)
    ward.feed(2, surgery(2, ended=1), pulse(2))
    ward.wait_until(5)
    logged = ward.logged()
    assert [it.due_at for it, _ in logged] == [at(hours) for hours in (-8, -4, 0, 1, 5)]
    assert len({it.episode for it, _ in logged}) == 1
    assert ["scheduled end" in it.result.rationale for it, _ in logged] == [True] * 3 + [False] * 2
    assert [series(arrays, "surgery_hours") for _, arrays in logged[2:]] == [{}, {4: 3}, {4: 3}]


@pytest.mark.parametrize("change", [booking(-7, event="S15"), booking(-7, ends=900, event="S13")])
def test_a_cancelled_or_postponed_surgery_withdraws_the_result(ward, change):
    ward.feed(-8, pulse(-9), booking(-8))
    ward.feed(-7, change)
    run_until(ward, 9, -6)
    assert [(it["id"], it["status"]) for it in ward.assessments] == [
        (ward.assessments[0]["id"], it) for it in ("final", "entered-in-error")
    ]


def test_a_second_operation_starts_again_from_zero(ward):
    operate(ward)
    ward.feed(49, pulse(49))
    ward.feed(50.1, surgery(50.1, ended=50), pulse(50.1))
    ward.wait_until(54)
    first, second = ward.decisions()[-2:]
    assert (first.episode != second.episode, second.result.rationale[:21]) == (True, "4 hours after surgery")


def test_a_diagnosis_counts_from_when_it_was_posted(ward):
    operate(ward)
    run_until(ward, 9)
    ward.feed(10, adt("A08", 10, seg("DG1", f1=1, f3="K50.90^Crohn^I10C", f5=dtm(-900))))
    ward.wait_until(12)
    assert [series(arrays, "ccs:144") for _, arrays in ward.logged()] == [{}, {}, {12: 1}]


def test_a_result_gives_its_band_trend_contributors_and_the_age_of_its_data(ward):
    operate(ward)
    for hours in range(1, 54, 4):
        is_ill = hours > 36
        gut = obx("Absent" if is_ill else "Active", "bowel_sounds^^99WARDWIRE", "", kind="ST")
        ward.feed(hours, pulse(hours, 125 if is_ill else 72), result(hours, gut, filler=f"N{hours}"))
        ward.wait_until(hours + 3)
    well, ill = (it["prediction"][0] for it in (ward.assessments[8], ward.assessments[-1]))
    assert ill["probabilityDecimal"] > 1.5 * well["probabilityDecimal"]
    assert [it["qualitativeRisk"]["coding"][0]["code"] == "high" for it in (well, ill)] == [False, True]
    assert re.search(
        r"trend is rising: \+.*in points: (heart rate|bowel sounds) \+.*data is 3.0 hours old", ill["rationale"]
    )
    spread = ill["extension"][0]["valueRange"]
    assert spread["low"]["value"] < ill["probabilityDecimal"] < spread["high"]["value"]


def test_per_message_each_new_input_is_a_new_result_and_a_correction_amends_the_last(make_ward):
    ward = make_ward("[models.ileus]\nper_message = true")
    operate(ward)
    run_until(ward, 4)
    ward.feed(5, pulse(5, 100))
    ward.feed(5.5, result(5.5, obx(1, "X^Other^L")))
    ward.feed(6, pulse(6, 130, "C", drawn=5))
    ward.wait_until(8)
    assert said(ward) == [stamp(4), stamp(5), stamp(6), stamp(8)]
    ids = [it["id"] for it in ward.assessments]
    assert (len(set(ids)), ids[1], ward.assessments[2]["status"]) == (3, ids[2], "amended")


def test_a_restart_before_the_first_vitals_adds_no_decision(ward):
    ward.feed(-12, booking(-12))
    ward.restart()
    ward.feed(-9, pulse(-9))
    ward.wait_until(-8)
    assert [it.due_at for it in ward.decisions()] == [at(-8)]
