import math
from functools import partial

import httpx
import numpy as np
import pytest
import torch
from fhir.resources.R4B.riskassessment import RiskAssessment

from scripts.make_starters import cases_from, spoken
from tests.builders import adt, at, dtm, observation, obx, resource, result, seg, stamp, surgery
from wardwire.engine import cases, replay
from wardwire.engine.registry import Deployment, make_bundle
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import STARTERS, Bundle
from wardwire.models.contract import Training
from wardwire.models.networks import load_weights, reproducibly
from wardwire.models.respiratory import advice, evaluation, features, repflow
from wardwire.models.respiratory.comparison import compare
from wardwire.simulator import hospital

WELL = {"heart_rate": 80, "systolic_bp": 120, "diastolic_bp": 66, "respiratory_rate": 18, "spo2": 97, "temperature": 37}
ILL = WELL | {"heart_rate": 118, "respiratory_rate": 35, "spo2": 87}
HYPERCAPNIA = {"arterial_pco2": 62, "arterial_ph": 7.27, "bicarbonate": 30, "wbc": 10, "lactate": 2.2}
PNEUMONIA = {"arterial_pco2": 40, "arterial_ph": 7.39, "bicarbonate": 24, "wbc": 19, "lactate": 2.2, "arterial_po2": 58}


def chart(hours, values, **options):
    rows = (
        obx(it, f"{name}^^99WARDWIRE", shipped().concepts[name].unit, kind="ST" if isinstance(it, str) else "NM")
        for name, it in values.items()
    )
    return result(hours, *rows, filler=f"R{hours}{next(iter(values))}", **options)


def diagnosis(hours, code):
    return adt("A08", hours, seg("DG1", f1=1, f3=f"{code}^^I10C", f5=dtm(hours)), ward="MICU")


def stay(ward, *extra, labs=HYPERCAPNIA, worse=ILL, last=8, **options):
    """Well until hour 5, and ill from then."""
    ward.feed(0, adt("A01", 0, ward="MICU", **options))
    ward.feed(0.5, chart(0.5, labs), *extra)
    for hours in range(1, last + 1):
        ward.feed(hours - 0.2, chart(hours - 0.2, WELL if hours <= 5 else worse))
        ward.wait_until(hours)
    return ward.decisions()


def with_effect(decisions):
    return [it for it in decisions if getattr(it.result, "effect", None)]


def test_it_scores_hourly_from_hour_4_and_compares_the_therapies_once_at_t0(ward, medplum):
    decisions = stay(ward, diagnosis(0.5, "J44.1"))
    assert [it.due_at for it in decisions] == [at(hours) for hours in range(4, 9)]
    (t0,) = with_effect(decisions)
    assert t0.due_at > at(5)
    assert [it.crossed_at for it in decisions] == [t0.due_at if it.due_at >= t0.due_at else None for it in decisions]
    sent, effect = next(it for it in ward.assessments if it["id"] == t0.id), t0.result.effect
    assert (effect.preferred, effect.low < effect.difference < effect.high < 0) == ("NIV", True)
    assert [it["probabilityDecimal"] for it in sent["prediction"][1:]] == [round(100 * it, 2) for it in effect.risks]
    assert "observational, and is not an order" in sent["mitigation"]
    RiskAssessment.model_validate(sent)
    assert httpx.put(f"{medplum}/RiskAssessment/{sent['id']}", json=sent).is_success
    ward.restart()
    ward.feed(9, chart(8.9, ILL))
    assert (ward.decisions()[-1].crossed_at, len(with_effect(ward.decisions()))) == (t0.due_at, 1)


def with_threshold(ward, threshold):
    ward.wait_until(-1)
    (deployed,) = (it for it in ward.worker.deployments if it.model.name == "respiratory")
    deployed.bundle.manifest.parameters["threshold"] = threshold
    return ward


def test_pneumonia_is_not_advised_niv_and_the_same_input_gives_the_same_estimate(make_ward):
    wards = (with_threshold(make_ward(), 0.1) for _ in range(2))
    runs = [stay(it, diagnosis(0.5, "J18.9"), labs=PNEUMONIA, worse=ILL | {"temperature": 38.6}) for it in wards]
    first, second = (with_effect(it)[0].result.effect for it in runs)
    assert (first == second, first.difference > 0) == (True, True)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [(chart(0.5, {"oxygen_device": "BiPAP"}), "already been given"), (diagnosis(0.5, "J93.9"), "contraindication")],
)
def test_no_estimate_after_either_therapy_or_against_a_contraindication(ward, extra, reason):
    decisions = stay(with_threshold(ward, 0), extra, last=5)
    assert (with_effect(decisions), reason in decisions[0].result.rationale) == ([], True)


def test_an_estimate_is_taken_back_when_a_therapy_turns_out_to_have_begun(make_ward):
    hour = round((with_effect(stay(make_ward()))[0].due_at - at(0)) / (at(1) - at(0)))
    stay(ward := make_ward(), last=hour)
    ward.feed(hour + 0.3, chart(hour + 0.3, {"oxygen_device": "HFNC"}, drawn=hour - 0.5))
    before, after = ward.assessments[-2:]
    assert (after["id"], after["status"], "mitigation" in before, "mitigation" in after) == (
        before["id"],
        "amended",
        True,
        False,
    )


@pytest.mark.parametrize(
    ("extra", "options", "reason"),
    [
        ([diagnosis(0.5, "Z66")], {}, "do-not-resuscitate"),
        ([surgery(0.5, ended=-10, ward="MICU")], {}, "24 hours of surgery"),
        ([chart(0.5, {"oxygen_device": "Ventilator"}, drawn=-2)], {}, "ventilated before hour 4"),
        ([], {"person": {"f7": "20150101"}}, "under 18"),
    ],
)
def test_patients_outside_the_cohort_are_told_why_once(ward, extra, options, reason):
    stay(ward, *extra, **options)
    (sent,) = (it for it in ward.assessments if it["method"]["coding"][0]["code"] == "respiratory")
    assert ("prediction" in sent, reason in sent["note"][0]["text"]) == (False, True)


@pytest.mark.parametrize(
    "ending", [chart(5.5, {"oxygen_device": "ETT"}), adt("A02", 5.5, ward="4WEST"), adt("A03", 5.5, ward="MICU")]
)
def test_intubation_and_leaving_the_icu_end_scoring(ward, ending):
    stay(ward, last=5)
    ward.feed(5.5, ending)
    ward.feed(7, chart(7, ILL))
    assert [it.due_at for it in ward.decisions()] == [at(4), at(5)]


def test_hour_4_counts_from_the_transfer_and_not_from_admission_or_a_change_of_bed(ward):
    ward.feed(-50, adt("A01", -50, ward="4WEST"))
    ward.feed(0, adt("A02", 0, ward="MICU^1"))
    ward.feed(2, adt("A02", 2, ward="MICU^2"), chart(2, WELL), chart(2, HYPERCAPNIA))
    ward.wait_until(3.9)
    ward.wait_until(4)
    ((decision, arrays),) = ward.logged()
    assert (decision.due_at, arrays["inputs"][features.COLUMN["days_before_icu"]]) == (at(4), pytest.approx(50 / 24))


@pytest.mark.parametrize("has_inner_stay", [False, True])
def test_a_backtest_finds_an_icu_stay_in_the_middle_of_an_exported_admission(make_ward, has_inner_stay):
    ward = make_ward("[sources.fhir]\ndelay_minutes = 0")

    def period(start, end):
        return {"period": {"start": stamp(start), "end": stamp(end)}}

    units = [
        {"location": {"display": name}} | period(*hours)
        for name, *hours in (("ED", 0, 2), ("MICU", 2.1, 8.5), ("4W", 8.5, 30))
    ]
    ward.ingest(resource("Encounter", "e1", status="finished", location=units) | period(0, 30))
    ward.ingest(observation("o1", 3, 80, "8867-4", "/min"))
    if has_inner_stay:
        inner = {"location": [{"location": {"display": "MICU"}}], "partOf": {"reference": "Encounter/e1"}}
        ward.ingest(resource("Encounter", "e2", status="finished") | inner | period(2, 8.5))
    model = ward.site.models["respiratory"]
    histories = replay.cohort(ward.site, model, ward.site.settle_maps())
    found = cases.gather(ward.site, Deployment(model, None, "shadow"), histories).cases
    visit, arrived = ("e2", 2) if has_inner_stay else ("e1", 2.1)
    assert [(it.decision.anchor.encounter, it.decision.due_at) for it in found] == [
        (visit, at(arrived + hours)) for hours in (4, 5, 6)
    ]


def test_hourly_medians_are_carried_for_a_day_and_make_a_baseline_of_three(ward):
    rates = {-72: 300, -30: 60, 1.2: 70, 1.5: 200, 1.8: 90}
    ward.feed(4, adt("A01", 0, ward="MICU"), *(chart(hours, {"heart_rate": it}) for hours, it in rates.items()))
    ward.feed(
        4,
        chart(-20.5, {"lactate": 3}),
        chart(-19, {"platelets": 45, "creatinine": 2, "gcs_eye": 3, "gcs_verbal": 4, "gcs_motor": 5}),
    )
    timeline = ward.timeline(hours=4)
    found = dict(
        zip(features.NAMES, features.sample(timeline, *timeline.of_kind("encounter")).arrays["inputs"], strict=True)
    )

    def parts(name):
        return [found[name + part] for part in ("", "=baseline", "=trend", "=hours_since")]

    np.testing.assert_array_equal(
        [parts("heart_rate"), parts("lactate")], [[90, 75, 30, 2], [math.nan, 3, math.nan, 24]]
    )
    assert [found[f"sofa{part}"] for part in ("_coagulation", "_renal", "_nervous", "")] == [3, 2, 2, 7]
    assert (len(features.MEASURES), len(features.DRUGS), len(features.COMORBIDITIES)) == (50, 12, 62)


def test_charlson_counts_only_the_worse_of_two_grades():
    assert features.charlson({f"charlson:{it}" for it in ("heart_failure", "diabetes", "cancer", "metastatic")}) == 8


@pytest.mark.parametrize(
    ("differences", "propensity", "cautious", "paper"),
    [
        ([-0.2, -0.21, -0.19, -0.2, -0.2], 0.5, "NIV", "NIV"),
        ([0.1, -0.05, 0.1, 0, 0.05], 0.5, "", "HFNC"),
        ([0.2] * 5, 0.03, "", "HFNC"),
        ([0.0005] * 5, 0.5, "", ""),
    ],
)
def test_a_preference_needs_an_interval_clear_of_zero_and_overlap(differences, propensity, cautious, paper):
    found = advice.Estimates.of(np.array([[[0.4, 0.4 + it]] for it in differences]), np.full((5, 1), propensity))
    assert [advice.advise(found, 2, is_cautious=it).preferred for it in (True, False)] == [cautious, paper]


def test_the_bound_for_hidden_confounding_by_hand():
    # Doubling or halving the odds of 1/2 gives 2/3 or 1/3, for the half who got the other treatment.
    assert advice.confounded_bounds(0.5, 0.5, 0.5, 2) == pytest.approx((-1 / 6, 1 / 6))
    assert advice.confounded_bounds(0.3, 0.2, 0.4, 1) == pytest.approx((-0.1, -0.1))


def test_an_odds_ratio_and_its_p_by_hand():
    exposed, outcomes = np.repeat([1.0, 1, 0, 0], [30, 10, 20, 40]), np.repeat([1.0, 0, 1, 0], [30, 10, 20, 40])
    assert evaluation.odds_ratios(np.c_[exposed, 0 * exposed], outcomes) == ["6.000 (p 0.000)", None]


def test_a_flow_inverts_exactly_and_knows_its_slope():
    with reproducibly(0):
        flow, context = repflow.Flow(), torch.randn(5, 7, 64)
        flow.shapes.weight.data.normal_(0, 0.1)
        latent = torch.randn(5, 7, 2, requires_grad=True)
    value = flow.push(latent, context)
    back, log_slope = flow.pull(value, context)
    torch.testing.assert_close(back, latent, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(-log_slope, torch.autograd.grad(value.sum(), latent)[0].log(), atol=1e-4, rtol=1e-4)


def test_the_starter_serves_what_was_trained(ward):
    stay(ward)
    inputs, bundle = np.stack([arrays["inputs"] for _, arrays in ward.logged()]), Bundle.load(STARTERS / "respiratory")
    load_weights(network := repflow.RepFlowCfr(len(features.NAMES), 50), bundle, advice.EFFECT_FILES[1])
    for served, trained in zip(
        bundle.outputs(advice.EFFECT_FILES[0], inputs=inputs), network(torch.from_numpy(inputs)), strict=True
    ):
        np.testing.assert_allclose(served, trained.detach(), atol=1e-4)


def test_swapping_the_treatment_labels_flips_the_advice():
    with reproducibly(1):
        inputs, network = torch.randn(900, 3), repflow.RepFlowCfr(3)
        treated = torch.bernoulli(inputs[:, 1].sigmoid())
        outcomes = torch.bernoulli((inputs[:, 1] / 2 + 3 * (treated - 0.5) * inputs[:, 0]).sigmoid())
    said = []
    for labels in (treated, 1 - treated):
        fitted = repflow.fit(network, inputs, labels, outcomes, torch.arange(900) % 5, repflow.CHOICES[1:2], 0)[0]
        estimates = (
            advice.Estimates.of(*(it.detach().numpy() for it in fitted(torch.tensor([[x, 0, 0]])))) for x in (-1.0, 1.0)
        )
        said.append([advice.advise(it, 2, is_cautious=True) for it in estimates])
    assert [[it.preferred for it in pair] for pair in said] == [["NIV", "HFNC"], ["HFNC", "NIV"]]
    assert said[0][0].difference == pytest.approx(-said[1][0].difference, abs=0.01)


def test_a_new_site_fine_tunes_the_starter_and_gets_the_papers_tables():
    model, cases = cases_from("respiratory", spoken(hospital.simulate(icu=240, seed=9)))
    train, test = ([it.example() for it in cases if (int(it.patient[-1]) < 5) == side] for side in (True, False))
    options = Training(start_from=Bundle.load(STARTERS / "respiratory"))
    described = partial(make_bundle, origin="test", description="", seed=0)
    bundle = described(model, shipped(), model.train(train, options), train)
    assert bundle.manifest.parameters["sparsity"] == options.start_from.manifest.parameters["sparsity"]
    assert advice.EFFECT_FILES[0] in bundle.files
    tables = {it.title: it for it in compare(train, test, options)}
    assert [row[0] for row in tables["Invasive ventilation, by concordance"].rows] == [
        "RepFlow-CFR",
        "CFR",
        "Causal forest",
        "X-learner",
    ]
    assert tables["What the estimated difference rests on"].rows[0][1] > 0
