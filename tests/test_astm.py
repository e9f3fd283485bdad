import asyncio
import queue
import threading
from contextlib import closing
from random import Random

import pytest

from tests.analyzers import ACK, ENQ, EOT, NAK, TUBE, AstmPeer, astm_frame, bench
from tests.builders import order
from tests.fuzzing import mutate_bytes
from tests.processes import wait_for
from wardwire.adapters.analyzers import Analyzer
from wardwire.adapters.astm import records
from wardwire.adapters.astm.link import Link, Timers
from wardwire.adapters.sources import Sources
from wardwire.engine.config import parse_config
from wardwire.engine.connections import SiteError
from wardwire.engine.status import status

HEADER, END = b"H|\\^&\r", b"L|1|N\r"


@pytest.fixture
def line():
    """A peer that is connected to a link with short timers; what the link stores; and a way to have it send."""
    loop, stored, links = asyncio.new_event_loop(), queue.Queue(), queue.Queue()

    async def store(raw, is_whole):
        stored.put((raw, is_whole))
        return b"DISK FULL" not in raw

    async def converse(reader, writer):
        links.put(link := Link(reader, writer, store, 2000, Timers(reply=1, frame=1, busy=0.1, yielded=5)))
        await link.run()

    async def transmit(message):
        return await link.send(message)

    server = loop.run_until_complete(asyncio.start_server(converse, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with closing(AstmPeer(server.sockets[0].getsockname()[1])) as peer:
        link = links.get(timeout=5)
        yield peer, stored, lambda message: asyncio.run_coroutine_threadsafe(transmit(message), loop)
    wait_for(lambda: not asyncio.all_tasks(loop))
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


def test_a_damaged_or_misnumbered_frame_is_asked_for_again_and_a_repeat_is_kept_once(line):
    peer, stored, _ = line
    first = astm_frame(1, HEADER)
    said = [ENQ, first.replace(b"H", b"J"), astm_frame(2, HEADER), first, first, astm_frame(3, END)]
    said += [astm_frame(2, b"C|1|ab", b"\x17"), b"noise" + astm_frame(3, b"cd\r"), astm_frame(4, END)]
    assert [peer.say(it) for it in said] == [ACK, NAK, NAK, ACK, ACK, NAK, ACK, ACK, ACK]
    assert stored.get_nowait() == (HEADER + b"C|1|abcd\r" + END, True)


def test_the_last_frame_is_not_acknowledged_unless_the_message_is_stored(line):
    peer, _, _ = line
    assert [peer.say(it) for it in (ENQ, astm_frame(1, HEADER + b"C|DISK FULL\r"), astm_frame(2, END))] == [
        ACK,
        ACK,
        NAK,
    ]


def test_a_sender_that_falls_silent_loses_the_line_and_what_it_sent_is_kept(line):
    peer, stored, _ = line
    assert [peer.say(it) for it in (ENQ, astm_frame(1, HEADER))] == [ACK, ACK]
    assert stored.get(timeout=5) == (HEADER, False)
    peer.send()
    assert stored.get(timeout=5)[1]


def test_a_message_past_the_limit_is_refused(line):
    peer, _, _ = line
    assert [peer.say(it) for it in (ENQ, astm_frame(1, b"x" * 2001), astm_frame(2, END))] == [ACK, ACK, NAK]


def test_long_records_are_split_and_frame_numbers_wrap(line):
    peer, _, send = line
    done = send(HEADER + b"C|" + b"x" * 2000 + b"\r" + END)
    assert [len(record[1]) for record in peer.receive()] == [3, 2000, 1]
    assert done.result(5)


def test_a_frame_is_sent_six_times_and_then_given_up(line):
    peer, _, send = line
    done, sent = send(HEADER + END), []
    assert peer.file.read(1) == ENQ
    while (first := peer.say(NAK if sent else ACK)) != EOT:
        sent.append(first + peer.file.readline())
    assert (sent, done.result(5)) == ([astm_frame(1, HEADER)] * 6, False)


def test_no_answer_to_enq_ends_with_eot(line):
    peer, _, send = line
    done = send(HEADER + END)
    assert (peer.file.read(2), done.result(5)) == (ENQ + EOT, False)


def test_the_instrument_wins_a_collision_and_then_gets_its_work(line):
    peer, stored, send = line
    done = send(HEADER + END)
    assert peer.file.read(1) == ENQ
    peer.socket.sendall(ENQ)
    peer.send()
    assert (len(peer.receive()), stored.qsize(), done.result(5)) == (2, 1, True)


def test_there_is_no_default_table_of_dilution_codes():
    with pytest.raises(SiteError, match="dilution_codes"):
        parse_config('timezone = "UTC"\n[analyzers.AN1]\nprotocol = "astm"\nport = 4000', "wardwire.toml")


def test_an_unknown_tube_is_answered_and_its_result_is_held(tmp_path):
    with bench("ASTM", tmp_path) as analyzer:
        analyzer.send(order(6, extra=[f"SPM|1|{TUBE}"]))
        analyzer.peer.send("Q|1|^OTHER")
        answer = analyzer.peer.receive()[2]
        assert (answer[2], answer[4], answer[25]) == ("OTHER", "", "Y")
        analyzer.peer.send("P|1|1001", "O|1|OTHER", "R|1|^^^TNI|90|ng/mL||||F")
        wait_for(lambda: status(analyzer.site)["quarantined"] == 1)


def test_every_result_in_the_public_files_is_read_skipped_or_refused(public):
    analyzer = Analyzer(protocol="astm", port=0, dilution_codes={1: ""})
    sources, read = Sources(None, {}, {}, {"AN1": analyzer}), 0
    for path in sorted((public / "corpus" / "astm").glob("*/*.astm")):
        # Some files have comments, which an analyzer would not send.
        raw = b"\r".join(line for line in path.read_bytes().splitlines() if line[1:2] == b"|")
        reading = records.read(raw, sources, "AN1", None)
        results = sum(line.startswith(b"R|") for line in raw.splitlines())
        assert len(reading.charts) + reading.skipped.total() + len(reading.problems) == results, path.name
        read += len(reading.charts)
    assert read > 50


def test_a_mangled_message_is_read_or_refused_and_never_raises():
    sources = Sources(None, {}, {}, {"AN1": Analyzer(protocol="astm", port=0, dilution_codes={1: "", 5: "5"})})
    whole = (
        HEADER + b"P|1\rO|1|T1||^^^TNI|||20260301\rR|1|^^^TNI^5|>40|ng/mL||>||F||||202603011200\rQ|1|^T1\\^T2\r" + END
    )
    rng = Random(1)
    readings = [records.read(mutate_bytes(whole, rng, [whole]), sources, "AN1", None) for _ in range(5000)]
    assert {bool(it.problems) for it in readings} == {True, False}
