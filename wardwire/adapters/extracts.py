"""Warehouse extracts: CSV tables, and the column map that says what their columns mean."""

import io
import re
import tomllib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec
from pydantic import ValidationError, model_validator

from wardwire.adapters.dates import to_iso
from wardwire.adapters.files import BROKEN_FILE, Item, open_file
from wardwire.adapters.rows import DETAILS, STATUSES, Row
from wardwire.settings import Section
from wardwire.spreadsheets import Sheet, SheetError, column_name, read_code, read_id, read_sheet
from wardwire.timeline.facts import Kind
from wardwire.timeline.numbers import read_number
from wardwire.timeline.reading import Problem, Refusal

_TIMES = ("observed_at", "ended_at", "known_at")
_PLAIN = ("patient", "authority", "id", "encounter", "system", "code", "name", "specimen_type", "unit")
_FIELDS = (*_PLAIN, *_TIMES, *DETAILS, "status", "value", "comparator")
_COLUMN = re.compile(r"\{([^{}]+)\}")
_SEXES = {"f": "female", "female": "female", "m": "male", "male": "male", "o": "other", "other": "other"}


class Lookup(Section):
    """A table in the same folder whose columns are added to each row that has the same `key`."""

    file: str
    key: str


class Table(Section):
    file: str  # a name, which may have wildcards
    kind: Kind
    # Each is a text in which {column} stands for a cell. Of several, the first whose cells are all filled is used.
    fields: dict[str, str | list[str]]
    lookup: Lookup | None = None
    statuses: dict[str, str] = {}  # the table's words to ours

    @model_validator(mode="after")
    def _check(self) -> "Table":
        if unknown := self.fields.keys() - set(_FIELDS):
            raise ValueError(f"{', '.join(sorted(unknown))} is not a field; the fields are {', '.join(_FIELDS)}")
        if not _COLUMN.search(str(self.fields.get("patient"))):
            raise ValueError('the field patient must name a column, as in patient = "{mrn}"')
        if self.kind not in ("patient", "encounter") and not self.fields.keys() & {"code", "name"}:
            raise ValueError(f"a table of kind {self.kind} needs the field code or name")
        return self


class ColumnMap(Section):
    source: str = "csv"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal_comma: bool | None = None
    empty: frozenset[str] = frozenset({"NULL", "\\N", "#N/A"})
    tables: list[Table]

    @classmethod
    def read(cls, path: Path) -> "ColumnMap":
        try:
            return cls.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise SheetError(f"{path}: {error}") from None
        except ValidationError as error:
            faults = (f"{path}: {'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
            raise SheetError("\n".join(faults).replace("Value error, ", "")) from None

    def tables_in(self, path: Path) -> list[Table]:
        name = path.name.lower()
        return [
            it for it in self.tables if any(fnmatchcase(n, it.file.lower()) for n in (name, name.removesuffix(".gz")))
        ]

    def items(self, path: Path) -> Iterator[Item]:
        """A fault in the table as a whole comes as a last item with a problem."""
        try:
            for table in self.tables_in(path):
                yield from _TableReader(self, table, path).items()
        except SheetError as error:
            yield Item("row", b"", "", 0, Problem("structure", str(error)))
        except BROKEN_FILE as error:
            yield Item("row", b"", str(path), 0, Problem("structure", f"cannot be read: {error}"))


class _TableReader:
    def __init__(self, column_map: ColumnMap, table: Table, path: Path) -> None:
        self._map, self._table, self._path = column_map, table, path
        # Split at the braces, so that the odd pieces are column names.
        self._templates = {
            field: [
                [column_name(piece) if at % 2 else piece for at, piece in enumerate(_COLUMN.split(template))]
                for template in ([templates] if isinstance(templates, str) else templates)
            ]
            for field, templates in table.fields.items()
        }
        self._statuses = {it: it for it in STATUSES[table.kind]} | {k.lower(): v for k, v in table.statuses.items()}

    def items(self) -> Iterator[Item]:
        needed = {name for field in self._templates.values() for pieces in field for name in pieces[1::2]}
        key, looked_up = "", dict[str, dict[str, str]]()
        if lookup := self._table.lookup:
            key, path = column_name(lookup.key), self._path.parent / lookup.file
            with _text(path) as file:
                sheet = _sheet(file, path, {key})
                looked_up = {row.cells.get(key, ""): row.cells for row in sheet.rows}
            needed = needed - set(sheet.columns) | {key}
        name = str(self._path)
        line = 0
        with _text(self._path) as file:
            for line, cells, fault in _sheet(file, self._path, needed).rows:
                try:
                    if fault:
                        raise Refusal("structure", fault)
                    row = self._row(looked_up.get(cells.get(key, ""), {}) | cells if key else cells)
                except Refusal as refused:
                    yield Item("row", msgspec.json.encode(cells), name, line, refused.problem)
                else:
                    yield Item("row", msgspec.json.encode(row), name, line)
        if not line:
            raise SheetError(f"{name}: there are no rows under the header")

    def _fill(self, cells: dict[str, str]) -> dict[str, str]:
        fields, empty = {}, self._map.empty
        for field, templates in self._templates.items():
            for pieces in templates:
                filled = [cells.get(piece) if at % 2 else piece for at, piece in enumerate(pieces)]
                if None not in filled and empty.isdisjoint(filled):
                    fields[field] = "".join(filter(None, filled))
                    break
        return fields

    def _row(self, cells: dict[str, str]) -> Row:
        fields, kind = self._fill(cells), self._table.kind
        for field in filter(fields.__contains__, ("patient", "encounter", "id", "code")):
            try:
                fields[field] = (read_code if field == "code" else read_id)(fields[field])
            except ValueError as error:
                raise Refusal("datatype", str(error), field) from None
        if "patient" not in fields or ("authority" in self._templates and "authority" not in fields):
            raise Refusal("missing", "is empty, or has no authority", "patient")
        if kind not in ("patient", "encounter") and not fields.keys() & {"code", "name"}:
            raise Refusal("missing", "is empty", "code")
        row = Row(self._map.source, kind, fields["patient"])
        for field in fields.keys() & _PLAIN:
            setattr(row, field, fields[field])
        for field in fields.keys() & _TIMES:
            setattr(row, field, self._time(fields, field))
        row.details = {name: fields[name] for name in DETAILS if name in fields}
        if "birth_date" in fields:
            row.details["birth_date"] = self._time(fields, "birth_date")[:10]
        if "sex" in fields:
            row.details["sex"] = _SEXES.get(fields["sex"].lower(), "unknown")
        if "status" in fields:
            row.status = self._statuses.get(fields["status"].lower(), "")
            if not row.status or row.status not in STATUSES[kind]:
                known = ", ".join(filter(None, STATUSES[kind]))
                raise Refusal(
                    "table", f"is not one of {known}; translate it under statuses in the column map", "status"
                )
        elif "status" in self._templates and kind == "observation":
            row.status = "unknown"
        if "value" in fields:
            self._take_value(row, fields.get("comparator", "") + fields["value"])
        return row

    def _time(self, fields: dict[str, str], field: str) -> str:
        try:
            return to_iso(fields[field], self._map.date_order)
        except ValueError as error:
            raise Refusal("datatype", str(error), field) from None

    def _take_value(self, row: Row, text: str) -> None:
        if number := read_number(text, unit=row.unit, decimal_comma=self._map.decimal_comma):
            row.value, row.comparator, row.unit = number.value, number.comparator, row.unit or number.unit
        elif read_number(text, unit=row.unit, decimal_comma=False):
            remedy = "set decimal_comma = true or false in the column map, or leave out the thousands separator"
            raise Refusal("datatype", f"could be a decimal or a number of thousands; {remedy}", "value")
        else:
            row.text = text


def _text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_file(path), "utf-8-sig", newline="")


def _sheet(file: Iterable[str], path: Path, columns: set[str]) -> Sheet:
    return read_sheet(file, str(path), columns.issubset, f"the columns {', '.join(sorted(columns))}")
