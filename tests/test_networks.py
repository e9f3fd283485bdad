import math

import numpy as np
import pytest
import safetensors.torch
import torch

from scripts.make_starters import examples_from, simulated_surgeries
from wardwire.models.bundle import STARTERS, WEIGHTS, Bundle
from wardwire.models.contract import Training
from wardwire.models.dilution import training as dilution
from wardwire.models.dilution.features import as_array
from wardwire.models.grud import GruD
from wardwire.models.ileus import training as ileus
from wardwire.models.ileus.features import SERIES_NAMES
from wardwire.models.ileus.serving import last_day
from wardwire.models.sequences import carry_forward
from wardwire.models.splits import patient_folds

NAN = math.nan


def test_carry_forward_gives_the_last_value_and_its_age():
    filled = carry_forward(np.array([[NAN], [5], [NAN], [NAN], [7]], np.float32))
    np.testing.assert_array_equal(filled["carried"][:, 0], [NAN, 5, 5, 5, 7])
    assert filled["mask"][:, 0].tolist() == [0, 1, 0, 0, 1]
    assert filled["gap"][:, 0].tolist() == [0, 1, 1, 2, 3]


def test_the_cell_follows_the_published_equations():
    """One feature and one unit, seen at the first step and at the fourth, worked through with plain arithmetic."""
    network = GruD(features=1, statics=1, hidden=1, members=1)
    weights = {
        "input_decay": [0.5],
        "input_decay_bias": [-0.2],
        "hidden_decay": [0.3],
        "hidden_decay_bias": [0.1],
        "from_values": [0.4, -0.6, 0.9],  # to update, reset and candidate
        "from_mask": [0.2, 0.1, -0.3],
        "from_static": [0, 0, 0],
        "bias": [0.05, 0.15, -0.1],
        "to_gates": [0.7, -0.8],
        "to_candidate": [1.1],
        "readout": [2.0],
        "readout_bias": [-0.5],
    }
    with torch.no_grad():
        for name, values in weights.items():
            getattr(network, name).view(-1).copy_(torch.tensor(values))
        network.scale_values.mean.fill_(10)

    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    h, expected = 0.0, []
    for last, m, delta in ((2, 1, 0), (2, 0, 1), (2, 0, 2), (-1, 1, 3)):
        x = last if m else math.exp(-max(0, 0.5 * delta - 0.2)) * last
        h *= math.exp(-max(0, 0.3 * delta + 0.1))
        z, r = sigmoid(0.4 * x + 0.2 * m + 0.7 * h + 0.05), sigmoid(-0.6 * x + 0.1 * m - 0.8 * h + 0.15)
        h = (1 - z) * h + z * math.tanh(0.9 * x - 0.3 * m + 1.1 * r * h - 0.1)
        expected.append(sigmoid(2 * h - 0.5))
    filled = carry_forward(np.array([[[12], [NAN], [NAN], [9]]], np.float32))
    risks = network(*map(torch.from_numpy, filled.values()), torch.zeros(1, 1), torch.zeros(1, 1))[0]
    assert risks.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def surgeries():
    model, examples = examples_from("ileus", simulated_surgeries(90, seed=11))
    assert len(examples) > 1000
    return model, examples


def served_and_trained(bundle, network, **inputs):
    network.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS]))
    output = network(**{name: torch.from_numpy(it) for name, it in inputs.items()})
    return bundle.run(**inputs), (output[0] if isinstance(output, tuple) else output).detach().numpy()


def test_the_ileus_starter_serves_what_was_trained(surgeries):
    for example in surgeries[1][::150]:
        inputs = carry_forward(example.arrays["values"][None]) | {"static": example.arrays["static"][None]}
        inputs["state"] = np.full((1, 192), 0.1, np.float32)
        served, trained = served_and_trained(Bundle.load(STARTERS / "ileus"), ileus.new_network(), **inputs)
        np.testing.assert_allclose(served, trained, atol=1e-5)


def test_the_dilution_starter_serves_what_was_trained_and_ignores_the_flags_that_its_data_lacked():
    said = [(1, NAN), (1, 1), (-1, 0)]
    inputs = np.stack(
        [
            as_array(
                {
                    "last_result": it,
                    "projected": it,
                    "hours_since": 2,
                    "last_is_over_range": it > 0,
                    "cardiac_icu": flag,
                    "cardiac_event": flag,
                }
            )
            for it, flag in said
        ]
    )
    network = dilution.Perceptron(dilution.SHAPES["trend"])
    served, trained = served_and_trained(Bundle.load(STARTERS / "dilution"), network, inputs=inputs)
    np.testing.assert_allclose(served, trained, atol=1e-5)
    assert served[0, 0] == served[1, 0] > 0.5 > served[2, 0]


def test_training_on_a_small_cohort_gives_a_calibrated_network(surgeries):
    model, examples = surgeries
    bundle = Bundle(
        Bundle.load(STARTERS / "ileus").files["manifest.json"], model.train(examples, Training(seed=1)).files
    )
    risks = model.predict(bundle, [it.arrays for it in examples])
    labels = np.array([example.label for example in examples])
    assert np.mean(risks) == pytest.approx(labels.mean(), abs=0.06)
    assert np.mean(risks, where=labels) > np.mean(risks, where=~labels)


def test_a_source_indicator_folds_into_the_bias_exactly():
    marked, mark = GruD(features=2, statics=3, hidden=4, members=2), torch.tensor([0.0, 1.0])
    marked.scale_static.fit(torch.rand(20, 3))
    series = [torch.from_numpy(it) for it in carry_forward(np.array([[[1, NAN], [NAN, 2]]], np.float32)).values()]
    with_mark = marked.logits(*series, torch.tensor([[0.3, 0, 1]]))[0]
    torch.testing.assert_close(marked.fold_static(mark).logits(*series, torch.tensor([[0.3]]))[0], with_mark)
    assert not torch.allclose(marked.fold_static(1 - mark).logits(*series, torch.tensor([[0.3]]))[0], with_mark)


def test_the_last_day_run_apart_gives_what_whole_runs_give(surgeries):
    model, bundle = surgeries[0], Bundle.load(STARTERS / "ileus")
    arrays = next(it.arrays for it in surgeries[1] if len(it.arrays["values"]) > 12)
    members, change, parts = last_day(bundle, arrays)
    without = arrays["values"].copy()
    without[-6:, SERIES_NAMES.index("heart_rate")] = NAN
    now, yesterday, other = model.predict(
        bundle, [arrays | {"values": it} for it in (arrays["values"], arrays["values"][:-6], without)]
    )
    assert [members.mean(), change, dict(parts)["heart_rate"]] == pytest.approx(
        [now, now - yesterday, now - other], abs=1e-6
    )


def test_a_patient_is_in_one_fold_whatever_the_order():
    names = [(f"p{number % 10}", number % 2 == 0) for number in range(30)]
    folds = patient_folds(names, 5, seed=1)
    assert np.bincount(folds).tolist() == [6] * 5
    assert folds.tolist() == folds[:10].tolist() * 3 == patient_folds(names[::-1], 5, seed=1)[::-1].tolist()


def test_the_starters_are_small_and_say_nothing_of_the_machine_that_made_them():
    files = [path.read_bytes() for path in STARTERS.glob("*/*")]
    assert 0 < sum(map(len, files)) < 20_000_000
    assert not any(b".py" in content for content in files)
