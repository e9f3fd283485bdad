"""Resources on their way in, from two independent FHIR servers."""

import itertools
import json
import secrets
import ssl
import subprocess
import time
from contextlib import closing, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import jwt
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.builders import coded, observation, patient, resource
from tests.conftest import lacking
from tests.processes import free_port, json_lines, new_site, run, serve, settled, wait_for
from tests.proxy import http_server, proxy
from wardwire.adapters.fhir import fetching
from wardwire.adapters.fhir.access import Credentials, ServerError
from wardwire.adapters.fhir.client import FhirClient
from wardwire.engine.charts import NotFound, read_history
from wardwire.engine.connections import Remote, Tls
from wardwire.engine.site import Site
from wardwire.timeline.instants import HOUR

pytestmark = pytest.mark.xdist_group("sekmet")
SEKMET = Path(__file__).parent.parent / ".venv-sekmet" / "bin" / "sekmet"
KEYS = {"RS384": rsa.generate_private_key(65537, 2048), "ES384": ec.generate_private_key(ec.SECP384R1())}
STATIC = {"Authorization": "Bearer static"}


def pem(key):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def jwks(name):
    return {
        "keys": [
            jwt.get_algorithm_by_name(name).to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": "k1", "alg": name}
        ]
    }


@pytest.fixture(scope="module")
def sekmet(tmp_path_factory):
    if not SEKMET.exists():
        lacking("SEKMET is not installed; `make test` installs it")
    folder, port = tmp_path_factory.mktemp("sekmet"), free_port()
    url, clients = f"http://127.0.0.1:{port}/fhir", [{"client_id": name, "jwks": jwks(name)} for name in KEYS]
    access = {"types": ["bearer", "smart"], "tokens": ["static"], "smart_clients": clients, "token_lifetime": 2}
    settings = {
        "base_url": url,
        "host": "127.0.0.1",
        "port": port,
        "simulator": {"enabled": False},
        "server_auth": access,
    }
    (folder / "sekmet.yaml").write_text(json.dumps(settings))

    def is_up():
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/metadata").is_success

    with subprocess.Popen(
        [SEKMET, "serve", "--config", "sekmet.yaml"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(is_up)
            yield url
        finally:
            server.kill()


def put(server, *resources):
    for it in resources:
        httpx.put(f"{server}/{it['resourceType']}/{it['id']}", json=it, headers=STATIC).raise_for_status()


def smart_site(folder, sekmet, settings):
    new_site(
        folder,
        f'[servers.ehr]\nurl = "{sekmet}"\nclient_id = "ES384"\nprivate_key = "file:key.pem"\nkey_id = "k1"\n'
        + settings,
    )
    (folder / "key.pem").write_text(pem(KEYS["ES384"]))
    return folder


def values(folder, name):
    with closing(Site.open(folder)) as site, suppress(NotFound):
        return sorted(it.value for it in read_history(site, f"Patient/{name}").timeline().of_kind("observation"))


@pytest.mark.parametrize("name", KEYS)
def test_smart_backend_services_gets_a_token_and_renews_it(sekmet, name):
    client = FhirClient(
        sekmet, Credentials(client_id=name, private_key=pem(KEYS[name]), key_id="k1", scope="system/*.read")
    )
    assert client.request("GET", "Patient").status_code == 200
    time.sleep(2.1)
    assert client.request("GET", "Patient").status_code == 200
    client._tokens._token = "revoked"
    assert client.request("GET", "Patient").status_code == 200
    assert FhirClient(sekmet).request("GET", "Patient").status_code == 401


@pytest.mark.parametrize("payload", ["--payload", "--no-payload"])
def test_a_subscription_brings_a_result_long_before_the_next_poll(sekmet, tmp_path, payload):
    name = secrets.token_hex(4)
    folder = smart_site(tmp_path / "site", sekmet, 'poll_seconds = 3600\ntypes = ["Observation"]\nscope = "system/*.*"')
    put(sekmet, patient(name, name), observation(f"{name}a", 1, 1, patient=name))
    with serve(folder) as server:
        wait_for(lambda: values(folder, name) == [1])
        for _ in range(2):
            run("fhir", "subscribe", "ehr", "--url", server.url, payload, "--site", folder)
        put(sekmet, observation(f"{name}b", 2, 2, patient=name))
        wait_for(lambda: values(folder, name) == [1, 2], 20)
        assert httpx.post(f"{server.url}/sources/ehr/fhir").status_code == 401
    made = [it["resource"] for it in httpx.get(f"{sekmet}/Subscription", headers=STATIC).json()["entry"]]
    assert len([it for it in made if server.url in it["channel"]["endpoint"]]) == 1
    with closing(Site.open(folder)) as site, site.database.read() as connection:
        origins = connection.exec_driver_sql("SELECT origin FROM journal ORDER BY seq").scalars().all()
    assert origins[-1] == {"--payload": "http", "--no-payload": "poll"}[payload]


def test_a_bulk_export_is_imported_as_history(sekmet, tmp_path):
    folder = smart_site(tmp_path / "site", sekmet, 'types = ["Patient", "Observation"]')
    put(sekmet, patient("bulk", "77"), *(observation(f"bulk{it}", it, it, patient="bulk") for it in (1, 2, 3)))
    run("fhir", "export", "ehr", "--site", folder)
    facts = json_lines(run("timeline", "77", "--json", "--site", folder))
    assert [(it["value"], it["known_at"][:10]) for it in facts[1:]] == [(it, "2026-03-01") for it in (1, 2, 3)]


def test_entering_a_cohort_fetches_the_patients_history_and_scores_them(sekmet, tmp_path):
    def ago(hours):
        return (datetime.now(UTC) - timedelta(hours=hours)).isoformat(timespec="seconds")

    folder = smart_site(tmp_path / "site", sekmet, "poll_seconds = 0")
    vital = {
        "effectiveDateTime": ago(3),
        "category": [coded("vital-signs", "http://terminology.hl7.org/CodeSystem/observation-category")],
    }
    put(sekmet, patient("cohort", "88"), observation("cohort1", 0, 90, "8867-4", "/min", patient="cohort") | vital)
    done = {
        "status": "completed",
        "code": coded("43075005", "http://snomed.info/sct"),
        "performedPeriod": {"start": ago(8), "end": ago(5)},
    }
    with serve(folder) as server:
        httpx.post(
            f"{server.url}/sources/ehr/fhir/Procedure", json=resource("Procedure", "x", "cohort", **done)
        ).raise_for_status()
        wait_for(lambda: settled(folder)["decisions"].get("ileus risk"))
    assert values(folder, "cohort") == [90]


def test_polling_through_faults_and_a_kill_misses_nothing(medplum, tmp_path):
    name, faults = secrets.token_hex(4), itertools.chain(["drop", "", 429, 500, "", "stall"], itertools.repeat(""))
    with proxy(medplum, lambda *_: next(faults)) as url:
        settings = f'[servers.ehr]\nurl = "{url}"\npoll_seconds = 0.2\ntimeout_seconds = 0.4\ntypes = ["Observation"]'
        folder, numbers = new_site(tmp_path / "site", settings), iter(range(1000))
        for _ in range(2):
            with serve(folder) as server, httpx.Client() as client:
                for number in itertools.islice(numbers, 220):
                    client.put(
                        f"{medplum}/Observation/{name}{number}",
                        json=observation(f"{name}{number}", number / 9, number, "X", patient=name),
                    )
                wait_for(lambda last=number: values(folder, name) == list(range(last + 1)))
                server.process.kill()
    assert next(faults) == ""


def test_a_resource_that_an_update_shifts_onto_an_earlier_page_is_not_missed(medplum):
    name, taken = secrets.token_hex(4), []
    visits = [resource("Condition", f"{name}{it}", name) for it in range(205)]
    with httpx.Client() as client:
        for it in visits:
            client.put(f"{medplum}/Condition/{it['id']}", json=it).raise_for_status()

    def take(page):
        if not taken:
            put(medplum, visits[0] | {"note": [{"text": "changed"}]})
        taken.extend(json.loads(raw)["id"] for raw in page)

    fetching.poll(FhirClient(medplum), "Condition", time.time_ns() // 1000 - HOUR, take)
    assert {it["id"] for it in visits} <= set(taken)


@pytest.mark.parametrize(("severity", "found"), [("warning", 1), ("error", None)])
def test_an_operation_outcome_among_results_is_no_resource_and_an_error_fails_the_search(severity, found):
    entries = [
        {"resource": it} for it in (patient(), {"resourceType": "OperationOutcome", "issue": [{"severity": severity}]})
    ]
    with http_server(lambda *_: (200, {}, json.dumps({"resourceType": "Bundle", "entry": entries}).encode())) as url:
        pages = FhirClient(url).pages("Patient", [])
        assert len(next(pages)) == 1
        with nullcontext() if found else pytest.raises(ServerError, match="error among its results"):
            assert list(pages) == []


def test_a_token_goes_to_no_other_host_by_a_redirect_a_link_a_reference_or_a_file():
    heard = []
    with http_server(
        lambda _, path, headers, __: heard.append((path, headers["Authorization"])) or (200, {}, b"{}\n")
    ) as other:

        def answer(method, path, headers, body):
            assert headers["Authorization"] == "Bearer secret"
            drug = {"resourceType": "MedicationRequest", "medicationReference": {"reference": f"{other}/Medication/1"}}
            replies = {
                "/Linked": {"resourceType": "Bundle", "link": [{"relation": "next", "url": f"{other}/page"}]},
                "/MedicationRequest": {"resourceType": "Bundle", "entry": [{"resource": drug}]},
                "/status": {"transactionTime": "2026-01-01T00:00:00Z", "requiresAccessToken": True}
                | {"output": [{"url": f"{url}/Moved"}, {"url": f"{other}/file"}]},
            }
            special = {
                "/Moved": (307, {"Location": f"{other}/signed"}, b""),
                "/$export": (202, {"Content-Location": f"{url}/status"}, b""),
            }
            route = path.partition("?")[0]
            return special.get(route) or (200, {}, json.dumps(replies.get(route, {"resourceType": "Bundle"})).encode())

        with http_server(answer) as url:
            client = FhirClient(url, Credentials("secret"))
            assert len(list(fetching.history(client, "p1", print))) == 2
            for refused in (
                client.pages("Linked", []),
                client.pages("Moved", []),
                fetching.export(client, None, print).resources,
            ):
                with pytest.raises(ServerError, match=r"another host|HTTP 307"):
                    list(refused)
    assert heard == [("/signed", None)]


def test_mutual_tls_to_a_server(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("wardwire").private_key_and_cert_chain_pem.write_to_path(tmp_path / "ours.pem")
    with http_server(lambda *_: (200, {}, b"{}"), context) as url:
        assert (
            Remote(url=url, tls=Tls(ca="ca.pem", certificate="ours.pem")).client(tmp_path).json("GET", "metadata") == {}
        )
        for tls in (Tls(ca="ca.pem"), Tls(certificate="ours.pem")):
            with pytest.raises(ServerError):
                Remote(url=url, tls=tls).client(tmp_path).json("GET", "metadata")
