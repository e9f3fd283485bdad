import gzip
import json

import httpx
import pytest

from tests.builders import bundle, message, observation, obx, patient, pid, result, troponin
from tests.processes import json_lines, run, serve


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    path = tmp_path_factory.mktemp("simulated") / "feed.hl7"
    path.write_text(run("simulate", "--patients", 8).stdout)
    return path


def test_the_demo_shows_both_kinds_of_result_arriving(tmp_path):
    shown = run("demo", cwd=tmp_path).stdout
    assert "OML^O33         dilute 1:5" in shown
    assert "RiskAssessment  Postoperative ileus: " in shown
    assert list(tmp_path.iterdir()) == []


def test_convert_prints_the_documented_fact(tmp_path):
    obr = "OBR|1||F1|TNI|||20260301105500"
    (tmp_path / "m.hl7").write_bytes(
        message("ORU^R01", "20260301113102", pid(), obr, obx(">^40000", "10839-9^^LN", "ng/L", kind="SN"))
    )
    fact = json_lines(run("convert", tmp_path / "m.hl7", "--timezone", "America/Chicago"))[-1]
    assert list(fact.items())[:12] == [
        *(("patient", "GENHOSP|1001"), ("kind", "observation"), ("concept", "troponin_i"), ("code", "10839-9")),
        *(("system", "http://loinc.org"), ("value", 40.0), ("comparator", ">"), ("unit", "ng/mL"), ("text", None)),
        *(("status", "final"), ("observed_at", "2026-03-01T16:55:00Z"), ("known_at", "2026-03-01T17:31:02Z")),
    ]


def test_convert_reads_each_form_of_file_and_names_the_line_of_what_it_refuses(tmp_path):
    lines = [json.dumps(observation("a", 1, 1)), "", "{broken", json.dumps(observation("b", 2, 2))]
    (tmp_path / "1.ndjson.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    (tmp_path / "2.json").write_text(json.dumps(bundle(observation("c", 3, 3)), indent=1), "utf-8-sig")
    (tmp_path / "3.json").write_text(json.dumps([observation("d", 4, 4), patient()]))
    (tmp_path / "4.txt").write_bytes(result(5, obx(5), obx(6, f14="soon")).replace(b"\r", b"\n"))
    (tmp_path / "5.hl7.gz").write_bytes(gzip.compress(troponin(1, 1))[:-9])
    (tmp_path / "README").write_text("not a message")
    done = run("convert", tmp_path, status=1)
    facts = [fact for fact in json_lines(done) if fact["kind"] == "observation"]
    assert [fact["value"] for fact in facts] == [1, 2, 3, 4, 5]
    assert facts[0]["patient"] == "http://genhosp.example/mrn|1001"
    for expected in (
        "1.ndjson.gz line 3: not valid JSON",
        "4.txt line 5: OBX[2]-14: is not a time",
        "5.hl7.gz: cannot be read",
    ):
        assert expected in done.stderr


def test_simulated_surgeries_get_probabilities_that_an_independent_server_accepts(simulated, medplum):
    results = json_lines(run("score", simulated))
    risks = [it for it in results if "prediction" in it]
    assert len({it["subject"]["identifier"]["value"] for it in risks}) == 4
    assert {it["resourceType"] for it in results} == {"RiskAssessment", "ServiceRequest"}
    for it in results[::5]:
        assert httpx.put(f"{medplum}/{it['resourceType']}/{it['id']}", json=it).is_success


def test_score_does_not_depend_on_the_order_of_the_files(simulated, tmp_path):
    messages = simulated.read_text().split("\n\n")
    (tmp_path / "reversed.hl7").write_text("\n".join(reversed(messages)))
    results = [sorted(run("score", path).stdout.splitlines()) for path in (simulated, tmp_path / "reversed.hl7")]
    assert results[0] == results[1] != []


def test_send_then_ingest_of_the_same_file_adds_nothing(simulated, tmp_path):
    run("init", tmp_path, "--timezone", "UTC", "--test")
    with serve(tmp_path) as server:
        sent = run("send", simulated, "--mllp", f"127.0.0.1:{server.mllp_port}").stdout.split()[0]
        assert f"{sent} read, {sent} seen before" in run("ingest", simulated, "--site", tmp_path).stdout
    assert server.process.returncode == 0
    assert "Connection refused" in run("send", simulated, "--mllp", f"127.0.0.1:{server.mllp_port}", status=1).stderr


def test_timeline_shows_what_was_known_at_a_time(tmp_path):
    run("init", tmp_path, "--timezone", "Europe/Paris")
    (tmp_path / "m.hl7").write_bytes(troponin(1, 5) + troponin(3, 7, status="C", drawn=1))
    run("ingest", "m.hl7", cwd=tmp_path)

    def values(*options):
        return [it["value"] for it in json_lines(run("timeline", "GENHOSP|1001", "--json", *options, cwd=tmp_path))[1:]]

    assert [values(), values("--as-of", "2026-03-01T03:30"), values("--versions")] == [[7], [5], [5, 7]]
    assert "troponin_i  7 ng/mL" in run("timeline", "1001", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["status"], "is not a site"),
        (["convert", "missing.hl7"], "does not exist"),
        (["init", "a", "--timezone", "Central"], "is not a time zone"),
        (["init", "a", "--timezone", "UTC", "--lis", "nowhere"], "is not HOST:PORT"),
        (["score", ".", "--model", "sepsis"], 'there is no model "sepsis"'),
    ],
)
def test_a_wrong_call_exits_with_2_and_changes_nothing(tmp_path, arguments, text):
    assert text in " ".join(run(*arguments, cwd=tmp_path, status=2).stderr.replace("│", " ").split())
    assert list(tmp_path.iterdir()) == []


def test_init_does_not_overwrite_a_site(tmp_path):
    run("init", tmp_path, "--timezone", "UTC")
    assert "already a site" in run("init", tmp_path, "--timezone", "UTC", "--test", status=2).stderr
    assert json_lines(run("status", "--json", "--site", tmp_path))[0]["site"] == "production"
