"""The groups that a diagnosis, procedure or drug belongs to."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable

from wardwire.mappings.catalogue import Drug, GroupRule, fold
from wardwire.mappings.ccs import ccs_group
from wardwire.timeline.facts import SNOMED, Domain, Term
from wardwire.timeline.systems import system_uri

_VOCABULARIES = {
    SNOMED: "snomed",
    system_uri("CPT"): "cpt",
    system_uri("RXNORM"): "rxnorm",
    system_uri("NDC"): "ndc",
    system_uri("ATC"): "atc",
    system_uri("ICD-10-PCS"): "icd10pcs",
}
# National editions and local copies of ICD have URIs of their own, with the revision in them.
_ICD = re.compile(r"icd[-_ ]?(9|10)(?!\d)")
_NAMED = ("icd9dx", "icd9pr", "icd10cm", "icd10pcs")
_WILDCARD = re.compile(r"[*?\[]")
# Given on the skin or in the eye, or used to keep a line open, a drug does not do what its class does.
_LOCAL_USE = re.compile(r"\b(?:topical|cream|ointment|gel|ophthalmic|ophth|opth|otic|nasal|eye|flush|lock|dwell)\b")
_LOCAL_ANESTHETIC = re.compile(r"\b(?:lidocaine|bupivacaine|articaine)\b")


def vocabulary(system: str, domain: Domain | None) -> str:
    """The name under which a system's codes are listed in the tables."""
    if system.lower() in _NAMED:
        return system.lower()
    uri = system_uri(system)
    if uri in _VOCABULARIES:
        return _VOCABULARIES[uri]
    if icd := _ICD.search(uri.lower()):
        is_procedure = domain in ("procedure", "visit", "test")
        return _NAMED[2 * (icd[1] == "10") + is_procedure]
    return uri.casefold()


def bare(code: str) -> str:
    return code.replace(".", "").strip().upper()


class Grouper:
    def __init__(self, rules: Iterable[GroupRule], drugs: Iterable[Drug]) -> None:
        self._exact: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        wild: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for rule in rules:
            name = vocabulary(rule.system, None)
            if _WILDCARD.search(rule.code):
                wild[name, rule.group].append(fnmatch.translate(bare(rule.code)))
            else:
                self._exact[name, bare(rule.code)].add(rule.group)
        self._wild: defaultdict[str, list[tuple[re.Pattern[str], str]]] = defaultdict(list)
        for (name, group), patterns in wild.items():
            self._wild[name].append((re.compile("|".join(patterns)), group))
        self._drugs = {drug.name: drug for drug in drugs}
        self._drug_names = re.compile(rf"\b(?:{'|'.join(map(re.escape, self._drugs))})\b")

    def groups(self, term: Term) -> frozenset[str]:
        found: set[str] = set()
        for coding in term.codings:
            found |= self._of_code(vocabulary(coding.system, term.domain), bare(coding.code))
        if term.domain == "drug":
            has_atc = any(group.startswith("atc:") for group in found)
            found |= {group for group in self._of_drug_name(term) if not (has_atc and group.startswith("atc:"))}
        for group in [group for group in found if group.startswith("atc:")]:
            found |= {group[: len("atc:") + length] for length in (3, 4)}
        return frozenset(found)

    def _of_code(self, name: str, code: str, *, is_translation: bool = False) -> set[str]:
        if not code:
            return set()
        found = set(self._exact.get((name, code), ()))
        found |= {group for pattern, group in self._wild.get(name, ()) if pattern.match(code)}
        # A site's table may give another code, as in "icd10cm:F32.9", whose groups then apply.
        for other, _, other_code in [] if is_translation else [group.partition(":") for group in found]:
            if other in (*_NAMED, "atc"):
                found |= self._of_code(other, bare(other_code), is_translation=True)
        if not any(group.startswith("ccs") for group in found) and (category := ccs_group(name, code)):
            found.add(category)
        return found | {f"atc:{code}"} if name == "atc" else found

    def _of_drug_name(self, term: Term) -> set[str]:
        # Some systems put the name in the code.
        text = fold(" ".join(f"{coding.display} {coding.code}" for coding in term.codings).replace("_", " "))
        drugs = [self._drugs[name] for name in self._drug_names.findall(text)]
        if _LOCAL_USE.search(text):
            drugs = [drug for drug in drugs if drug.atc.startswith("S")]
        if _LOCAL_ANESTHETIC.search(text):
            drugs = [drug for drug in drugs if drug.drug_class != "vasopressor"]
        named = (
            () if _LOCAL_USE.search(text) else (self._exact.get(("name", word), ()) for word in text.upper().split())
        )
        listed = (group for drug in drugs for group in self._of_code("atc", drug.atc) if group.startswith("phenotype:"))
        return {group for drug in drugs for group in (drug.drug_class, f"atc:{drug.atc}")}.union(listed, *named)
