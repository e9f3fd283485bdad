import math
from datetime import UTC
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pytest
from scipy.sparse import random as sparse_random
from sklearn.linear_model import LogisticRegression

from scripts.make_starters import cases_from, spoken
from tests.builders import adt, at, dtm, message, obx, pid, result, seg, stamp
from wardwire.engine import repairs
from wardwire.engine.registry import make_bundle
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import STARTERS, Bundle
from wardwire.models.contract import Features, Occasion, Training, same_arrays
from wardwire.models.distress import comparison, elastic_net
from wardwire.models.distress.areas import read_areas
from wardwire.models.distress.features import EVER, Record, day_of
from wardwire.models.distress.model import PsychiatricDistress
from wardwire.models.distress.published import ODDS_RATIOS
from wardwire.models.distress.vocabulary import NAMES, specialty_of
from wardwire.simulator import hospital
from wardwire.simulator.eye_clinic import eye_history
from wardwire.spreadsheets import SheetError
from wardwire.timeline.instants import MINUTE, to_datetime

NOON = 12
NAMED = '[destinations.ehr]\nurl = "http://127.0.0.1:1/fhir"\nmodels = ["distress"]'


def hour(day):
    return 24 * day + NOON


def coded(day, code="F41.1", posted=None):
    segment = seg("DG1", f1=1, f3=f"{code}^^I10C", f5=dtm(hour(day)), f20=f"{code}{day}")
    return message("ADT^A08", hour(day if posted is None else posted), pid(), segment)


def given(day, drug="lorazepam"):
    return message("RAS^O17", hour(day), pid(), seg("ORC", f1="RE"), seg("RXA", f3=dtm(hour(day)), f5=f"^{drug}", f6=1))


def therapy(day):
    return message("ADT^A08", hour(day), pid(), seg("PR1", f1=1, f3="90834^^C4", f5=dtm(hour(day))))


def listed(day, name):
    return message("PPR^PC1", hour(day), pid(), seg("PRB", f1="AD", f3=name, f4=f"{name}{day}", f16=dtm(hour(day))))


def visit(day, clinic="RETINA", **options):
    return adt("A04", hour(day), ward=clinic, visit=f"V{day}{clinic}", f2="O", **options)


def booked(hours, event="S12"):
    return message(
        f"SIU^{event}", hours, seg("SCH", f2="B1"), seg("TQ1", f7=dtm(NOON)), pid(), seg("AIL", f3="Eye Center")
    )


def record(ward, *messages):
    assert ward.ingest(*messages) == []
    return Record(ward.timeline(), UTC, ward.site.models["distress"].specialty)


def flags(ward, *messages):
    inputs = record(ward, *messages).features(at(NOON), EVER, None, {}, use_race=True).arrays["inputs"]
    return {name for name, value in zip(NAMES, inputs, strict=True) if value == 1 and ":" in name}


@pytest.mark.parametrize(
    ("messages", "is_met"),
    [
        ([coded(0)], False),
        ([coded(0), coded(29)], False),
        ([coded(0), coded(30)], True),
        ([coded(-90), coded(90)], True),
        ([coded(-90), coded(91)], False),
        ([coded(150), coded(180)], True),
        ([coded(150), coded(181)], False),
        ([coded(-180), coded(-150)], True),
        ([coded(-181), coded(-150)], False),
        ([coded(0), coded(60, "F32.9")], False),
        ([coded(0), given(29)], True),
        ([coded(0), given(30)], True),
        ([coded(0), given(31)], False),
        ([coded(0), given(-30)], True),
        ([coded(0), given(-31)], False),
        ([coded(170), given(180)], True),
        ([coded(170), given(181)], False),
        ([coded(0, "F32.9"), given(1)], False),
        ([coded(0, "F32.9"), given(1, "Zoloft 50 mg")], True),
        ([coded(0), given(1, "clonazepam")], True),
        ([therapy(180)], True),
        ([therapy(181)], False),
        ([therapy(-180)], True),
        ([therapy(-181)], False),
        ([listed(0, "F41.1^^I10C"), listed(40, "F41.1^^I10C")], False),
    ],
)
def test_the_phenotype_at_its_boundaries(ward, messages, is_met):
    assert record(ward, *messages).has_distress(at(NOON)) == is_met


@pytest.mark.parametrize(
    ("messages", "group", "windows"),
    [
        ([coded(-90)], "ccs:651", []),
        ([coded(-180)], "ccs:651", []),
        ([coded(-90), coded(-181)], "ccs:651", ["1 year", "5 years"]),
        ([visit(-730, "Oncology")], "encounter:oncology", ["5 years"]),
        ([coded(-90, "K21.9")], "ccs:138", ["3 months", "1 year", "5 years"]),
        ([coded(-91, "K21.9")], "ccs:138", ["1 year", "5 years"]),
        ([coded(-366, "K21.9")], "ccs:138", ["5 years"]),
        ([coded(-1827, "K21.9")], "ccs:138", []),
        ([coded(-10, code) for code in ("F43.20", "F10.10", "F32.9", "F84.0", "F11.10")], "", []),
        ([therapy(-180), given(-180), given(-180, "sertraline"), given(-180, "haloperidol")], "", []),
        ([therapy(-181)], "ccs_procedure:218", ["1 year", "5 years"]),
        ([given(-181, "sertraline")], "atc:N06", ["1 year", "5 years"]),
        ([given(-10, "zolpidem")], "atc:N05", ["3 months", "1 year", "5 years"]),
        ([listed(-10, "^Panic attacks")], "problem:anxiety", ["3 months", "1 year", "5 years"]),
        ([coded(0, "K21.9"), coded(1, "K21.9"), visit(0), visit(2, "Psychiatry"), listed(1, "^Depression")], "", []),
    ],
)
def test_windows_and_the_leakage_rule(ward, messages, group, windows):
    assert flags(ward, *messages) == {f"{group}={window}" for window in windows}


def test_a_sites_own_code_list_replaces_ours(make_ward):
    ward = make_ward(maps={"phenotype.csv": "system,code,group\nicd10cm,R45.0,phenotype:anxiety\n"})
    assert not record(ward, coded(0), coded(40)).has_distress(at(NOON))
    assert record(ward, coded(0, "R45.0"), coded(40, "R45.0")).has_distress(at(NOON))


def history(ward, *more):
    ward.ingest(visit(-800, "Medicine"), visit(-30, "Psychiatry"), coded(-200), listed(-20, "^Anxiety"), *more)


def test_it_runs_the_evening_before_and_at_check_in_and_gives_a_rank_with_reasons(make_ward, medplum):
    history(ward := make_ward(NAMED), coded(-40, "K21.9", posted=3))
    ward.feed(-100, booked(-100))
    for hours in (-4.1, -4, NOON - 1):
        ward.wait_until(hours)
    ward.feed(NOON, visit(0))
    sent = ward.sent_to("ehr")
    assert ([it["occurrenceDateTime"] for it in sent], ward.assessments) == ([stamp(-4), stamp(NOON)], [])
    assert len({it.episode for it in ward.decisions()}) == 1
    (prediction,) = sent[0]["prediction"]
    assert ("probabilityDecimal" in prediction, "%" in prediction["rationale"]) == (False, False)
    assert prediction["qualitativeRisk"]["coding"][0]["code"] == "high"
    assert (
        "not a diagnosis. Reasons in the record: A visit to psychiatry (in the last 3 months)"
        in prediction["rationale"]
    )
    assert "Esophageal" not in prediction["rationale"]
    assert [it["code"] for it in sent[0]["meta"]["security"]] == ["HTEST", "R", "PSY"]
    assert httpx.put(f"{medplum}/RiskAssessment/{sent[0]['id']}", json=sent[0]).is_success
    names = ("encounter:psychiatry", "problem:anxiety", "ccs:651=1", "ccs:651=5", "female")
    odds = 0.01 * math.prod(ratio for name, ratio in ODDS_RATIOS.items() if name.startswith(names))
    # Race, marriage and the like are not known here, and count at their means, which are near nil.
    assert ward.decisions()[0].result.probability == pytest.approx(odds / (1 + odds), rel=0.02)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([visit(-800, "Medicine"), therapy(-180)], "already meets the definition"),
        ([visit(-364, "Medicine")], "less than 365 days"),
    ],
)
def test_known_distress_and_a_short_record_give_no_prediction(make_ward, messages, reason):
    (ward := make_ward(NAMED)).ingest(*messages)
    ward.feed(NOON, visit(0))
    (sent,) = ward.sent_to("ehr")
    assert ("prediction" in sent, reason in sent["note"][0]["text"], len(sent["meta"]["security"])) == (False, True, 3)


@pytest.mark.parametrize("how", ["feed", "command", "cancel"])
def test_an_opt_out_or_a_cancellation_withdraws_the_result_and_no_other_follows(make_ward, how):
    history(ward := make_ward(NAMED))
    ward.feed(-3, booked(-3))
    if how == "command":
        repairs.opt_out(ward.site, "GENHOSP|1001", undo=False, clock=ward.clock)
    ward.feed(
        1,
        *{
            "feed": [result(1, obx("Y", "screening_opt_out^^99WARDWIRE", "", kind="ST"))],
            "cancel": [booked(1, "S15")],
        }.get(how, []),
    )
    ward.feed(NOON, visit(0, "Cardiology" if how == "cancel" else "RETINA"))
    assert [it["status"] for it in ward.sent_to("ehr")] == ["final", "entered-in-error"]


def test_race_can_be_left_out_and_a_zip_table_gives_income_and_education(make_ward, tmp_path):
    (tmp_path / "zips.csv").write_text("Census\nZIP;Income;Education\n2139;$32,500;87,5%\n")
    person, found = {"f10": "2054-5", "f11": "^^^^02139-1234", "f16": "S", "f22": "H"}, []
    for setting in ("", 'use_race = false\nzip_table = "../zips.csv"'):
        history(ward := make_ward(f"[models.distress]\n{setting}"))
        ward.feed(NOON, visit(0, person=person))
        inputs = dict(zip(NAMES, ward.logged()[0][1]["inputs"], strict=True))
        found.append([inputs[name] for name in ("race=black", "hispanic", "single", "income", "education")])
    np.testing.assert_array_equal(found, [[1, 1, 1, math.nan, math.nan], [math.nan, math.nan, 1, 3.25, 8.75]])
    (tmp_path / "zips.csv").write_text("zip,income,education\n02139,32500,0.87\n")
    with pytest.raises(SheetError, match="line 2: education is"):
        read_areas(tmp_path / "zips.csv")


def test_encounter_types_by_their_words():
    names = ("Neuro-ophthalmology", "Orthopedic Surgery", "ED", "Sleep Medicine", "4WEST")
    assert list(map(specialty_of, names)) == [
        "ophthalmology",
        "orthopedics",
        "emergency_medicine",
        "sleep_medicine",
        None,
    ]


def test_the_elastic_net_finds_sagas_optimum_under_glmnets_lambda():
    matrix, rng = sparse_random(2000, 30, 0.2, "csr", random_state=1).ceil(), np.random.default_rng(0)
    labels = (rng.random(2000) < 1 / (1 + np.exp(1 - matrix[:, :5] @ [2, -1, 1, 0.5, 0.2]))).astype(float)
    (fit,), deviation = elastic_net.path(matrix, labels, 0.3, [0.03]), matrix.toarray().std(0)
    saga = LogisticRegression(solver="saga", l1_ratio=0.3, C=1 / (0.03 * 2000), tol=1e-8, max_iter=2000)
    np.testing.assert_allclose(
        fit.coefficients, saga.fit(matrix.toarray() / deviation, labels).coef_[0] / deviation, atol=2e-3
    )
    assert 5 < np.sum(fit.coefficients == 0) < 26


def test_the_one_standard_error_rule():
    # The second penalty is worse by 0.05 on average, and the folds disagree by more than that.
    losses = np.array([[[0.9, 0.9]] * 4, [[0.7, 0.7], [0.45, 0.65], [0.5, 0.5], [0.52, 0.52]]])
    assert elastic_net.one_standard_error(losses) == (1, 1)
    assert elastic_net.one_standard_error(losses + np.array([-0.3, 0.3])) == (1, 1)
    losses[1, 1] = 0.55, 0.56
    assert elastic_net.one_standard_error(losses) == (1, 2)


def simulated(patients):
    return spoken(it for admitted in hospital.admissions(4, patients, 3) for it in eye_history(*admitted))


def test_the_short_cut_for_training_gives_what_a_replay_does(monkeypatch):
    quick = cases_from("distress", simulated(25))[1]
    monkeypatch.setattr(PsychiatricDistress, "in_hindsight", lambda *_: None)
    slow = cases_from("distress", simulated(25))[1]
    assert [(it.decision.episode, it.decision.decided_at, it.outcome) for it in quick] == [
        (it.decision.episode, it.decision.decided_at, it.outcome) for it in slow
    ]
    assert all(same_arrays(one.arrays, other.arrays) for one, other in zip(quick, slow, strict=True))
    assert (len(quick) > 100, quick[0].decision.seq != slow[0].decision.seq) == (True, True)


def test_a_site_calibrates_the_starter_or_trains_its_own_and_compares_methods(monkeypatch):
    model, cases = cases_from("distress", simulated(250))
    examples, starter = [it.example() for it in cases], Bundle.load(STARTERS / "distress")
    for options in (Training(start_from=starter, variant="calibrate"), Training()):
        bundle = make_bundle(
            model, shipped(), model.train(examples, options), examples, origin="test", description="", seed=0
        )
        assert model.predict(bundle, [it.arrays for it in examples]).mean() == pytest.approx(
            np.mean([it.label for it in examples]), abs=0.02
        )
        assert model.conclude(bundle, Features(cases[0].arrays, ()), Occasion.of(cases[0].decision)).is_calibrated
    forest, boosting = comparison.ExtraTreesClassifier, comparison.CatBoostClassifier
    monkeypatch.setattr(comparison, "ExtraTreesClassifier", lambda _, **options: forest(10, **options))
    monkeypatch.setattr(comparison, "CatBoostClassifier", lambda **options: boosting(iterations=10, **options))
    monkeypatch.setattr(elastic_net, "ALPHAS", (1.0,))
    methods, subgroups, *_ = model.compare(examples, [], Training())
    assert [row[0] for row in methods.rows][-3:] == ["Elastic net, 5 years alone", "Random forest", "CatBoost"]
    assert {row[0].partition(":")[0] for row in subgroups.rows} == {"Subspecialty", "Eye disease", "Race", "Sex", "Age"}


@pytest.mark.parametrize("name", ["UTC", "America/Chicago", "America/Santiago", "Asia/Kathmandu", "Pacific/Kiritimati"])
def test_a_day_is_the_sites_through_a_year_of_clock_changes(name):
    zone, instants = (
        ZoneInfo(name),
        [at(0) + quarter * 15 * MINUTE - early for quarter in range(35_040) for early in (0, 1)],
    )
    assert [day_of(it, zone) for it in instants] == [to_datetime(it).astimezone(zone).toordinal() for it in instants]
