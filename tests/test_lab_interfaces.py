"""A tube's way from order to result, over each interface."""

import hl7
import httpx
import pytest

from tests.analyzers import INTERFACES, TUBE, bench, factor_in, run_tube, validated
from tests.builders import order, troponin
from wardwire.adapters.hl7v2.acks import read_ack
from wardwire.engine.charts import read_history
from wardwire.engine.roster import Roster
from wardwire.engine.tasks import open_tasks

SPECIMEN = [f"SPM|1|{TUBE}||SER"]
ORDER = order(6, extra=SPECIMEN)


def to_do(site):
    with site.database.read() as connection:
        return [(it["specimen"], it["to_do"]) for it in open_tasks(connection, site.now(connection))]


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_right_prediction_takes_one_run_and_the_result_is_not_multiplied(interface, tmp_path):
    with bench(interface, tmp_path) as analyzer:
        assert run_tube(analyzer, 120, troponin(1, 90), ORDER) == [(5, "120")]
        assert [it.value for it in read_history(analyzer.site, "1001").timeline().series("troponin_i")] == [90, 120]
        assert to_do(analyzer.site) == []


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_wrong_prediction_ends_in_a_hold_and_an_undiluted_rerun(interface, tmp_path):
    with bench(interface, tmp_path) as analyzer:
        assert run_tube(analyzer, 0.06, troponin(1, 90), ORDER) == [(5, "<0.1"), (1, "0.06")]
        assert to_do(analyzer.site) == [(TUBE, "hold the result")]


@pytest.mark.parametrize("interface", ["O33", "LAW", "ASTM", "HTTP"])
def test_a_result_that_is_still_over_range_gets_the_next_factor(interface, tmp_path):
    with bench(interface, tmp_path, "[models.dilution]\non_board = [5, 10]") as analyzer:
        assert run_tube(analyzer, 300, troponin(1, 90), ORDER) == [(5, ">200"), (10, "300")]


@pytest.mark.parametrize("interface", ["O33", "LAW", "ASTM"])
def test_a_factor_that_is_not_on_board_is_a_task_and_never_an_instruction(interface, tmp_path):
    with bench(interface, tmp_path) as analyzer:
        assert run_tube(analyzer, 300, troponin(1, 90), ORDER) == [(5, ">200")]
        assert to_do(analyzer.site) == [(TUBE, "dilute 1:10 by hand")]


@pytest.mark.parametrize("interface", ["LAW", "ASTM", "HTTP", "Python"])
@pytest.mark.parametrize("doubt", ["first sample", "shadow", "stop"])
def test_a_query_about_a_known_order_is_always_answered(interface, doubt, tmp_path):
    with bench(interface, tmp_path) as analyzer:
        if doubt == "shadow":
            Roster(analyzer.site).shadow("dilution", None)
        elif doubt == "stop":
            Roster(analyzer.site).stop("dilution")
        prior = troponin(1, 90, patient="2002" if doubt == "first sample" else "1001")
        assert analyzer.place(prior, ORDER) == 1


def test_a_query_is_answered_undiluted_when_the_worker_is_stuck(tmp_path, monkeypatch):
    with bench("LAW", tmp_path, wait=0.1) as analyzer:
        monkeypatch.setattr(analyzer.service.worker, "step", lambda: False)
        assert analyzer.place(troponin(1, 90), ORDER) == 1


def test_an_unknown_tube_or_one_that_two_patients_have_gets_no_work(tmp_path):
    with bench("LAW", tmp_path) as analyzer:
        analyzer.send(troponin(1, 90), ORDER)
        assert hl7.parse(analyzer.ask("OTHER").decode())["ORC.F1"] == "DC"
        assert factor_in(analyzer.ask()) == 5
        analyzer.send(order(6, "2", patient="2002", extra=SPECIMEN))
        assert hl7.parse(analyzer.ask().decode())["ORC.F1"] == "DC"


def test_cancel_and_new_keeps_the_orders_numbers(tmp_path):
    with bench("O33 cancel and new", tmp_path) as analyzer:
        analyzer.send(troponin(1, 90), ORDER)
        sent = validated(analyzer.inbox.get(timeout=10))
    assert [[str(it[field]) for field in (1, 2, 3)] for it in sent.segments("ORC")] == [
        ["CA", "P1", "F1"],
        ["NW", "P1", "F1"],
    ]


@pytest.mark.parametrize(
    ("control", "outcome"), [("XR", "accepted"), ("OK", "accepted"), ("UX", "refused"), ("UA", "refused")]
)
def test_an_aa_can_carry_a_refusal(control, outcome):
    reply = f"MSH|^~\\&|LIS||||20260301||ORL^O34|9|P|2.5.1\rMSA|AA|7\rORC|{control}|P1\r"
    assert read_ack(reply.encode(), "7").outcome == outcome


def test_the_http_call_names_bad_input_and_refuses_a_browser(tmp_path):
    with bench("HTTP", tmp_path) as analyzer:
        url = f"http://127.0.0.1:{analyzer.ports.http}/dilution"
        bad = httpx.post(url, content=b"not a message")
        assert (bad.status_code, bad.json()["orders"], len(bad.json()["problems"])) == (400, [], 1)
        assert httpx.post(url, content=ORDER, headers={"Origin": "http://other.example"}).status_code == 403
        analyzer.send(troponin(1, 90), ORDER)
        assert [it["dilution"] for it in httpx.get(url, params={"specimen": TUBE}).json()["orders"]] == [5]
