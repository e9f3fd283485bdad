"""What the writers and the transports of results have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol


@dataclass(frozen=True)
class Letterhead:
    """How a site signs its output."""

    is_test: bool
    source: str  # the FHIR source whose Patient ids mean the same at the destination
    systems: Mapping[str, str] = field(default_factory=dict)  # assigning authority to identifier system


class Receipt(NamedTuple):
    """`detail` holds codes only: a receiver's own words may name the patient."""

    outcome: Literal["accepted", "refused", "failed"]  # a refusal is final; a failure is worth another try
    detail: str = ""


class Transport(Protocol):
    def send(self, payload: bytes) -> Receipt: ...

    def close(self) -> None: ...
