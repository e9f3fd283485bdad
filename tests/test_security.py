"""Nobody gets in, or learns of a patient, by default."""

import json
import socket
import ssl
import time
from contextlib import closing

import httpx
import jwt
import pytest
import trustme

from tests.builders import adt, message, observation, obx, order, patient, pid, result, stamp, troponin
from tests.processes import Wire, json_lines, new_site, run, serve, settled, wait_for
from tests.proxy import http_server
from tests.test_distress import NOON, history, visit
from tests.test_fetching import KEYS, jwks
from tests.test_ileus import fhir_course
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.engine import tokens
from wardwire.engine.config import parse_config
from wardwire.engine.connections import SiteError, Tls
from wardwire.engine.exposure import exposures
from wardwire.engine.roster import Roster
from wardwire.engine.service import Service
from wardwire.web.server import Ports, serving


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_production_needs_the_right_role_on_loopback_too_and_stores_no_token(tmp_path):
    run("init", folder := tmp_path / "site", "--timezone", "UTC")
    made = {
        role: run("tokens", "add", f"the {role}", "--role", role, "--site", folder).stdout.strip()
        for role in ("feed", "viewer", "operator")
    }
    calls = [
        ("GET", "/health"),
        ("GET", "/metrics"),
        ("POST", "/fhir"),
        ("GET", "/dilution?specimen=1"),
        ("GET", "/cds-services"),
        ("GET", "/ward"),
        ("POST", "/models/ileus/stop"),
    ]
    with serve(folder) as server, httpx.Client(base_url=server.url) as http:
        found = {
            role: [http.request(*call, headers=bearer(token), json=patient()).status_code for call in calls]
            for role, token in (made | {"nobody": "ww_guess"}).items()
        }
        assert found == {
            "nobody": [200, 401, 401, 401, 401, 401, 401],
            "feed": [200, 200, 200, 200, 403, 403, 403],
            "viewer": [200, 200, 403, 403, 200, 200, 403],
            "operator": [200, 200, 403, 403, 200, 200, 303],
        }
        settled(folder)
        http.get("/patient?id=1001", headers=bearer(made["viewer"])).raise_for_status()
        run("tokens", "revoke", "the viewer", "--site", folder)
        wait_for(lambda: http.get("/ward", headers=bearer(made["viewer"])).status_code == 401, 5)
        files = [path for path in folder.rglob("*") if path.name != "serve.log"]
        assert [path for path in (folder, *files) if path.stat().st_mode & 0o077] == []
        assert not any(
            token.encode() in path.read_bytes() for token in made.values() for path in files if path.is_file()
        )
    log = [(it["who"], it["action"]) for it in json_lines(run("audit", "--json", "--site", folder))]
    assert ("the operator", "stop model") in log
    assert [
        (it["who"], it["action"]) for it in json_lines(run("audit", "--patient", "1001", "--json", "--site", folder))
    ] == [("the viewer", "read timeline")]


def test_listening_beyond_loopback_is_refused_until_every_listener_is_guarded(make_ward, monkeypatch):
    monkeypatch.setenv("WARDWIRE_LISTEN__HOST", "0.0.0.0")
    ward = make_ward()
    refusal = run("serve", "--site", ward.folder, status=2).stderr
    assert all(
        text in refusal for text in ("HTTP needs a token", "HTTP needs listen.http_tls", "MLLP needs listen.mllp_tls")
    )
    tokens.add(ward.site, tokens.Holder("engine", "feed"))
    monkeypatch.setenv("WARDWIRE_LISTEN__ALLOW", '["10.1.0.0/16"]')
    ward.restart()
    assert list(exposures(ward.site)) == []


def test_the_allow_list_and_client_certificates_guard_both_listeners(tmp_path, monkeypatch):
    folder, authority = new_site(tmp_path / "site"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, signer in (("ours", authority), ("stranger", trustme.CA())):
        signer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    monkeypatch.setenv("WARDWIRE_LISTEN__ALLOW", '["127.0.0.2/32"]')
    with serve(folder) as server:
        for port, request in (
            (server.mllp_port, b"\x0b" + result(1, obx(1)) + b"\x1c\r"),
            (int(server.url.rpartition(":")[2]), b"GET /health HTTP/1.0\r\n\r\n"),
        ):
            for source, is_answered in (("127.0.0.2", True), ("127.0.0.3", False)):
                try:
                    with socket.create_connection(("127.0.0.1", port), 10, (source, 0)) as connection:
                        connection.sendall(request)
                        assert bool(connection.recv(10)) == is_answered
                except ConnectionError:
                    assert not is_answered
    for listener in ("MLLP", "HTTP"):
        monkeypatch.setenv(f"WARDWIRE_LISTEN__{listener}_TLS", '{"certificate": "ours.pem", "ca": "ca.pem"}')
    with serve(folder) as server:
        for certificate in ("ours.pem", "stranger.pem", None):
            context = Tls(certificate=certificate, ca="ca.pem").context(folder)
            with closing(MllpClient("127.0.0.1", server.mllp_port, 5, context)) as client:
                assert (client.send(result(2, obx(2))).outcome == "accepted") == (certificate == "ours.pem")
            try:
                assert httpx.get(f"{server.url}/health", verify=context).is_success and certificate == "ours.pem"
            except (httpx.TransportError, ssl.SSLError):
                assert certificate != "ours.pem"
        assert MllpClient("127.0.0.1", server.mllp_port, 1).send(result(3, obx(3))).outcome == "failed"
        assert settled(folder)["received"] == 2


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ('[fhir]\nurl = "https://ehr.example"\ntoken = "hunter2"', "a secret is not written here"),
        ('[fhir]\nurl = "http://ehr.example"\ntoken = "env:TOKEN"', "only over https"),
        ('database = "postgresql://me:hunter2@db/site"', "has a password in it"),
        ('[listen]\nallow = ["0.0.0.0/0"]', "must not be every address"),
    ],
)
def test_unsafe_settings_are_refused_without_repeating_the_secret(setting, fault):
    with pytest.raises(SiteError, match=fault) as refused:
        parse_config(f'timezone = "UTC"\n{setting}', "here")
    assert "hunter2" not in str(refused.value)


def test_no_name_or_record_number_reaches_the_log_or_the_metrics(tmp_path):
    who = {"patient": "ZEBRA77"}
    named = pid("ZEBRA77", f5="Zebrastripe^Zebulon")
    with http_server(lambda *_: (422, {}, b'{"diagnostics": "Zebrastripe ZEBRA77"}')) as url:
        folder = new_site(
            tmp_path / "site", f'[servers.ehr]\nurl = "{url}"\ntypes = ["Patient"]', fhir_url=url, lis="127.0.0.1:1"
        )
        with (
            serve(folder, "--clock", "messages") as server,
            Wire(server.mllp_port) as wire,
            httpx.Client(base_url=server.url) as http,
        ):
            for raw in (
                adt("A01", 0, ward="MICU", person={"f5": "Zebrastripe"}, **who),
                troponin(1, 90, **who),
                order(6, **who),
                message(
                    "ORU^R01",
                    1,
                    named,
                    obx("Zebrastripe", "Zebrastripe", "Zebulon", f14="ZEBRA77"),
                    control_id="ZEBRA77",
                ),
                message("Zebrastripe^ZEBRA77", "ZEBRA77", named),
                message("ORU^R01", 1, named).replace(b"Zebulon", b"Zeb\xfflon"),
                named.encode(),
            ):
                wire.exchange(raw)
            for body in (
                patient("ZEBRA77", birthDate="Zebrastripe"),
                observation("ZEBRA77", 1, status="Zebrastripe"),
                {"resourceType": "Zebrastripe"},
            ):
                http.post("/fhir", json=body)
            for path in (
                "/patient?id=ZEBRA77",
                "/patient?id=ZEBRA78&days=Zebulon",
                "/fhir/Patient/ZEBRA77",
                "/Zebrastripe",
            ):
                http.get(path)
            with Wire(int(server.url.rpartition(":")[2])) as misdirected:
                misdirected.socket.sendall(b"\x0b" + named.encode() + b"\r\n\r\n")
            wait_for(
                lambda: all(
                    it in (folder / "serve.log").read_text()
                    for it in ("to fhir refused", "to lis failed", "polling of")
                )
            )
            metrics = http.get("/metrics").text + http.get("/health").text
    log = (folder / "serve.log").read_text()
    assert "zeb" not in (log + metrics).lower()
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info", "warning"}
    assert all(
        f"wardwire_{it}" in metrics
        for it in ("dead_letters 1", "feed_heard_timestamp_seconds{", "backlog_seconds", "unmapped_codes")
    )


def cards(ward, patient_id="p1", headers=None, **more):
    ward.worker.close()
    with serving(Service(ward.site, ward.clock), Ports(0, 0)) as ports:
        base = f"http://127.0.0.1:{ports.http}/cds-services"
        (service,) = httpx.get(base, headers=headers and headers("")).raise_for_status().json()["services"]
        call = {"hook": service["hook"], "hookInstance": "1", "context": {"patientId": patient_id}} | more
        return httpx.post(
            f"{base}/{service['id']}", json=call, headers=headers and headers(f"/{service['id']}")
        ).json()["cards"]


def test_cds_hooks_shows_only_results_that_are_live_and_current(ward):
    fhir_course(ward, "fhir")
    (card,) = cards(ward)
    assert card["summary"].startswith(f"TEST. Postoperative ileus: {100 * ward.decisions()[0].result.probability:.1f}%")
    assert (cards(ward, "p2"), card["uuid"].replace("-", "")) == ([], ward.decisions()[0].id)
    Roster(ward.site).shadow("ileus", None)
    assert cards(ward) == []
    assert ward.assessments[0]["occurrenceDateTime"] == stamp(4)


def test_cds_hooks_finds_an_hl7_patient_by_prefetch_and_shows_distress_only_if_named(make_ward):
    ward = make_ward('[identity.authorities]\nGENHOSP = ["http://genhosp.example/mrn"]')
    history(ward)
    ward.feed(NOON, visit(0))
    prefetch = {"prefetch": {"patient": patient()}}
    assert cards(ward, **prefetch) == []
    (ward.folder / "ehr.json").write_text(json.dumps(jwks("ES384")))
    ward.restart(
        '[cds_hooks]\nmodels = ["distress"]\nissuer = "ehr"\nkeys = "ehr.json"\nurl = "https://wardwire.example"'
    )

    def signed(path, issuer="ehr"):
        claims = {"iss": issuer, "aud": f"https://wardwire.example/cds-services{path}", "exp": time.time() + 60}
        return bearer(jwt.encode(claims, KEYS["ES384"], "ES384", {"kid": "k1"}))

    assert [it["summary"][-10:] for it in cards(ward, headers=signed, **prefetch)] == ["high rank."]
    assert cards(ward, "p2", headers=signed, **prefetch) == []
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        cards(ward, headers=lambda path: signed(path, "stranger"))
    token = tokens.add(ward.site, tokens.Holder("nurse", "viewer"))
    assert cards(ward, headers=lambda _: bearer(token), **prefetch) == []
