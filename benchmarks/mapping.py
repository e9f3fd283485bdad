"""How much of the MIMIC-IV demo the example maps cover, and how good the suggestions are with no map.

The judge is MIT-LCP's map from item ids to LOINC, in data/mimic-concept-maps. Nothing in the product reads it.
An item is an input if the judge gives it a LOINC code of the catalogue. An item whose LOINC code is not in the
catalogue should get no suggestion. An item that the judge does not list is counted apart.
"""

import argparse
import csv
import gzip
import json
from collections import Counter
from pathlib import Path

from benchmarks.troponins import data_folder
from wardwire.cli.common import Input, progress, report_problem
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.remapping import stored_facts
from wardwire.engine.site import Site
from wardwire.engine.survey import Code, Survey
from wardwire.mappings.catalogue import Tables, shipped
from wardwire.mappings.mapper import Mapper
from wardwire.mappings.sitemaps import read_site_maps

EXAMPLE = Path(__file__).parent.parent / "examples" / "mimic-iv"


def judged_concepts(folder: Path) -> dict[str, str | None]:
    by_loinc = {code: concept.name for concept in shipped().concepts.values() for code in concept.loinc}
    judged = {}
    for name in ("d_labitems_to_loinc", "meas_chartevents_main", "outputevents_to_loinc"):
        with gzip.open(folder / f"{name}.csv.gz", "rt", newline="") as file:
            for row in csv.DictReader(file):
                if row["omop_concept_code"]:
                    judged[row["itemid (omop_source_code)"]] = by_loinc.get(row["omop_concept_code"])
    return judged


def measure(data: Path, judge: Path, show_errors: bool = False) -> dict[str, object]:
    judged = judged_concepts(judge)
    with Site.temporary(Config(timezone="America/New_York")) as site:
        files = Input([data / "csv", *data.glob("fhir/*Outputevents*")], EXAMPLE / "columns.toml")
        ingest(site, progress(files, "rows"), "fhir", report_problem)
        bare, mapped = (
            Survey((fact for _, fact in stored_facts(site)), Mapper(tables), [])
            for tables in (Tables(shipped()), Tables(shipped(), read_site_maps(EXAMPLE / "maps", shipped())))
        )
    rows, reached, agreed = Counter(), Counter(), Counter()
    for term, usage in mapped.usage.items():
        if term.domain == "observation" and (concept := judged.get(item := Code.of(term).code)):
            rows[item] += usage.rows
            reached[item] += usage.reached.total()
            agreed[item] += usage.reached[concept]
    worklist = {it.code.code: it for it in bare.unmapped()}
    first = {item: it.suggestions[0].concept for item, it in worklist.items() if it.suggestions}
    right = {item for item in rows if first.get(item) == judged[item]}
    wrong = {item for item in first if item in judged and first[item] != judged[item]}
    if show_errors:
        for item in sorted((rows.keys() - right) | (first.keys() - right)):
            it = worklist[item]
            print(
                item,
                it.term.display,
                it.term.specimen,
                it.term.units,
                it.rows,
                first.get(item),
                judged.get(item, "?"),
                sep="|",
            )
    return {
        "input_rows": rows.total(),
        "input_items": len(rows),
        "rows_reaching_a_concept": round(reached.total() / rows.total(), 4),
        "rows_reaching_the_judges_concept": round(agreed.total() / rows.total(), 4),
        "first_suggestion_right_rows": round(sum(rows[item] for item in right) / rows.total(), 4),
        "first_suggestion_right_items": round(len(right) / len(rows), 4),
        "all_items": len(worklist),
        "suggestions": len(first),
        "wrong_suggestions": len(wrong),
        "suggestions_not_judged": len(first.keys() - judged.keys()),
        "alarms_and_settings_suggested": sum(
            any(word in worklist[item].term.display.lower() for word in ("alarm", "limit", "(set)", "setting", "goal"))
            for item in first
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("mimic-iv-demo"))
    parser.add_argument("--errors", action="store_true", help="list each miss")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.data, data_folder("mimic-concept-maps"), arguments.errors)))
