"""What a timeline is made of."""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from wardwire.timeline.instants import DAWN, Instant

Kind: TypeAlias = Literal[
    "patient", "encounter", "observation", "medication", "order", "condition", "procedure", "appointment"
]
# What a code names. An order for a drug and its administration differ in kind and share a domain.
Domain: TypeAlias = Literal["patient", "encounter", "observation", "drug", "test", "diagnosis", "procedure", "visit"]
Details: TypeAlias = dict[str, str | None]

LOINC = "http://loinc.org"
SNOMED = "http://snomed.info/sct"
UCUM = "http://unitsofmeasure.org"
RESOURCE_KEY = "fhir|"

# A version with one of these statuses says that there is nothing to use, so it is left off the timeline.
VOID = frozenset({"withdrawn", "cancelled", "pending", "confirmed"})


class Alias(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    """One name of a patient. Without an authority it means something only within the source that sent it."""

    authority: str
    value: str
    source: str = ""

    @property
    def is_resource(self) -> bool:
        """Whether this is the id of a FHIR Patient resource, and not a business identifier."""
        return self.authority == "Patient" and bool(self.source)

    def __str__(self) -> str:
        if self.is_resource:
            return f"Patient/{self.value}"
        return f"{self.authority or self.source}|{self.value}"


NOBODY = Alias("", "")


class Coding(Struct, frozen=True, array_like=True):
    system: str
    code: str
    display: str = ""


class Term(Struct, frozen=True, array_like=True, cache_hash=True):
    """What a source calls something. A mapping is a function of the term, so a remap rewrites no fact."""

    domain: Domain
    source: str = ""
    codings: tuple[Coding, ...] = ()
    units: tuple[str, ...] = ()  # the same unit in each spelling that was sent
    specimen: str = ""

    @property
    def coding(self) -> Coding:
        """The coding to show: LOINC if there is one, else the first that has a code."""
        coded = [coding for coding in self.codings if coding.code] or self.codings
        return next((coding for coding in coded if coding.system == LOINC), coded[0] if coded else Coding("", ""))

    @property
    def display(self) -> str:
        return next((coding.display for coding in self.codings if coding.display), "")


NO_TERM = Term("patient")


class Fact(Struct, omit_defaults=True, gc=False):
    """One version of one thing that a source said about a patient. Once filed it is never changed."""

    kind: Kind
    key: str  # the same for every version of the thing
    term: Term = NO_TERM
    status: str = ""  # empty where the version does not say
    observed_at: Instant | None = None
    ended_at: Instant | None = None
    known_at: Instant = DAWN
    opened_at: Instant | None = None  # from when it was known to be under way, if history gives only its ending
    revised_at: Instant = DAWN  # when its source made this version; orders versions, however they arrive
    revision: int = 0  # the source's own version number, which breaks a tie
    moves_later: int = 0  # an Encounter in history gives a version for each of its locations; 0 for the last
    part: str = ""  # tells apart the facts that one version states together, such as FHIR components
    value: float | None = None
    comparator: str | None = None
    text: str | None = None
    encounter: str | None = None
    details: Details = {}  # a None clears what an earlier version said
    flags: tuple[str, ...] = ()
    references: dict[str, str] = {}  # role to key, for each referent that it still waits for
    # Set when the fact is filed.
    alias: Alias = NOBODY
    entry: int = 0  # the journal entry that stated it
    seq: int = 0  # the journal entry from which it is visible: later than `entry` if it waited for a referent
    # Set by the mappings, when the fact is read.
    concept: str | None = None
    unit: str | None = None
    groups: frozenset[str] = frozenset()
    candidate: str | None = None  # the concept that its code names, even if its value could not be used
    set_aside: str | None = None  # why its value could not be used

    @property
    def is_resource(self) -> bool:
        """Whether its key names it across all patients, so that a later version can move it to another chart."""
        return self.key.startswith(RESOURCE_KEY)

    @property
    def first_known_at(self) -> Instant:
        """From when it was known at all, even if only as under way."""
        return self.known_at if self.opened_at is None else self.opened_at

    def unfinished(self) -> "Fact":
        """What was known of a stay, an operation or a life before it ended. Backfill must not leak the ending."""
        hidden = ("disposition", "location", "moved_at") if "transferred" in self.flags else ("disposition",)
        return replace(
            self,
            status={"patient": "", "condition": "active", "order": "active"}.get(self.kind, "in-progress"),
            known_at=self.first_known_at,
            ended_at=None,
            value=None,
            details={name: detail for name, detail in self.details.items() if name not in hidden},
        )
