"""The features, by name. The encounter types and their words are our reconstruction."""

import csv
import re
from functools import lru_cache
from importlib.resources import files

from wardwire.models.wording import ccs_names

WINDOWS = {"3 months": 90, "1 year": 365, "5 years": 1826}  # in days
_ATC = {
    "A": "01 02 03 04 05 06 07 08 09 10 11 12 13 14 15 16",
    "B": "01 02 03 05 06",
    "C": "01 02 03 04 05 07 08 09 10",
    "D": "01 02 03 04 05 06 07 08 09 10 11",
    "G": "01 02 03 04",
    "H": "01 02 03 04 05",
    "J": "01 02 04 05 06 07",
    "L": "01 02 03 04",
    "M": "01 02 03 04 05 09",
    "N": "01 02 03 04 05 06 07",
    "P": "01 02 03",
    "R": "01 02 03 05 06 07",
    "S": "01 02 03",
    "V": "01 03 04 06 07 08 09 10 20",
}
DRUG_GROUPS = tuple(f"atc:{letter}{number}" for letter, numbers in _ATC.items() for number in numbers.split())
SPECIALTIES = {
    row["specialty"]: re.compile(rf"\b(?:{'|'.join(map(re.escape, row['words'].split(';')))})")
    for row in csv.DictReader((files(__package__) / "specialties.csv").read_text("utf-8").splitlines())
}
CODED = (*ccs_names(), *DRUG_GROUPS)
GROUPS = (*CODED, *(f"encounter:{name}" for name in SPECIALTIES), "problem:depression", "problem:anxiety")
HABITS = {"smoking_status": ("Former", "Current"), "alcohol_use": ("Yes",), "drug_use": ("Yes",)}
RACES = ("black", "asian", "multiracial", "other")
PERSONAL = ("age", "income", "education", "female", *(f"race={it}" for it in RACES), "hispanic", "single", *HABITS)
NAMES = (*(f"{group}={window}" for group in GROUPS for window in WINDOWS), *PERSONAL)
COLUMN = {name: column for column, name in enumerate(NAMES)}

_DRUG_NAMES = {"atc:N05": "Antipsychotic, anxiolytic or sedative drugs", "atc:N06": "Antidepressant or stimulant drugs"}
_PERSONAL_NAMES = {
    "age": "Age, for each 10 years",
    "income": "Income in the ZIP code, for each $10,000",
    "education": "High-school education in the ZIP code, for each 10%",
}


@lru_cache(maxsize=4096)
def specialty_of(text: str) -> str | None:
    """The first in the file whose words are in the text. A named kind of surgery or medicine is not general."""
    found = [name for name, words in SPECIALTIES.items() if words.search(f"{text.lower()} ")]
    return min(found, key=lambda name: name.startswith(("general", "inpatient")), default=None)


def in_words(name: str) -> str:
    group, _, part = name.partition("=")
    family, _, member = group.partition(":")
    if not member:
        return _PERSONAL_NAMES.get(name, name.replace("=", ": ").replace("_", " ").capitalize())
    said = {
        "encounter": f"A visit to {member.replace('_', ' ')}",
        "problem": f"{member.capitalize()} on the problem list",
        "atc": f"Drugs of ATC group {member}",
    }
    return f"{_DRUG_NAMES.get(group) or said.get(family) or ccs_names()[group]} (in the last {part.removeprefix('1 ')})"
