"""The variants, the choice of factor, another analyte, bench tasks, and labels from a file."""

from random import Random

import numpy as np
import pytest
import safetensors.torch
import torch

from scripts.make_starters import examples_from
from tests.builders import adt, obx, order, result, seg, troponin
from tests.processes import json_lines, run
from wardwire.engine import cases, replay, tasks
from wardwire.engine.connections import SiteError
from wardwire.engine.labels import Labels
from wardwire.engine.registry import Deployment, make_bundle
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import WEIGHTS
from wardwire.models.contract import Training, TrainingError
from wardwire.models.dilution.assay import Assay
from wardwire.models.dilution.features import NAMES
from wardwire.models.dilution.model import SampleDilution
from wardwire.models.dilution.training import SHAPES, Perceptron
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.spreadsheets import SheetError

HCG = "19080-1^hCG^LN"
HCG_SETTINGS = """[models.hcg]
use = "dilution"
analyte = "hcg"
range_low = 1
range_top = 10000
factors = [100]
on_board = [100]
minutes = [35, 55]
prior_max_hours = 96
"""


@pytest.fixture(scope="module")
def cardiac():
    events = hospital.simulate(cardiac=120, surgical=0, seed=3)
    return examples_from("dilution", (raw for _, raw in hospital.speak(events, "hl7", DIALECTS["standard"])))


@pytest.mark.parametrize("variant", SampleDilution.variants)
def test_each_variant_learns_and_serves_what_was_trained(cardiac, variant):
    model, examples = cardiac
    trained = model.train(examples, Training(1, variant=variant))
    bundle = make_bundle(model, shipped(), trained, examples, origin="simulator", description="", seed=1)
    served, labels = model.predict(bundle, [it.arrays for it in examples]), np.array([it.label for it in examples])
    assert 1 >= served.max() >= served[labels].mean() > 0.5 > served[~labels].mean()
    assert {"rule_minutes_saved", "threshold_minutes_saved"} <= trained.metrics.keys()
    if shape := SHAPES.get(variant):
        network = Perceptron(shape)
        network.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS]))
        inputs = torch.from_numpy(np.stack([it.arrays["inputs"] for it in examples]))
        np.testing.assert_allclose(served, network(inputs)[:, 0].detach().numpy(), atol=1e-5)
        assert network.garson().keys() <= set(shape.inputs)
        assert sum(network.garson().values()) == pytest.approx(1, abs=0.01)


def test_a_cohort_without_the_outcome_is_refused(cardiac):
    model, examples = cardiac
    with pytest.raises(TrainingError):
        model.train([it for it in examples if not it.label], Training())


@pytest.mark.parametrize(
    ("over", "far_over", "needless_minutes", "factor"),
    [(0.49, 0, 12, 1), (0.51, 0, 12, 5), (0.7, 0, 36, 1), (0.8, 0, 36, 5), (1, 0.5, 12, 5), (1, 0.95, 12, 10)],
)
def test_the_factor_is_the_one_with_the_least_expected_time(over, far_over, needless_minutes, factor):
    assay, exceeds = Assay(needless_minutes=needless_minutes), {1: over, 5: far_over}.get
    assert (assay.best_factor(exceeds, by_hand=True), assay.best_factor(exceeds, by_hand=False)) == (
        factor,
        min(factor, 5),
    )


def test_an_undiluted_start_takes_the_papers_minutes():
    assert [Assay().expected_minutes(1, lambda level, it=it: it >= level) for it in (0.5, 2, 7)] == [48, 60, 113]


@pytest.mark.parametrize(
    ("before", "answer", "event"),
    [
        ([], None, None),
        ([], "Y", 1),
        ([], "no", 0),
        ([adt("A08", 2, seg("DG1", f3="I21.4^^I10", f5="202603010200"))], None, 1),
    ],
)
def test_the_event_is_from_a_question_or_the_timeline_and_otherwise_unknown(make_ward, before, answer, event):
    ward = make_ward('[models.dilution]\nevent_question = "EVT"')
    ward.feed(6, troponin(1, 90), *before, order(6, extra=[obx(answer, "EVT", "", "O", "ST")] if answer else []))
    np.testing.assert_equal(
        ward.logged()[0][1]["inputs"][NAMES.index("cardiac_event")], np.nan if event is None else event
    )


def test_a_ward_with_another_analyzer_gets_that_analyzers_range(make_ward):
    ward = make_ward('[models.dilution.analyzers.WIDE]\nlocations = ["ED"]\nrange_top = 400')
    ward.feed(6, troponin(1, 90), adt("A01", 0), order(6), order(6, "2").replace(b"\rORC", b"\rPV1|1|E|ED\rORC"))
    assert ward.instructions == [("P1", "^1^:^5")]


def test_another_analyte_is_a_matter_of_settings(make_ward):
    ward, rng, history = make_ward(HCG_SETTINGS), Random(1), []
    for number in map(str, range(80)):
        first = 10 ** rng.uniform(2, 5)
        history += [
            result(0, obx(round(first), HCG, "m[IU]/mL"), patient=number),
            order(48, number, patient=number, code=HCG),
            result(49, obx(round(first * rng.uniform(1.5, 2.5)), HCG, "IU/L"), patient=number, filler=f"F{number}"),
        ]
    assert ward.ingest(*history) == []
    bundle = run("train", "hcg", "--held-out", 0, "--jobs", 1, "--site", ward.folder).stdout.split()[-1]
    run("models", "promote", "hcg", bundle, "--site", ward.folder)
    for number, prior in (("LOW", 3000), ("HIGH", 9000)):
        ward.feed(
            148, result(100, obx(prior, HCG, "IU/L"), patient=number), order(148, number, patient=number, code=HCG)
        )
    assert ward.instructions == [("PHIGH", "^1^:^100")]
    run("lab", "verify", "--model", "hcg", "--site", ward.folder)


def test_a_result_is_explained_under_the_settings_that_it_was_made_with(make_ward, monkeypatch):
    ward = make_ward("[models.dilution]\nrange_top = 40\nvalid_from = { 5 = 10 }")
    ward.feed(6, troponin(1, 90), order(6))
    monkeypatch.setenv("WARDWIRE_MODELS__DILUTION__RANGE_TOP", "400")
    (account,) = json_lines(run("explain", ward.decisions()[0].id, "--json", "--site", ward.folder))
    assert (account["reproduced"], account["settings"]) == (True, {"range_top": 40, "valid_from": {"5": 10}})


def test_troponins_defaults_are_not_used_for_another_analyte(make_ward):
    with pytest.raises(SiteError, match="for hcg, set factors, minutes, on_board, range_low, range_top"):
        make_ward('[models.hcg]\nuse = "dilution"\nanalyte = "hcg"')


def test_the_verification_record_agrees_with_the_rules_and_can_fail(make_ward):
    ward = make_ward()
    assert run("lab", "verify", "--site", ward.folder).stdout.count("the same") > 15
    # With this cost no dilution ever pays, so the cases that call for one do not get it.
    ward.restart("[models.dilution]\nneedless_minutes = 1e9")
    run("lab", "verify", "--site", ward.folder, status=1)


def test_a_dilution_by_hand_is_confirmed_and_its_result_is_then_checked(make_ward):
    ward = make_ward("[models.dilution]\non_board = []")
    ward.feed(6, troponin(1, 90), order(6))
    assert [factor for _, factor in ward.instructions] == ["^1^:^1"]
    tasks.close(ward.site, 1, "Night shift", is_done=True, now=ward.clock.time)
    ward.feed(7, troponin(7, 0.05, filler="F1"))
    assert {factor for _, factor in ward.instructions} == {"^1^:^1"}
    (hold,) = json_lines(run("lab", "tasks", "--json", "--site", ward.folder))
    assert (hold["to_do"], "valid at 1:5" in hold["why"]) == ("hold the result", True)
    run("lab", "confirm", hold["task"], "--by", "Night shift", "--site", ward.folder)
    assert json_lines(run("lab", "tasks", "--json", "--site", ward.folder)) == []


def outcomes(ward, text):
    (path := ward.folder / "labels.csv").write_text(text, "utf-8")
    site, model = ward.site, ward.site.models["dilution"]
    histories = replay.cohort(site, model, site.settle_maps())
    cohort = cases.gather(site, Deployment(model, None, "shadow"), histories, Labels.read(site, path))
    return {case.patient[-1]: case.outcome.happened for case in cohort.labelled(0)[0]}


@pytest.mark.parametrize(
    "text",
    [
        "patient,label\nA,1\nB,0\n",
        "\ufeffChart review\n\nPatient;Label;Date\nGENHOSP|A;Yes;1 Mar 2026\n;;\nB;no;\nC;;\nZ;1;",
    ],
)
def test_labels_from_a_file_cover_only_those_who_were_reviewed(ward, text):
    ward.ingest(*(raw for it in "ABC" for raw in (troponin(1, 90, patient=it), order(6, it, patient=it))))
    assert outcomes(ward, text) == {"A": True, "B": False}


def test_every_fault_in_a_file_of_labels_is_named(ward):
    ward.ingest(troponin(1, 90, patient="A"))
    with pytest.raises(SheetError, match=r'(?s)line 2: label is "maybe".*line 4: disagrees with line 3'):
        outcomes(ward, "patient,label\nA,maybe\nA,1\nA,0")


def test_an_id_from_a_column_of_floats_is_read_and_a_rounded_one_is_refused(ward):
    ward.ingest(troponin(1, 90), order(6))
    assert outcomes(ward, "patient,label\n1001.0,1.0") == {"1": True}
    with pytest.raises(SheetError, match="line 3: patient"):
        outcomes(ward, "patient,label\n1001,1\n1.23E+11,0")
