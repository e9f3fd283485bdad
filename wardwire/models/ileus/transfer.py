"""The paper's ways to bring a model to a hospital, and its two baselines, on that hospital's kept-back patients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wardwire.models.contract import Array, Example, Table, Training
from wardwire.models.grud import GruD
from wardwire.models.grud_training import last_logits
from wardwire.models.ileus import evaluation
from wardwire.models.ileus.features import DIAGNOSES, DRUGS, SERIES_NAMES, STATIC_NAMES
from wardwire.models.ileus.serving import MEMBERS
from wardwire.models.ileus.training import course, fitted, folds_of, starting_from
from wardwire.models.profiles import flat_names, latest

HOURS = (24, 48, 72, 96, 120)
_MOST_MISSING = 0.2
_IS_COUNTED = np.isin(flat_names({"values": SERIES_NAMES, "static": STATIC_NAMES}), [*DRUGS, *DIAGNOSES])
_BASELINES: dict[str, Callable[[int], Any]] = {
    # The paper prints glmnet's lambda as 100, which would leave no input. Ours is 0.01.
    "Lasso for each day": lambda rows: LogisticRegression(
        l1_ratio=1, C=1 / (0.01 * rows), solver="liblinear", random_state=0
    ),
    "Random forest for each day": lambda _: RandomForestClassifier(100, min_samples_leaf=10, random_state=0),
}


class Transfer:
    """Keeps what it has trained, so that each of several sites can be the target in turn."""

    def __init__(self, examples: Sequence[Example], training: Training) -> None:
        self._examples, self._training = examples, training
        self._sources = list(dict.fromkeys(example.source for example in examples))
        self._fitted: dict[tuple[frozenset[str], bool], dict[str, GruD]] = {}

    def _from(self, *sources: str) -> list[Example]:
        return [example for example in self._examples if example.source in sources]

    def _pooled(self, target: str, *others: str, marked: bool = False) -> GruD:
        if (key := (frozenset({target, *others}), marked)) not in self._fitted:
            self._fitted[key] = fitted(self._from(target, *others), replace(self._training, marks_sources=marked))
        return self._fitted[key][target]

    def _schemes(self, target: str) -> Iterator[tuple[str, GruD]]:
        others = [source for source in self._sources if source != target]
        yield "Local", self._pooled(target)
        donors = {}
        if others:
            largest = max(others, key=lambda source: len(self._from(source)))
            donors[largest] = self._pooled(largest)
            yield f"Instance, with {largest}", self._pooled(target, largest)
        if bundle := self._training.start_from:
            donors[f"bundle {bundle.id}"] = starting_from(bundle)
        for name, donor in donors.items():
            yield f"Brute force, from {name}", donor
            yield f"Parameter, from {name}", fitted(self._from(target), self._training, donor)[target]
        if others:
            yield "All sites", self._pooled(target, *others)
            yield "All sites, with a source indicator", self._pooled(target, *others, marked=True)

    def tables(self, target: str, test: Sequence[Example]) -> list[Table]:
        steps = evaluation.by_hour(test)
        sets = [
            [test[at] for at in rows]
            for rows in (*(steps.get(it, []) for it in HOURS), evaluation.last_of_episodes(test))
        ]
        found = {
            name: [evaluation.metrics(some, last_logits(network, list(map(course, some))).T.numpy()) for some in sets]
            for name, network in self._schemes(target)
        }
        own = self._from(target)
        own_steps = evaluation.by_hour(own)
        for name, make in _BASELINES.items():
            days = zip(([own[at] for at in own_steps.get(hour, [])] for hour in HOURS), sets, strict=False)
            found[name] = [
                evaluation.metrics(some, _atemporal(make, known, some, self._training.seed)) for known, some in days
            ]
            found[name].append([None] * len(evaluation.METRICS))
        counts = ", ".join(f"{sum(it.label for it in some)} of {len(some)}" for some in sets)
        note = f"Six models, with a 95% interval. With ileus, in each column: {counts}. The last step flatters."
        columns = ("Scheme", *(f"{hour} h" for hour in HOURS), "Last step")
        return [
            Table(metric, note, columns, [[name, *(cell[at] for cell in cells)] for name, cells in found.items()])
            for at, metric in enumerate(evaluation.METRICS)
        ]


def _atemporal(make: Callable[[int], Any], train: list[Example], test: list[Example], seed: int) -> Array:
    """Six models of one day, on values carried forward without limit. Missing values take the median."""
    if not evaluation.can_be_judged(train) or not test:
        return np.full((len(test), MEMBERS), np.nan, np.float32)
    known, unknown = (np.stack([latest(it.arrays) for it in some]) for some in (train, test))
    known, unknown = (np.where(_IS_COUNTED, np.nan_to_num(it), it) for it in (known, unknown))
    kept, labels, folds = (
        np.isnan(known).mean(0) <= _MOST_MISSING,
        np.array([it.label for it in train]),
        folds_of(train, seed),
    )
    pipelines = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), make(len(train))) for _ in range(MEMBERS)
    )
    models = Parallel()(
        delayed(it.fit)(known[folds != k][:, kept], labels[folds != k]) for k, it in enumerate(pipelines)
    )
    return np.stack([model.predict_proba(unknown[:, kept])[:, 1] for model in models], 1).astype(np.float32)
