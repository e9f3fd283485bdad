import hl7
import numpy as np
import pytest
from fhir.resources.R4B.servicerequest import ServiceRequest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

from tests.builders import (
    TROPONIN,
    coded,
    merge,
    message,
    observation,
    order,
    patient,
    pid,
    resource,
    stamp,
    troponin,
    unlink,
)
from wardwire.adapters.fhir.writer import typed_identifier, write_resource
from wardwire.engine import repairs
from wardwire.models.contract import Occasion

DILUTE, UNDILUTED = ("P1", "^1^:^5"), ("P1", "^1^:^1")

pytestmark = pytest.mark.both_databases


def validated(letter):
    parsed = parse_message(letter.decode(), validation_level=VALIDATION_LEVEL.STRICT)
    assert parsed.validate()
    return hl7.parse(letter.decode())


def test_a_high_prior_gives_a_valid_change_to_the_existing_order(ward):
    ward.feed(1, troponin(1, 90))
    ward.feed(6, order(6, extra=["SPM|1|TUBE7||SER"]))
    sent = validated(*ward.lis.letters)
    assert [str(sent.segment("MSH")[field]) for field in (9, 11)] == ["OML^O33^OML_O33", "T"]
    assert [str(sent.segment("ORC")[field]) for field in (1, 2, 3)] == ["XO", "P1", "F1"]
    assert (str(sent.segment("PID")[3]), str(sent.segment("SPM")[2])) == ("1001^^^GENHOSP^MR", "TUBE7")
    # Nothing after TCD-2, and no SAC-29: those would say that the tube is already diluted.
    assert str(sent.segment("TCD")) == f"TCD|{TROPONIN}|^1^:^5"
    assert "SAC" not in [str(segment[0]) for segment in sent]
    ServiceRequest.model_validate(write_resource(ward.decisions()[0], ward.site.letterhead))


def test_an_order_by_fhir_gives_a_valid_instruction_whatever_is_in_its_text(ward):
    numbers = [typed_identifier("PLAC", "P|1\r")]
    request = resource(
        "ServiceRequest", "s1", status="active", intent="order", code=coded("10839-9"), identifier=numbers
    )
    ward.feed(
        1, patient(name="p1") | {"name": [{"family": "O^Hara&\rTCD|x"}]}, observation("o1", 1, 90, "10839-9", "ng/mL")
    )
    ward.feed(6, request | {"authoredOn": stamp(6)})
    sent = validated(*ward.lis.letters)
    assert [str(segment[0]) for segment in sent] == ["MSH", "PID", "SPM", "ORC", "OBR", "TCD"]
    assert str(sent.segment("ORC")[2]) == r"P\F\1\X0D\ ".strip()


@pytest.mark.parametrize(
    "prior", [troponin(1, 90), troponin(1, 90_000, "ng/L"), troponin(1, 90, "µg/L"), troponin(1, ">^400", kind="SN")]
)
def test_the_unit_and_a_bound_do_not_change_the_instruction(ward, prior):
    ward.feed(1, prior)
    ward.feed(6, order(6))
    assert ward.instructions == [DILUTE]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ([], "there is no troponin I from the last week"),
        ([troponin(1, 90, patient="2002")], "there is no troponin I from the last week"),
        ([troponin(1, 90, code="6598-7^Troponin T^LN")], "there is no troponin I from the last week"),
        ([troponin(1, 90_000, "ng/L", code="89579-7^hs Troponin I^LN")], "there is no troponin I from the last week"),
        ([troponin(1, 90), troponin(2, 90, status="W", drawn=1)], "there is no troponin I from the last week"),
        ([troponin(1, 90, status="P")], "the last troponin I is not final"),
        ([troponin(1, 90, "")], "the last troponin I could not be used (no unit)"),
        ([troponin(1, 90), troponin(2, 90, "furlongs")], "the last troponin I could not be used (unknown unit)"),
    ],
)
def test_in_doubt_the_tube_runs_undiluted(ward, before, reason):
    ward.feed(5, *before)
    ward.feed(6, order(6))
    assert ward.instructions == []
    assert [decision.result.reason for decision in ward.decisions()] == [reason]


@pytest.mark.parametrize(
    "before",
    [
        [troponin(1, 90, "ng/L")],
        [troponin(1, "<90")],
        [troponin(1, 90), troponin(2, 0.5)],
        [troponin(1, 90), troponin(1, 0.5, filler="RERUN")],
        [troponin(-43, 90)],
        [troponin(1, 10)],
    ],
)
def test_a_prior_that_is_low_or_old_gives_no_dilution_whatever_the_network_says(ward, before, monkeypatch):
    monkeypatch.setattr(ward.site.models["dilution"], "_chances", lambda *_: np.ones((1, 4), np.float32))
    ward.feed(5, *before)
    ward.feed(6, order(6))
    assert (ward.instructions, [it.result.factor for it in ward.decisions()]) == ([], [1])


def test_a_prior_well_within_range_is_scored_and_not_diluted(ward):
    ward.feed(1, troponin(1, 12))
    ward.feed(24, order(24))
    assert (ward.instructions, ward.decisions()[0].result.factor) == ([], 1)


def test_an_orders_decision_sees_only_earlier_journal_entries(ward):
    ward.feed(6, order(6), troponin(1, 90))
    assert ward.instructions == []


def test_resends_and_status_updates_give_one_instruction(ward):
    placed = order(6)
    ward.feed(6, troponin(1, 90), placed, placed, order(6.01), order(6.1, control="SC", sender="LIS|GENHOSP"))
    ward.restart()
    ward.feed(6.2, placed, order(6.2, control="XO"))
    assert ward.instructions == [DILUTE]


def test_an_order_that_sat_in_a_queue_gets_no_instruction(ward):
    ward.feed(14, troponin(1, 90), order(6))
    assert (ward.instructions, ward.decisions()[0].result.reason) == (
        [],
        "the order was past its deadline when it arrived",
    )


def test_an_instruction_that_could_not_go_in_time_is_not_sent(ward):
    ward.feed(6, troponin(1, 90), order(6), deliver=False)
    ward.wait_until(6.6)
    assert (ward.instructions, ward.status()["deliveries"]) == ([], {"lis expired": 1})


UNDOINGS = [
    troponin(6.1, 90, status="W", drawn=1),
    troponin(6.1, 0.9, status="C", drawn=1),
    order(6.1, control="CA"),
    message("ORM^O01", 6.1, pid(), "ORC|CA||F1"),
]


@pytest.mark.parametrize("undoing", UNDOINGS)
def test_an_instruction_is_taken_back_even_after_its_deadline(ward, undoing):
    ward.feed(6, troponin(1, 90), order(6))
    ward.feed(7, undoing)
    assert ward.instructions == [DILUTE, UNDILUTED]
    first, second = map(validated, ward.lis.letters)
    assert first["MSH.F10"] != second["MSH.F10"]
    assert len({decision.id for decision in ward.decisions()}) == 1


def test_an_order_that_ran_undiluted_is_not_scored_again_after_its_deadline(ward):
    ward.feed(6, troponin(1, 0.9), order(6))
    ward.feed(7, troponin(7, 90, status="C", drawn=1), order(7, "2"))
    assert [(it.anchor.details["placer"], it.result.factor) for it in ward.decisions()] == [("P1", 1), ("P2", 5)]


@pytest.mark.parametrize("undoing", UNDOINGS)
def test_an_instruction_that_is_undone_while_it_waits_is_never_sent(ward, undoing):
    ward.feed(6, troponin(1, 90), order(6), deliver=False)
    ward.feed(6.1, undoing)
    assert (ward.instructions, ward.status()["outbox_pending"]) == ([], 0)


def test_a_prior_corrected_upwards_gives_an_instruction_while_there_is_time(ward):
    ward.feed(6, troponin(1, 0.9), order(6))
    ward.feed(6.1, troponin(6.1, 90, status="C", drawn=1))
    assert ward.instructions == [DILUTE]


def test_nothing_is_said_about_an_order_that_has_its_result(ward):
    ward.feed(6, troponin(1, 90), order(6))
    ward.feed(7, troponin(7, 80, filler="F1"), troponin(7, 90, status="W", drawn=1))
    assert ward.instructions == [DILUTE]


@pytest.mark.parametrize("by_operator", [False, True])
def test_an_unmerge_takes_back_an_instruction_that_rested_on_the_other_record(ward, by_operator):
    ward.feed(6, troponin(1, 90, patient="2002"), merge(2, "2002", "1001"), order(6))
    if by_operator:
        repairs.relink(ward.site, "GENHOSP|2002", "GENHOSP|1001", undo=True, clock=ward.clock)
    ward.feed(6.1, *([] if by_operator else [unlink(6.1, "2002", "1001")]))
    assert ward.instructions == [DILUTE, UNDILUTED]


def test_an_imported_order_never_gets_an_instruction(ward):
    ward.ingest(troponin(1, 90), order(6))
    ward.feed(6.1, order(6.1, "2"))
    assert ward.instructions == [("P2", "^1^:^5")]


def test_the_range_and_the_factor_are_the_sites(make_ward):
    ward = make_ward("[models.dilution]\nrange_top = 10\nfactors = [4]\non_board = [4]\nminutes = [40, 55]")
    ward.feed(6, troponin(1, 22), order(6))
    assert ward.instructions == [("P1", "^1^:^4")]


@pytest.mark.parametrize(
    ("hours", "value", "status", "expected"),
    [(6.1, 0.3, "F", [UNDILUTED]), (6.1, 0.3, "P", [UNDILUTED]), (6.1, 120, "F", []), (7, 0.3, "F", [])],
)
def test_a_lower_result_that_comes_before_the_deadline_takes_the_instruction_back(ward, hours, value, status, expected):
    ward.feed(6, troponin(1, 90), order(6))
    ward.feed(hours, troponin(hours, value, status=status, drawn=4))
    assert ward.instructions == [DILUTE, *expected]


def test_a_new_patients_identifier_keeps_its_type(ward):
    ward.feed(6, troponin(1, 90), order(6))
    assert str(validated(*ward.lis.letters).segment("PID")[3]) == "1001^^^GENHOSP^MR"


@pytest.mark.parametrize(
    ("value", "outcome"),
    [(40, (True, 1, True)), (">200", (True, 5, True)), (80, (True, 2, False)), ("<0.4", (False, 0.01, False))],
)
def test_a_result_on_a_limit_is_learned_as_a_bound(ward, value, outcome):
    ward.feed(7, order(6), troponin(7, value, filler="F1"))
    (placed,) = ward.facts("order")
    assert ward.site.models["dilution"].label(ward.timeline(), Occasion(placed, 0, 0))[:3] == outcome
