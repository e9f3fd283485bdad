"""What an adapter makes of one message or resource."""

from collections import Counter
from typing import Literal, TypeAlias

from msgspec import Struct, field

from wardwire.timeline.facts import Coding, Fact
from wardwire.timeline.identity import Change, Identifier
from wardwire.timeline.instants import DAWN, Instant

Cause: TypeAlias = Literal[
    "structure", "missing", "datatype", "table", "version", "processing", "size", "identity", "future", "internal"
]


class Problem(Struct, frozen=True):
    """Why some input was refused. The text names fields and codes, never a patient's values."""

    cause: Cause
    text: str
    place: str = ""  # such as "OBX[2]-14" or "entry[3].effectiveDateTime"
    line: int = 0  # counted from the message's first line

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.place else self.text


class Refusal(Exception):
    def __init__(self, cause: Cause, text: str, place: str = "", line: int = 0) -> None:
        self.problem = Problem(cause, text, place, line)
        super().__init__(str(self.problem))


class Chart(Struct):
    """The part of a message that is about one patient."""

    identifiers: list[Identifier]
    facts: list[Fact] = []
    changes: list[Change] = []
    place: str = ""
    known_at: Instant = DAWN  # from when history knows that these identifiers go together
    changed_at: Instant = DAWN  # and from when it knows of the changes, if that is later
    specimen: str = ""  # in place of identifiers, from an analyzer that knows only the tube
    earlier: list[Fact] = []  # versions that a live feed would have brought before these facts; for history alone


class Referent(Struct, omit_defaults=True):
    """Something that facts point at: a Medication, Specimen, Location or Encounter."""

    key: str
    codings: tuple[Coding, ...] = ()
    name: str = ""
    identifier: str = ""
    started_at: Instant | None = None
    ended_at: Instant | None = None
    ingredients: tuple[str, ...] = ()  # keys of other referents


class Reading(Struct):
    source: str = ""
    message_type: str = ""
    control_id: str = ""
    sent_at: Instant | None = None
    is_test: bool = False
    needs_request: bool = False  # whether the HTTP method or path said something that the body does not
    refused: bool = False  # as a whole; otherwise `problems` are about parts, and the rest is used
    charts: list[Chart] = []
    referents: list[Referent] = []
    deletions: list[str] = []  # keys of deleted resources
    queries: list[str] = []  # the specimens that an analyzer asks for work on
    problems: list[Problem] = []
    skipped: Counter[str] = field(default_factory=Counter)  # what was understood and is not a fact, by reason
    notes: Counter[str] = field(default_factory=Counter)  # oddities that did not stop anything

    def refuse(self, problem: Problem) -> "Reading":
        self.refused = True
        self.charts, self.referents, self.deletions, self.problems = [], [], [], [problem]
        self.skipped.clear()
        return self
