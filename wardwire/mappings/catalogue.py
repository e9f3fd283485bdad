"""The tables that mappings are made from: ours, which ship as data files, and a site's."""

import csv
import hashlib
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, cached_property
from importlib.resources import files
from typing import Literal

import msgspec
from msgspec import Struct

from wardwire.mappings.ccs import LOOKUP_ORDER

IGNORE = "ignore"  # in a site's map: this code has been reviewed, and is not a concept


class Concept(Struct, frozen=True):
    """score: has no unit to convert. fraction: a percentage that is also written as 0 to 1. pair: "120/80"."""

    name: str
    type: Literal["number", "score", "fraction", "pair", "category"]
    unit: str = ""
    low: float | None = None  # the plausible range: outside it lies an error, not a very sick patient
    high: float | None = None
    molar_mass: float | None = None
    valence: int | None = None
    specimen: str = ""
    yields_to: tuple[str, ...] = ()  # concepts that say the same more exactly, where a result has both codes
    loinc: tuple[str, ...] = ()
    molar_only: tuple[str, ...] = ()  # codes and names of something equal in moles and not in mass, as urea is to BUN
    names: tuple[str, ...] = ()

    def admits(self, value: float) -> bool:
        return self.low is not None and self.high is not None and self.low <= value <= self.high


class CodeRule(Struct, frozen=True):
    """A local code is this concept, or this drug class. An empty source or system matches any."""

    code: str
    concept: str
    source: str = ""
    system: str = ""
    unit: str = ""  # for values that come with none, or with one that we do not know
    ehr: str = ""  # whose category map its values follow
    name: str = ""


class CategoryRule(Struct, frozen=True):
    concept: str
    value: str
    category: str
    source: str = ""
    ehr: str = ""


class GroupRule(Struct, frozen=True):
    """`code` may hold the wildcards *, ? and [..]. Dots do not count."""

    group: str
    system: str
    code: str


class Drug(Struct, frozen=True):
    name: str
    drug_class: str
    atc: str


class SiteMaps(Struct, frozen=True):
    codes: tuple[CodeRule, ...] = ()
    categories: tuple[CategoryRule, ...] = ()
    groups: tuple[GroupRule, ...] = ()


class Catalogue(Struct, frozen=True, dict=True):
    concepts: dict[str, Concept]
    spellings: dict[str, tuple[str, ...]]  # of a unit, or of one side of its slash, to the UCUM that it may mean
    categories: tuple[CategoryRule, ...]
    groups: tuple[GroupRule, ...]
    drugs: tuple[Drug, ...]
    ccs_lookup: str

    @cached_property
    def version(self) -> str:
        return digest(self)

    @cached_property
    def drug_classes(self) -> frozenset[str]:
        return frozenset(drug.drug_class for drug in self.drugs)

    def categories_of(self, concept: str) -> list[str]:
        return list(dict.fromkeys(rule.category for rule in self.categories if rule.concept == concept))


class Tables(Struct, frozen=True, dict=True):
    """All that decides what a term means. A decision records its version, and a site keeps every version."""

    catalogue: Catalogue
    site: SiteMaps = SiteMaps()

    @cached_property
    def version(self) -> str:
        return digest(self)


def digest(tables: Struct) -> str:
    return hashlib.sha256(msgspec.json.encode(tables)).hexdigest()[:12]


def fold(text: str) -> str:
    """Text without the differences of case, spacing and punctuation that typing brings."""
    return " ".join(re.sub(r"[^\w%<>+]+", " ", text.casefold()).split())


def _rows(name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader((files(__package__) / "data" / name).read_text("utf-8").splitlines())


@cache
def unit_sizes() -> dict[str, tuple[str, Fraction]]:
    """What each simple unit measures, and its size. Stored catalogues name these units, so none may be dropped."""
    return {row["ucum"]: (row["measures"], Fraction(row["size"])) for row in _rows("units.csv") if row["size"]}


@cache
def shipped() -> Catalogue:
    concepts = {}
    for row in _rows("concepts.csv"):
        lists = {name: row[name].split() for name in ("yields_to", "loinc", "molar_only")} | {
            "names": row["names"].split(";")
        }
        fields = {name: cell for name, cell in row.items() if cell} | lists | {"name": row["concept"]}
        concepts[row["concept"]] = msgspec.convert(fields, Concept, strict=False)
    spellings: dict[str, tuple[str, ...]] = {}
    for row in _rows("units.csv"):
        for spelling in row["spellings"].split(";"):
            spellings[spelling] = (*spellings.get(spelling, ()), row["ucum"])
    categories = (
        CategoryRule(row["concept"], value, row["category"], ehr=row["ehr"])
        for row in _rows("categories.csv")
        for value in (*(() if row["ehr"] else (row["category"],)), *row["values"].split(";"))
        if value
    )
    groups = (
        GroupRule(group, row["system"], code)
        for row in (*_rows("groups.csv"), *_rows("phenotype.csv"))
        for group in row["group"].split()
        for code in row["codes"].split()
    )
    drugs = (Drug(name, row["class"], row["atc"]) for row in _rows("drugs.csv") for name in row["names"].split(";"))
    return Catalogue(concepts, spellings, tuple(categories), tuple(groups), tuple(drugs), LOOKUP_ORDER)
