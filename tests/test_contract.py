"""What holds for every installed model."""

from importlib.metadata import entry_points

import numpy as np
import pytest

from tests.builders import T0
from tests.ward import Ward
from wardwire.engine import cases, explaining, replay
from wardwire.engine.conformance import check_model
from wardwire.engine.registry import Deployment
from wardwire.engine.roster import Roster
from wardwire.models.contract import same_arrays
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.instants import HOUR

MODELS = [point.name for point in entry_points(group="wardwire.models")]
pytestmark = pytest.mark.xdist_group("contract")


def live(folder, events, restart_every=None):
    ward = Ward(folder)
    for number, (event, (_, raw)) in enumerate(
        zip(events, hospital.speak(events, "hl7", DIALECTS["standard"]), strict=True), 1
    ):
        # The service looks at its schedule all the time. A clock that leapt would look like downtime.
        while number > 1 and event.at > hospital.START and event.at - ward.clock.time > HOUR:
            ward.clock.time = max(ward.clock.time, hospital.START - 48 * HOUR)
            ward.wait_until((ward.clock.time - T0) / HOUR + 1)
        ward.feed((event.at - T0) / HOUR, raw)
        if restart_every and number % restart_every == 0:
            ward.restart()
    return ward


def scores(ward, name):
    return {
        (str(it.person.name), it.due_at): (it.result, arrays)
        for it, arrays in reversed(ward.logged())
        if it.model == name and arrays
    }


@pytest.fixture(scope="module")
def events():
    return hospital.simulate(cardiac=6, surgical=3, icu=2, eye=8, seed=21)


@pytest.fixture(scope="module")
def ward(events, tmp_path_factory):
    made = live(tmp_path_factory.mktemp("live"), events)
    yield made
    made.close()


def checked(ward, name):
    site, model = ward.site, ward.site.models[name]
    histories = replay.cohort(site, model, site.settle_maps(), whole=True)
    return check_model(model, Roster(site).usable(name, None), site.settle_maps(), histories)


@pytest.mark.parametrize("name", MODELS)
def test_the_model_keeps_the_contract(ward, name):
    count, broken = checked(ward, name)
    assert (count > 10, broken) == (True, [])


def test_the_check_finds_a_model_that_breaks_it(ward, monkeypatch):
    model = ward.site.models["dilution"]
    features = model.features

    def citing_too_little(timeline, occasion):
        found = features(timeline, occasion)
        return found._replace(basis=found.basis[-1:]) if hasattr(found, "basis") else found

    monkeypatch.setattr(model, "features", citing_too_little)
    monkeypatch.setattr(model, "predict", lambda bundle, batch: np.full(len(batch), 1 / len(batch)))
    assert [rule.split("`")[1] for rule in checked(ward, "dilution")[1]] == ["basis", "predict"]


@pytest.mark.parametrize("name", MODELS)
def test_training_rows_are_exactly_the_features_that_were_logged_live(ward, name):
    site, model, logged = ward.site, ward.site.models[name], scores(ward, name)
    cohort = cases.gather(site, Deployment(model, None, "shadow"), replay.cohort(site, model, site.settle_maps()))
    rebuilt = {
        (it.patient, it.decision.due_at): it.arrays
        for it in cohort.cases
        if it.arrays and it.decision.due_at <= ward.clock.time
    }
    assert len(logged) > 10
    assert rebuilt.keys() == logged.keys()
    assert all(same_arrays(rebuilt[key], arrays) for key, (_, arrays) in logged.items())


@pytest.mark.parametrize("name", MODELS)
def test_a_patient_scores_the_same_alone_and_across_restarts(ward, events, name, tmp_path):
    together = scores(ward, name)
    names = [patient for patient, _ in together]
    patient = max(sorted(set(names)), key=names.count)
    own = live(tmp_path, [it for it in events if patient.endswith(it.patient.mrn)], restart_every=7)
    alone = scores(own, name)
    own.close()
    assert alone.keys() >= {key for key in together if key[0] == patient and key[1] <= own.clock.time}
    assert len(alone) >= 3
    assert all(result == together[key][0] for key, (result, _) in alone.items())


@pytest.mark.parametrize("name", MODELS)
def test_every_result_can_be_worked_out_again(ward, name):
    ids = [it.id for it, arrays in ward.logged() if it.model == name and arrays][::4]
    accounts = [explaining.explain_result(ward.site, it)[0] for it in ids]
    assert len(accounts) > 2
    assert all(it["reproduced"] and it["messages"] and it["contributors"] for it in accounts)
