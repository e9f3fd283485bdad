"""What a model concludes, and the record of each such decision."""

from typing import TypeAlias

from msgspec import Struct

from wardwire.timeline.facts import Alias, Coding, Fact
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import Instant


class Risk(Struct, frozen=True, tag="risk", omit_defaults=True):
    """Probabilities are fractions here. Only an adapter turns them into percentages."""

    probability: float
    until: Instant  # the end of the period that the risk is for
    low: float | None = None
    high: float | None = None
    rationale: str = ""


class Dilution(Struct, frozen=True, tag="dilution", omit_defaults=True):
    factor: int  # 1 is undiluted
    probability: float | None = None  # that the undiluted sample would read over range
    rationale: str = ""


class NotScored(Struct, frozen=True, tag="not_scored"):
    """The reason is a fixed phrase without values, so that it can be counted and is sent once."""

    reason: str


class Withdrawn(Struct, frozen=True, tag="withdrawn"):
    reason: str


Result: TypeAlias = Risk | Dilution | NotScored | Withdrawn


class Decision(Struct, frozen=True):
    id: str  # the id sent out; a correction or withdrawal reuses it
    model: str
    outcome: Coding  # what the model predicts
    anchor: Fact  # the surgery or order that it is about
    episode: str  # shared by the decisions about that anchor, of which only the last is current
    due_at: Instant  # tells apart the occasions of an episode
    person: Person
    decided_at: Instant
    expires_at: Instant
    seq: int
    map_version: str
    bundle: str
    result: Result
    amends: bool = False
    patient_name: str = ""

    @property
    def alias(self) -> Alias:
        return self.anchor.alias

    @property
    def is_instruction(self) -> bool:
        """Whether it is about a laboratory order, and so goes to the LIS and not to the chart."""
        return self.anchor.kind == "order"
