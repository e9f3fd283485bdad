"""From a unit as a sender writes it to a concept's own unit.

Only spellings in our table are read. Left to itself, UCUM takes "K/uL" for kelvin and "G/L" for gauss.
"""

import itertools
import re
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from wardwire.mappings.catalogue import Concept

Spellings = Mapping[str, tuple[str, ...]]

_ANNOTATION = re.compile(r"\{[^}]*\}")
_POWER_OF_TEN = re.compile(r"^[x×*]?10(?:\*\*?|\^|e)\(?(\d+)\)?")
_PLAINER = str.maketrans({"µ": "u", "μ": "u", "º": "°", "²": "2", " ": None, "\u00a0": None, "^": "*"})
_SUPERSCRIPTS = {"10³": "10*3", "10⁶": "10*6", "10⁹": "10*9", "³": "3"}
_WHOLE_UNITS = re.compile(r"[/{]|Cel|deg")  # cannot be one side of a slash
_UNIT_LIBRARY = threading.Lock()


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
    scale = 1.0
    if ucum.startswith("meq/"):
        # UCUM takes an equivalent for a mole, which is right only for an ion with one charge.
        if concept.valence is None:
            return None
        ucum, scale = ucum.replace("meq", "mmol"), 1 / concept.valence
    found = Conversion() if ucum == own else _linear(ucum, own, concept.molar_mass)
    return Conversion(found.scale * scale, found.offset) if found else None


@cache
def _registry() -> Any:
    from ucumvert import PintUcumRegistry  # takes most of a second, which a feed in our own units never needs

    return PintUcumRegistry()


def load_library() -> None:
    with _UNIT_LIBRARY:
        _registry()


@cache
def _linear(sent: str, own: str, molar_mass: float | None) -> Conversion | None:
    with _UNIT_LIBRARY:
        source, target = _registry().from_ucum(sent), _registry().from_ucum(own)
        if "[temperature]" in (*source.dimensionality, *target.dimensionality):
            if source.dimensionality != target.dimensionality:
                return None
            # Degrees cannot be multiplied, so two points give the line.
            zero, hundred = (type(source)(at, source.units).to(target.units).magnitude for at in (0.0, 100.0))
            return Conversion((hundred - zero) / 100, zero)
        ratio = source / target
        per_mole = molar_mass * _registry().from_ucum("g/mol") if molar_mass else None
        for candidate in (ratio, ratio * per_mole, ratio / per_mole) if per_mole else (ratio,):
            if candidate.dimensionless:
                return Conversion(float(candidate.to("dimensionless").magnitude))
        return None
