"""What the writers and the transports of results have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from wardwire.timeline.instants import HOUR
from wardwire.timeline.results import Decision, NotScored, Risk, Withdrawn


@dataclass(frozen=True)
class Letterhead:
    """How a site signs its output."""

    is_test: bool
    source: str  # the FHIR source whose Patient ids mean the same at the destination
    systems: Mapping[str, str] = field(default_factory=dict)  # assigning authority to identifier system
    scale: Literal["percent", "fraction"] = "percent"


class Receipt(NamedTuple):
    """`detail` holds codes only: a receiver's own words may name the patient."""

    # A failure is worth another try. The others are final, and one that is held is for a person to look at.
    outcome: Literal["accepted", "refused", "failed", "held"]
    detail: str = ""
    retry_after_s: float = 0
    was_unsent: bool = False  # known not to have arrived


class Transport(Protocol):
    def send(self, payload: bytes, *, in_doubt: bool = False) -> Receipt:
        """`in_doubt`: an earlier try may have arrived."""

    def close(self) -> None: ...


def headline(decision: Decision) -> str:
    result = decision.result
    if isinstance(result, NotScored | Withdrawn):
        return f"{'Not scored' if isinstance(result, NotScored) else 'Withdrawn'}, because {result.reason}."
    if not isinstance(result, Risk):
        return result.rationale or "No rationale was given."
    if not result.is_calibrated:
        return f"{decision.outcome.display}: {result.band} rank."
    spread = (
        ""
        if result.low is None or result.high is None
        else f" (range {100 * result.low:.1f}% to {100 * result.high:.1f}%)"
    )
    return f"{decision.outcome.display}: {100 * result.probability:.1f}%{spread}{result.band and ', '}{result.band}."


def narrative(decision: Decision) -> str:
    """The same words on every route. A figure always has its % sign, whatever scale the receiver takes."""
    result = decision.result
    if not isinstance(result, Risk):
        return headline(decision)
    age = (
        ""
        if result.data_at is None
        else f"The newest data is {(decision.decided_at - result.data_at) / HOUR:.1f} hours old."
    )
    return " ".join(
        filter(None, (headline(decision), result.effect.rationale if result.effect else "", result.rationale, age))
    )
