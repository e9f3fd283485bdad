import itertools
from pathlib import Path

import pytest

from tests.builders import at, obx, result
from tests.processes import json_lines, run
from wardwire.adapters.dates import to_iso
from wardwire.adapters.extracts import ColumnMap
from wardwire.engine import importing

EXTRACT = Path("fixtures/extract")
COLUMNS = ColumnMap.read(EXTRACT / "columns.toml")
LABS = (EXTRACT / "labs.csv").read_text("utf-8")


def rows(tmp_path, text, **settings):
    (tmp_path / "labs.csv").write_text(text, "utf-8")
    return [str(item.problem or item.raw) for item in COLUMNS.model_copy(update=settings).items(tmp_path / "labs.csv")]


def test_a_folder_of_tables_becomes_a_timeline(ward):
    run("ingest", EXTRACT, "--columns", EXTRACT / "columns.toml", "--site", ward.folder)
    results = [(it.concept, it.comparator, round(it.value, 2)) for it in ward.facts()]
    assert results == [("potassium", None, 4.6), ("troponin_i", ">", 40), ("creatinine", None, 1.0)]
    assert ward.values(hours=14 * 24)[0] == 4.1
    (diagnosis,) = ward.facts("condition")
    assert (diagnosis.observed_at, diagnosis.known_at) == (at(12 * 24), at(16.5 * 24))


def test_overlap_with_the_live_feed_adds_nothing_twice(ward):
    ward.feed(290, result(290, obx(4.1), drawn=289))
    run("ingest", EXTRACT / "labs.csv", "--columns", EXTRACT / "columns.toml", "--site", ward.folder)
    assert [[it.value for it in ward.timeline(hours=hours).series("potassium")] for hours in (300, None)] == [
        [4.1],
        [4.6],
    ]


def test_an_interrupted_import_resumes(ward, monkeypatch):
    def interrupted():
        yield from itertools.islice(COLUMNS.items(EXTRACT / "labs.csv"), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(importing, "_FEWEST_ITEMS", 2)
    monkeypatch.setattr(importing, "_MOST_ITEMS", 2)
    with pytest.raises(KeyboardInterrupt):
        importing.ingest(ward.site, interrupted(), "", print)
    summary = importing.ingest(ward.site, COLUMNS.items(EXTRACT / "labs.csv"), "", print)
    assert (summary.read, summary.resent, len(ward.values())) == (4, 2, 3)


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_rows(tmp_path):
    header, *lines = LABS.replace(",", ";").replace(".", ",").replace("1001;", "1001,0;").splitlines()
    german = [line.replace("2026-03-13", "13.03.2026").replace("2026-03-14", "14-Mar-2026") for line in lines]
    saved = "\r\n".join(["\ufeffLab extract", "", header.upper().replace("_", " "), *german, ";;;;;;;", ""])
    assert rows(tmp_path, saved) == rows(tmp_path, LABS)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("2026-03-13 01:00:00", "03/04/2026 01:00", "observed_at: could be day first or month first; set date_order"),
        ("2026-03-13 01:00:00", "46094.04", "observed_at: is not a date"),
        ("4.1", '"4,100"', "value: could be a decimal or a number of thousands"),
        ("1001", "1.00123E+11", "patient: was rounded by a spreadsheet"),
        ("1001", '"1,001"', "patient: was given thousands separators"),
        ("1001", "NULL", "patient: is empty"),
        ("Verified", "Pending", "status: is not one of final"),
        ("4.1", "4,1", "has more cells than the header"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_cause_and_the_others_are_read(tmp_path, old, new, reason):
    first, *others = rows(tmp_path, LABS.replace(old, new, 1))
    assert first.startswith(reason)
    assert others == rows(tmp_path, LABS)[1:]


def test_a_refusal_names_the_file_and_line(tmp_path):
    (tmp_path / "labs.csv").write_text("Title\n" + LABS.replace("2026-03-15 09:00", "2026-02-30 09:00"), "utf-8")
    done = run("convert", tmp_path, "--columns", EXTRACT / "columns.toml", status=1)
    assert "labs.csv line 5: observed_at: is not a date or time that exists" in done.stderr
    assert len(json_lines(done)) == 3
    assert "needs a column map" in run("convert", tmp_path / "labs.csv", status=2).stderr


@pytest.mark.parametrize(
    ("text", "order", "expected"),
    [
        ("2026/3/4", None, "2026-03-04"),
        ("20260304", None, "2026-03-04"),
        ("03/04/2026 1:05 PM", "mdy", "2026-03-04T13:05:00"),
        ("04/03/2026 12:05 am", "dmy", "2026-03-04T00:05:00"),
        ("3/24/2026 23:05", None, "2026-03-24T23:05:00"),
        ("March 4th, 2026, 08:00 UTC", None, "2026-03-04T08:00:00Z"),
        ("04MAR2026:08:00:00", None, "2026-03-04T08:00:00"),
        ("2026-03-04 08:00:00.500-05", None, "2026-03-04T08:00:00.5-05"),
    ],
)
def test_dates_as_people_spell_them(text, order, expected):
    assert to_iso(text, order) == expected
