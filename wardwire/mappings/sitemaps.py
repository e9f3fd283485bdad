"""Reading a site's maps/*.csv. A file's header says which kind of map it is."""

import difflib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from wardwire.mappings import units
from wardwire.mappings.catalogue import IGNORE, Catalogue, CategoryRule, CodeRule, GroupRule, SiteMaps, fold
from wardwire.spreadsheets import SheetError, column_name, read_code, read_sheet
from wardwire.timeline.systems import system_uri

R = TypeVar("R")
Cells = dict[str, str]

_CATEGORIES, _GROUPS, _CODES = {"concept", "value", "category"}, {"system", "code", "group"}, {"code", "concept"}
_YES, _NO = ("x", "y", "yes", "true", "1", "ok"), ("n", "no", "false", "0", "-")
_HEADERS = "the columns code and concept; or concept, value and category; or system, code and group"


class MapError(Exception):
    """Every fault in a site's maps, one a line."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class _RowError(Exception):
    pass


def read_site_maps(folder: Path, catalogue: Catalogue) -> SiteMaps:
    faults: list[str] = []
    codes: list[tuple[str, CodeRule]] = []
    categories: list[tuple[str, CategoryRule]] = []
    groups: list[GroupRule] = []
    for path in sorted(folder.glob("*.[cC][sS][vV]")):
        name = f"{folder.name}/{path.name}"
        if path.name.startswith((".", "~$")):  # an editor's lock file
            continue
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                sheet = read_sheet(file, name, lambda it: it >= _CODES or it >= _CATEGORIES or it >= _GROUPS, _HEADERS)
                for line, cells, fault in sheet.rows:
                    place = f"{name} line {line}"
                    try:
                        if fault:
                            raise _RowError(fault)
                        # A row that is not filled in yet is work to do, and not a fault.
                        if _CATEGORIES.issubset(sheet.columns):
                            _take_approval(cells, "category")
                            categories += [(place, _category_rule(cells, catalogue))] if "category" in cells else []
                        elif _GROUPS.issubset(sheet.columns):
                            groups += [_group_rule(cells)] if "group" in cells else []
                        else:
                            _take_approval(cells, "concept")
                            codes += [(place, _code_rule(cells, catalogue))] if "concept" in cells else []
                    except _RowError as error:
                        faults.append(f"{place}: {error}")
        except SheetError as error:
            faults.append(str(error))
    distinct_codes = _without_conflicts(
        codes,
        lambda rule: (rule.source.casefold(), rule.system.casefold(), rule.code.casefold()),
        lambda rule: " ".join(filter(None, (rule.concept, rule.unit and f"in {rule.unit}", rule.ehr))),
        faults,
    )
    distinct_categories = _without_conflicts(
        categories,
        lambda rule: (rule.concept, rule.source.casefold(), rule.ehr, fold(rule.value)),
        lambda rule: rule.category,
        faults,
    )
    if faults:
        raise MapError(faults)
    return SiteMaps(
        distinct_codes, distinct_categories, tuple(sorted(set(groups), key=lambda it: (it.system, it.code, it.group)))
    )


def _without_conflicts(
    rules: list[tuple[str, R]], subject: Callable[[R], tuple[str, ...]], verdict: Callable[[R], str], faults: list[str]
) -> tuple[R, ...]:
    first: dict[tuple[str, ...], tuple[str, R]] = {}
    for place, rule in rules:
        earlier_place, earlier = first.setdefault(subject(rule), (place, rule))
        if verdict(earlier) != verdict(rule):
            faults.append(
                f'{place}: maps "{subject(rule)[-1]}" to {verdict(rule)}, but {earlier_place} to {verdict(earlier)}'
            )
    # Sorted, so that the version does not depend on the order of rows or files.
    return tuple(first[key][1] for key in sorted(first))


def _take_approval(cells: Cells, column: str) -> None:
    """A suggestion counts only once a person has marked it. What they wrote themselves counts over it."""
    mark = cells.get("approve", "no").lower()
    if mark not in (*_YES, *_NO):
        raise _RowError(f'approve is "{mark}"; write x or yes, or leave it empty')
    if mark in _YES and column not in cells:
        cells[column] = _required(cells, "suggestion")


def _required(cells: Cells, column: str) -> str:
    if column not in cells:
        raise _RowError(f"{column} is empty")
    return cells[column]


def _code(cells: Cells) -> str:
    try:
        return read_code(_required(cells, "code"))
    except ValueError as error:
        raise _RowError(f"code {error}") from None


def _one_of(name: str, known: Iterable[str], what: str) -> str:
    choices = {fold(choice.replace("_", " ")): choice for choice in known}
    if found := choices.get(fold(name.replace("_", " "))):
        return found
    close = difflib.get_close_matches(name.lower(), choices, 3, 0.6) if len(choices) > 8 else choices
    hint = f"; did you mean {' or '.join(choices[it] for it in close)}?" if close else ""
    raise _RowError(f'"{name}" is not a known {what}{hint}')


def _code_rule(cells: Cells, catalogue: Catalogue) -> CodeRule:
    name = _one_of(cells["concept"], (*catalogue.concepts, *catalogue.drug_classes, IGNORE), "concept or drug class")
    concept, unit = catalogue.concepts.get(name), ""
    if concept and concept.type != "category" and "unit" in cells:
        readings = units.as_ucum(cells["unit"], catalogue.spellings)
        unit = next((it for it in readings if units.conversion(it, concept, catalogue.spellings)), "")
        if not unit:
            raise _RowError(f'unit "{cells["unit"]}" has no conversion for {name}, which is kept in {concept.unit}')
    ehr = cells.get("ehr", "") if concept and concept.type == "category" else ""
    system = system_uri(cells.get("system", ""))
    return CodeRule(_code(cells), name, cells.get("source", ""), system, unit, column_name(ehr), cells.get("name", ""))


def _category_rule(cells: Cells, catalogue: Catalogue) -> CategoryRule:
    categorical = (concept.name for concept in catalogue.concepts.values() if concept.type == "category")
    concept = _one_of(_required(cells, "concept"), categorical, "concept with categories")
    category = _one_of(cells["category"], catalogue.categories_of(concept), f"category of {concept}")
    return CategoryRule(
        concept, _required(cells, "value"), category, cells.get("source", ""), column_name(cells.get("ehr", ""))
    )


def _group_rule(cells: Cells) -> GroupRule:
    family, colon, member = cells["group"].partition(":")
    group = (
        column_name(family) + colon + (member.strip().upper() if family.lower() == "atc" else member.strip().lower())
    )
    return GroupRule(group, _required(cells, "system"), _code(cells))
