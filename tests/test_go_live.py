"""The go-live guide, command by command, at a production site."""

import csv
import json
import re
import shutil
import time
from contextlib import closing

import pytest
from distributed import LocalCluster

from tests.analyzers import factor_in
from tests.builders import T0, order, troponin
from tests.processes import Wire, json_lines, run, serve, settled
from wardwire.engine.site import Site
from wardwire.engine.training import trained_on
from wardwire.simulator import hospital, receivers
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.instants import DAY, HOUR

pytestmark = pytest.mark.xdist_group("go_live")


def bundle_in(done):
    return re.search(r"^bundle (\w{12})", done.stdout, re.M)[1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go-live")
    events = hospital.simulate(cardiac=700, surgical=0, seed=5, start=hospital.START - 400 * DAY)
    # Here alone, the simulator's feed is not marked as test data.
    feed = hospital.speak(events, "hl7", DIALECTS["standard"], is_test=False)
    (folder / "history.hl7").write_bytes(b"\n".join(raw for _, raw in feed))
    run("init", folder / "site", "--timezone", "UTC")
    run("ingest", folder / "history.hl7", "--site", folder / "site")
    done = run("train", "dilution", "--held-out", 0.5, "--jobs", 1, "--site", folder / "site")
    assert all(step in done.stdout for step in ("With a decision due", "Trained on", "rule auroc", "garson"))
    return folder / "site", bundle_in(done)


@pytest.fixture
def site(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "site")


def test_from_history_to_a_delivered_result_and_back(trained, site, monkeypatch):
    def models(*arguments, status=0):
        done = run("models", *arguments, "--site", site, status=status)
        return done.stdout + done.stderr

    def instructions_for(patient):
        now, before = (time.time() * 1e6 - T0) / HOUR, len(received)
        for raw in (troponin(now, 90, drawn=now - 4, patient=patient), order(now, patient, patient=patient)):
            assert "MSA|AA" in wire.exchange(raw)
        settled(site)
        return [factor_in(it) for it in received[before:]]

    bundle, received, approver = trained[1], [], ("--approver", "Lab director")
    with receivers.lis(received.append) as lis:
        monkeypatch.setenv("WARDWIRE_LIS__ADDRESS", lis)
        with serve(site) as server, Wire(server.mllp_port) as wire:
            assert "trained on simulated patients" in models("promote", "ileus", *approver, status=1)
            assert "has no report from this site" in models("promote", "dilution", bundle, *approver, status=1)
            run("backtest", "dilution", "--jobs", 1, "--site", site)
            models("shadow", "dilution", bundle)
            assert instructions_for("A") == []
            assert "needs --approver" in models("promote", "dilution", status=1)
            with monkeypatch.context() as stricter:
                stricter.setenv("WARDWIRE_MODELS", '{"dilution": {"criteria": {"min_auroc": 1}}}')
                assert "not met" in models("promote", "dilution", *approver, status=1)
            models("promote", "dilution", *approver)
            assert instructions_for("B") == [5]
            assert "in shadow" in models("rollback", "dilution")
            assert instructions_for("C") == []

    assert "approved by Lab director on report" in models("show", "dilution")
    (result,) = json_lines(run("explain", "B", "--json", "--site", site))[0]["results"]
    (account,) = json_lines(run("explain", result["id"], "--json", "--site", site))
    assert (account["reproduced"], account["bundle"], account["deliveries"][0]["state"]) == (True, bundle, "sent")
    assert [it["type"] for it in account["messages"]] == ["ORU^R01", "ORM^O01"]


def test_a_backtest_on_two_dask_workers_equals_the_local_one(trained, site):
    run("backtest", "dilution", "--jobs", 1, "--out", site / "local", "--site", site)
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        run("backtest", "dilution", "--dask", cluster.scheduler_address, "--out", site / "dask", "--site", site)
        assert cluster.scheduler.n_tasks >= 2
    for name in ("report.json", "report.html", "predictions.csv"):
        assert (site / "dask" / name).read_bytes() == (site / "local" / name).read_bytes()

    report = json.loads((site / "local" / "report.json").read_text())
    with closing(Site.open(site)) as opened:
        seen = trained_on(opened, trained[1])
    assert report["attrition"][-1]["patients"] + len(seen) == report["attrition"][-2]["patients"]
    with (site / "local" / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == report["attrition"][-1]["decisions"]
    page = (site / "local" / "report.html").read_text()
    assert not re.search(r"<script|src=|href=", page)
    assert not any(alias.value in page for alias in seen)


def test_too_few_events_is_insufficient_evidence_and_no_figures(site):
    done = run("backtest", "dilution", "--until", "2025-01-28", "--out", site / "early", "--site", site, status=1)
    assert "insufficient evidence" in done.stdout
    assert json.loads((site / "early" / "report.json").read_text())["metrics"] is None
    assert "not a pass" in run("models", "promote", "dilution", bundle_in(done), "--site", site, status=1).stderr


def test_training_is_seeded_and_a_warm_start_remembers_whom_its_parent_saw(trained, site):
    def train(*options):
        return bundle_in(run("train", "dilution", *options, "--jobs", 1, "--site", site))

    assert train("--held-out", 0.5) == trained[1]
    child = train("--from", trained[1], "--split", "time")
    with closing(Site.open(site)) as opened:
        assert trained_on(opened, child) > trained_on(opened, trained[1])
    assert f"started from bundle {trained[1]}" in run("models", "show", "dilution", child, "--site", site).stdout


def test_the_turnaround_report_compares_three_ways_of_working(site):
    (report,) = json_lines(run("lab", "turnaround", "--json", "--site", site))
    none, rule, model = (report["policies"][it] for it in ("no_model", "rule", "model"))
    assert (none["reruns_avoided"], none["needless_dilutions"], none["minutes_saved"]) == (0, 0, 0)
    assert all(it["reruns_avoided"] > it["needless_dilutions"] > 0 for it in (rule, model))
    assert model["over_range_median"] < none["over_range_median"]
