"""From a unit as a sender writes it to a concept's own unit.

Only spellings in our table are read. Left to itself, UCUM takes "K/uL" for kelvin and "G/L" for gauss.
The table also gives each unit's size, since a UCUM library takes a second to load. The tests hold it to ucumvert's.
"""

import itertools
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from wardwire.mappings.catalogue import Concept, unit_sizes

Spellings = Mapping[str, tuple[str, ...]]

_ANNOTATION = re.compile(r"\{[^}]*\}")
_POWER_OF_TEN = re.compile(r"^[x×*]?10(?:\*\*?|\^|e)\(?(\d+)\)?")
_PLAINER = str.maketrans({"µ": "u", "μ": "u", "º": "°", "²": "2", " ": None, "\u00a0": None, "^": "*"})
_SUPERSCRIPTS = {"10³": "10*3", "10⁶": "10*6", "10⁹": "10*9", "³": "3"}
_WHOLE_UNITS = re.compile(r"[/{]|Cel|deg")  # cannot be one side of a slash


class Conversion(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0

    def __call__(self, value: float) -> float:
        # Twelve digits, so that 98.6 °F is 37 and 90,000 ng/L is 90.
        return value if self == (1.0, 0.0) else float(f"{value * self.scale + self.offset:.12g}")


def as_ucum(written: str, spellings: Spellings) -> list[str]:
    """Each unit that the text may mean. "G/L" is grams for hemoglobin and 10*9 for platelets."""
    text = written.translate(_PLAINER).lower()
    for superscript, plain in _SUPERSCRIPTS.items():
        text = text.replace(superscript, plain)
    text = _POWER_OF_TEN.sub(r"10*\1", _ANNOTATION.sub("", text))
    if not text:
        return ["{score}", "1"] if written.strip() else []
    if text in spellings:
        return list(spellings[text])
    above, slash, below = text.partition("/")
    if not slash:
        return []
    pairs = itertools.product(spellings.get(above or "1", ()), spellings.get(below, ()))
    return [
        f"{'' if top == '1' else top}/{bottom}" for top, bottom in pairs if not _WHOLE_UNITS.search(top + " " + bottom)
    ]


def conversion(ucum: str, concept: Concept, spellings: Spellings) -> Conversion | None:
    """None if this unit does not measure what the concept does."""
    if concept.type == "score":
        return Conversion() if ucum in ("{score}", "1") else None
    own = as_ucum(concept.unit, spellings)[0]
    if ucum == own:
        return Conversion()
    if ucum == "{score}" or (own == "%" and ucum not in ("1", "L/L")):
        return None
    if (ucum, own) == ("[degF]", "Cel"):
        return Conversion(5 / 9, -32 * 5 / 9)
    sent, wanted = _in_base_units(ucum, concept), _in_base_units(own, concept)
    return Conversion(float(sent[1] / wanted[1])) if sent and wanted and sent[0] == wanted[0] else None


def _in_base_units(ucum: str, concept: Concept) -> tuple[tuple[str, str], Fraction] | None:
    """What it measures, above and below its slash, and how much of that it is."""
    above, _, below = ucum.partition("/")
    top, bottom = unit_sizes().get(above or "1"), unit_sizes().get(below or "1")
    if top is None or bottom is None:
        return None
    (measure, size), (per, divisor) = top, bottom
    # UCUM takes an equivalent for a mole, which is right only for an ion with one charge.
    if measure == "charge" and concept.valence:
        measure, size = "amount", size / concept.valence
    if measure == "amount" and concept.molar_mass:
        measure, size = "mass", size * Fraction(str(concept.molar_mass))
    return ("number", "number") if measure == per else (measure, per), size / divisor
