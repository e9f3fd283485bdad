"""What goes wrong around a running service. None of it may lose a message that was acknowledged."""

import gzip
import re
import resource
import shutil
import socket
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

from benchmarks.crash import trial
from tests.builders import obx, order, patient, pulse, result, stamp, troponin
from tests.conftest import lacking
from tests.processes import Wire, new_site, run, serve, settled, wait_for
from tests.test_ileus import operate, run_until, said
from wardwire.adapters.hl7v2.framing import frame
from wardwire.engine.clock import Clock
from wardwire.engine.faults import describe
from wardwire.engine.filing import Filer
from wardwire.engine.service import Service
from wardwire.simulator import receivers
from wardwire.web.server import Ports, serving


def test_kill_9_loses_nothing_and_repeats_nothing_on_either_database(postgres):
    found = trial({"": 4, postgres.new_database(): 3}, patients=4)
    assert [found[name] for name in ("kills", "lost", "duplicated", "timelines_equal")] == [7, 0, 0, True]
    assert found["results"] > 100


def test_the_sync_comes_between_the_message_and_its_ack(tmp_path):
    if not shutil.which("strace"):
        lacking("strace is needed to see the order of system calls")
    trace = tmp_path / "trace"
    command = ["strace", "-f", "-y", "-s", "4096", "-e", "trace=pwrite64,write,sendto,fsync,fdatasync", "-o", trace]
    with serve(new_site(tmp_path / "site"), wrapper=command) as server, Wire(server.mllp_port) as wire:
        for number in range(5):
            assert "MSA|AA" in wire.exchange(result(number, obx(4), control_id=f"sync{number}"))
        server.stop()
    calls = trace.read_text().splitlines()
    for number in range(5):
        written = next(at for at, call in enumerate(calls) if f"|sync{number}|" in call and "db-wal>" in call)
        acked = next(at for at, call in enumerate(calls) if f"MSA|AA|sync{number}" in call)
        assert any(re.search(r"sync\(\d+<.*db-wal>\) += 0|sync resumed>\) += 0", call) for call in calls[written:acked])


def test_a_locked_database_refuses_and_then_recovers(tmp_path):
    folder = new_site(tmp_path / "site", "[limits]\nlock_seconds = 0.2")
    with serve(folder) as server, Wire(server.mllp_port) as wire:
        with closing(sqlite3.connect(folder / "wardwire.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert "MSA|AR|" in wire.exchange(result(1, obx(1)))
            assert [httpx.get(f"{server.url}/health{it}").status_code for it in ("", "/alive")] == [503, 200]
        wait_for(lambda: httpx.get(f"{server.url}/health").is_success)
        assert "MSA|AA|" in wire.exchange(result(1, obx(1)))
        assert settled(folder)["received"] == 1


def test_a_database_file_that_is_taken_away_takes_no_more_messages(tmp_path):
    folder = new_site(tmp_path / "site")
    with serve(folder) as server, Wire(server.mllp_port) as wire:
        assert "MSA|AA|" in wire.exchange(result(1, obx(1)))
        (folder / "wardwire.db").unlink()
        assert "MSA|AR|" in wire.exchange(result(2, obx(2)))
        server.process.kill()  # it would wait for a backlog that it can no longer work off


def test_postgresql_that_goes_down_is_refused_for_and_recovered_from(tmp_path, postgres):
    arrived = []
    with receivers.lis(arrived.append) as lis:
        folder = new_site(tmp_path / "site", lis=lis, database=postgres.new_database())
        with serve(folder, "--clock", "messages") as server, Wire(server.mllp_port) as wire:
            assert "MSA|AA|" in wire.exchange(troponin(1, 90))
            postgres.stop()
            try:
                sent = order(6)
                assert "MSA|AR|" in wire.exchange(sent)
                assert httpx.get(f"{server.url}/health").status_code == 503
            finally:
                postgres.start()
            wait_for(lambda: "MSA|AA|" in wire.exchange(sent))
            assert (settled(folder)["received"], len(arrived)) == (2, 1)


def test_a_second_node_takes_over_the_work_and_the_deliveries_of_a_dead_one(tmp_path, postgres):
    arrived = []
    with receivers.lis(arrived.append) as lis:
        folder = new_site(tmp_path / "a", lis=lis, database=postgres.new_database())
        (tmp_path / "b").mkdir()
        shutil.copy(folder / "wardwire.toml", tmp_path / "b")
        with (
            serve(folder, "--clock", "messages") as first,
            serve(tmp_path / "b", "--clock", "messages") as second,
            Wire(second.mllp_port) as wire,
        ):
            wire.exchange(troponin(1, 90))
            answer = httpx.post(f"{second.url}/dilution", content=order(6, "1", extra=["SPM|1|T1"])).json()
            assert [it["dilution"] for it in answer["orders"]] == [5]
            wait_for(lambda: len(arrived) == 1)
            assert "cannot run beside" in run("rebuild", "--site", folder, status=2).stderr
            settled(folder)
            first.process.kill()
            wire.exchange(order(7, "2"))
            assert settled(folder)["deliveries"] == {"lis sent": 2}


def test_sigterm_works_off_the_backlog_and_the_outbox(tmp_path):
    arrived = []
    with receivers.lis(arrived.append) as lis:
        folder = new_site(tmp_path / "site", lis=lis)
        with serve(folder, "--clock", "messages") as server, Wire(server.mllp_port) as wire:
            pairs = ((troponin(1, 90, patient=f"P{it}"), order(1, it, patient=f"P{it}")) for it in range(150))
            wire.exchange(b"".join(raw for pair in pairs for raw in pair))
            server.process.terminate()
            assert (server.process.wait(), len(arrived)) == (0, 150)


@pytest.mark.parametrize(
    "hang", [lambda *_: time.sleep(3), lambda *_: sum(it for it in iter(int, 1))], ids=["waits", "spins"]
)
def test_a_model_that_hangs_is_stopped_and_the_others_go_on(make_ward, monkeypatch, hang):
    ward = make_ward("[limits]\nmodel_seconds = 1")
    monkeypatch.setattr(ward.site.models["ileus"], "features", hang)
    operate(ward)
    ward.feed(4, pulse(4), troponin(1, 90), order(4))
    assert (len(ward.instructions), ward.assessments, ward.status()["backlog"]) == (1, [], 0)
    assert (ward.status()["models"]["ileus"][:7], list(ward.status()["alarms"])) == ("stopped", ["ileus"])


def test_a_poison_message_is_set_aside_and_its_neighbours_are_filed(ward, monkeypatch):
    file = Filer.file
    monkeypatch.setattr(
        Filer, "file", lambda *given: 1 / 0 if any(b"POISON" in it.entry.raw for it in given[-1]) else file(*given)
    )
    ward.feed(3, result(1, obx(1)), result(2, obx(2), "NTE|POISON"), result(3, obx(3)))
    assert (ward.values(), ["ZeroDivisionError" in it for it in ward.held()]) == ([1, 3], [True])


def test_scoring_goes_on_after_the_clock_jumps_ahead_and_back(ward):
    operate(ward)
    run_until(ward, 4)
    ward.wait_until(200)
    ward.feed(5, pulse(5))
    ward.wait_until(8)
    ward.wait_until(7.95)
    ward.wait_until(8.1)
    assert said(ward)[-1] == stamp(8)
    assert said(ward).count(stamp(8)) == 1


def test_a_full_backlog_pushes_back_until_it_is_worked_off(make_ward, monkeypatch):
    service, go = Service(make_ward("[limits]\nbacklog = 2").site, Clock()), threading.Event()
    step = service.worker.step
    monkeypatch.setattr(service.worker, "step", lambda: go.is_set() and step())
    with serving(service, Ports(0, 0)) as ports, Wire(ports.mllp) as wire:
        assert [wire.exchange(result(it, obx(it))).split("MSA|")[1][:2] for it in range(3)] == ["AA", "AA", "AR"]
        assert httpx.post(f"http://127.0.0.1:{ports.http}/fhir", json=patient()).headers["Retry-After"] == "5"
        go.set()
        wait_for(lambda: "MSA|AA" in wire.exchange(result(9, obx(9))))


def is_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(65536):
            pass
    return True


def test_slow_idle_and_surplus_clients_hold_up_nobody(tmp_path):
    with (
        serve(new_site(tmp_path / "site", "[limits]\nconnections = 4\nframe_seconds = 1")) as server,
        ExitStack() as stack,
    ):
        idle, slow, deaf, good, surplus = (stack.enter_context(Wire(server.mllp_port)) for _ in range(5))
        mute, heady, bodiless = (stack.enter_context(Wire(int(server.url.rpartition(":")[2]))).socket for _ in range(3))
        slow.socket.sendall(b"\x0bMSH|^~\\&|")
        deaf.socket.sendall(frame(result(1, obx(1))) * 300)
        heady.sendall(b"POST /fhir HTTP/1.1\r\nHost: 127.0.0.1\r\n")
        bodiless.sendall(b"POST /fhir HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9\r\n\r\n{")
        assert ("MSA|AA" in good.exchange(result(2, obx(2))), is_closed(surplus.socket)) == (True, True)
        assert ("MSA|AE" in slow.reply(), bodiless.recv(12), is_closed(mute), is_closed(heady)) == (
            True,
            b"HTTP/1.1 408",
            True,
            True,
        )
        assert "MSA|AA" in idle.exchange(result(3, obx(3)))


def test_each_default_limit_refuses_under_a_cap_on_memory_and_time(tmp_path):
    megabyte, head = 2**20, result(1, obx(1))
    with serve(new_site(tmp_path / "site")) as server:
        wait_for(lambda: "MSA|AA" in Wire(server.mllp_port).exchange(head))
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (30, 30))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1200 * megabyte,) * 2)
        with Wire(server.mllp_port) as wire:
            for rest, reason in (
                (b"NTE|" + b"x" * 200 * megabyte, "limit of 67108864 bytes"),
                (b"NTE\r" * 10 * megabyte, "100,000 segments"),
                (b"NTE" + b"|" * 50 * megabyte, "3,000,000 fields"),
            ):
                assert reason in wire.exchange(head + rest)
        nested = b'{"resourceType":"Bundle","entry":[{"resource":' * 9 + b"{}" + b"}]}" * 9
        for body, headers, reason in (
            (gzip.compress(b" " * 100 * megabyte, 1), {"Content-Encoding": "gzip"}, "limit of 67108864 bytes"),
            (b'{"resourceType":"Patient","a":' + b"[" * megabyte, {}, "nested too deeply"),
            (b'{"resourceType":"Bundle","entry":[' + b"{}," * 10 * megabyte + b"{}]}", {}, "3,000,000 fields"),
            (nested.replace(b'"entry"', b'"type":"batch","entry"'), {}, "nested more than 4 deep"),
        ):
            assert reason in httpx.post(f"{server.url}/fhir", content=body, headers=headers, timeout=30).text
        with ExitStack() as stack, pytest.raises(ConnectionError):
            for _ in range(30):  # 1.8 GB of frames that never end
                stack.enter_context(Wire(server.mllp_port)).socket.sendall(b"\x0b" + b"x" * 60 * megabyte)
        with (
            socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20) as heady,
            pytest.raises(ConnectionError),
        ):
            heady.sendall(b"GET / HTTP/1.1\r\nA: " + b"x" * 100 * megabyte)
        wait_for(lambda: "MSA|AA" in Wire(server.mllp_port).exchange(result(2, obx(2))))


def test_another_librarys_operational_error_is_described_by_its_place():
    with pytest.raises(sqlite3.OperationalError) as caught, closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("SELECT Smith")
    assert re.fullmatch(r"OperationalError at test_faults\.py:\d+", describe(caught.value))
