"""A site's maps, from the spreadsheet to the scores."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from fhir.resources.R4B.conceptmap import ConceptMap

from benchmarks import mapping
from tests.builders import LOINC, adt, obx, order, pulse, result, seg, surgery, troponin
from tests.processes import json_lines, run
from wardwire.engine import remapping
from wardwire.mappings.catalogue import shipped
from wardwire.mappings.conceptmaps import from_concept_map
from wardwire.mappings.sitemaps import MapError, read_site_maps
from wardwire.spreadsheets import read_sheet, write_sheet

CLEAN = 'source,code,name,concept,unit\nLAB,2.5,Créatinine,creatinine,umol/L\nLAB,K,"Potassium, serum",potassium,\n'


def loaded(tmp_path, content):
    (tmp_path / "maps").mkdir(exist_ok=True)
    (tmp_path / "maps" / "labs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_site_maps(tmp_path / "maps", shipped())


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffLab map, March;;;;;\r\n;;;;;\r\nSource;CODE;Name;Concept;Unit;Median\r\n;;;;;\r\n"
        "LAB;K;Potassium, serum;POTASSIUM;;4,1\r\nLAB;2,5;Créatinine;Creatinine;µmol/l;88,5\r\n;;;;;\r\n",
        "sep=\t\nconcept\tunit\tcode\tsource\tname\ncreatinine \tUMOLL\t2.5\tLAB\tCréatinine"
        "\npotassium\t\tK\tLAB\tPotassium, serum",
        CLEAN.replace("\n", "\r") + CLEAN + "LAB,NA,Not decided yet,,\n",
    ],
)
def test_a_map_saved_by_a_spreadsheet_loads_as_the_clean_one_does(tmp_path, saved):
    assert loaded(tmp_path, saved) == loaded(tmp_path, CLEAN)


def test_every_fault_is_reported_at_once_by_line(tmp_path):
    rows = [
        "A title",
        "code,concept,unit",
        "K,potassium,",
        "",
        "k,sodium,",
        "NA,sodum,",
        "TNI,troponin_i,mmHg",
        ",sodium,",
        "A,B,C,D",
        "K,chloride,",
    ]
    with pytest.raises(MapError) as error:
        loaded(tmp_path, "\n".join(rows))
    assert [fault.removeprefix("maps/labs.csv line ") for fault in error.value.faults] == [
        '6: "sodum" is not a known concept or drug class; did you mean sodium?',
        '7: unit "mmHg" has no conversion for troponin_i, which is kept in ng/mL',
        "8: code is empty",
        '9: has more cells than the header has columns; put quotes around a value with "," in it',
        '5: maps "k" to sodium, but maps/labs.csv line 3 to potassium',
        '10: maps "k" to chloride, but maps/labs.csv line 3 to potassium',
    ]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (CLEAN.encode("cp1252"), 'save it as "CSV UTF-8"'),
        ("item,meaning\nK,potassium", "no header in the first 30 lines"),
        ('code,concept\n"K,potassium\nNA,sodium', "line 2: unexpected end of data"),
        ("code,concept\n3.04E+11,potassium", "was rounded by a spreadsheet"),
        ("concept,value,category\ndiet,Soup,Liquid", "did you mean Nothing by mouth or Diet 50 or Diet 100"),
    ],
)
def test_a_map_that_cannot_be_read_says_why(tmp_path, content, text):
    with pytest.raises(MapError, match=text):
        loaded(tmp_path, content)


def test_exported_cells_cannot_become_formulas_and_come_back_as_they_were():
    cells, file = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "a;=1", "-2.5"], io.StringIO()
    write_sheet(file, ["name"], [[cell] for cell in cells])
    assert [row[0] for row in csv.reader(file.getvalue().splitlines())][1:] == [
        *("'=1+1", "'+cmd", "'-2+3", "'@SUM(A1)", "'=1", "a;=1", "-2.5")
    ]
    rows = read_sheet(file.getvalue().splitlines(), "", {"name"}.issubset, "").rows
    assert [row.cells["name"] for row in rows] == [cell.strip() for cell in cells]


def test_from_an_unmapped_code_to_a_changed_score(ward):
    def maps(*arguments, **options):
        return run("maps", *arguments, "--site", ward.folder, **options).stdout

    local = "TNI^Troponin I^L"
    ward.feed(
        1,
        surgery(0.1),
        pulse(1),
        result(1, obx(140, "P^Pulse^L", "bpm", f4="2"), obx(3, "Z^=Zinc^L", "mg/L"), drawn=0.9),
    )
    ward.feed(4, troponin(1, 90, code=local), result(2, obx(130, "P^Pulse^L", "bpm")), order(4, code=local))
    sent, version = len(ward.assessments), ward.status()["map_version"]
    assert "GAP" in next(line for line in maps("coverage").splitlines() if "troponin_i" in line)

    worklist = ward.folder / "maps" / "worklist.csv"
    maps("unmapped", "--out", worklist)
    rows = list(csv.DictReader(worklist.read_text("utf-8-sig").splitlines()))
    assert [(it["name"], it["suggestion"], it["models"], it["rows"]) for it in rows] == [
        ("Pulse", "heart_rate", "ileus respiratory", "2"),
        ("Troponin I", "troponin_i", "dilution respiratory", "2"),
        ("'=Zinc", "", "", "1"),
    ]
    assert "0 facts change" in maps("apply")
    maps("unmapped", "--out", worklist, status=1)

    with worklist.open("w") as file:
        write_sheet(file, list(rows[0]), [(row | {"approve": "x" * bool(row["suggestion"])}).values() for row in rows])
    with ward.site.database.write() as connection:
        connection.exec_driver_sql(f"UPDATE setting SET value = {ward.clock.time} WHERE name = 'feed_time'")
    shown = maps("diff")
    assert "4 facts change, in 1 patient records\n1 current results would have been different" in shown
    assert ward.status()["map_version"] == version

    maps("apply")
    ward.wait_until(4.1)
    assert [fact.value for fact in ward.timeline().series("heart_rate")] == [140, 80, 130]
    assert (len(ward.assessments), ward.instructions, ward.status()["set_aside"]) == (sent, [], {"unknown code": 1})
    ward.wait_until(8)
    assert [it.map_version for it in ward.decisions()] == [version, ward.status()["map_version"]]
    with ward.site.database.read() as connection:
        assert ward.site.mapper(connection, version).tables.site.codes == ()
    (covered,) = (
        it
        for it in json_lines(run("maps", "coverage", "--model", "ileus", "--json", "--site", ward.folder))
        if it["input"] == "heart_rate"
    )
    assert [(it["code"], it["rows"]) for it in covered["sources"]] == [("P", 2), ("8867-4", 1)]


def test_a_surgery_that_a_new_map_recognises_joins_the_schedule_at_its_next_step(ward, monkeypatch):
    ward.feed(1, adt("A08", 0.1, seg("PR1", f3="COL1^^L", f5="202602282100+0000", f7=180)), pulse(1))
    (ward.folder / "maps" / "operations.csv").write_text("system,code,group\nL,COL*,colorectal_surgery")
    ward.wait_until(5)
    monkeypatch.setattr("wardwire.engine.site.wall_time", ward.clock.now)
    remapping.apply(ward.site, ward.site.edited_maps(), remapping.stored_facts(ward.site))
    ward.wait_until(7)
    assert ward.assessments == []
    ward.wait_until(8)
    assert len(ward.assessments) == 1


def test_unknown_categories_are_listed_for_approval(make_ward):
    ward = make_ward(maps={"rows.csv": "code,concept\nD,diet"})
    ward.feed(1, result(1, obx("Nothing by mouht", "D", "", kind="ST")))
    (row,) = csv.DictReader(run("maps", "unmapped", "--categories", "--site", ward.folder).stdout.splitlines())
    assert (row["concept"], row["value"], row["suggestion"], row["category"]) == (
        "diet",
        "Nothing by mouht",
        "Nothing by mouth",
        "",
    )


def test_a_faulty_edit_fails_the_check_and_leaves_the_maps_in_force(make_ward):
    ward = make_ward(maps={"labs.csv": CLEAN})
    ward.feed(1, result(1, obx(4, "K")))
    (ward.folder / "maps" / "labs.csv").write_text(CLEAN + "LAB,K,,sodium,")
    for command in ("check", "apply"):
        assert "maps/labs.csv line 4" in run("maps", command, "--site", ward.folder, status=1).stderr
    ward.restart()
    assert ward.facts()[0].concept == "potassium"


def test_maps_go_out_as_a_valid_concept_map_and_come_back_the_same(make_ward, tmp_path):
    more = "source,system,code,concept,ehr\n,99 LAB,D,diet,Centricity\n,LN,10839-9,ignore,\nPHARM,,M1,opioid,"
    first = make_ward(
        maps={"a.csv": CLEAN, "b.csv": more, "c.csv": "concept,value,category,ehr\ndiet,Soup,Diet 50,centricity"}
    )
    second = make_ward()
    (tmp_path / "site.json").write_text(run("maps", "export", "--site", first.folder).stdout)
    ConceptMap.model_validate_json((tmp_path / "site.json").read_text())
    run("maps", "import", tmp_path / "site.json", "--site", second.folder)
    assert second.site.edited_maps() == first.site.edited_maps()


def test_a_concept_map_to_loinc_gives_only_its_exact_matches():
    targets = [("K", "2823-3", "equivalent"), ("GLU", "2345-7", "wider"), ("ZN", "5763-8", "equal")]
    elements = [{"code": code, "target": [{"code": loinc, "equivalence": how}]} for code, loinc, how in targets]
    document = {"resourceType": "ConceptMap", "group": [{"source": "urn:lab", "target": LOINC, "element": elements}]}
    maps, left_out = from_concept_map(json.dumps(document).encode(), "map.json", shipped())
    assert [(rule.system, rule.code, rule.concept) for rule in maps.codes] == [("urn:lab", "K", "potassium")]
    assert ["only an exact match" in left_out[0], "not in the catalogue" in left_out[1]] == [True, True]


def nearly(values, **tolerance):
    return {key: it if isinstance(it, str) else pytest.approx(it, **tolerance) for key, it in values.items()}


def test_centricity_over_hl7_in_si_units_and_epic_over_fhir_in_us_units_are_the_same_cohort(tmp_path):
    series, scores = [], []
    for dialect, protocol in (("centricity", "hl7"), ("epic", "fhir")):
        site, feed = tmp_path / dialect, tmp_path / f"{dialect}.txt"
        run("init", site, "--timezone", "UTC", "--test")
        feed.write_text(
            run(
                "simulate", "--patients", 8, "--dialect", dialect, "--format", protocol, "--map", site / "maps/sim.csv"
            ).stdout
        )
        facts = [it for it in json_lines(run("convert", feed, "--site", site)) if it["kind"] == "observation"]
        series.append(
            {
                (it["patient"].split("|")[1], it["concept"], it["observed_at"], it["unit"]): it["value"]
                if it["unit"]
                else it["text"]
                for it in facts
            }
        )
        assert len(series[-1]) == len(facts) > 900
        scores.append(
            {
                (it["subject"]["identifier"]["value"], it.get("authoredOn") or it["occurrenceDateTime"]): (
                    it["prediction"][0]["probabilityDecimal"] if "prediction" in it else it["orderDetail"][0]["text"]
                )
                for it in json_lines(run("score", feed, "--site", site))
                if "prediction" in it or "orderDetail" in it
            }
        )
    # The simulator converts with four-digit published factors, and the mapper with molar masses.
    assert series[0] == nearly(series[1], rel=2e-4)
    assert scores[0] == nearly(scores[1], abs=0.02)
    assert len(scores[0]) > 100


def test_every_vendor_vital_sign_with_a_catalogued_code_and_a_usable_unit_maps(public):
    files = sorted((public / "data/vendor-sandbox-fhir").glob("*/observation-vital-signs*"))
    catalogued = {code for concept in shipped().concepts.values() for code in concept.loinc}
    expected = 0
    for document in (json.loads(gzip.decompress(path.read_bytes())) for path in files):
        for it in [entry["resource"] for entry in document.get("entry", [])] or [document]:
            for part in (it, *it.get("component", [])):
                has_code = any(coding.get("code") in catalogued for coding in part.get("code", {}).get("coding", []))
                expected += has_code and "code" in part.get("valueQuantity", {})
    facts = json_lines(run("convert", *files))
    # Three test values are not compatible with life: 12 °C, and a blood pressure of 1/1.
    assert sorted(fact["value"] for fact in facts if fact.get("set_aside") == "impossible value") == [1, 1, 12]
    assert sum(fact["concept"] is not None for fact in facts) == expected - 3 > 900


def test_the_example_map_covers_simulated_hospital(public, make_ward):
    ward = make_ward(maps={path.name: path.read_text() for path in Path("examples/simulated-hospital/maps").iterdir()})
    facts = json_lines(run("convert", public / "corpus/hl7v2/simhospital", "--site", ward.folder))
    creatinines = [fact for fact in facts if fact.get("display") == "Creatinine" and fact["value"]]
    assert {(fact["concept"], fact["unit"]) for fact in creatinines} == {("creatinine", "mg/dL")}
    assert (len(creatinines), creatinines[0]["value"]) == (332, pytest.approx(98 / 88.4, rel=1e-3))


def test_the_example_map_and_the_suggestions_meet_their_targets_on_mimic(public):
    figures = mapping.measure(public / "data/mimic-iv-demo", public / "data/mimic-concept-maps")
    assert figures["rows_reaching_the_judges_concept"] >= 0.95
    assert figures["first_suggestion_right_rows"] >= 0.9
    assert figures["first_suggestion_right_items"] >= 0.8
    assert figures["alarms_and_settings_suggested"] == 0
