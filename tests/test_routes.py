"""Results on their way out: to an independent FHIR server and MLLP receivers, and through faults."""

import asyncio
import gzip
import itertools
import json
import secrets
import subprocess
import threading
import time
from contextlib import closing

import hl7
import httpx
import pytest
from hl7.mllp import start_hl7_server
from hl7apy.parser import parse_message

from tests.builders import MRN, merge, order, patient, pulse, stamp, surgery, troponin, unlink
from tests.conftest import PEER
from tests.processes import json_lines, run, wait_for
from tests.proxy import http_server, proxy
from tests.test_ileus import operate, run_until
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.fhir.delivery import FhirDelivery
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt
from wardwire.engine import dead_letters, routes
from wardwire.engine.courier import Courier
from wardwire.engine.roster import Refused

ROUTES = """
[destinations.vitals]
url = "http://127.0.0.1:1/fhir"
resource = "Observation"
codes = { ileus = "urn:example:flowsheet|7001" }
[destinations.fractions]
url = "http://127.0.0.1:1/fhir"
scale = "fraction"
[destinations.flowsheet]
address = "127.0.0.1:1"
codes = { ileus = "7001" }
[destinations.elsewhere]
address = "127.0.0.1:1"
models = ["respiratory"]
"""


def every_kind(ward):
    """Final, amended, not scored and withdrawn."""
    operate(ward)
    run_until(ward, 4)
    ward.feed(4.5, pulse(4.5, 135, "C", drawn=1))
    ward.wait_until(16)
    ward.feed(17, surgery(17, action="D"))
    return ward


@pytest.fixture
def system():
    return f"{MRN}/{secrets.token_hex(4)}"


def register(server, system, mrn="1001"):
    record = {"resourceType": "Patient", "identifier": [{"system": system, "value": mrn}]}
    return httpx.post(f"{server}/Patient", json=record).raise_for_status().json()["id"]


def wired(make_ward, system, url, settings=""):
    """A ward whose destination `ehr` is a real one."""
    ward = make_ward(
        f'[identity.authorities]\nGENHOSP = ["{system}"]\n'
        f'[destinations.ehr]\nurl = "{url}"\ntimeout_seconds = 0.4\n{settings}'
    )
    ward.couriers[-1] = Courier(
        ward.site.database, "ehr", routes.transport(ward.site, ward.site.config.routes["ehr"]), ward.clock
    )
    return ward


def stored(server, patient_id, kind="RiskAssessment"):
    return [
        it["resource"]
        for it in httpx.get(f"{server}/{kind}?subject=Patient/{patient_id}&_count=100").json().get("entry", [])
    ]


def dead(ward):
    with ward.site.database.read() as connection:
        return dead_letters.listed(connection)


def test_every_kind_of_result_goes_by_every_route_and_is_valid(make_ward, medplum):
    ward = every_kind(make_ward(ROUTES))
    for name in ("fhir", "vitals", "fractions"):
        assert [it["status"] for it in ward.sent_to(name)] == ["final", "amended", "final", "entered-in-error"]
        for it in ward.sent_to(name):
            assert httpx.put(f"{medplum}/{it['resourceType']}/{it['id']}", json=it).is_success
    risk, first, row, fraction = (
        ward.decisions()[0].result.probability,
        *(ward.sent_to(it)[0] for it in ("fhir", "vitals", "fractions")),
    )
    assert (fraction["prediction"][0]["probabilityDecimal"], row["valueQuantity"]["value"]) == (
        round(risk, 4),
        round(100 * risk, 2),
    )
    assert f"{100 * risk:.1f}%" in fraction["prediction"][0]["rationale"]
    assert row["code"]["coding"][0] == {"system": "urn:example:flowsheet", "code": "7001"}
    assert (first["encounter"]["identifier"]["value"], first["basis"][-1]) == (
        "V1",
        {"display": f"Heart rate at {stamp(1)}"},
    )
    assert first["method"]["coding"][0]["version"] == ward.decisions()[0].bundle

    messages = [hl7.parse(raw.decode()) for raw in ward.boxes["flowsheet"].letters]
    assert [it["OBX.F11"] for it in messages] == ["F", "C", "X", "W"]
    assert [it["OBX.F5"] for it in messages][::3] == [f"{100 * risk:.2f}", '""']
    assert len({(it["OBR.F3"], it["OBX.F14"], it["OBX.F3"], it["PV1.F19"]) for it in messages[:2]}) == 1
    assert all(parse_message(raw.decode()).validate() for raw in ward.boxes["flowsheet"].letters)
    assert ward.boxes["elsewhere"].letters == []


def test_an_unmerge_takes_the_result_off_the_other_chart_on_every_route(make_ward):
    operate(ward := make_ward(ROUTES))
    ward.feed(2, pulse(1), merge(2, "1001", "2002"))
    ward.wait_until(4)
    ward.feed(4.1, unlink(4.1, "1001", "2002"))
    for name in ("fhir", "vitals"):
        said = [(it["subject"]["identifier"]["value"], it["status"]) for it in ward.sent_to(name)]
        assert said == [("2002", "final"), ("2002", "entered-in-error"), ("1001", "amended")]
    messages = [hl7.parse(raw.decode()) for raw in ward.boxes["flowsheet"].letters]
    assert [(it["PID.F3"], it["OBX.F11"]) for it in messages] == [("2002", "F"), ("2002", "W"), ("1001", "C")]


def test_python_hl7_and_medplum_each_receive_and_acknowledge_a_result(make_ward, medplum):
    letter, seen, loop = every_kind(make_ward(ROUTES)).boxes["flowsheet"].letters[0], [], asyncio.new_event_loop()

    async def answer(reader, writer):
        seen.append(await reader.readmessage())
        writer.writemessage(seen[-1].create_ack())
        writer.close()

    server = loop.run_until_complete(start_hl7_server(answer, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    command = ["node", "--experimental-websocket", "mllp_receive.mjs"]
    with subprocess.Popen(command, cwd=PEER, stdout=subprocess.PIPE, text=True) as node:
        try:
            for port in (server.sockets[0].getsockname()[1], int(node.stdout.readline())):
                with closing(MllpClient("127.0.0.1", port)) as client:
                    assert client.send(letter).outcome == "accepted"
            assert node.stdout.readline().split() == ["ORU^R01^ORU_R01", seen[0]["OBX.F5"]]
        finally:
            node.kill()
            loop.call_soon_threadsafe(loop.stop)


@pytest.mark.parametrize("records", [0, 2])
def test_with_no_patient_or_several_a_result_is_held_until_it_is_resent(make_ward, medplum, system, records):
    ids = [register(medplum, system) for _ in range(records)]
    operate(ward := wired(make_ward, system, medplum))
    run_until(ward, 4)
    (letter,) = json_lines(run("outbox", "list", "--json", "--site", ward.folder))
    assert (letter["state"], letter["reason"][:11]) == ("held", f"{records or 'no'} Patients "[:11])
    assert ward.status()["dead_letters"] == 1
    if ids:
        httpx.delete(f"{medplum}/Patient/{ids[1]}")
    own = ids[0] if ids else register(medplum, system)
    with pytest.raises(Refused, match="expired"):  # by the wall's clock
        dead_letters.settle(ward.site, letter["letter"], resend=True)
    ward.site.now = lambda _: ward.clock.now()
    dead_letters.settle(ward.site, letter["letter"], resend=True)
    ward.deliver()
    assert ([it["id"] for it in stored(medplum, own)], dead(ward)) == ([letter["result"]], [])


def test_another_servers_patient_id_is_replaced_by_the_destinations_own(medplum, system, ward):
    own = register(medplum, system)
    ward.feed(0, patient() | {"identifier": [{"system": system, "value": "1001"}]})
    resource = {"resourceType": "RiskAssessment", "id": secrets.token_hex(8), "status": "final", "meta": {}}
    resource |= {
        "encounter": {"reference": "Encounter/7"},
        "basis": [{"reference": "Observation/8", "display": "Pulse"}],
    }
    resource["subject"] = {"reference": "Patient/p1", "identifier": {"system": system, "value": "1001"}}
    assert FhirDelivery(FhirClient(medplum)).send(json.dumps(resource).encode()).outcome == "accepted"
    (found,) = stored(medplum, own)
    assert ("encounter" in found, found["basis"]) == (False, [{"display": "Pulse"}])


@pytest.mark.parametrize("write", ["put", "post"])
def test_through_lost_replies_stalls_429_and_500_each_result_arrives_exactly_once(
    make_ward, medplum, system, write, monkeypatch
):
    monkeypatch.setattr("wardwire.engine.courier._pause", lambda _: 1000)
    own, throttled = register(medplum, system), []
    faults = {
        "GET": itertools.cycle(["", "", 500, "", "", "drop", ""]),
        "write": itertools.cycle(["drop", 500, "stall", "", 429, "drop", "stall"]),
    }

    def fault_for(method, path):
        assert not throttled or time.monotonic() - throttled[-1] >= 1
        fault = next(faults.get(method, faults["write"]))
        throttled.extend([time.monotonic()] * (fault == 429))
        return fault

    with proxy(medplum, fault_for) as url:
        operate(ward := wired(make_ward, system, url, f'write = "{write}"'))
        for hours, messages in [*((it, [pulse(it)]) for it in range(4, 21, 4)), (21, [pulse(21, 140, "C", drawn=20)])]:
            ward.feed(hours, *messages)
            wait_for(lambda: ward.deliver() or not ward.status()["outbox_pending"])
    found = {it["identifier"][0]["value"]: it["status"] for it in stored(medplum, own)}
    assert (found, len(stored(medplum, own)), len(throttled) > 0) == (
        {it["id"]: it["status"] for it in ward.assessments},
        5,
        True,
    )


def test_where_a_lost_reply_cannot_be_looked_into_the_result_is_held_and_not_posted_again(make_ward, medplum, system):
    own, posts = register(medplum, system), iter([429, "drop"])
    with proxy(medplum, lambda method, path: next(posts) if method == "POST" else 404 if "Risk" in path else "") as url:
        operate(ward := wired(make_ward, system, url, 'write = "post"'))
        run_until(ward, 4)
        (letter,) = wait_for(lambda: ward.deliver() or dead(ward))
    assert (len(stored(medplum, own)), "cannot be searched" in letter["reason"]) == (1, True)


@pytest.mark.parametrize(
    "body", [b"<html>Sign in</html>", b"OK", b'{"resourceType":"OperationOutcome","issue":[{"severity":"error"}]}']
)
def test_garbage_is_not_success(ward, body):
    with http_server(lambda *_: (200, {}, body)) as url:
        assert FhirDelivery(FhirClient(url)).send(every_kind(ward).ehr.letters[0]).outcome == "failed"


def test_a_patients_letters_stay_in_order_while_other_patients_go_by(ward, monkeypatch):
    monkeypatch.setattr("wardwire.engine.courier._pause", lambda _: 30_000)

    tries, send = [], ward.lis.send
    ward.lis.send = lambda payload, **_: (
        tries.append(1) or (Receipt("failed") if b"|P1|" in payload and len(tries) < 4 else send(payload))
    )
    ward.feed(1, troponin(1, 90), troponin(1, 90, patient="2002"))
    ward.feed(6, order(6, "1"), order(6, "2"), order(6, "3", patient="2002"))
    wait_for(lambda: ward.deliver() or len(ward.instructions) == 3)
    assert [placer for placer, _ in ward.instructions] == ["P3", "P1", "P2"]


def test_check_reads_a_servers_capabilities_and_round_trips_each_model(medplum, public):
    lines = run("check", "fhir", medplum, "--write").stdout.splitlines()
    assert [line[:2] for line in lines[-7:]] == ["ok"] * 7
    assert {line.split()[1] for line in lines[-7:]} == {"dilution", "distress", "ileus", "respiratory"}
    assert httpx.get(f"{medplum}/Patient?name=Wardwire").json()["total"] == 0
    statement = next((public / "data/vendor-sandbox-fhir/epic").glob("*apabilit*")).read_bytes()
    statement = gzip.decompress(statement) if statement[:1] == b"\x1f" else statement
    with http_server(lambda *_: (200, {}, statement)) as url:
        table = " ".join(run("check", "fhir", url).stdout.split())
    assert 'write = "post" no it has no RiskAssessment' in table
    assert '"Observation", write = "post" yes' in table


def test_check_reports_all_of_a_sites_faults_at_once(make_ward, medplum):
    ward = make_ward(f'[destinations.up]\nurl = "{medplum}"\n[servers.ehr]\nurl = "{medplum}"\ntoken = "env:NOT_SET"')
    (ward.folder / "maps" / "codes.csv").write_text("code,concept\nK,potasium\n")
    next((ward.folder / "models" / "ileus").glob("*/network.onnx")).write_bytes(b"")
    report = run("check", "--site", ward.folder, status=1).stdout
    faulty = [line[7:] for line in report.splitlines() if line.startswith("FAULT")]
    assert faulty == ["maps", "destination fhir", "server ehr", "the LIS", "bundle of ileus"]
    assert all(text in report for text in ("ok     destination up", "NOT_SET is not set", "line 2", "5 faults"))


def test_check_validates_files_strictly(tmp_path, make_ward):
    (tmp_path / "good.hl7").write_bytes(every_kind(make_ward(ROUTES)).boxes["flowsheet"].letters[0])
    (tmp_path / "bad.hl7").write_bytes(pulse(1).replace(b"|F\r", b"|\r"))
    (tmp_path / "two.ndjson").write_text(f"{json.dumps(patient())}\n{json.dumps(patient(birthDate='soon'))}\n")
    assert run("check", tmp_path / "good.hl7").stdout == "1 checked, 0 not valid\n"
    report = run("check", tmp_path / "bad.hl7", tmp_path / "two.ndjson", status=1).stdout
    assert all(
        text in report
        for text in ("bad.hl7 line 1: ", "OBX_11", "two.ndjson line 2: Patient.birthDate", "3 checked, 2 not valid")
    )
