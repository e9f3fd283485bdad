"""CSV as people save it from a spreadsheet, and CSV that is safe to open in one."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?E\+\d+")
_COMMA_DECIMAL = re.compile(r"\d+,\d+")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,.\u00a0\u202f']\d{3})+([.,]\d+)?")
_WHOLE_NUMBER = re.compile(r"\d+[.,]0")


class SheetError(Exception):
    """Its text names the place and the cause."""


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column_name; empty cells are left out
    fault: str = ""


class Sheet(NamedTuple):
    columns: list[str]
    separator: str
    rows: Iterator[Row]


def column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().strip("\ufeff").lower())


def read_code(cell: str) -> str:
    """Where decimals have a comma, a spreadsheet saves the code 560.1 as 560,1. 3.04E+11 has lost digits."""
    if _SCIENTIFIC.fullmatch(cell):
        raise ValueError("was rounded by a spreadsheet; format the column as text")
    return cell.replace(",", ".") if _COMMA_DECIMAL.fullmatch(cell) else cell


def read_id(cell: str) -> str:
    """A column of floats gives the id 1001 as 1001.0."""
    read_code(cell)
    if _GROUPED_NUMBER.fullmatch(cell):
        raise ValueError("was given thousands separators; format the column as text")
    return cell[:-2] if _WHOLE_NUMBER.fullmatch(cell) else cell


def read_sheet(file: Iterable[str], name: str, is_header: Callable[[set[str]], bool], wanted: str) -> Sheet:
    """Find the header below any title, and with it the separator. `wanted` describes it, for the error."""
    lines = _decoded(file, name)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    for (above, line), separator in itertools.product(enumerate(top), _SEPARATORS):
        try:
            columns = [
                column_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
        except csv.Error:
            continue
        if is_header(set(columns)):
            if repeated := sorted({column for column in columns if column and columns.count(column) > 1}):
                raise SheetError(f"{name} line {above + 1}: column {', '.join(repeated)} appears twice")
            rest = itertools.chain(top[above + 1 :], lines)
            return Sheet(columns, separator, _rows(rest, columns, separator, above + 1, name))
    raise SheetError(f"{name}: no header in the first {_LINES_ABOVE_HEADER} lines; expected {wanted}")


def _decoded(file: Iterable[str], name: str) -> Iterator[str]:
    try:
        yield from file
    except UnicodeDecodeError:
        raise SheetError(f'{name}: the file is not in UTF-8; in Excel, save it as "CSV UTF-8"') from None


def _rows(lines: Iterable[str], columns: list[str], separator: str, above: int, name: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            filled = {column: text for column, cell in zip(columns, cells, strict=False) if (text := _unguarded(cell))}
            if any(cell.strip() for cell in cells[len(columns) :]):
                fault = (
                    f'has more cells than the header has columns; put quotes around a value with "{separator}" in it'
                )
                yield Row(line, filled, fault)
            elif any(column_name(text) != column for column, text in filled.items()):  # not empty, or the header again
                yield Row(line, filled)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise SheetError(f"{name} line {line}: {error}; check its quotation marks") from None


def _unguarded(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_START) else cell


def write_sheet(file: IO[str], columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front, which `read_sheet` removes."""

    def guarded(cell: object) -> str:
        text = "" if cell is None else str(cell).strip()
        return f"'{text}" if text.startswith(_FORMULA_START) and not _PLAIN_NUMBER.fullmatch(text) else text

    # Every cell is quoted, so that a spreadsheet that splits at semicolons cannot find a formula inside one.
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    writer.writerows([guarded(cell) for cell in row] for row in rows)
