"""What a model declares. The engine knows a model only through this, and finds it by entry point.

Every method sees a timeline as it was known at one time, and nothing else: no clock, store or socket.
Training, replay and live scoring all call the same `occasions` and `features`.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardwire.models.bundle import Bundle, Trained
from wardwire.settings import Section
from wardwire.timeline.facts import Coding, Fact, Kind
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import Decision, NotScored, Rerun, Result

Array: TypeAlias = NDArray[np.float32]
Arrays: TypeAlias = Mapping[str, Array]  # each is [feature] or [step, feature]

_NOTHING: Any = {}  # never changed


class SparseArrays(Mapping[str, Array]):
    """The one array "inputs", kept as its filled places, so that a large cohort of wide features fits in memory."""

    __slots__ = ("_width", "columns", "numbers")

    def __init__(self, width: int, columns: Sequence[int], numbers: Sequence[float]) -> None:
        self._width, self.columns, self.numbers = width, array("H", columns), array("f", numbers)

    def __getitem__(self, name: str) -> Array:
        dense = np.zeros(self._width, np.float32)
        dense[self.columns] = self.numbers
        return {"inputs": dense}[name]

    def __iter__(self) -> Iterator[str]:
        return iter(["inputs"])

    def __len__(self) -> int:
        return 1


def same_arrays(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[it], other[it], equal_nan=True) for it in one)


@dataclass(frozen=True)
class Inputs:
    """Concepts and groups, by name. Demographics, encounters and appointments are always given."""

    recent: frozenset[str]
    lookback: int  # microseconds before now, for `recent`; also how long a decision is watched for corrections
    lasting: frozenset[str] = frozenset()  # of any age
    all_diagnoses: bool = False  # also those that reach no group, such as free text on a problem list


class Occasion(NamedTuple):
    """A decision that is called for."""

    anchor: Fact  # the surgery, order or result that it is about
    due_at: Instant
    expires_at: Instant
    crossed_at: Instant | None = None  # set by the engine, from the episode's earlier results

    @classmethod
    def of(cls, decision: Decision) -> "Occasion":
        return cls(decision.anchor, decision.due_at, decision.expires_at, decision.crossed_at)


class Features(NamedTuple):
    """In the catalogue's units, with NaN for missing. Means and scales are learned, so they belong to the bundle."""

    arrays: Arrays
    basis: Sequence[Fact]  # a change to any of these causes a new decision


class Outcome(NamedTuple):
    happened: bool
    value: float | None = None  # how much, for a model that learns more than yes or no
    is_lower_bound: bool = False
    details: Mapping[str, float] = _NOTHING  # whatever else the model learns from or reports on


class Example(NamedTuple):
    patient: str
    episode: str
    decided_at: Instant
    arrays: Arrays
    label: bool
    value: float | None = None
    is_lower_bound: bool = False
    details: Mapping[str, float] = _NOTHING
    strata: Mapping[str, str] = _NOTHING
    source: str = ""  # the site that it is from, if not this one


class Table(NamedTuple):
    """For a report. It names no patient."""

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Training:
    seed: int = 0
    start_from: Bundle | None = None
    device: str = "cpu"
    variant: str = ""  # one of the model's; empty for the first
    marks_sources: bool = False  # whether the site of each example is an input


class TrainingError(Exception):
    """The examples are not enough to learn from, or the options do not suit the model."""


class Criteria(Section):
    """What a backtest must show before a bundle can go live. Write them down before looking at a report."""

    min_events: int = Field(default=30, ge=1)
    min_auroc: float = Field(default=0.65, ge=0.5, le=1)  # for the lower end of its interval
    max_calibration_ratio: float = Field(default=1.5, ge=1)  # of observed to expected events, either way
    max_auroc_below_baseline: float = Field(default=0.01, ge=0)


class Settings(Section):
    """A model's section of wardwire.toml."""

    feeds: dict[str, float] = {}  # each source that it depends on, with the minutes of silence that stop it
    cooldown_hours: float = Field(default=24, ge=0)
    send: Literal["all", "alerts"] = "all"
    per_message: bool = False  # a scheduled model also scores each new input as it comes
    labels: Path | None = None
    criteria: Criteria = Criteria()


class Model(ABC):
    feature_version: ClassVar[int]  # raise it when the same timeline would give other features
    is_scheduled: ClassVar[bool] = False  # otherwise an occasion is decided only by the message that brings it
    is_sensitive: ClassVar[bool] = False  # its results are labelled, and go only where the site names the model
    can_mark_sources: ClassVar[bool] = False
    variants: ClassVar[tuple[str, ...]] = ()  # the forms in which it can be trained, on the same features
    settings_type: ClassVar[type[Settings]] = Settings

    # A model whose settings decide these sets them in __init__.
    outcome: Coding
    intended_use: str
    inputs: Inputs
    triggers: frozenset[tuple[Kind, str]]  # a fact of this kind and concept or group can open an episode; see `opens`
    feature_names: Mapping[str, Sequence[str]]  # for each array, along its last axis; "diet=NPO" is part of "diet"
    baseline_name: str
    starter: Path | None = None  # a bundle to begin with

    def __init__(self, name: str, settings: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.settings: Any = self.settings_type.model_validate(settings or {})
        self.written_settings: dict[str, Any] = self.settings.model_dump(mode="json", exclude_unset=True)

    @property
    def answers_orders(self) -> bool:
        """Whether its results are instructions to the lab, and not risks for a chart."""
        return any(kind == "order" for kind, _ in self.triggers)

    def opens(self, fact: Fact) -> bool:
        """For a trigger with an empty name, which is any encounter or appointment: whether this one counts."""
        return True

    @abstractmethod
    def occasions(self, timeline: Timeline) -> list[Occasion]:
        """The cohort: for each open episode, the latest decision that is due."""

    @abstractmethod
    def exclusion(self, timeline: Timeline) -> str:
        """Why a timeline has no occasion, as a fixed phrase that can follow "because"."""

    def next_due(self, timeline: Timeline) -> Instant | None:
        """When to look again, even if no message comes."""
        return None

    @abstractmethod
    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored: ...

    @abstractmethod
    def predict(self, bundle: Bundle, batch: Sequence[Arrays]) -> Array:
        """The calibrated probability of the outcome for each. No item may affect another."""

    @abstractmethod
    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Result: ...

    def is_overtaken(self, timeline: Timeline, decision: Decision) -> bool:
        """Whether a fact that has come since means that a result may not stand, though its basis is unchanged."""
        return False

    def in_hindsight(self, timeline: Timeline) -> list[tuple[Occasion, Instant, Features | NotScored]] | None:
        """A short cut for training: each occasion of a history that has no revisions, with its time and features.

        It must give what a replay would. The basis may be left empty.
        """
        return None

    def follow_up(self, timeline: Timeline, decision: Decision) -> Rerun | None:
        """For an order that the lab was told to dilute: what to do about the results that have come since."""
        return None

    def minutes_saved(self, later: Timeline, decision: Decision) -> float | None:
        """By an instruction, once its result is in. Negative if it cost time."""
        return None

    @abstractmethod
    def closes_at(self, occasion: Occasion) -> Instant:
        """When its outcome is settled. Until then it has no label, even if the event has already happened."""

    @abstractmethod
    def label(self, later: Timeline, occasion: Occasion) -> Outcome | None:
        """What came of an occasion; None if the timeline cannot say."""

    @abstractmethod
    def baseline(self, arrays: Arrays) -> float:
        """A score that takes no training, for a report to compare with. Higher is more likely."""

    def strata(self, later: Timeline, occasion: Occasion) -> dict[str, str]:
        """Subgroups for a report, beside sex and age."""
        return {}

    @abstractmethod
    def train(self, examples: Sequence[Example], training: Training) -> Trained:
        """Its parameters must include "threshold", the probability from which a result is an alert."""

    def main_inputs(self, bundle: Bundle) -> Collection[str] | None:
        """For a model with very many inputs: those whose importance is worth measuring."""
        return None

    def tables(self, bundle: Bundle, examples: Sequence[Example], decisions: Sequence[Decision]) -> list[Table]:
        """Its own part of a backtest. `decisions` include those that have no score or no outcome."""
        return []

    def compare(self, train: Sequence[Example], test: Sequence[Example], training: Training) -> list[Table]:
        """Other ways to train it, and other methods, judged on `test`."""
        raise TrainingError(f"{self.name} has nothing to be compared with")
