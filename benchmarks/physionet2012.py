"""The ICU stays of the PhysioNet/CinC Challenge 2012 (Silva et al., Computing in Cardiology 39:245, ODC-By 1.0)."""

import csv
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.troponins import data_folder

DESCRIPTORS = ("Age", "Gender", "Height", "ICUType")


class Stay(NamedTuple):
    record: str
    descriptors: dict[str, float]  # without those that are not known
    rows: list[tuple[int, str, float]]  # minutes since admission, parameter and value
    died: bool | None


def _records(path: Path) -> Iterator[str]:
    if path.is_dir():
        yield from (file.read_text() for file in sorted(path.glob("*.txt")))
        return
    with tarfile.open(path) as archive:
        yield from (archive.extractfile(it).read().decode() for it in archive if it.name.endswith(".txt"))


def read_sets(folder: Path) -> dict[str, list[Stay]]:
    """Each set-X in a folder, as a tar or unpacked, by its letter."""
    died = {
        row["RecordID"]: row["In-hospital_death"] == "1"
        for path in folder.glob("Outcomes*")
        for row in csv.DictReader(path.read_text().splitlines())
    }
    sets = {}
    for path in sorted(folder.glob("set-*")):
        stays = sets[path.name.removeprefix("set-").partition(".")[0]] = []
        for text in _records(path):
            cells = [line.split(",") for line in text.splitlines()[1:]]
            record = next(value for _, name, value in cells if name == "RecordID")
            rows = [(60 * int(at[:2]) + int(at[3:]), name, float(value)) for at, name, value in cells if name]
            rows = [row for row in rows if row[1] != "RecordID" and row[2] != -1]
            descriptors = {name: value for _, name, value in rows if name in DESCRIPTORS}
            stays.append(
                Stay(record, descriptors, [row for row in rows if row[1] not in DESCRIPTORS], died.get(record))
            )
    if not sets:
        raise SystemExit(f"{folder} has no set-a.tar.gz or the like")
    return sets


def training_and_test(folder: Path) -> tuple[list[Stay], list[Stay], list[Stay]]:
    """Set A, what to train on, and what to test on: sets A and B, or both and the stays in `folder` that are new."""
    public, given = data_folder("physionet-2012"), read_sets(folder)
    known = read_sets(public) if public.is_dir() and public.resolve() != folder.resolve() else given
    seen = {stay.record for stays in known.values() for stay in stays}
    if new := [stay for stays in given.values() for stay in stays if stay.record not in seen]:
        return known["a"], known["a"] + known["b"], new
    return known["a"], known["a"], given.get("b", known["b"])
