"""Other people's messages and resources, counted here without any of the product's code."""

import gzip
import json
import re
from collections import Counter

import httpx
import pytest

from tests.processes import json_lines, run
from wardwire.adapters.fhir import reader as fhir
from wardwire.adapters.files import find_files, read_file
from wardwire.adapters.hl7v2 import reader as hl7
from wardwire.adapters.sources import Sources

NO_PID, NO_ID = "no PID segment", "the patient has no identifier"
# Each was checked against the file.
REFUSALS = {
    "cosyte-hl7/batch/count-mismatch.hl7": "says that it has 3 messages, and it has 2",
    "cosyte-hl7/edge-cases/decoded-br.hl7": NO_PID,
    "cosyte-hl7/vendor-quirks/duplicate-required-segment.hl7": NO_PID,
    "cosyte-hl7/vendor-quirks/missing-required-field.hl7": "MSH[1]-9",
    "cosyte-hl7/vendor-shapes/athena/adt-a01.hl7": "MSH[1]-7",
    "cosyte-hl7/vendor-shapes/epic/adt-a01.hl7": "MSH[1]-7",
    "ipf/iti8/iti8-a01-incomplete.hl7": NO_PID,
    "ipf/iti8/iti8-a40-iso-8859-1.hl7": "is not utf-8",
    "medplum/extracted-cobas-pro-OUL_R22.hl7": "it names no patient",
    **{
        f"reportstream/mappinginventory/catchall/obx/OBX-to-Observation-{name}.hl7": NO_ID
        for name in (
            *("nm-value", "nr-value", "sn-as-quantity-value", "sn-as-range-value", "sn-as-string-value"),
            *("sn-as-ratio-value-colon", "sn-as-ratio-value-division"),
        )
    },
    "ruby-hl7/empty-batch.hl7": "says that it has 2 messages, and it has 0",
    "trusted-intermediary/NewSTEPs/002_NewSTEPs_ORU_R01.hl7": "OBX[2]-14",
    "trusted-intermediary/Test/Message/msh-12_has_value_2_3.hl7": NO_PID,
    "trusted-intermediary/Test/Message/msh_present_but_missing_all_fields.hl7": "MSH[1]-2",
    "trusted-intermediary/Test/Message/msh_present_but_missing_msh-10.hl7": NO_PID,
    "trusted-intermediary/Test/Message/msh_present_but_missing_msh-2.hl7": "MSH[1]-2",
    "trusted-intermediary/Test/Message/msh_present_but_missing_msh-6.hl7": NO_PID,
    "trusted-intermediary/Test/Message/msh_present_but_missing_msh-9.hl7": "MSH[1]-9",
    "trusted-intermediary/Test/Message/orm_obx-5_is_not_a_numeric_value.hl7": NO_PID,
}


def test_each_corpus_file_converts_or_is_refused_for_a_true_reason(public):
    corpus = public / "corpus/hl7v2"
    refused = {}
    for name, reason in re.findall(
        rf"^{re.escape(str(corpus))}/(\S+) line \d+: (.*)", run("convert", corpus, status=1).stderr, re.M
    ):
        refused.setdefault(name, reason)
    assert refused.keys() == REFUSALS.keys()
    assert [name for name, reason in refused.items() if REFUSALS[name] not in reason] == []


def test_each_obx_in_the_corpus_is_a_fact_or_an_explained_skip(public):
    files, _ = find_files([public / "corpus/hl7v2"])
    assert len(files) == 346
    for path in files:
        accounted = 0
        for item in read_file(path):
            reading = hl7.read(item.raw, Sources())
            accounted += sum(fact.kind == "observation" for chart in reading.charts for fact in chart.facts)
            accounted += sum(total for reason, total in reading.skipped.items() if reason.startswith("OBX"))
            accounted += sum(problem.place.startswith("OBX") for problem in reading.problems)
            accounted += item.raw.count(b"OBX|") if reading.refused else 0
        assert accounted == len(re.findall(rb"(?:^|[\r\n])\s*OBX(?![A-Za-z0-9-])", path.read_bytes())), path


def resources(path):
    text = gzip.decompress(path.read_bytes())
    for document in map(json.loads, text.splitlines()) if ".ndjson" in path.name else [json.loads(text)]:
        yield from [entry["resource"] for entry in document.get("entry", [])] or [document]


def expected_facts(path):
    """A fact for each component, and one for the Observation itself unless it is only a panel of them."""
    counts = Counter()
    for it in resources(path):
        if it["resourceType"] == "Observation":
            has_value = any(key.startswith("value") for key in it)
            counts["observation"] += len(it.get("component", [])) + (has_value or "component" not in it)
        counts["medication"] += it["resourceType"] == "MedicationAdministration"
    return +counts


@pytest.mark.parametrize("folder", ["vendor-sandbox-fhir", "mimic-iv-demo", "synthea-bundles", "synthea-bulk-10"])
def test_each_observation_and_administration_is_a_fact(public, folder):
    files, _ = find_files([public / "data" / folder])
    assert len(files) >= 12
    for path in files:
        readings = [fhir.read(item.raw, Sources(), "fhir") for item in read_file(path)]
        assert [problem for reading in readings for problem in reading.problems] == []
        kinds = Counter(fact.kind for reading in readings for chart in reading.charts for fact in chart.facts)
        assert +Counter({kind: kinds[kind] for kind in ("observation", "medication")}) == expected_facts(path), path


def test_ingest_takes_all_of_mimic_and_simulated_hospital(public, tmp_path):
    mimic, stream = public / "data/mimic-iv-demo/fhir", public / "corpus/hl7v2/simhospital"
    run("init", tmp_path, "--timezone", "Europe/London", "--test", "--lis", "127.0.0.1:1")
    run("ingest", "--site", tmp_path, mimic, stream)
    (counts,) = json_lines(run("status", "--json", "--site", tmp_path))

    segments = (stream / "messages.hl7").read_text().splitlines()
    types = Counter(it["resourceType"] for path in mimic.iterdir() for it in resources(path))
    assert counts["messages"] == types + Counter(line.split("|")[8] for line in segments if line.startswith("MSH"))
    assert (counts["received"], counts["quarantined"], counts["backlog"], counts["outbox_pending"]) == (
        111_225,
        0,
        0,
        0,
    )
    expected = sum(map(expected_facts, mimic.iterdir()), Counter())
    results = sum(line.startswith("OBX") for line in segments) - counts["skipped"]["OBX: message type is not used"]
    assert counts["facts"]["observation"] == expected["observation"] + results
    assert [counts["facts"][kind] for kind in ("medication", "condition", "procedure", "order", "encounter")] == [
        *(types[name] for name in ("MedicationAdministration", "Condition", "Procedure", "MedicationRequest")),
        types["Encounter"] + counts["messages"]["ADT^A01"],
    ]


def test_synthea_has_five_resections_and_none_can_be_scored(public, medplum):
    folder = public / "data/synthea-bundles"
    operated = [
        it["subject"]["reference"].replace("urn:uuid:", "Patient/")
        for path in folder.glob("*.gz")
        for it in resources(path)
        if it["resourceType"] == "Procedure" and it["code"]["text"] == "Partial resection of colon"
    ]
    results = json_lines(run("score", folder))
    assert sorted(it["subject"]["reference"] for it in results) == sorted(operated)
    assert [it["note"][0]["text"] for it in results] == [
        "Not scored, because there are no observations after surgery."
    ] * 5
    for it in results:
        assert "prediction" not in it
        assert httpx.put(f"{medplum}/RiskAssessment/{it['id']}", json=it).is_success
