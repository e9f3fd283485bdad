"""RepFlow-CFR beside CFR, a causal forest and an X-learner, and the inputs that its estimate rests on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shap
import torch

from wardwire.models.contract import Array, Example, Table, Training, TrainingError
from wardwire.models.metrics import Floats, figure
from wardwire.models.respiratory.advice import Estimates
from wardwire.models.respiratory.baselines import baseline_effects
from wardwire.models.respiratory.evaluation import Treated, effect_tables, treated_at_t0
from wardwire.models.respiratory.features import NAMES
from wardwire.models.respiratory.repflow import RepFlowCfr
from wardwire.models.respiratory.training import FEWEST_IN_ARM, fit_effect, fit_trigger

_EXPLAINED, _BACKGROUND = 30, 8


class Trial(NamedTuple):
    network: RepFlowCfr
    treated: Treated  # those kept back
    estimates: Estimates
    risks: dict[str, Floats]
    differences: dict[str, Floats]


def run_trial(train: Sequence[Example], test: Sequence[Example], training: Training) -> Trial:
    trigger = fit_trigger(train, training)
    known = treated_at_t0(train, trigger.risks, trigger.threshold)
    with torch.no_grad():
        scores = trigger.network(torch.from_numpy(np.stack([it.arrays["inputs"] for it in test]))).mean(0)
    unseen, fitted = treated_at_t0(test, scores.numpy(), trigger.threshold), fit_effect(known, training)
    if fitted is None or not unseen.patients:
        raise TrainingError(
            f"after T0, {known.got_niv.sum():.0f} stays got NIV and {(1 - known.got_niv).sum():.0f} got HFNC, and "
            f"{len(unseen.patients)} more are kept back; it takes {FEWEST_IN_ARM} of each, and some kept back"
        )
    network, inputs = fitted[0], torch.from_numpy(unseen.inputs)
    with torch.no_grad():
        estimates = Estimates.of(*(it.numpy() for it in network(inputs)))
        risks = {"RepFlow-CFR": estimates.risks, "CFR": network.plain(inputs).mean(0).double().numpy()}
        scaled = [network.cfr.inputs.scale(torch.from_numpy(it.inputs)).numpy() for it in (known, unseen)]
    varies = scaled[0].std(0) > 0
    others = baseline_effects(scaled[0][:, varies], known.got_niv, known.outcomes, scaled[1][:, varies], training.seed)
    return Trial(network, unseen, estimates, risks, {name: it[:, 1] - it[:, 0] for name, it in risks.items()} | others)


def compare(train: Sequence[Example], test: Sequence[Example], training: Training) -> list[Table]:
    trial = run_trial(train, test, training)

    def difference(rows: Array) -> Floats:
        with torch.no_grad():
            return Estimates.of(
                *(it.numpy() for it in trial.network(torch.tensor(rows, dtype=torch.float32)))
            ).difference

    inputs, rng = trial.treated.inputs, np.random.default_rng(training.seed)
    filled = np.where(np.isnan(inputs), trial.network.cfr.inputs.scale.mean.numpy(), inputs)[
        rng.permutation(len(inputs))
    ]
    explainer = shap.PermutationExplainer(difference, filled[-_BACKGROUND:], seed=training.seed)
    means = np.abs(explainer(filled[:_EXPLAINED], max_evals=2 * len(NAMES) + 1, silent=True).values).mean(0)
    ranking = Table(
        "What the estimated difference rests on",
        f"Mean absolute SHAP value, over up to {_EXPLAINED} stays that were kept back.",
        ("Input", "Points of risk"),
        [(NAMES[at].replace("=", ", "), figure(100 * means[at], 2)) for at in np.argsort(-means)[:10]],
    )
    return [*effect_tables(trial.treated, trial.differences, trial.risks), ranking]
