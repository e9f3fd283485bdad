"""How a simulated EHR codes its values. The two named after vendors are our own inventions, in their style."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from wardwire.mappings.catalogue import shipped
from wardwire.timeline.facts import LOINC, Coding
from wardwire.timeline.systems import CONCEPTS

# The unit, and the scale and offset that lead to it from the catalogue's. These are the factors that laboratories
# publish, and not the mapper's own, so that a round trip checks one against the other.
_SI_UNITS = {
    "creatinine": ("µmol/L", 88.4, 0.0),
    "glucose": ("mmol/L", 0.05551, 0.0),
    "bun": ("mmol/L", 0.357, 0.0),
    "magnesium": ("mmol/L", 0.4114, 0.0),
    "hemoglobin": ("g/L", 10.0, 0.0),
    "albumin": ("g/L", 10.0, 0.0),
    "wbc": ("x10*9/L", 1.0, 0.0),
    "platelets": ("x10*9/L", 1.0, 0.0),
    "troponin_i": ("ng/L", 1000.0, 0.0),
    "temperature": ("°C", 1.0, 0.0),
    "systolic_bp": ("kPa", 0.133322, 0.0),
    "diastolic_bp": ("kPa", 0.133322, 0.0),
    "heart_rate": ("bpm", 1.0, 0.0),
}
_US_UNITS = {
    "temperature": ("[degF]", 1.8, 32.0),
    "crp": ("mg/dL", 0.1, 0.0),
    **dict.fromkeys(("wbc", "platelets"), ("K/uL", 1.0, 0.0)),
    **dict.fromkeys(("sodium", "potassium", "chloride", "bicarbonate"), ("mEq/L", 1.0, 0.0)),
    **dict.fromkeys(("systolic_bp", "diastolic_bp"), ("mmHg", 1.0, 0.0)),
}


@dataclass(frozen=True)
class Dialect:
    name: str
    units: dict[str, tuple[str, float, float]]
    local_system: str = ""  # for nursing rows
    has_loinc: bool = True  # for the rest

    def coding(self, concept: str) -> Coding:
        entry = shipped().concepts[concept]
        name = entry.names[0].capitalize()
        if entry.type != "category" and self.has_loinc:
            return Coding(LOINC, entry.loinc[0], name)
        if not self.local_system:
            return Coding(CONCEPTS, concept, name)
        return Coding(self.local_system, str(zlib.crc32(f"{self.name}{concept}".encode()) % 1_000_000), name)

    def quantity(self, concept: str, value: float) -> tuple[float, str]:
        unit, scale, offset = self.units.get(concept, (shipped().concepts[concept].unit, 1.0, 0.0))
        return float(f"{value * scale + offset:.7g}"), unit

    def wording(self, concept: str, category: str, choice: str) -> str:
        """`choice` picks among the EHR's finer words for a category, in the same way on every run."""
        words = [
            rule.value
            for rule in shipped().categories
            if (rule.concept, rule.category, rule.ehr) == (concept, category, self.name)
        ]
        return words[zlib.crc32(choice.encode()) % len(words)] if words else category

    def site_map(self) -> Iterator[tuple[str, ...]]:
        """The rows of system, code, name, concept and ehr that a site needs for this dialect."""
        for concept in shipped().concepts:
            if (coding := self.coding(concept)).system == self.local_system:
                yield coding.system, coding.code, coding.display, concept, self.name


DIALECTS = {
    "standard": Dialect("standard", {}),
    "centricity": Dialect("centricity", _SI_UNITS, "99SIMCC", has_loinc=False),
    "epic": Dialect("epic", _US_UNITS, "urn:wardwire:simulator:flowsheet"),
}
