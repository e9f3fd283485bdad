import pytest

from tests.builders import MRN, adt, merge, message, observation, obx, patient, pid, result, seg, stamp, unlink
from wardwire.engine import repairs
from wardwire.engine.charts import NotFound

pytestmark = pytest.mark.both_databases

BOTH_WAYS = f'[identity.authorities]\nGENHOSP = ["{MRN}"]'


def potassium(hours, who, **options):
    return result(hours, obx(hours), patient=who, **options)


def shown(ward, name):
    return str(ward.timeline(name).person.name)


def test_the_same_number_from_two_hospitals_is_two_people(ward):
    ward.feed(3, potassium(1, "7^^^NORTH^MR"), potassium(2, "7^^^SOUTH^MR"))
    assert (ward.values("NORTH|7"), ward.values("SOUTH|7")) == ([1], [2])
    with pytest.raises(NotFound, match=r"names 2 patients: NORTH\|7, SOUTH\|7"):
        ward.timeline("7")


def test_one_short_name_with_two_oids_is_two_people(ward):
    ward.feed(4, *(potassium(hours, f"7^^^MRN&{oid}&ISO^MR") for hours, oid in ((1, "1.2"), (2, "1.3"), (3, "1.3"))))
    assert (ward.values("MRN|7"), ward.values("urn:oid:1.3|7")) == ([1], [2, 3])


def test_an_id_without_an_authority_is_scoped_by_its_sender(make_ward):
    messages = potassium(1, "7^"), potassium(2, "7^", sender="MONITOR|GENHOSP")
    apart, together = make_ward(), make_ward('[sources.LAB]\nauthority = "G"\n[sources.MONITOR]\nauthority = "G"')
    apart.feed(3, *messages)
    together.feed(3, *messages)
    assert (apart.values("LAB@GENHOSP|7"), together.values("G|7")) == ([1], [1, 2])


def test_the_identifier_shown_is_chosen_by_priority_then_type_and_never_by_position(make_ward):
    sent = potassium(1, "123-45-6789^^^SSA^SS~55^^^NATION^NI~1001^^^GENHOSP^MR")
    plain, prioritised = make_ward(), make_ward('[identity]\npriority = ["SSA", "NATION"]')
    plain.feed(1, sent)
    prioritised.feed(1, sent)
    assert (shown(plain, "NATION|55"), shown(plain, "SSA|123-45-6789")) == ("GENHOSP|1001", "GENHOSP|1001")
    assert shown(prioritised, "GENHOSP|1001") == "NATION|55"


@pytest.mark.parametrize("shared", ["999-99-9999^^^SSA^SS", "9^^^USSSA", "P1^^^INSURER^MB", "55^^^NATION^NI"])
def test_two_record_numbers_are_not_joined_by_a_shared_identifier_a_name_or_a_bed(ward, shared):
    ward.feed(4, *(potassium(hours, f"{mrn}^^^GENHOSP^MR~{shared}") for hours, mrn in ((1, "A"), (2, "B"), (3, "B"))))
    assert (ward.values("GENHOSP|A"), ward.values("GENHOSP|B"), ward.held()) == ([1], [2, 3], [])


def test_a_patient_with_only_an_ssn_is_held(ward):
    ward.feed(1, potassium(1, "123-45-6789^^^SSA^SS"))
    assert "no identifier but a social security number" in ward.held()[0]


def test_a_message_with_two_patients_identifiers_is_held_until_they_are_merged(ward):
    ward.feed(3, potassium(1, "A"), potassium(2, "B"), potassium(3, "A^^^GENHOSP^MR~B^^^GENHOSP^MR"))
    assert ward.held() == ["PID[1]-3: its identifiers belong to two different patients of GENHOSP"]
    assert (ward.values("GENHOSP|A"), ward.values("GENHOSP|B")) == ([1], [2])
    repairs.relink(ward.site, "GENHOSP|A", "GENHOSP|B", undo=False)
    repairs.reprocess(ward.site, [3])
    assert (ward.values("GENHOSP|A"), ward.held()) == ([1, 2, 3], [])


@pytest.mark.parametrize("event", ["A40", "A34", "A18", "A47"])
def test_a_merge_joins_the_timelines_from_when_it_is_known(ward, event):
    ward.feed(2, potassium(1, "A"), potassium(2, "B"))
    ward.feed(3, merge(3, "A", "B", event))
    ward.feed(4, potassium(4, "A"))
    assert (ward.values("GENHOSP|B"), shown(ward, "GENHOSP|A")) == ([1, 2, 4], "GENHOSP|B")
    assert ward.values("GENHOSP|B", hours=2.5) == [2]


@pytest.mark.parametrize(
    ("merges", "survivor"),
    [("AB BC", "C"), ("BC AB", "C"), ("AB AC", "C"), ("AB BC CA", "A"), ("AB BC CB", "B"), ("AB AB BC CC", "C")],
)
def test_chains_and_cycles_end_in_one_patient(ward, merges, survivor):
    ward.feed(3, *(potassium(hours, who) for hours, who in enumerate("ABC", 1)))
    ward.feed(9, *(merge(hours, *pair) for hours, pair in enumerate(merges.split(), 4)))
    for who in "ABC":
        assert (ward.values(f"GENHOSP|{who}"), shown(ward, f"GENHOSP|{who}")) == ([1, 2, 3], f"GENHOSP|{survivor}")


def test_a_correction_under_the_surviving_id_finds_the_result_under_the_retired_one(ward):
    ward.feed(3, potassium(1, "A"), merge(2, "A", "B"), result(3, obx(5, status="C"), patient="B", drawn=1))
    assert ward.values("GENHOSP|B") == [5]


def test_an_undo_gives_each_record_back_its_own_facts(ward):
    ward.feed(2, potassium(1, "A^^^GENHOSP^MR~55^^^NATION^NI"), potassium(2, "B"))
    ward.feed(5, merge(3, "A", "B"), potassium(4, "A"), potassium(5, "A^^^GENHOSP^MR~B^^^GENHOSP^MR"))
    ward.feed(6, unlink(6, "A", "B"))
    assert (ward.values("NATION|55"), ward.values("GENHOSP|B")) == ([1, 4], [2, 5])
    assert ward.values("GENHOSP|B", hours=5.5) == [1, 2, 4, 5]


def test_an_undo_that_overtakes_its_merge_still_undoes_it(ward):
    ward.feed(5, potassium(1, "A"), potassium(2, "B"), unlink(4, "A", "B"), merge(3, "A", "B"))
    assert ward.values("GENHOSP|B") == [2]


def test_an_operator_cannot_undo_a_merge_that_was_never_made_between_the_two(ward):
    ward.feed(2, merge(1, "A", "B"), merge(2, "B", "C"))
    with pytest.raises(NotFound, match="joined through another record"):
        repairs.relink(ward.site, "GENHOSP|A", "GENHOSP|C", undo=True)
    repairs.relink(ward.site, "GENHOSP|B", "GENHOSP|C", undo=True)
    assert (shown(ward, "GENHOSP|A"), shown(ward, "GENHOSP|C")) == ("GENHOSP|B", "GENHOSP|C")


def in_visit(hours, who, visit):
    return message("ORU^R01", hours, pid(who, f18=f"ACC{visit}"), seg("PV1", f19=visit), obx(hours))


@pytest.mark.parametrize(("event", "prior"), [("A45", {"f5": "V2"}), ("A44", {"f3": "ACCV2"})])
def test_a_moved_visit_takes_its_facts_to_the_other_patient(ward, event, prior):
    ward.feed(3, in_visit(1, "A", "V1"), in_visit(2, "A", "V2"), in_visit(3, "B", "V3"))
    ward.feed(4, message(f"ADT^{event}", 4, pid("B"), seg("MRG", f1="A^^^GENHOSP^MR", **prior), seg("PV1", f19="V2")))
    assert (ward.values("GENHOSP|A"), ward.values("GENHOSP|B")) == ([1], [2, 3])
    assert ward.values("GENHOSP|A", hours=3.5) == [1, 2]


def test_a_changed_visit_number_continues_the_same_visit(ward):
    ward.feed(3, adt("A01", 1), adt("A50", 2, seg("MRG", f5="V1"), visit="V9"), adt("A03", 3, visit="V9"))
    assert [(visit.encounter, visit.status) for visit in ward.facts("encounter")] == [("V9", "finished")]


def test_one_person_by_hl7_and_fhir_is_one_timeline_and_one_result_counts_once(make_ward):
    ward = make_ward(BOTH_WAYS)
    creatinine = obx(88, "2160-0^Creatinine^LN", "umol/L")
    ward.feed(3, observation("o1", 1, 1.0, "2160-0", "mg/dL"), observation("o2", 2), result(1, creatinine), patient())
    assert [(fact.concept, fact.value) for fact in ward.facts(name="Patient/p1")] == [
        ("creatinine", 1.0),
        ("potassium", 4),
    ]
    assert shown(ward, "Patient/p1") == "GENHOSP|1001"


@pytest.mark.parametrize(("value", "status", "expected"), [(5, "C", [5]), ("", "W", [])])
def test_a_correction_by_one_route_holds_for_the_copy_by_the_other(make_ward, value, status, expected):
    ward = make_ward(BOTH_WAYS)
    ward.feed(2, patient(), observation("o1", 1), result(1, obx(4)), result(2, obx(value, status=status), drawn=1))
    assert ward.values() == expected


def test_different_values_at_one_time_by_two_routes_are_both_kept(make_ward):
    ward = make_ward(BOTH_WAYS)
    ward.feed(2, patient(), observation("o1", 1, 4.05), result(1, obx(4)))
    assert sorted(ward.values()) == [4, 4.05]


def test_a_patient_id_is_scoped_by_its_source(ward):
    ward.feed(3, observation("o1", 1, 4), source="north")
    ward.feed(3, observation("o1", 1, 5), source="south")
    assert (ward.values("north|Patient/p1"), ward.values("south|Patient/p1")) == ([4], [5])


def test_a_patient_id_that_comes_back_as_somebody_else_is_held(ward):
    ward.feed(1, patient(mrn="1001"), patient(mrn="2002"))
    assert "known with other identifiers only" in ward.held()[0]
    assert shown(ward, "Patient/p1") == f"{MRN}|1001"


def test_patient_link_merges_and_its_removal_undoes_the_merge(ward):
    link = [{"type": "replaced-by", "other": {"reference": "Patient/p2"}}]
    ward.feed(2, patient(), patient("p2", "2002"), observation("o1", 1, 1), observation("o2", 2, 2, patient="p2"))
    ward.feed(3, patient(link=link, meta={"lastUpdated": stamp(3)}))
    assert (ward.values("Patient/p2"), shown(ward, "Patient/p1")) == ([1, 2], f"{MRN}|2002")
    ward.feed(4, patient(meta={"lastUpdated": stamp(4)}))
    assert (ward.values("Patient/p1"), ward.values("Patient/p2")) == ([1], [2])


def test_a_survivor_can_say_whom_it_replaces_and_carry_their_number(ward):
    survivor = patient("p2", "2002", link=[{"type": "replaces", "other": {"reference": "Patient/p1"}}])
    survivor["identifier"] += patient()["identifier"]
    ward.feed(2, patient(), patient("p2", "2002"), observation("o1", 1, 1), survivor, patient(active=False))
    assert (ward.values("Patient/p2"), shown(ward, "Patient/p1"), ward.held()) == ([1], f"{MRN}|2002", [])
