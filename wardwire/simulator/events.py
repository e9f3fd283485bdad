"""What happens in the simulated hospital, before it is put into any protocol. `at` is when it is reported."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from wardwire.timeline.facts import Coding
from wardwire.timeline.instants import Instant

AUTHORITY = "SIMHOSP"
MRN_SYSTEM = "urn:wardwire:simulator:mrn"


@dataclass(frozen=True)
class Patient:
    mrn: str
    birth_date: str
    sex: Literal["female", "male"]
    ward: str
    admitted_at: Instant
    race: str = ""
    is_married: bool | None = None

    @property
    def visit(self) -> str:
        return f"V{self.mrn}"


@dataclass(frozen=True)
class _Event:
    patient: Patient
    at: Instant


@dataclass(frozen=True)
class Admission(_Event):
    pass


@dataclass(frozen=True)
class Discharge(_Event):
    has_died: bool = False


@dataclass(frozen=True)
class Order(_Event):
    concept: str
    number: str


@dataclass(frozen=True)
class Results(_Event):
    """Numbers are in the catalogue's units, and texts are its categories."""

    observed_at: Instant
    number: str
    values: dict[str, float | str]
    above_range: bool = False


@dataclass(frozen=True)
class Dose(_Event):
    drug: str
    milligrams: float
    atc: str = ""


@dataclass(frozen=True)
class Surgery(_Event):
    code: Coding
    started_at: Instant
    ended_at: Instant


@dataclass(frozen=True)
class Booking(_Event):
    code: Coding
    starts_at: Instant
    ends_at: Instant
    location: str
    is_cancelled: bool = False


@dataclass(frozen=True)
class Visit(_Event):
    """A check-in at a clinic."""

    clinic: str


@dataclass(frozen=True)
class Diagnosis(_Event):
    code: Coding
    onset: Instant
    is_problem: bool = False  # on the problem list


Event: TypeAlias = Admission | Discharge | Order | Results | Dose | Surgery | Booking | Visit | Diagnosis
