"""A site's table of income and education by ZIP code."""

import re
from pathlib import Path

from wardwire.spreadsheets import SheetError, read_sheet
from wardwire.timeline.numbers import read_number

_COLUMNS = {"zip", "income", "education"}
_ZIP = re.compile(r"(\d{3,5})(?:[.,]0)?|(\d{5})-\d{4}", re.ASCII)
_THOUSANDS = re.compile(r"(?<=\d)[,. \u00a0](?=\d{3}(?!\d))")


def _number(cells: dict[str, str], column: str, low: float, high: float, wanted: str) -> float:
    if column not in cells:
        return float("nan")
    text = cells[column].strip("$% ")
    number = read_number(_THOUSANDS.sub("", text) if column == "income" else text)
    if number is None or number.comparator or not low <= number.value <= high:
        raise ValueError(f'{column} is "{cells[column]}"; write {wanted}')
    return number.value


def read_areas(path: Path) -> dict[str, tuple[float, float]]:
    """In the paper's units: tens of thousands of dollars, and tens of percent."""
    areas: dict[str, tuple[float, float]] = {}
    faults = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for line, cells, fault in read_sheet(
            file, str(path), _COLUMNS.issubset, "the columns zip, income and education"
        ).rows:
            try:
                if fault or not (code := _ZIP.fullmatch(cells.get("zip", ""))):
                    raise ValueError(fault or "zip is not a ZIP code")
                income = _number(cells, "income", 1000, 1e7, "dollars a head, such as 32000")
                education = _number(cells, "education", 2, 100, "a percentage, such as 87")
                # A spreadsheet drops leading zeros.
                if (key := (code[1] or code[2]).zfill(5)) in areas:
                    raise ValueError("this ZIP code is on an earlier line too")
                areas[key] = income / 10_000, education / 10
            except ValueError as error:
                faults.append(f"{path} line {line}: {error}")
    if faults:
        raise SheetError("\n".join(faults))
    return areas
