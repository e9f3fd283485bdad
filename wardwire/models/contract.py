"""What a model declares. The engine knows a model only through this, and finds it by entry point.

Every method sees a timeline as it was known at one time, and nothing else: no clock, store or socket.
Training, replay and live scoring all call the same `occasions` and `features`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from wardwire.models.bundle import Bundle, Trained
from wardwire.timeline.facts import Coding, Fact, Kind
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import NotScored, Result

Array: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class Inputs:
    """Concepts and groups, by name. Demographics and encounters are always given."""

    recent: frozenset[str]
    lookback: int  # microseconds before now, for `recent`; also how long a decision is watched for corrections
    lasting: frozenset[str] = frozenset()  # of any age


class Occasion(NamedTuple):
    """A decision that is called for."""

    anchor: Fact  # the surgery or order that it is about
    due_at: Instant
    expires_at: Instant


class Features(NamedTuple):
    """In the catalogue's units, with NaN for missing. Means and scales are learned, so they belong to the bundle."""

    arrays: Mapping[str, Array]
    basis: Sequence[Fact]  # a change to any of these causes a new decision


class Example(NamedTuple):
    patient: str
    episode: str
    decided_at: Instant
    arrays: Mapping[str, Array]
    label: bool


class Settings(BaseModel):
    """A model's section of wardwire.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Model(ABC):
    name: ClassVar[str]
    outcome: ClassVar[Coding]
    feature_version: ClassVar[int]  # raise it when the same timeline would give other features
    feature_names: ClassVar[Mapping[str, Sequence[str]]]  # for each array, along its last axis
    triggers: ClassVar[frozenset[tuple[Kind, str]]]  # a fact of this kind and concept or group can open an episode
    is_scheduled: ClassVar[bool] = False  # otherwise an occasion is decided only by the message that brings it
    settings_type: ClassVar[type[Settings]] = Settings
    inputs: Inputs

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.settings: Any = self.settings_type.model_validate(settings or {})

    @abstractmethod
    def occasions(self, timeline: Timeline) -> list[Occasion]:
        """The cohort: for each open episode, the latest decision that is due."""

    def next_due(self, timeline: Timeline) -> Instant | None:
        """When to look again, even if no message comes."""
        return None

    @abstractmethod
    def features(self, timeline: Timeline, occasion: Occasion) -> Features | NotScored: ...

    @abstractmethod
    def conclude(self, bundle: Bundle, features: Features, occasion: Occasion) -> Result: ...

    @abstractmethod
    def label(self, outcome: Timeline, occasion: Occasion) -> bool | None:
        """What came of an occasion, from a later timeline; None if that cannot be known yet."""

    @abstractmethod
    def train(self, examples: Sequence[Example], seed: int) -> Trained:
        """Needs the `train` extra."""
