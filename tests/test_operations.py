"""Backups, moves, retention and the purge of a patient."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy.exc import OperationalError

from tests.builders import at, merge, message, obx, order, pid, pulse, result, stamp, troponin
from tests.processes import json_lines, run
from tests.test_ileus import operate, run_until, said
from wardwire.engine import backups, explaining, repairs, retention
from wardwire.engine.charts import NotFound, read_history
from wardwire.engine.connections import SiteError
from wardwire.engine.site import Site
from wardwire.engine.status import status
from wardwire.engine.store import journal
from wardwire.engine.store.database import Database
from wardwire.timeline.documents import fact_document

STORED = Path(__file__).parent.parent / "fixtures" / "sites"


def raw_messages(ward):
    with ward.site.database.read() as connection:
        return [it.raw for it in journal.fetch(connection, range(100))]


@pytest.mark.both_databases
def test_after_a_restore_nothing_is_sent_twice_or_late_and_scoring_goes_on(ward, database, tmp_path, monkeypatch):
    operate(ward)
    ward.feed(4, pulse(4), troponin(1, 90), order(4, "1"), deliver=False)
    ward.accept(4.1, order(4.1, "2"))
    run("backup", tmp_path / "site.tar.gz", "--site", ward.folder)
    ward.feed(4.2, lost := order(4.2, "3"))
    assert (len(ward.instructions), said(ward)) == (3, [stamp(4)])

    monkeypatch.setattr(Site, "now", lambda *_: at(4.3))
    backups.restore(tmp_path / "site.tar.gz", tmp_path / "restored", database())
    ward.folder = tmp_path / "restored"
    ward.restart()
    ward.feed(4.3, lost)
    assert (len(ward.instructions), said(ward), ward.status()["dead_letters"]) == (3, [stamp(4)], 4)
    ward.feed(8, pulse(8), order(8, "4"))
    assert (len(ward.instructions), said(ward)) == (4, [stamp(4), stamp(8)])
    assert explaining.explain_result(ward.site, ward.assessments[0]["id"])[0]["reproduced"]


def test_a_backup_is_not_written_over_and_a_broken_one_makes_no_site(ward, tmp_path):
    backups.backup(ward.site, path := tmp_path / "site.tar.gz")
    assert "never written over" in run("backup", path, "--site", ward.folder, status=2).stderr
    assert "already a site" in run("restore", path, ward.folder, status=2).stderr
    path.write_bytes(path.read_bytes()[:-20_000])
    assert "not a whole Wardwire backup" in run("restore", path, tmp_path / "new", status=2).stderr
    assert not (tmp_path / "new").exists()


def test_a_site_moves_to_postgresql_with_its_queue_and_carries_on(ward, postgres, monkeypatch):
    operate(ward)
    ward.feed(4, pulse(4), deliver=False)
    before = ward.status(), ward.timeline().facts, ward.decisions()
    ward.close()
    monkeypatch.setenv("SITE_DATABASE", postgres.new_database())
    run("move", "--to", "env:SITE_DATABASE", "--site", ward.folder)
    ward.restart()
    assert (ward.site.database.is_shared, (ward.status(), ward.timeline().facts, ward.decisions())) == (True, before)
    run_until(ward, 8, 5)
    assert said(ward) == [stamp(4), stamp(8)]
    assert (
        "already holds a site"
        in run("init", ward.folder / "x", "--timezone", "UTC", "--database", "env:SITE_DATABASE", status=2).stderr
    )


@pytest.mark.both_databases
def test_retention_keeps_what_a_retained_decision_cites_and_what_is_held(make_ward):
    operate(ward := make_ward("[retention]\nmessage_days = 7\ndecision_days = 30"))
    ward.feed(4, cited := pulse(4), other := result(4, obx(1, "X^Other^L"), filler="X"), held := b"not a message")
    facts = ward.timeline().facts
    assert retention.prune(ward.site, at(24 * 6)) == (0, 0)
    retention.prune(ward.site, at(24 * 8))
    assert [it in raw_messages(ward) for it in (cited, other, held)] == [True, False, True]
    assert explaining.explain_result(ward.site, ward.decisions()[0].id)[0]["reproduced"]
    retention.prune(ward.site, at(24 * 31))
    assert ([it for it in raw_messages(ward) if it], ward.decisions(), ward.timeline().facts) == ([held], [], facts)
    ward.feed(5, other)
    assert ward.status()["resent"] == 1
    with pytest.raises(SiteError, match="would lose the facts"):
        list(repairs.rebuild(ward.site))


@pytest.mark.both_databases
def test_a_purge_leaves_nothing_of_one_patient_and_all_of_another(ward):
    gone = {"patient": "GONE1^^^GENHOSP^MR~ACCOUNT9^^^GENHOSP^AN"}
    operate(ward, person={"f5": "Forgettable"}, **gone)
    ward.feed(
        4,
        pulse(4, **gone),
        troponin(1, 90, **gone),
        order(4, **gone),
        troponin(1, 5),
        troponin(2, 7, patient="GONE2"),
        deliver=False,
    )
    ward.feed(4.1, merge(4.1, "GONE2", "GONE1"), message("ORU^R01", "no time", pid("GONE2")), deliver=False)
    assert retention.purge(ward.site, "GENHOSP|GONE2") == 8
    with pytest.raises(NotFound):
        ward.timeline("GENHOSP|GONE1")
    ward.wait_until(8)
    assert (ward.values(), ward.decisions(), ward.instructions, ward.held()) == ([5], [], [], [])
    stored = b"".join([*raw_messages(ward), *(path.read_bytes() for path in ward.folder.glob("wardwire.db*"))])
    assert [word for word in (b"Forgettable", b"ACCOUNT9", b"GONE2") if word in stored] == []
    assert len(list(repairs.rebuild(ward.site))) == 1


@pytest.mark.parametrize("backup", sorted(STORED.glob("*.tar.gz")), ids=lambda it: it.name)
@pytest.mark.parametrize("how", ["restored", "unpacked"])
def test_a_site_that_a_release_stored_opens_whole(backup, how, tmp_path):
    expected, folder = (
        json.loads(backup.with_name(backup.name.replace(".tar.gz", ".json")).read_text()),
        tmp_path / "site",
    )
    backups.restore(backup, folder) if how == "restored" else shutil.unpack_archive(backup, folder, filter="data")
    with closing(Site.open(folder)) as site:
        assert {name: status(site)[name] for name in expected["counts"]} == expected["counts"]
        for name, facts in expected["timelines"].items():
            found = [fact_document(name, it) for it in read_history(site, name).timeline().facts]
            assert [[it[key] for key in ("kind", "concept", "value", "observed_at")] for it in found] == facts
        assert [explaining.explain_result(site, it)[0]["reproduced"] for it in expected["results"]] == [True] * 4
    assert len(json_lines(run("models", "list", "--json", "--site", folder))) == 4


def test_no_other_process_writes_between_a_commit_and_its_checkpoint(ward):
    path = ward.folder / "wardwire.db"
    with closing(Database(path, lock_seconds=0.05)) as other:
        with ward.site.database.write() as connection:
            connection.connection.driver_connection.commit()  # SQLite's own lock is free from here on
            with pytest.raises(OperationalError, match="locked"), other.write():
                pass
        with other.write() as connection:
            assert journal.last_seq(connection) == 0
