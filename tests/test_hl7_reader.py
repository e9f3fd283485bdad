from zoneinfo import ZoneInfo

import pytest

from tests.builders import COLECTOMY, TROPONIN, adt, at, dtm, message, obx, order, pid, result, seg
from wardwire.adapters.hl7v2.reader import read
from wardwire.adapters.sources import Source, Sources
from wardwire.timeline.instants import iso, parse_iso

CHICAGO = Sources(ZoneInfo("America/Chicago"))


def facts(raw, kind="observation", sources=CHICAGO, arrived_at=None):
    reading = read(raw, sources, arrived_at)
    assert reading.problems == []
    return [fact for chart in reading.charts for fact in chart.facts if fact.kind == kind]


@pytest.mark.parametrize(
    ("kind", "sent", "value", "comparator", "text"),
    [
        ("NM", "4.2", 4.2, None, None),
        ("NM", "0", 0.0, None, None),
        ("NM", "-.5", -0.5, None, None),
        ("NM", "4,2", 4.2, None, None),
        ("NM", "0,012", 0.012, None, None),
        ("NM", "1,250.5", 1250.5, None, None),
        ("NM", "1,250", None, None, "1,250"),
        ("NM", "<0.01", 0.01, "<", None),
        ("NM", "haemolysed", None, None, "haemolysed"),
        ("NM", "NaN", None, None, "NaN"),
        ("NM", "1e999", None, None, "1e999"),
        ("NM", "4~5", None, None, "4\n5"),
        ("NM", "", None, None, None),
        ("SN", ">^40", 40.0, ">", None),
        ("SN", "<=^0,5", 0.5, "<=", None),
        ("SN", "=^7", 7.0, None, None),
        ("SN", "^7", 7.0, None, None),
        ("SN", ">40", 40.0, ">", None),
        ("SN", "<>^7", None, None, "<>7"),
        ("SN", "^10^-^20", None, None, "10-20"),
        ("SN", "^1^:^128", None, None, "1:128"),
        ("SN", "^2^+", None, None, "2+"),
        ("SN", "1^2", None, None, "1^2"),
        ("ST", "> 40", 40.0, ">", "> 40"),
        ("ST", "4.2 mmol/L", 4.2, None, "4.2 mmol/L"),
        ("ST", "4.2 mg/dL", None, None, "4.2 mg/dL"),
        ("ST", "120/80", None, None, "120/80"),
        ("CWE", "260373001^Detected^SCT", None, None, "Detected"),
        ("TX", "first~second", None, None, "first\nsecond"),
        ("DT", "20260301", None, None, "20260301"),
    ],
)
def test_a_value_is_a_number_only_if_it_plainly_is_one(kind, sent, value, comparator, text):
    (fact,) = facts(result(1, obx(sent, kind=kind)))
    assert (fact.value, fact.comparator, fact.text) == (value, comparator, text)


@pytest.mark.parametrize(("decimal_comma", "value"), [(True, 1.25), (False, 1250)])
def test_a_senders_setting_settles_an_ambiguous_comma(decimal_comma, value):
    sources = Sources(named={"LAB": Source(decimal_comma=decimal_comma)})
    assert facts(result(1, obx("1,250")), sources=sources)[0].value == value


def test_off_scale_flag_makes_the_number_a_bound():
    (fact,) = facts(result(1, obx(40, f8="HH~>")))
    assert (fact.value, fact.comparator) == (40, ">")


def test_a_large_embedded_document_is_not_copied_into_the_fact():
    document, potassium = facts(result(1, obx("^AP^PDF^Base64^" + "A" * 5_000_000, "DOC", kind="ED"), obx(4)))
    assert len(document.text) < 100
    assert potassium.value == 4


@pytest.mark.parametrize(
    ("sent_at", "observed", "expected", "flag"),
    [
        ("20260115120000", "20260115110000", "2026-01-15T17:00:00Z", None),
        ("20260715120000", "202607151100", "2026-07-15T16:00:00Z", None),
        ("20260115120000+0100", "20260115110000", "2026-01-15T10:00:00Z", None),
        ("20260115120000", "20260115110000.25-0030", "2026-01-15T11:30:00.250000Z", None),
        ("2026-01-15T12:00:00", "2026-01-15 11:00:00+01:00", "2026-01-15T10:00:00Z", None),
        ("20260115120000", "20260114", "2026-01-14T06:00:00Z", "date_only"),
        # 02:30 does not exist that night. A clock that shows it has not been put forward yet.
        ("20260308040000", "20260308023000", "2026-03-08T08:30:00Z", None),
        ("20261101013500", "20261101013000", "2026-11-01T06:30:00Z", "repeated_hour"),
        ("20261101021000", "20261101013000", "2026-11-01T07:30:00Z", "repeated_hour"),
    ],
)
def test_times_are_read_in_the_senders_zone(sent_at, observed, expected, flag):
    (fact,) = facts(message("ORU^R01", sent_at, pid(), obx(4, f14=observed)))
    assert iso(fact.observed_at) == expected
    assert flag is None or flag in fact.flags


@pytest.mark.parametrize("hour", ["06", "07"])
def test_arrival_time_tells_the_two_passes_of_the_autumn_hour_apart(hour):
    arrived_at = parse_iso(f"2026-11-01T{hour}:36:00Z", None).at
    (fact,) = facts(message("ORU^R01", "20261101013500", pid(), obx(4, f14="20261101013000")), arrived_at=arrived_at)
    assert iso(fact.observed_at) == f"2026-11-01T{hour}:30:00Z"


def test_a_sender_can_have_a_zone_of_its_own():
    sources = Sources(ZoneInfo("UTC"), {"LAB@GENHOSP": Source(timezone="Asia/Tokyo")})
    (fact,) = facts(message("ORU^R01", "20260115120000", pid(), obx(4)), sources=sources)
    assert iso(fact.observed_at) == "2026-01-15T03:00:00Z"


def test_character_set_comes_from_msh_18_or_the_senders_setting():
    def latin(tail):
        return result(1, obx(88, unit="µmol/L"), tail=tail).decode().encode("latin-1")

    assert facts(latin("P|2.5.1||||||8859/1"))[0].term.units == ("µmol/L",)
    assert facts(latin("P|2.5.1"), sources=Sources(named={"LAB": Source(encoding="cp1252")}))[0].term.units == (
        "µmol/L",
    )
    (problem,) = read(latin("P|2.5.1"), CHICAGO).problems
    assert "is not utf-8; correct MSH-18, or set this sender's encoding" in problem.text


def test_other_delimiters_and_z_segments_change_nothing():
    plain = result(1, obx(4), "ZXY|1|local", obx(5, f4="2"))
    assert facts(plain.translate(bytes.maketrans(b"|^~&", b"#$%@")))[1].value == 5
    assert [fact.value for fact in facts(plain)] == [4, 5]


def test_several_patients_in_one_message_each_get_their_own_results():
    reading = read(message("ORU^R01", 1, pid("1"), "OBR|1||A", obx(4), pid("2"), "OBR|1||B", obx(5)), CHICAGO)
    assert [(it.identifiers[0].alias.value, it.facts[-1].value) for it in reading.charts] == [("1", 4), ("2", 5)]


def test_results_after_a_pid_without_an_id_do_not_go_to_the_patient_before():
    reading = read(message("ORU^R01", 1, pid("1"), obx(4), "PID|2", obx(5)), CHICAGO)
    assert [fact.value for chart in reading.charts for fact in chart.facts[1:]] == [4]
    assert [str(problem) for problem in reading.problems] == ["PID[2]-3: the patient has no identifier"]


def test_a_bad_result_is_refused_by_place_and_its_neighbours_are_kept():
    reading = read(result(1, obx(4), obx(5, f14="20260231"), obx(6, status="Z"), obx(7, f4="2")), CHICAGO)
    assert [fact.value for fact in reading.charts[0].facts[1:]] == [4, 7]
    assert [(problem.place, problem.line) for problem in reading.problems] == [("OBX[2]-14", 4), ("OBX[3]-11", 5)]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (message("OUL^R22", 1, seg("SPM", f1=1, f11="Q"), "OBR|1", obx(4)), "quality control"),
        (message("OUL^R22", 1, pid(), seg("SPM", f1=1, f11="Q^Control"), "OBR|1", obx(4)), "quality control"),
        (result(1, obx(4), tail="Q|2.5.1"), "quality control"),
        (result(1, obx(4, "R1^Raw^99X^S_RAW")), "analyzer's supplemental data"),
        (result(1, obx(4, f29="QST")), "order question or detail"),
        (order(1, extra=[obx("Y", "CARDIAC", kind="ST")]), "order question or detail"),
        (order(1, extra=["OBR|2||OLD|" + TROPONIN, obx(90, TROPONIN)]), "prior result in an order"),
        (order(1, extra=["ORC|PR||OLD", "OBR|2||OLD|" + TROPONIN, obx(90, TROPONIN)]), "prior result in an order"),
        (message("MDM^T02", 1, pid(), obx(4)), "message type is not used"),
        (result(1, obx(4), sender="WARDWIRE|GENHOSP"), "our own output, echoed back"),
    ],
)
def test_what_is_not_a_new_patient_result_is_counted_and_not_filed(raw, reason):
    assert facts(raw) == []
    assert read(raw, CHICAGO).skipped[f"OBX: {reason}"] == 1
    assert len(facts(raw, "order")) <= 1


def test_each_specimen_of_an_oul_goes_with_the_results_after_it():
    segments = ["SPM|1|S1||SER", "OBR|1||F1", "ORC|SC|P1", obx(4), "SPM|2|S2||UR", "OBR|1||F2", "ORC|SC|P2", obx(40)]
    found = facts(message("OUL^R22", 1, pid(), *segments))
    assert [(it.details["specimen"], it.details["placer"], it.term.specimen) for it in found] == [
        ("S1", "P1", "SER"),
        ("S2", "P2", "UR"),
    ]


def test_a_specimen_is_spm_2_or_sac_3_or_else_the_filler_number():
    def specimen(*segments):
        return facts(message("OML^O33", 1, pid(), *segments, "ORC|NW|P1|F1", "OBR|1|||" + TROPONIN), "order")[
            0
        ].details["specimen"]

    assert [specimen("SPM|1|S1", "SAC|||T1"), specimen("SPM|1", "SAC|||T1"), specimen()] == ["S1", "T1", "F1"]


@pytest.mark.parametrize(
    ("completion", "action", "status"),
    [
        ("CP", "A", "completed"),
        ("PA", "", "completed"),
        ("RE", "", "cancelled"),
        ("NA", "", "cancelled"),
        ("CP", "D", "withdrawn"),
    ],
)
def test_an_administration_counts_only_if_it_was_given(completion, action, status):
    rxa = seg("RXA", f3=dtm(1), f5="M1^Morphine", f6=2, f7="mg", f20=completion, f21=action)
    (fact,) = facts(message("RAS^O17", 2, pid(), "ORC|RE|P1", rxa, "RXR|IV"), "medication")
    assert (fact.status, fact.value, fact.observed_at, fact.details["route"]) == (status, 2, at(1), "IV")


def test_a_pharmacy_order_is_an_order_and_not_an_administration():
    raw = message("RDE^O11", 1, pid(), "ORC|NW|P1", "RXE||M1^Morphine|2")
    assert facts(raw, "medication") == []
    assert facts(raw, "order")[0].term.display == "Morphine"


@pytest.mark.parametrize("kind", ["ADT^A08", "DFT^P03", "BAR^P01"])
def test_diagnoses_and_procedures_are_read_wherever_they_occur(kind):
    raw = message(kind, 9, pid(), "DG1|1||K56.7^Ileus^I10C", seg("PR1", f3=COLECTOMY, f5=dtm(1), f7=90))
    assert facts(raw, "condition")[0].term.coding.system == "http://hl7.org/fhir/sid/icd-10-cm"
    assert facts(raw, "procedure")[0].ended_at == at(2.5)


def test_version_2_1_has_its_event_in_evn_and_its_code_system_in_dg1_2():
    raw = message("ADT", 1, "EVN|A01", "PID|||77", "PV1||I", "DG1|1|I9|560.1|Paralytic ileus", tail="P|2.1")
    assert facts(raw, "encounter")[0].status == "in-progress"
    coding = facts(raw, "condition")[0].term.coding
    assert (coding.system, coding.code, coding.display) == (
        "http://hl7.org/fhir/sid/icd-9-cm",
        "560.1",
        "Paralytic ileus",
    )


@pytest.mark.parametrize(("action", "status"), [("AD", "active"), ("DE", "withdrawn")])
def test_a_problem_is_a_condition(action, status):
    (fact,) = facts(message("PPR^PC1", 1, pid(), f"PRB|{action}|{dtm(1)}|F32.9^Depression^I10C|88"), "condition")
    assert (fact.status, fact.details["role"]) == (status, "problem-list")


@pytest.mark.parametrize(("event", "status"), [("S12", "booked"), ("S15", "cancelled")])
def test_an_appointment_has_its_service_and_times(event, status):
    raw = message(f"SIU^{event}", 1, "SCH|A1", pid(), seg("AIS", f3=COLECTOMY, f4=dtm(30), f7=120, f8="min"))
    (fact,) = facts(raw, "appointment")
    assert (fact.status, fact.observed_at, fact.ended_at, fact.known_at) == (status, at(30), at(32), at(1))


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b"hello", "must begin with an MSH segment"),
        (b"MSH", "must be distinct delimiters"),
        (message("", 1, pid()), "MSH[1]-9: is not a message type"),
        (message("ORU^R01", "yesterday", pid()), "MSH[1]-7: is not a time"),
        (message("ORU^R01", 1, pid(), tail="P|3.0"), "MSH[1]-12: is not an HL7 version"),
        (message("ORU^R01", 1, obx(4)), "no PID segment"),
        (adt("A40", 1), "an A40 needs an MRG segment"),
    ],
)
def test_a_message_that_cannot_be_used_is_refused_with_its_reason(raw, reason):
    reading = read(raw, CHICAGO)
    assert reading.refused
    assert reason in str(reading.problems[0])
