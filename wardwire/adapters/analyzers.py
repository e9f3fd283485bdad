"""An analyzer that asks us for its work, and the work that it is given."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from wardwire.settings import Section
from wardwire.timeline.facts import Fact
from wardwire.timeline.identity import Person


class Analyzer(Section):
    protocol: Literal["law", "astm"]
    tests: dict[str, str] = {}  # an order's code to the analyzer's; if empty, it gets every order under its own code
    wait_seconds: float = Field(default=2, ge=0, le=10)  # for a decision, before the tube is run undiluted
    # law
    address: str = ""  # where the analyzer listens for work
    factors: frozenset[int] = frozenset()  # that it makes on board
    # astm
    port: int | None = Field(default=None, ge=0, le=65535)  # where we listen for it
    # There is no default: on one analyzer "5" means 1:5, and in another of its own modes it means 1:50.
    dilution_codes: dict[int, str] = {}
    dilution_component: int = Field(default=5, ge=5, le=20)  # of O-5 and R-3
    query_component: int = Field(default=2, ge=1, le=20)  # of Q-3, for the specimen id

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.protocol == "law" and not self.address:
            raise ValueError('a LAW analyzer needs address = "HOST:PORT"')
        if self.protocol == "astm" and (self.port is None or 1 not in self.dilution_codes):
            raise ValueError(
                'an ASTM analyzer needs a port, and dilution_codes with undiluted in it, as { 1 = "", 5 = "5" }'
            )
        if len(set(self.dilution_codes.values())) < len(self.dilution_codes):
            raise ValueError("dilution_codes gives one code to two factors")
        return self

    def can_make(self, factor: int) -> bool:
        return factor == 1 or factor in (self.factors if self.protocol == "law" else self.dilution_codes)

    def test_code(self, order: Fact) -> str | None:
        """None if the order is not for this analyzer."""
        codes = [coding.code for coding in order.term.codings if coding.code]
        return (
            next((self.tests[code] for code in codes if code in self.tests), None)
            if self.tests
            else next(iter(codes), None)
        )

    def order_codes(self, test_code: str) -> list[str]:
        return [code for code, own in self.tests.items() if own == test_code and code != test_code]


class Work(NamedTuple):
    """One test to run on a tube, and how."""

    order: Fact
    person: Person
    factor: int = 1  # for the analyzer to make
    by_hand: int | None = None  # for a person to make; never sent as an instruction
    is_rerun: bool = False
    is_held: bool = False  # the last result must not be released
    note: str = ""
    patient_name: str = ""
    decision: str = ""  # the id of the decision behind it
