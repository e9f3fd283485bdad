"""Results, orders and visits as a feed corrects, withdraws and resends them."""

import itertools

import pytest

from tests.builders import TROPONIN, adt, at, dtm, message, obx, order, pid, result, seg
from wardwire.engine import repairs

pytestmark = pytest.mark.both_databases


def version(hours, value, status, **options):
    return result(hours, obx(value, status=status), drawn=0, issued=hours, **options)


STORIES = [
    ([(4.0, "P"), (4.1, "F")], [(4.1, "final")]),
    ([(4.0, "R"), (4.1, "S"), (4.2, "V")], [(4.2, "final")]),
    ([(4.1, "F"), (4.0, "P")], [(4.1, "final")]),
    ([(4.0, "P"), (4.1, "F"), (5.0, "C")], [(5.0, "corrected")]),
    ([(4.1, "F"), (5.0, "A"), (5.5, "B")], [(5.5, "corrected")]),
    ([(4.0, "P"), ("", "U")], [(4.0, "final")]),
    ([("", "I"), (4.0, "P"), ("", "I")], [(4.0, "preliminary")]),
    ([("", "U")], []),
    ([("", "I")], []),
    ([("", "N")], []),
    ([(4.0, "O")], []),
    ([(4.0, "P"), ("", "X")], []),
    ([(4.1, "F"), ("", "D")], []),
    ([(4.1, "F"), (5.0, "C"), (5.0, "W")], []),
    ([(4.1, "F"), ('""', "C")], []),
    ([(4.1, "F"), ("", "D"), (4.3, "F")], [(4.3, "final")]),
]


@pytest.mark.parametrize(("story", "expected"), STORIES)
def test_every_result_status_in_every_order_of_arrival(ward, story, expected):
    for number, arrival in enumerate(itertools.permutations(enumerate(story, 1))):
        ward.feed(10, *(version(hours, value, status, patient=str(number)) for hours, (value, status) in arrival))
        assert [(fact.value, fact.status) for fact in ward.facts(name=f"GENHOSP|{number}")] == expected


def test_a_correction_destroys_nothing(ward):
    for hours, value, status in ((1, 4.1, "F"), (2, 5.0, "C"), (3, "", "W")):
        ward.feed(hours, version(hours, value, status))
    assert [ward.values(hours=hours) for hours in (0.5, 1, 2.5, 3)] == [[], [4.1], [5.0], []]


def test_versions_with_one_timestamp_are_ordered_by_status(ward):
    ward.feed(2, version(1, 5.0, "C"), version(1, 4.1, "F"), version(1, 4.0, "P"))
    assert ward.values() == [5.0]


def test_an_old_final_replayed_under_a_new_msh_7_does_not_undo_its_correction(ward):
    ward.feed(
        4,
        *(
            result(hours, obx(value, status=status), drawn=0)
            for hours, value, status in ((1, 4.1, "F"), (2, 5, "C"), (3, 4.1, "F"))
        ),
    )
    assert ward.values() == [5]


def test_a_correction_can_change_the_collection_time(ward):
    ward.feed(3, result(2, obx(4.1), filler="F1", drawn=1), result(3, obx(4.1, status="C"), filler="F1", drawn=0.5))
    assert [fact.observed_at for fact in ward.facts()] == [at(0.5)]


def test_a_monitor_that_reuses_its_order_number_loses_no_value(ward):
    ward.feed(4, *(result(hours, obx(3 + hours, status="R"), filler="MONITOR") for hours in (1, 2, 3)))
    ward.feed(5, result(5, obx(4.5, status="C"), filler="MONITOR", drawn=2))
    assert ward.values() == [4, 4.5, 6]


def test_a_final_with_a_later_obx_14_still_replaces_its_preliminary(ward):
    ward.feed(3, result(1, obx(4, status="P", f14=dtm(1)), drawn=0), result(2, obx(4.1, f14=dtm(2)), drawn=0))
    assert ward.values() == [4.1]


def test_two_patients_with_one_filler_number_do_not_correct_each_other(ward):
    ward.feed(3, version(1, 4.1, "F"), version(2, "", "D", patient="2002"))
    assert ward.values() == [4.1]


def test_a_resent_message_changes_nothing(ward):
    raw = version(1, 4.1, "F")
    ward.feed(1, raw)
    before = ward.timeline().facts
    ward.feed(2, raw, raw.replace(b"\r", b"\r\n"))
    ward.ingest(raw.replace(b"\r", b"\n"))
    assert ward.timeline().facts == before
    assert (ward.status()["received"], ward.status()["resent"]) == (1, 3)


def test_a_reused_control_id_with_new_content_is_processed_and_flagged(ward):
    ward.feed(2, result(1, obx(4), control_id="7"), result(2, obx(5), control_id="7"))
    assert ward.values() == [4, 5]
    ((entry, (remark,)),) = repairs.quarantined(ward.site, is_held=False)
    assert (entry.seq, ward.status()["quarantined"]) == (2, 0)
    assert "used before, by entry 1" in remark.text


def test_a_live_value_from_the_future_is_held_until_it_is_reprocessed(ward):
    ward.feed(1, result(1, obx(4), obx(5, f4="2", f14=dtm(6))))
    assert ward.values() == [4]
    assert "is dated 300 minutes after it arrived" in ward.held()[0]
    assert repairs.reprocess(ward.site, [1]) == {1: []}
    assert (ward.values(), ward.values(hours=2), ward.held()) == ([4, 5], [4], [])


@pytest.mark.parametrize(
    "cancel",
    [
        order(2, control="CA"),
        message("ORM^O01", 2, pid(), "ORC|DC|P1"),
        message("ORR^O02", 2, pid(), "ORC|CR||F1", sender="LIS|GENHOSP"),
        message("ORL^O22", 2, pid(), "ORC|UA|P1", "OBR|1|P1||" + TROPONIN),
        message("ORU^R01", 2, pid(), seg("OBR", f1=1, f3="F1", f4=TROPONIN, f25="X")),
    ],
)
def test_a_cancel_finds_its_order_by_either_number(ward, cancel):
    ward.feed(1, order(1), order(1, "2"))
    ward.feed(2, cancel)
    assert [fact.details["placer"] for fact in ward.facts("order")] == ["P2"]
    assert len(ward.facts("order", hours=1.5)) == 2


def test_an_order_change_adds_to_the_same_order(ward):
    placed = message("ORM^O01", 1, pid(), "ORC|NW|P1", "OBR|1|P1||" + TROPONIN)
    ward.feed(3, message("OML^O21", 2, pid(), "ORC|XO|P1|F1", "TQ1|1||||||||S"), placed)
    (fact,) = ward.facts("order")
    assert (fact.concept, fact.status, fact.observed_at) == ("troponin_i", "active", at(1))
    assert (fact.details["filler"], fact.details["priority"]) == ("F1", "stat")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("A01", "ED"), ("A02", "ICU")], [("in-progress", "ICU", None)]),
        ([("A01", "ED"), ("A02", "ICU"), ("A12", "ED")], [("in-progress", "ED", None)]),
        ([("A01", "ED"), ("A03", "")], [("finished", "ED", at(2))]),
        ([("A01", "ED"), ("A03", ""), ("A08", "")], [("finished", "ED", at(2))]),
        ([("A01", "ED"), ("A03", ""), ("A13", "ICU")], [("in-progress", "ICU", None)]),
        ([("A01", "ED"), ("A11", "")], []),
        ([("A05", "ED"), ("A38", "")], []),
    ],
)
def test_visit_events_and_their_cancels_in_every_order_of_arrival(ward, events, expected):
    for number, arrival in enumerate(itertools.permutations(enumerate(events, 1))):
        ward.feed(9, *(adt(event, hours, ward=place, patient=str(number)) for hours, (event, place) in arrival))
        visits = ward.facts("encounter", f"GENHOSP|{number}")
        assert [(it.status, it.details["location"], it.ended_at) for it in visits] == expected
        assert all(visit.observed_at == at(1) for visit in visits)


def test_visits_without_numbers_are_told_apart_by_their_admissions(ward):
    ward.feed(9, *(adt(event, hours, visit="") for hours, event in enumerate(("A01", "A03", "A01"))))
    assert [visit.status for visit in ward.facts("encounter")] == ["finished", "in-progress"]


def test_a_death_stands_until_registration_takes_it_back(ward):
    ward.feed(1, adt("A08", 1, person={"f29": dtm(0.5), "f30": "Y"}))
    ward.feed(2, message("ORU^R01", 2, pid(f30="N"), obx(4)), adt("A08", 2))
    assert ward.timeline().has_died
    ward.feed(3, adt("A08", 3, person={"f29": '""', "f30": "N"}))
    assert (ward.timeline().has_died, ward.timeline(hours=2).has_died) == (False, True)


def test_an_empty_field_says_nothing_and_an_explicit_null_deletes(ward):
    ward.feed(2, adt("A01", 1), adt("A08", 2, person={"f7": "", "f8": '""'}))
    details = ward.timeline().patient.details
    assert (details["birth_date"], details["sex"]) == ("1960-01-01", None)


def test_a_labs_stale_copy_of_the_patient_does_not_undo_a_correction_by_registration(ward):
    ward.feed(2, adt("A08", 1, person={"f7": "19700202"}), result(2, obx(4)))
    assert ward.timeline().patient.details["birth_date"] == "1970-02-02"


def test_history_knows_a_discharge_no_earlier_than_it_happened(ward):
    ward.ingest(adt("A01", 0), adt("A03", 5, f45=dtm(8)))
    assert [ward.facts("encounter", hours=hours)[0].status for hours in (6, 8)] == ["in-progress", "finished"]
