"""The store, the worker and the outbox, when things go wrong."""

import logging
import shutil

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from tests.builders import adt, merge, message, observation, obx, order, patient, pid, pulse, result, surgery, troponin
from wardwire.adapters.outbound import Receipt
from wardwire.engine import courier, filing, repairs
from wardwire.engine.charts import read_history
from wardwire.engine.config import parse_config
from wardwire.engine.connections import SiteError
from wardwire.engine.registry import check_suits
from wardwire.engine.replay import Story
from wardwire.engine.site import Site
from wardwire.engine.store.database import SchemaError
from wardwire.mappings.catalogue import shipped
from wardwire.models.bundle import STARTERS, Bundle, BundleError
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import parse_iso

pytestmark = pytest.mark.both_databases


def test_the_migrations_make_the_schema_that_the_tables_declare(ward):
    with ward.site.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        asking = "SHOW synchronous_commit" if ward.site.database.is_shared else "PRAGMA synchronous"
        assert connection.exec_driver_sql(asking).scalar() in ("on", 2)


def test_a_database_from_a_later_release_is_not_opened(ward):
    with ward.site.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SchemaError, match="from a later release"):
        Site.open(ward.folder)


def test_what_was_acknowledged_before_a_stop_is_worked_through_after_it(ward):
    ward.accept(6, troponin(1, 90), order(6))
    assert (ward.status()["backlog"], ward.instructions) == (2, [])
    ward.restart()
    ward.wait_until(6.1)
    assert (ward.status()["backlog"], len(ward.instructions)) == (0, 1)


def test_production_scores_in_shadow_and_sends_nothing(make_ward):
    ward = make_ward(is_test=False)
    ward.feed(1, surgery(0.1), pulse(1), troponin(1, 90), order(1))
    ward.wait_until(4)
    assert [type(decision.result).__name__ for decision in ward.decisions()] == ["Dilution", "Risk"]
    assert (ward.instructions, ward.assessments) == ([], [])


@pytest.mark.parametrize("name", ["network.onnx", "weights.safetensors", "manifest.json"])
def test_a_damaged_bundle_is_refused(ward, name):
    (path,) = ward.folder.glob(f"models/dilution/*/{name}")
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        ward.restart()


def test_a_bundle_for_other_features_is_refused(ward, tmp_path):
    manifest = shutil.copytree(STARTERS / "dilution", tmp_path / "old") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"feature_version": 1', '"feature_version": 2'))
    with pytest.raises(BundleError, match="trained on other features"):
        check_suits(ward.site.models["dilution"], Bundle.load(manifest.parent), shipped())


def test_a_message_that_breaks_filing_is_set_aside_and_blocks_nothing(ward, monkeypatch, caplog):
    def choke(register, chart, *rest, real=filing.register_chart):
        if chart.identifiers[0].alias.value == "POISON":
            raise KeyError("POISON")
        return real(register, chart, *rest)

    monkeypatch.setattr(filing, "register_chart", choke)
    with caplog.at_level(logging.ERROR):
        ward.feed(3, result(1, obx(1)), result(2, obx(2), patient="POISON"), result(3, obx(3)))
    assert (ward.values(), ward.status()["quarantined"]) == ([1, 3], 1)
    assert "KeyError" in caplog.text
    assert "POISON" not in caplog.text + ward.held()[0]
    monkeypatch.undo()
    repairs.reprocess(ward.site, [2])
    assert ward.values("GENHOSP|POISON") == [2]


def test_a_model_that_throws_gives_not_scored_and_the_other_model_goes_on(ward, monkeypatch):
    monkeypatch.setattr(ward.site.models["ileus"], "conclude", lambda *_: 1 / 0)
    ward.feed(4, surgery(0.1), pulse(1), troponin(1, 90), order(4))
    assert (ward.assessments[-1]["note"][0]["text"], len(ward.instructions)) == (
        "Not scored, because the model failed.",
        1,
    )


def test_a_failed_delivery_is_repeated_with_the_same_bytes_and_a_refused_one_is_not(ward, monkeypatch):
    monkeypatch.setattr(courier, "_pause", lambda failures: 0)
    tried, replies = [], iter(["failed", "failed", "accepted", "refused"])
    monkeypatch.setattr(ward.lis, "send", lambda payload, in_doubt: tried.append(payload) or Receipt(next(replies)))
    ward.feed(6, troponin(1, 90), order(6), order(6, "2"))
    assert (len(tried), len(set(tried[:3]))) == (4, 1)
    assert ward.status()["deliveries"] == {"lis refused": 1, "lis sent": 1}


def test_an_instruction_whose_reply_was_lost_is_taken_back_all_the_same(ward, monkeypatch):
    ward.feed(6, troponin(1, 90), order(6), deliver=False)
    with monkeypatch.context() as broken:
        broken.setattr(courier, "_pause", lambda failures: 0)
        broken.setattr(ward.lis, "send", lambda payload, in_doubt: Receipt("failed"))
        ward.couriers[0].step()
    ward.feed(6.1, troponin(6.1, 90, status="W", drawn=1))
    assert ward.instructions == [("P1", "^1^:^1")]


def test_a_refused_message_is_taken_once_the_senders_settings_are_right(ward):
    latin = result(1, obx(88.4, "2160-0^Creatinine^LN", "µmol/L")).decode().encode("latin-1")
    ward.feed(1, latin, latin)
    assert (ward.status()["received"], ward.status()["quarantined"]) == (1, 1)
    ward.restart('[sources.LAB]\nencoding = "latin-1"')
    assert repairs.reprocess(ward.site, [1]) == {1: []}
    assert (ward.values(), ward.status()["received"], ward.held()) == ([pytest.approx(1, abs=0.001)], 1, [])


def test_a_rebuild_gives_the_same_timelines_and_sends_nothing(ward):
    ward.feed(6, adt("A01", 0), troponin(1, 90, patient="2002"), merge(2, "2002", "1001"), order(6), b"junk")
    ward.feed(7, patient(), observation("o1", 1), result(7, obx(4), obx(5, status="?")))
    ward.ingest(observation("o2", 2))
    repairs.dismiss(ward.site, [5])

    def state():
        counts = {name: total for name, total in ward.status().items() if name != "notes"}
        return ward.timeline().facts, ward.timeline("Patient/p1").facts, counts, len(ward.instructions)

    before = state()
    assert len(list(repairs.rebuild(ward.site))) == 8
    ward.restart()
    ward.wait_until(7.1)
    assert state() == before


def test_a_rebuild_takes_up_a_corrected_time_zone(ward):
    ward.ingest(message("ORU^R01", "20260301120000", pid(), obx(4)))
    wrong = ward.facts()[0].observed_at
    ward.restart('[sources.LAB]\ntimezone = "Etc/GMT-2"')
    list(repairs.rebuild(ward.site))
    assert [fact.observed_at - wrong for fact in ward.facts()] == [-2 * 3600 * 10**6]


def test_every_fault_in_the_config_is_reported_by_its_place():
    with pytest.raises(SiteError) as error:
        parse_config('timezone = "Mars/Olympus"\n[lis]\naddress = "lis"\n[sources.LAB]\nencodng = "x"', "wardwire.toml")
    assert str(error.value).splitlines() == [
        "wardwire.toml: timezone: invalid timezone: Mars/Olympus",
        'wardwire.toml: lis.address: "lis" is not HOST:PORT',
        "wardwire.toml: sources.LAB.encodng: is not a known setting",
    ]


def test_a_replay_knows_a_diagnosis_from_the_end_of_its_stay_though_it_was_imported_first(ward):
    """Public data is dated in the future, where the time of the import would be long before the stay."""
    about = {"subject": {"reference": "Patient/p1"}}
    coded = {"code": {"coding": [{"system": "http://hl7.org/fhir/sid/icd-10-cm", "code": "Z66"}]}}
    period = {"start": "2150-01-01T00:00:00Z", "end": "2150-01-09T00:00:00Z"}
    ward.ingest(
        patient(), {"resourceType": "Condition", "id": "c", "encounter": {"reference": "Encounter/e"}} | about | coded
    )
    ward.ingest({"resourceType": "Encounter", "id": "e", "status": "finished", "period": period} | about)
    history = Story(read_history(ward.site, "Patient/p1")).history
    moments = (AsOf(parse_iso(f"2150-01-{day}T00:00:00Z", None).at) for day in ("05", "10"))
    assert [len(history.timeline(it).of_kind("condition")) for it in moments] == [0, 1]
