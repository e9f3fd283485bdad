"""What a model concludes, and the record of each such decision."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from wardwire.timeline.facts import Alias, Coding, Fact
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import Instant


class Effect(Struct, frozen=True):
    """The risk under each of two treatments, as estimated from observed care."""

    treatments: tuple[str, str]
    risks: tuple[float, float]
    low: float  # of the second risk minus the first
    high: float
    preferred: str  # empty for no preference
    rationale: str

    @property
    def difference(self) -> float:
        return self.risks[1] - self.risks[0]


class Risk(Struct, frozen=True, tag="risk", omit_defaults=True):
    """Probabilities are fractions here. Only an adapter turns them into percentages."""

    probability: float
    until: Instant  # the end of the period that the risk is for
    low: float | None = None
    high: float | None = None
    rationale: str = ""
    band: Literal["", "low", "moderate", "high"] = ""
    change: float | None = None  # over the last 24 hours
    data_at: Instant | None = None  # the time of the newest measurement behind it
    is_calibrated: bool = True  # if not, `probability` only ranks patients, and is never shown
    crossed_at: Instant | None = None  # when the episode first reached the threshold, for a model that keeps it
    effect: Effect | None = None


class Dilution(Struct, frozen=True, tag="dilution", omit_defaults=True):
    factor: int  # 1 is undiluted
    probability: float | None = None  # that the undiluted sample would read over range
    rationale: str = ""
    by_hand: int | None = None  # a better factor that the analyzer cannot make
    made_by_hand: int | None = None  # a person has confirmed that the tube is at this dilution
    analyzer: str = ""  # whose range it was chosen for, if not the site's usual one


class Rerun(Struct, frozen=True, tag="rerun", omit_defaults=True):
    """The result of a diluted tube was outside the range that is valid for its factor."""

    factor: int
    rationale: str
    by_hand: int | None = None
    is_held: bool = False
    reported_by: str = ""  # the source of that result


class NotScored(Struct, frozen=True, tag="not_scored"):
    """The reason is a fixed phrase without values, so that it can be counted and is sent once."""

    reason: str
    awaits_input: bool = True  # whether a further result or dose could change it


class Withdrawn(Struct, frozen=True, tag="withdrawn"):
    reason: str


Result: TypeAlias = Risk | Dilution | Rerun | NotScored | Withdrawn


def shown_probability(result: Result) -> float | None:
    return (
        result.probability
        if isinstance(result, Dilution) or (isinstance(result, Risk) and result.is_calibrated)
        else None
    )


class Citation(Struct, frozen=True, array_like=True):
    """One of the newest facts behind a result, for its receiver. `explain` finds them all."""

    resource: str  # the fact's key, if it is a FHIR resource
    name: str
    observed_at: Instant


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
    settings: dict[str, Any] = {}  # the model's, where they are not the defaults
    track: str = ""  # for a candidate in shadow beside the bundle in use, its bundle
    amends: bool = False
    is_told: bool = False  # whether the receiver has this result, or will
    is_alert: bool = False
    alerted_at: Instant | None = None  # the episode's last alert
    diluted: int = 1  # the highest factor that the tube may now be run at on our word
    patient_name: str = ""
    crossed_at: Instant | None = None  # the last Risk's, kept through results that have none
    is_sensitive: bool = False
    basis: tuple[Citation, ...] = ()

    @property
    def alias(self) -> Alias:
        return self.anchor.alias

    @property
    def is_instruction(self) -> bool:
        """Whether it is about a laboratory order, and so goes to the LIS and not to the chart."""
        return self.anchor.kind == "order"
