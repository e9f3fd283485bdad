"""`wardwire serve` as its own process, over real sockets."""

import gzip
import json
import resource
import subprocess

import hl7
import httpx
import pytest
from fhir.resources.R4B.bundle import Bundle
from fhir.resources.R4B.capabilitystatement import CapabilityStatement
from fhir.resources.R4B.operationoutcome import OperationOutcome
from hl7.client import MLLPClient

from tests.builders import bundle, observation, obx, order, patient, result, troponin
from tests.conftest import PEER
from tests.processes import Wire, free_port, json_lines, new_site, run, serve, settled, wait_for
from wardwire.adapters.hl7v2.framing import frame
from wardwire.simulator import receivers

FEED = {}  # the headers that the production site takes


def values(folder, name):
    settled(folder)
    facts = json_lines(run("timeline", name, "--json", "--site", folder))
    return [fact["value"] for fact in facts if fact["kind"] == "observation"]


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    limits = "[limits]\nmessage_bytes = 100000\nframe_seconds = 0.5\n"
    folder = new_site(tmp_path_factory.mktemp("production") / "site", limits, is_test=False)
    FEED["Authorization"] = (
        "Bearer " + run("tokens", "add", "engine", "--role", "feed", "--site", folder).stdout.strip()
    )
    with serve(folder) as server:
        yield folder, server


def test_python_hl7_gets_an_ack_and_its_result_is_on_the_timeline(production):
    folder, server = production
    with MLLPClient("127.0.0.1", server.mllp_port) as client:
        ack = hl7.parse(client.send_message(result(1, obx(4), patient="PY", control_id="c1").decode())[1:-2].decode())
    assert (ack["MSA.F1"], ack["MSA.F2"]) == ("AA", "c1")
    assert values(folder, "GENHOSP|PY") == [4]


def test_medplums_client_gets_an_ack(production, medplum, tmp_path):
    (tmp_path / "m.hl7").write_bytes(result(1, obx(4), patient="JS", control_id="c2"))
    command = ["node", "--experimental-websocket", "mllp_send.mjs", str(production[1].mllp_port), tmp_path / "m.hl7"]
    assert b"MSA|AA|c2" in subprocess.run(command, cwd=PEER, capture_output=True, timeout=60, check=True).stdout


def test_bad_frames_get_a_nak_and_are_kept_and_their_neighbours_are_processed(production):
    folder, server = production
    good = [result(hours, obx(hours), patient="MIX") for hours in (1, 2)]
    with Wire(server.mllp_port) as wire:
        wire.socket.sendall(
            b"".join(map(frame, [good[0], b"not hl7 at all", good[0] + b"NTE|" + b"x" * 200_000, good[1]]))
        )
        replies = [wire.reply() for _ in range(4)]
    assert [reply.split("MSA|")[1][:2] for reply in replies] == ["AA", "AE", "AE", "AA"]
    assert "ERR|||100^Segment sequence error^HL70357|E||||a message must begin with an MSH segment" in replies[1]
    assert "longer than the limit of 100000 bytes" in replies[2]
    assert values(folder, "GENHOSP|MIX") == [1, 2]
    held = json_lines(run("quarantine", "list", "--json", "--site", folder))
    entry = next(it["entry"] for it in held if "must begin" in it["reason"])
    assert run("quarantine", "show", entry, "--site", folder).stdout == "not hl7 at all"


def test_a_frame_that_never_ends_is_refused_and_cannot_be_reprocessed(production):
    folder, server = production
    with Wire(server.mllp_port) as wire:
        wire.socket.sendall(b"\x0b" + result(1, obx(45), patient="CUT", control_id="cut").partition(b"5|mmol")[0])
        assert "MSA|AE|cut" in wire.reply()
    held = json_lines(run("quarantine", "list", "--json", "--site", folder))
    entry = next(it["entry"] for it in held if "without the end byte" in it["reason"])
    run("quarantine", "reprocess", entry, "--site", folder, status=1)
    run("timeline", "GENHOSP|CUT", "--site", folder, status=1)


def test_a_batch_in_one_frame_gets_a_batch_of_acks(production):
    folder, server = production
    batch = b"BHS|^~\\&\r" + b"".join(result(hours, obx(hours), patient="BATCH") for hours in (1, 2)) + b"BTS|2\r"
    with Wire(server.mllp_port) as wire:
        assert [it["MSA.F1"] for it in hl7.parse_batch(wire.exchange(batch))] == ["AA", "AA"]
    assert values(folder, "GENHOSP|BATCH") == [1, 2]


@pytest.mark.parametrize("processing", "TD")
def test_production_refuses_test_messages(production, processing):
    with Wire(production[1].mllp_port) as wire:
        reply = wire.exchange(result(1, obx(4), tail=f"{processing}|2.5.1"))
    assert "MSA|AR|" in reply
    assert "ERR||MSH^1^11|202^" in reply


def test_production_refuses_test_resources(production):
    marked = observation("t", 1, meta={"security": [{"code": "HTEST"}]})
    for body in (marked, bundle(marked)):
        assert httpx.post(f"{production[1].url}/fhir", json=body, headers=FEED).status_code == 422


def test_resources_come_by_post_put_gzip_and_bundle_and_go_by_delete(production):
    folder, server = production
    with httpx.Client(base_url=server.url, headers=FEED) as http:
        without_id = {key: value for key, value in observation("b", 2, 2).items() if key != "id"}
        zipped = gzip.compress(json.dumps(observation("c", 3, 3)).encode())
        replies = [
            http.post("/fhir/Observation", json=observation("a", 1, 1)),
            http.put("/fhir/Observation/b", json=without_id),
            http.put("/fhir/Observation/c", content=zipped, headers={"Content-Encoding": "gzip"}),
            http.post(
                "/fhir", json=bundle(observation("d", 4, 4), observation("e", 5, status="x"), kind="transaction")
            ),
            http.post("/sources/other/fhir/Observation", json=observation("a", 1, 9)),
            http.delete("/fhir/Observation/b"),
        ]
    assert [reply.status_code for reply in replies] == [201, 200, 200, 200, 201, 200]
    assert [entry.response.status[:3] for entry in Bundle.model_validate(replies[3].json()).entry] == ["200", "400"]
    assert values(folder, "fhir|Patient/p1") == [1, 3, 4]


@pytest.mark.parametrize(
    ("method", "path", "options", "code", "text"),
    [
        ("POST", "/fhir", {"content": b"{\n nope"}, 400, "line 2: not valid JSON"),
        ("POST", "/fhir", {"content": b"<Patient/>"}, 400, "send FHIR as JSON"),
        ("POST", "/fhir", {"content": b" " * 200_000}, 413, "limit of 100000 bytes"),
        (
            "POST",
            "/fhir",
            {"content": gzip.compress(b" " * 10**7), "headers": {"Content-Encoding": "gzip"}},
            413,
            "limit",
        ),
        ("POST", "/fhir/Observation", {"json": patient()}, 400, "not the one in the URL"),
        ("PUT", "/fhir/Patient/p2", {"json": patient()}, 400, "not the one in the URL"),
        ("POST", "/fhir", {"json": patient(), "headers": {"Origin": "http://page.example"}}, 403, "another origin"),
        ("GET", "/fhir/Patient/p1", {}, 405, "Method Not Allowed"),
    ],
)
def test_a_bad_request_gets_an_operation_outcome(production, method, path, options, code, text):
    reply = httpx.request(method, production[1].url + path, **options | {"headers": FEED | options.get("headers", {})})
    assert reply.status_code == code
    assert text in OperationOutcome.model_validate(reply.json()).issue[0].diagnostics


def test_it_is_healthy_and_states_its_capabilities(production):
    url = production[1].url
    assert httpx.get(f"{url}/health").json() == {"status": "ok", "alive": True, "ready": True}
    CapabilityStatement.model_validate(httpx.get(f"{url}/fhir/metadata", headers=FEED).json())


def test_a_second_service_on_one_site_is_refused(production):
    assert "is running on" in run("serve", "--site", production[0], "--mllp-port", 0, "--http-port", 0, status=2).stderr


def test_production_cannot_take_its_clock_from_the_feed(production):
    assert "only a test site" in run("serve", "--site", production[0], "--clock", "messages", status=2).stderr


def test_the_outbox_waits_for_a_receiver_that_is_down_and_drops_what_went_stale(tmp_path):
    port, arrived = free_port(), []
    folder = new_site(tmp_path / "site", lis=f"127.0.0.1:{port}")
    with serve(folder, "--clock", "messages") as server, Wire(server.mllp_port) as wire:
        for raw in (troponin(1, 90), order(6, "OLD"), order(9, "NEW")):
            wire.exchange(raw)
        wait_for(lambda: "delivery 1 to lis failed" in (folder / "serve.log").read_text())
        with receivers.lis(arrived.append, port):
            assert settled(folder)["deliveries"] == {"lis expired": 1, "lis sent": 1}
    assert [hl7.parse(raw.decode())["ORC.F2"] for raw in arrived] == ["PNEW"]


def test_a_full_disk_refuses_and_never_accepts(tmp_path):
    folder = new_site(tmp_path / "site")
    with serve(folder) as server, Wire(server.mllp_port) as wire:
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))
        assert "MSA|AR|" in wire.exchange(result(1, obx(1)))
        assert httpx.post(f"{server.url}/fhir", json=patient()).status_code == 503
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert "MSA|AA|" in wire.exchange(result(2, obx(2)))
        assert values(folder, "GENHOSP|1001") == [2]
