"""Attaching concepts, units, categories and groups to facts. What cannot be mapped is kept as it was sent."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from wardwire.mappings import units
from wardwire.mappings.catalogue import IGNORE, CodeRule, Concept, Tables, fold
from wardwire.mappings.groups import Grouper
from wardwire.mappings.specimens import specimen_kind, suits
from wardwire.timeline.facts import LOINC, VOID, Fact, Term
from wardwire.timeline.systems import CONCEPTS, system_uri

_PAIR = re.compile(r"\s*(\d{1,3}(?:\.\d+)?)\s*/\s*(\d{1,3}(?:\.\d+)?)\s*(mm ?\[?Hg\]?)?\s*", re.IGNORECASE | re.ASCII)
_HALVES = ("systolic_bp", "diastolic_bp")
NO_UNIT = "no unit"


class Meaning(Struct, frozen=True, dict=True):
    """All that follows from a term, before any value is looked at."""

    concept: Concept | None = None
    conversion: units.Conversion | None = None
    groups: frozenset[str] = frozenset()
    set_aside: str | None = None  # why no value under this term can be used
    ehr: str = ""
    is_ignored: bool = False

    @cached_property
    def names(self) -> frozenset[str]:
        """The concepts and groups that facts under this term can have. A model asks for its inputs by these."""
        if self.concept is None:
            return self.groups
        return self.groups.union(_HALVES if self.concept.type == "pair" else (self.concept.name,))


class Mapper:
    def __init__(self, tables: Tables, version: str = "") -> None:
        self.tables = tables
        self.version = version or tables.version
        catalogue = self.catalogue = tables.catalogue
        self._by_loinc = {code: concept for concept in catalogue.concepts.values() for code in concept.loinc}
        self._rules: defaultdict[str, list[CodeRule]] = defaultdict(list)
        for rule in sorted(
            tables.site.codes, key=lambda rule: ("@" not in rule.source, not rule.source, not rule.system)
        ):
            self._rules[rule.code.casefold()].append(rule)
        self._categories = {
            (rule.concept, rule.source.casefold(), rule.ehr, fold(rule.value)): rule.category
            for rule in (*catalogue.categories, *tables.site.categories)
        }
        # A site's rows add to a group of ours, except that its own list for the phenotype stands alone.
        replaced = {rule.group for rule in tables.site.groups if rule.group.startswith("phenotype:")}
        ours = (rule for rule in catalogue.groups if rule.group not in replaced)
        self._grouper = Grouper((*ours, *tables.site.groups), catalogue.drugs)
        self._meanings: dict[Term, Meaning] = {}

    def __call__(self, fact: Fact) -> Sequence[Fact]:
        term = fact.term
        meaning = self._meanings.get(term) or self.meaning(term)
        concept, unit = meaning.concept, term.units[0] if term.units else None
        if concept is None:
            return (replace(fact, unit=unit, groups=meaning.groups, set_aside=meaning.set_aside),)
        if fact.kind != "observation":
            usable = None if meaning.set_aside else concept.name
            return (replace(fact, concept=usable, candidate=concept.name, groups=meaning.groups),)
        if concept.type == "pair" and (pair := _PAIR.fullmatch(fact.text or "")):
            if pair[3] and not term.units:
                meaning = replace(meaning, conversion=units.Conversion(), set_aside=None)
            return [
                self._measured(
                    replace(fact, value=float(half), text=None, part=name), self.catalogue.concepts[name], meaning, unit
                )
                for name, half in zip(_HALVES, pair.groups(), strict=False)
            ]
        return (self._measured(fact, concept, meaning, unit),)

    def why_unmapped(self, fact: Fact) -> str | None:
        """Why a result has no concept, unless the site has said to ignore its code."""
        if fact.kind != "observation" or fact.status in VOID:
            return None
        meaning = self.meaning(fact.term)
        if meaning.concept is None:
            return None if meaning.is_ignored else meaning.set_aside or "unknown code"
        if meaning.concept.type not in ("pair", "category"):
            return _number(fact, meaning.concept, meaning)[1]
        return next((mapped.set_aside for mapped in self(fact) if mapped.set_aside), None)

    def _measured(self, fact: Fact, concept: Concept, meaning: Meaning, unit: str | None) -> Fact:
        if concept.type == "category":
            if category := self._category(fact, concept, meaning.ehr):
                return replace(fact, concept=concept.name, candidate=concept.name, text=category, value=None)
            reason: str | None = "unknown category" if fact.text or fact.value is not None else "no value"
        else:
            value, reason = _number(fact, concept, meaning)
            if reason is None:
                return replace(fact, concept=concept.name, candidate=concept.name, value=value, unit=concept.unit)
        return replace(fact, candidate=concept.name, unit=unit, set_aside=reason)

    def _category(self, fact: Fact, concept: Concept, ehr: str) -> str | None:
        said = (fact.text, fact.details.get("value_code"), None if fact.value is None else f"{fact.value:g}")
        for source in source_names(fact.term.source):
            for system in (ehr, ""):
                for text in filter(None, said):
                    if category := self._categories.get((concept.name, source, system, fold(text))):
                        return category
        return None

    def meaning(self, term: Term) -> Meaning:
        if term not in self._meanings:
            self._meanings[term] = self._work_out(term)
        return self._meanings[term]

    def _work_out(self, term: Term) -> Meaning:
        rule = self._rule(term)
        if rule and rule.concept == IGNORE:
            return Meaning(is_ignored=True)
        groups = self._grouper.groups(term) if term.domain != "observation" else frozenset()
        if term.domain not in ("observation", "test"):
            return Meaning(groups=groups | {rule.concept} if rule else groups)
        concepts = [self.catalogue.concepts[rule.concept]] if rule else self._standard_concepts(term)
        if len(concepts) != 1:
            return Meaning(groups=groups, set_aside="its codes name different concepts" if concepts else None)
        concept, ehr = concepts[0], rule.ehr if rule else ""
        if not suits(concept.specimen, specimen_kind(term.specimen)):
            return Meaning(concept, groups=groups, set_aside="wrong specimen")
        if term.domain == "test" or concept.type == "category":
            return Meaning(concept, groups=groups, ehr=ehr)
        if not rule and not self.is_molar(term) and any(coding.code in concept.molar_only for coding in term.codings):
            return Meaning(concept, groups=groups, set_aside="unit cannot be converted")
        conversion, reason = self.conversion(term.units, concept, rule.unit if rule else "")
        return Meaning(concept, conversion, groups, reason)

    def is_molar(self, term: Term) -> bool:
        return any("mol/" in ucum for text in term.units for ucum in units.as_ucum(text, self.catalogue.spellings))

    def conversion(
        self, written: Sequence[str], concept: Concept, stated: str = ""
    ) -> tuple[units.Conversion | None, str | None]:
        """How to convert, or why not. A unit that we can read is believed over the one that a map states."""
        spellings = self.catalogue.spellings
        readings = [ucum for text in written for ucum in units.as_ucum(text, spellings)]
        readings = readings or units.as_ucum(stated, spellings)
        if not readings:
            is_fine = concept.type == "score" and not written
            return (units.Conversion(), None) if is_fine else (None, "unknown unit" if written else NO_UNIT)
        conversions = {found for ucum in readings if (found := units.conversion(ucum, concept, spellings))}
        if len({(round(it.scale / min(conversions).scale, 6), round(it.offset, 6)) for it in conversions}) > 1:
            return None, "its unit's code and text disagree"
        return (min(conversions), None) if conversions else (None, "unit cannot be converted")

    def _rule(self, term: Term) -> CodeRule | None:
        wants_concept = term.domain in ("observation", "test")
        sources = source_names(term.source)
        for coding in term.codings:
            for rule in self._rules.get((coding.code or coding.display).casefold(), ()):
                if (
                    rule.source.casefold() in sources
                    and (not rule.system or system_uri(rule.system).casefold() == coding.system.casefold())
                    and (
                        rule.concept == IGNORE
                        or (
                            rule.concept in self.catalogue.concepts
                            if wants_concept
                            else term.domain == "drug" and rule.concept in self.catalogue.drug_classes
                        )
                    )
                ):
                    return rule
        return None

    def _standard_concepts(self, term: Term) -> list[Concept]:
        found: dict[str, Concept] = {}
        for coding in term.codings:
            # With its check digit, a LOINC code is hard to hit by chance, so one that names no system counts.
            if coding.system in (LOINC, "") and (concept := self._by_loinc.get(coding.code)):
                found[concept.name] = concept
            elif coding.system == CONCEPTS and coding.code in self.catalogue.concepts:
                found[coding.code] = self.catalogue.concepts[coding.code]
        return [concept for concept in found.values() if found.keys().isdisjoint(concept.yields_to)]


def _number(fact: Fact, concept: Concept, meaning: Meaning) -> tuple[float | None, str | None]:
    """In the concept's unit, or why it cannot be used."""
    value, reason = fact.value, meaning.set_aside
    if value is None or concept.type == "pair":
        return None, "no value" if fact.text is None and value is None else "not a number"
    # A fraction has no unit to state, and no percentage of these is as low as 1.
    if concept.type == "fraction" and value <= 1 and (reason == NO_UNIT or meaning.conversion == (1.0, 0.0)):
        value, reason = units.Conversion(100.0)(value), None
    elif meaning.conversion:
        value = meaning.conversion(value)
    return value, reason or (None if concept.admits(value) else "impossible value")


@lru_cache(maxsize=1024)
def source_names(source: str) -> tuple[str, ...]:
    """The names that a map's `source` column can give this sender, most exact first."""
    return tuple(dict.fromkeys((source.casefold(), source.casefold().partition("@")[0], "")))
