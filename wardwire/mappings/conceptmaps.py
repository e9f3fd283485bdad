"""A site's code and category maps as a FHIR R4 ConceptMap, and back."""

from collections import defaultdict
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from wardwire.mappings.catalogue import IGNORE, Catalogue, CategoryRule, CodeRule, SiteMaps
from wardwire.mappings.sitemaps import MapError
from wardwire.timeline.facts import LOINC
from wardwire.timeline.systems import CONCEPTS, system_uri

_LOCAL, _CATEGORY, _PROPERTY = "urn:wardwire:code:", "urn:wardwire:category:", "urn:wardwire:map:"
_EXACT = ("equivalent", "equal")


class _Other(Struct):
    property: str
    value: str


class _Target(Struct, rename="camel"):
    code: str = ""
    equivalence: str = ""
    depends_on: list[_Other] = []
    product: list[_Other] = []


class _Element(Struct):
    code: str = ""
    display: str = ""
    target: list[_Target] = []


class _Group(Struct):
    source: str = ""
    target: str = ""
    element: list[_Element] = []


class _ConceptMap(Struct, rename="camel"):
    resource_type: str
    group: list[_Group] = []


def _filled(**elements: object) -> dict[str, Any]:
    return {name: element for name, element in elements.items() if element}


def _properties(**values: str) -> list[dict[str, str]]:
    return [{"property": _PROPERTY + name, "value": value} for name, value in values.items() if value]


def to_concept_map(maps: SiteMaps, version: str) -> dict[str, Any]:
    groups: defaultdict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for rule in maps.codes:
        target = _filled(
            code="" if rule.concept == IGNORE else rule.concept,
            equivalence="unmatched" if rule.concept == IGNORE else "equivalent",
            dependsOn=_properties(source=rule.source),
            product=_properties(unit=rule.unit, ehr=rule.ehr),
        )
        is_uri = not rule.system or (":" in rule.system and " " not in rule.system)
        system = rule.system if is_uri else _LOCAL + quote(rule.system)
        groups[system, CONCEPTS].append(_filled(code=rule.code, display=rule.name, target=[target]))
    for it in maps.categories:
        target = _filled(code=it.category, equivalence="wider", dependsOn=_properties(source=it.source, ehr=it.ehr))
        groups["", _CATEGORY + it.concept].append({"code": " ".join(it.value.split()), "target": [target]})
    found = [_filled(source=source, target=target, element=elements) for (source, target), elements in groups.items()]
    return _filled(resourceType="ConceptMap", version=version, name="WardwireSiteMaps", status="active", group=found)


def from_concept_map(raw: bytes, name: str, catalogue: Catalogue) -> tuple[SiteMaps, list[str]]:
    """The rules, and why each other element was left out. A target may be one of our concepts, or a LOINC code."""
    try:
        document = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"), type=_ConceptMap)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MapError([f"{name}: is not a ConceptMap in JSON: {error}"]) from None
    if document.resource_type != "ConceptMap":
        raise MapError([f"{name}: is a {document.resource_type}, not a ConceptMap"])
    targets = {(LOINC, code): concept.name for concept in catalogue.concepts.values() for code in concept.loinc}
    targets |= {(CONCEPTS, concept): concept for concept in (*catalogue.concepts, *catalogue.drug_classes)}
    codes, categories, left_out = [], [], []
    for at, group in enumerate(document.group):
        system = unquote(group.source.removeprefix(_LOCAL)) if group.source.startswith(_LOCAL) else group.source
        for number, element in enumerate(group.element):
            for target in element.target or [_Target()]:
                said = {it.property.removeprefix(_PROPERTY): it.value for it in (*target.depends_on, *target.product)}
                source, ehr = said.get("source", ""), said.get("ehr", "")
                concept = (
                    IGNORE
                    if target.equivalence == "unmatched"
                    else targets.get((system_uri(group.target), target.code))
                )
                place = f'{name} group[{at}].element[{number}]: "{element.code}"'
                if not element.code or any(not it.property.startswith(_PROPERTY) for it in target.depends_on):
                    left_out.append(f"{place} has no code, or depends on something that a site map cannot say")
                elif group.target.startswith(_CATEGORY):
                    categories.append(
                        CategoryRule(group.target.removeprefix(_CATEGORY), element.code, target.code, source, ehr)
                    )
                elif concept is None:
                    left_out.append(f'{place} maps to "{target.code}", which is not in the catalogue')
                elif concept != IGNORE and target.equivalence not in _EXACT:
                    left_out.append(f'{place} has the equivalence "{target.equivalence}"; only an exact match is taken')
                else:
                    codes.append(
                        CodeRule(element.code, concept, source, system, said.get("unit", ""), ehr, element.display)
                    )
    return SiteMaps(tuple(codes), tuple(categories)), left_out
