import itertools

import pytest

from tests.builders import LOINC, MRN, at, bundle, coded, observation, patient, resource, stamp
from wardwire.adapters.fhir.reader import read
from wardwire.adapters.sources import Sources
from wardwire.engine.charts import read_history

P1 = "Patient/p1"
ICD = "http://hl7.org/fhir/sid/icd-10-cm"


def pressure(**elements):
    parts = [
        {"code": coded(code), "valueQuantity": {"value": value, "unit": "mmHg", "code": "mm[Hg]"}}
        for code, value in (("8480-6", 120), ("8462-4", 80))
    ]
    return observation("bp", 1, None, "85354-9", component=parts) | elements


def stay(**elements):
    period = {"start": stamp(0), "end": stamp(48)}
    return resource("Encounter", "e1", status="finished", period=period) | {"class": {"code": "IMP"}} | elements


def test_components_are_facts_of_their_own_and_are_withdrawn_together(ward):
    ward.feed(1, pressure())
    assert [(fact.concept, fact.value) for fact in ward.facts(name=P1)] == [("systolic_bp", 120), ("diastolic_bp", 80)]
    ward.feed(2, pressure(status="entered-in-error", component=[]))
    assert ward.facts(name=P1) == []


def test_loinc_need_not_be_the_first_coding(ward):
    codings = [
        {"system": "urn:oid:1.2.3", "code": "8"},
        {"system": LOINC, "code": "8716-3"},
        {"system": LOINC, "code": "8867-4"},
    ]
    ward.feed(1, observation("o1", 1, 72, unit="/min") | {"code": {"coding": codings}})
    assert ward.facts(name=P1)[0].concept == "heart_rate"


@pytest.mark.parametrize(
    ("elements", "value", "comparator", "text"),
    [
        ({"valueQuantity": {"value": 9, "comparator": ">", "code": "mmol/L"}}, 9, ">", None),
        ({"valueQuantity": {"value": "4.5", "code": "mmol/L"}}, 4.5, None, None),
        ({"valueString": "<1.5 mmol/L"}, 1.5, "<", "<1.5 mmol/L"),
        ({"valueCodeableConcept": {"text": "haemolysed"}}, None, None, "haemolysed"),
        ({"valueRange": {"low": {"value": 3}, "high": {"value": 5, "unit": "mmol/L"}}}, None, None, "3-5 mmol/L"),
        ({"valueBoolean": False}, None, None, "false"),
        ({"dataAbsentReason": {"text": "not performed"}}, None, None, None),
    ],
)
def test_no_value_becomes_zero_or_loses_its_comparator(ward, elements, value, comparator, text):
    ward.feed(1, observation("o1", 1, None, **elements))
    (fact,) = ward.facts(name=P1)
    assert (fact.value, fact.comparator, fact.text) == (value, comparator, text)
    assert fact.concept == (None if value is None else "potassium")


@pytest.mark.parametrize(
    "subject",
    [
        {"reference": "Patient/p1/_history/3"},
        {"reference": "https://ehr.example/fhir/Patient/p1"},
        {"reference": "urn:uuid:0b6e2c2e"},
        {"reference": f"Patient?identifier={MRN}|1001"},
        {"identifier": {"system": MRN, "value": "1001"}},
    ],
)
def test_each_kind_of_reference_reaches_a_patient_who_comes_later(ward, subject):
    ward.feed(1, bundle(observation("o1", 1, subject=subject), {"fullUrl": "urn:uuid:0b6e2c2e", "resource": patient()}))
    assert ward.values(f"{MRN}|1001") == [4]


def test_the_same_patient_id_on_two_servers_is_two_people(ward):
    for hours, host in ((1, "north"), (2, "south")):
        ward.feed(hours, observation(host, hours, hours, subject={"reference": f"https://{host}.example/Patient/p1"}))
    assert (ward.values("fhir|Patient/p1"), ward.values("south.example|Patient/p1")) == ([1], [2])


def test_versions_in_any_order_give_the_same_result(ward):
    story = [(1, 4.0, "preliminary"), (2, 4.1, "final"), (3, 5.0, "amended")]
    for number, arrival in enumerate(itertools.permutations(story)):
        for hours, value, status in arrival:
            ward.feed(9, observation(f"o{number}", 0, value, updated=hours, status=status, patient=f"p{number}"))
        assert ward.values(f"Patient/p{number}") == [5]


@pytest.mark.parametrize("step", [1, -1])
def test_a_result_moved_to_another_patient_leaves_the_first_chart(ward, step):
    for version in [observation("o1", 0, updated=1), observation("o1", 0, updated=2, patient="p2")][::step]:
        ward.feed(5, version)
    assert (ward.values(P1), ward.values("Patient/p2")) == ([], [4])


def test_a_result_resent_under_another_name_of_the_same_patient_stays(ward):
    ward.feed(1, patient(), observation("o1", 0))
    ward.feed(2, observation("o1", 0, 5, subject={"identifier": {"system": MRN, "value": "1001"}}))
    assert ward.values(P1) == [5]


def test_a_delete_withdraws_and_a_later_version_brings_back(ward):
    ward.feed(1, observation("o1", 0, updated=1), observation("o2", 1, 5))
    ward.feed(2, bundle({"request": {"method": "DELETE", "url": "Observation/o1"}}, kind="transaction"))
    assert (ward.values(P1), ward.values(P1, hours=1.5)) == ([5], [4, 5])
    ward.feed(3, observation("o1", 0, updated=3))
    assert ward.values(P1) == [4, 5]


def dose(**elements):
    period = {"start": stamp(1), "end": stamp(2)}
    return resource("MedicationAdministration", "m1", status="completed", effectivePeriod=period) | elements


MORPHINE = {"resourceType": "Medication", "id": "drug", "code": {"text": "Morphine sulfate 2 mg/mL"}}


@pytest.mark.parametrize("step", [1, -1])
def test_a_referenced_medication_may_arrive_before_or_after(ward, step):
    for hours, item in enumerate([MORPHINE, dose(medicationReference={"reference": "Medication/drug"})][::step], 2):
        ward.feed(hours, item)
    (fact,) = ward.facts("medication", P1)
    assert ("opioid" in fact.groups, fact.observed_at, fact.ended_at, fact.known_at) == (True, at(1), at(2), at(3))


def test_a_contained_medication_is_read(ward):
    ward.feed(2, dose(contained=[MORPHINE], medicationReference={"reference": "#drug"}))
    assert "opioid" in ward.facts("medication", P1)[0].groups


@pytest.mark.parametrize("status", ["not-done", "entered-in-error"])
def test_what_was_not_done_is_not_on_the_timeline(ward, status):
    operation = resource("Procedure", "x1", status=status, code={"text": "Colectomy"}, performedDateTime=stamp(1))
    ward.feed(2, dose(status=status, medicationCodeableConcept={"text": "morphine"}), operation)
    assert ward.timeline(P1).facts == []


def test_a_specimen_that_comes_later_can_show_that_a_result_was_urine(ward):
    ward.feed(1, observation("o1", 1, 9, "2160-0", "mg/dL", specimen={"reference": "Specimen/s1"}))
    ward.feed(2, {"resourceType": "Specimen", "id": "s1", "type": {"text": "Urine"}, "identifier": [{"value": "T9"}]})
    (fact,) = ward.facts(name=P1)
    assert (fact.concept, fact.set_aside, fact.details["specimen"]) == (None, "wrong specimen", "T9")


def test_a_location_gives_its_name_to_encounters_and_appointments(ward):
    place = {"reference": "Location/l1"}
    visit = {"resourceType": "Appointment", "id": "a1", "status": "booked", "start": stamp(99)}
    ward.feed(
        50,
        stay(location=[{"location": place}]),
        visit | {"participant": [{"actor": place}, {"actor": {"reference": P1}}]},
    )
    ward.feed(51, {"resourceType": "Location", "id": "l1", "name": "CICU"})
    assert [fact.details["location"] for fact in ward.timeline(P1).facts] == ["CICU", "CICU"]


def test_a_report_gives_its_conclusion_and_its_contained_results(ward):
    report = observation("r1", 1, None, "24321-2", conclusion="Low potassium", contained=[observation("k", 1, 3)])
    ward.feed(1, report | {"resourceType": "DiagnosticReport", "result": [{"reference": "#k"}]})
    assert [(fact.text, fact.value) for fact in ward.facts(name=P1)] == [("Low potassium", None), (None, 3)]


@pytest.mark.parametrize("step", [1, -1])
def test_an_undated_diagnosis_is_known_at_the_end_of_its_encounter(ward, step):
    diagnosis = resource("Condition", "c1", code=coded("K56.7", ICD), encounter={"reference": "Encounter/e1"})
    for item in [stay(), diagnosis][::step]:
        ward.ingest(item)
    (fact,) = ward.facts("condition", P1)
    assert (fact.observed_at, fact.known_at) == (at(0), at(48))
    assert ward.facts("condition", P1, hours=47) == []


def test_backfill_does_not_leak_a_discharge_a_death_or_the_end_of_surgery(ward):
    period = {"start": stamp(2), "end": stamp(8)}
    operation = resource("Procedure", "x1", status="completed", code={"text": "Colectomy"}, performedPeriod=period)
    died = {"dischargeDisposition": {"text": "Expired"}}
    ward.ingest(patient(deceasedDateTime=stamp(48)), stay(hospitalization=died), operation)
    during, after = ward.timeline(P1, hours=7), ward.timeline(P1, hours=50)
    assert [(fact.status, fact.ended_at) for fact in during.facts] == [("", None), *[("in-progress", None)] * 2]
    assert "disposition" not in during.of_kind("encounter")[0].details
    assert [fact.ended_at for fact in after.facts] == [at(48), at(48), at(8)]


def unit(name, start=None, end=None, **elements):
    period = {edge: stamp(it) for edge, it in (("start", start), ("end", end)) if it is not None}
    return {"location": {"display": name}, "period": period} | elements


def whereabouts(ward, *hours):
    return [it.details.get("location") for time in hours for it in ward.facts("encounter", P1, time)]


@pytest.mark.parametrize(
    ("locations", "expected"),
    [
        ([unit("ED", -2, 4), unit("MICU", 4, 30), unit("4W", 30, 47.9)], ["ED", "MICU", "MICU", "4W", "4W"]),
        ([unit("4W", 30), unit("ED", 0), unit("MICU", 4)], ["ED", "MICU", "MICU", "4W", "4W"]),
        ([unit("MICU", 0, 48), unit("CT", 9, 11), unit("General Hospital")], ["MICU", "CT", "MICU", "MICU", "MICU"]),
        ([unit("MICU", 4, 12), unit("4W", 30)], [None, "MICU", None, "4W", "4W"]),
        ([unit("4W", 0), unit("MICU", 4, status="reserved"), unit("CCU", 5, status="planned")], ["4W"] * 5),
        ([unit("ED"), unit("MICU")], [None, None, None, None, "MICU"]),
    ],
)
def test_history_has_a_patient_at_each_location_from_when_they_came_to_it(ward, locations, expected):
    ward.ingest(stay(location=locations))
    assert whereabouts(ward, 3, 10, 20, 40, 50) == expected
    assert [(it.status, it.ended_at) for it in ward.facts("encounter", P1, 10)] == [("in-progress", None)]
    assert ward.status()["facts"] == {"encounter": 1}


@pytest.mark.parametrize("step", [1, -1])
def test_each_location_gets_its_name_whichever_is_imported_first(ward, step):
    units = [
        unit("", 0) | {"location": {"reference": "Location/a"}},
        unit("", 4) | {"location": {"reference": "Location/b"}},
    ]
    places = [{"resourceType": "Location", "id": it, "name": it.upper()} for it in "ba"]
    for item in [stay(location=units), *places][::step]:
        ward.ingest(item)
    assert whereabouts(ward, 3, 10, 50) == ["A", "B", "B"]


@pytest.mark.parametrize(
    ("locations", "expected"),
    [
        ([unit("4W", 0), unit("MICU", 4, status="planned")], "4W"),
        ([unit("MICU", 0, 9)], "MICU"),
        ([unit("MICU", 0, 4, status="completed")], None),
        ([unit("MICU", status="active"), unit("ED", status="completed")], "MICU"),
        (
            [
                unit("ED") | {"period": {"start": "2026-03-01T10:00:00+09:00"}},
                unit("MICU") | {"period": {"start": "2026-03-01T04:00:00Z"}},
            ],
            "MICU",
        ),
    ],
)
def test_live_a_patient_is_only_where_they_are_now(ward, locations, expected):
    ward.feed(6, stay(status="in-progress", location=locations))
    assert whereabouts(ward, 7) == [expected]
    assert len(read_history(ward.site, P1).versions) == 1


def test_history_is_known_when_it_was_issued_or_else_after_the_sources_delay(make_ward):
    ward = make_ward("[sources.fhir]\ndelay_minutes = 120")
    ward.ingest(
        observation("o1", 1, issued=stamp(1.5)),
        observation("o2", 2),
        observation("o3", 0, effectiveDateTime="2026-03-02"),
    )
    assert [(fact.known_at, "known_at_estimated" in fact.flags) for fact in ward.facts(name=P1)] == [
        (at(1.5), False),
        (at(4), True),
        (at(50), True),
    ]


def test_a_bad_entry_is_held_and_its_neighbours_are_filed(ward):
    ward.feed(3, bundle(observation("o1", 1), observation("o2", 2, effectiveDateTime="noon"), observation("o3", 3, 5)))
    assert ward.values(P1) == [4, 5]
    assert ward.held() == ["Bundle.entry[1].resource.effective: is not a FHIR date or dateTime"]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b'{"resourceType": "Observation",\n "id": }', "not valid JSON"),
        (b"[]", "Expected object, got array"),
        (b'{"id": "1"}', "it has no resourceType"),
        (b'{"resourceType": "Observation", "status": "done"}', "Observation.status: is not an observation status"),
        (b'{"resourceType": "Observation", "code": 5}', "Observation.code: Expected object, got int"),
        (b'{"resourceType": "Observation", "subject": {"reference": "Group/1"}}', "must refer to a Patient"),
        (b'{"resourceType": "Patient", "x": ' + b"[" * 100_000, "nested too deeply"),
    ],
)
def test_a_resource_that_cannot_be_used_is_refused_with_its_reason(raw, reason):
    reading = read(raw, Sources(), "fhir")
    assert reading.refused
    assert reason in str(reading.problems[0])
