"""Outcomes from a chart review or a registry, as a CSV, for those that a feed does not carry."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from wardwire.adapters.dates import to_iso
from wardwire.engine.site import Site
from wardwire.models.contract import Outcome
from wardwire.spreadsheets import SheetError, read_id, read_sheet
from wardwire.timeline.facts import Alias
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import DAY, HOUR, Instant, When, parse_iso
from wardwire.timeline.results import Decision

_ANSWERS = dict.fromkeys(("1", "1.0", "1,0", "yes", "y", "true"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "no", "n", "false"), False
)


class Label(NamedTuple):
    happened: bool
    order: str = ""
    date: When | None = None  # of the surgery or order, for a patient who has several
    onset: When | None = None


class Labels:
    def __init__(self, by_alias: dict[Alias, list[Label]], unknown_patients: int) -> None:
        self._by_alias = by_alias
        self.unknown_patients = unknown_patients

    @classmethod
    def read(cls, site: Site, path: Path) -> "Labels":
        """Raise SheetError with every fault. A patient whom the site does not know is only counted."""
        by_alias: defaultdict[Alias, list[Label]] = defaultdict(list)
        first_lines: dict[tuple[Alias, str, When | None], tuple[int, Label]] = {}
        faults, unknown = [], 0
        with path.open(encoding="utf-8-sig", newline="") as file, site.database.read() as connection:
            patients = site.patients(connection)
            sheet = read_sheet(file, str(path), {"patient", "label"}.issubset, "the columns patient and label")
            for line, cells, fault in sheet.rows:
                if "label" not in cells and not fault:
                    continue  # not reviewed yet
                try:
                    label, found = _label(site, cells, fault), patients.find(_id(cells, "patient"))
                    if len(found) > 1:
                        raise ValueError("patient names several people; write it as AUTHORITY|ID")
                except ValueError as error:
                    faults.append(f"{path} line {line}: {error}")
                    continue
                unknown += not found
                for alias in found:
                    key = patients.register.person(alias).name, label.order, label.date
                    earlier_line, earlier = first_lines.setdefault(key, (line, label))
                    if earlier != label:
                        faults.append(f"{path} line {line}: disagrees with line {earlier_line}, about the same episode")
                    by_alias[alias].append(label)
        if faults or not by_alias:
            raise SheetError(
                "\n".join(faults) or f"{path}: none of its {unknown} labelled patients is known at this site"
            )
        return cls(dict(by_alias), unknown)

    def outcome(self, person: Person, decision: Decision, closes_at: Instant) -> Outcome | None:
        """None for an episode that the file does not list: not reviewed is not the same as no event."""
        anchor = decision.anchor
        began = anchor.known_at if anchor.observed_at is None else anchor.observed_at
        matches = {
            label
            for alias in person.aliases
            for label in self._by_alias.get(alias, ())
            if label.order in ("", anchor.details.get("placer"), anchor.details.get("filler"))
            # An operation that runs past midnight is dated by either day.
            and (label.date is None or label.date.at - DAY / 2 <= began <= label.date.until + DAY / 2)
        }
        if len(matches) != 1:
            return None
        (label,) = matches
        if label.happened and label.onset:
            # Once it has begun there is nothing left to predict.
            hours = (label.onset.at - decision.decided_at) / HOUR
            return Outcome(label.onset.at <= closes_at, details={"hours_to_onset": hours}) if hours > 0 else None
        return Outcome(label.happened)


def _id(cells: dict[str, str], column: str) -> str:
    try:
        return read_id(cells.get(column, ""))
    except ValueError as error:
        raise ValueError(f"{column} {error}") from None


def _label(site: Site, cells: dict[str, str], fault: str) -> Label:
    if fault or "patient" not in cells:
        raise ValueError(fault or "patient is empty")
    if (happened := _ANSWERS.get(cells["label"].lower())) is None:
        raise ValueError(f'label is "{cells["label"]}"; write 1 or yes, or 0 or no')

    def time(column: str) -> When | None:
        try:
            return parse_iso(to_iso(cells[column], None), site.zone) if column in cells else None
        except ValueError as error:
            raise ValueError(f"{column} {str(error).partition(';')[0]}; write it as 2026-03-01") from None

    return Label(happened, _id(cells, "order"), time("date"), time("onset"))
