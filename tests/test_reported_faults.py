"""Faults that people have reported in other HL7 and FHIR software. Each test names the report in its docstring."""

import socket
import threading
import time
from contextlib import closing, contextmanager

import hl7
import pytest

from tests.builders import T0, at, merge, message, observation, obx, pid, pulse, result, surgery
from tests.processes import Wire
from wardwire.adapters.hl7v2.acks import write_ack
from wardwire.adapters.hl7v2.framing import frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.hl7v2.message import escape
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.engine.clock import Clock
from wardwire.engine.service import Service
from wardwire.timeline.documents import fact_document
from wardwire.web.server import Ports, serving

SENT = message("OML^O33", 0, control_id="m1")
ACCEPTED = frame(message("ACK", 0, "MSA|AA|m1"))


@pytest.fixture
def wire(make_ward):
    ward = make_ward('[limits]\nframe_seconds = 0.3\n[sources.OLD]\nack = "original"')
    with serving(Service(ward.site, Clock()), Ports(0, 0)) as ports, Wire(ports.mllp) as connected:
        yield connected


@contextmanager
def receiver_that_replies(*pieces):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def reply():
            with listener.accept()[0] as connection:
                connection.recv(65536)
                for piece in pieces:
                    connection.sendall(piece)
                    time.sleep(0.02)

        threading.Thread(target=reply, daemon=True).start()
        with closing(MllpClient(*listener.getsockname(), timeout_s=5)) as client:
            yield client


def texts(ward):
    return [fact.text for fact in ward.facts()]


def test_an_ack_split_over_packets_is_read_whole():
    """python-hl7 44"""
    with receiver_that_replies(ACCEPTED[:9], ACCEPTED[9:-4], ACCEPTED[-4:]) as client:
        assert client.send(SENT).outcome == "accepted"


def test_a_second_message_in_one_read_is_not_lost(wire):
    """Apache Camel 26262, Medplum 7746"""
    wire.socket.sendall(frame(result(1, obx(4), control_id="a")) + frame(result(2, obx(5), control_id="b")))
    assert [hl7.parse(wire.reply())["MSA.F2"] for _ in "ab"] == ["a", "b"]


def test_a_frame_without_its_terminator_does_not_look_like_an_idle_feed(wire):
    """Medplum 8122"""
    wire.socket.sendall(b"\x0b" + result(1, obx(4)))
    assert "ended without the end byte" in wire.reply()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16"])
def test_utf_16_with_two_byte_framing_is_refused_by_name(wire, encoding):
    """NextGen Connect 6048"""
    wire.socket.sendall(f"\x0b{result(1, obx(4)).decode()}\x1c\r".encode(encoding))
    assert any("the message is in UTF-16" in wire.reply() for _ in range(2))


def test_a_stray_cr_inside_a_field_is_acknowledged_and_loses_nothing(wire, make_ward):
    """NextGen Connect 1275"""
    raw = result(1, obx("first\rsecond", "NOTE", kind="TX"), obx(4))
    assert "MSA|AA|" in wire.exchange(raw)
    ward = make_ward()
    ward.feed(1, raw)
    assert sorted(map(str, texts(ward))) == ["None", "first\nsecond"]


@pytest.mark.parametrize("reply", [b"OK", b"HTTP/1.1 200 OK\r\n\r\n", frame(b"OK"), frame(b"MSH|^~\\&|A"), frame(b"")])
def test_garbage_in_place_of_an_ack_is_not_a_delivery(reply):
    """NextGen Connect 2986"""
    with receiver_that_replies(reply) as client:
        assert client.send(SENT).outcome == "failed"


def test_an_ack_with_other_delimiters_is_understood():
    """NextGen Connect 3065"""
    with receiver_that_replies(ACCEPTED.translate(bytes.maketrans(b"|^", b"#$"))) as client:
        assert client.send(SENT).outcome == "accepted"


def test_an_ack_swaps_sender_and_receiver():
    """NextGen Connect 276"""
    ack = hl7.parse(write_ack(peek(message("ORU^R01", 0, sender="APP^1.2^ISO|FAC")), "AA", [], T0, False).decode())
    assert [str(ack.segment("MSH")[field]) for field in (3, 4, 5, 6, 11)] == [
        "WW",
        "GENHOSP",
        "APP^1.2^ISO",
        "FAC",
        "P",
    ]


def test_a_peer_that_cannot_do_enhanced_mode_can_have_an_immediate_aa(wire):
    """Medplum 8113"""
    replies = [wire.exchange(result(1, obx(4), sender=f"{name}|X", tail="P|2.5|||AL|AL")) for name in ("NEW", "OLD")]
    assert [hl7.parse(reply)["MSA.F1"] for reply in replies] == ["CA", "AA"]


def test_an_unclosed_escape_swallows_no_text(ward):
    """python-hl7 84"""
    ward.feed(1, result(1, obx(r"dose 1\2 tablet \F daily", kind="ST")))
    assert texts(ward) == [r"dose 1\2 tablet \F daily"]


def test_a_cr_in_an_outgoing_value_cannot_split_the_segment():
    """HAPI 7"""
    assert escape("a\rb\nc") == r"a\X0D\b\X0A\c"


def test_a_line_break_escape_is_a_line_break_and_its_escaped_form_is_text(ward):
    """hl7apy 85"""
    ward.feed(1, result(1, obx(r"a\.br\b " + escape(r"\.br\c"), kind="FT")))
    assert texts(ward) == ["a\nb \\.br\\c"]


@pytest.mark.parametrize("ending", [b"\r\r", b"\r\n\r\n", b"\n\n", b"\n\r"])
def test_doubled_line_endings_are_acknowledged_and_read(wire, make_ward, ending):
    """txHL7 10"""
    raw, ward = result(1, obx(4)).replace(b"\r", ending), make_ward()
    assert "MSA|AA|" in wire.exchange(raw)
    ward.feed(1, raw)
    assert ward.values() == [4]


def test_a_real_newline_in_a_note_stays_in_the_note(ward):
    """deoxxa/hl7 3"""
    ward.feed(1, result(1, obx("Line one\nECG", kind="TX")))
    assert (texts(ward), ward.facts()[0].status) == (["Line one\nECG"], "final")


def test_a_patient_merged_into_itself_is_unharmed(ward):
    """dcm4chee 4697"""
    ward.feed(
        2,
        result(1, obx(4), patient="1001^^^GENHOSP^MR~77^^^GENHOSP^MR"),
        merge(2, "77", "1001"),
        merge(2, "1001", "1001"),
    )
    assert (ward.values("GENHOSP|77"), str(ward.timeline("GENHOSP|77").person.name), ward.held()) == (
        [4],
        "GENHOSP|1001",
        [],
    )


def test_a_merge_repeated_in_reverse_makes_no_cycle(ward):
    """dcm4chee 4589"""
    ward.feed(3, result(1, obx(4)), merge(2, "1001", "2002"), merge(3, "2002", "1001"))
    assert (ward.values("GENHOSP|2002"), str(ward.timeline("GENHOSP|2002").person.name)) == ([4], "GENHOSP|1001")


def test_an_explicit_null_in_pid_3_is_not_an_identifier(ward):
    """dcm4chee 4978"""
    ward.feed(
        3,
        *(result(1, obx(value), patient=f'""^^^GENHOSP^MR~{mrn}^^^GENHOSP^MR') for mrn, value in (("A", 4), ("B", 5))),
    )
    ward.feed(4, merge(4, "A", "C"))
    assert (ward.values("GENHOSP|C"), ward.values("GENHOSP|B"), ward.held()) == ([4], [5], [])


def test_a_retired_id_sent_beside_the_surviving_one_is_no_conflict(ward):
    """dcm4chee 4968"""
    ward.feed(
        3,
        result(1, obx(4), patient="A"),
        merge(2, "A", "B"),
        result(3, obx(5), patient="A^^^GENHOSP^MR~B^^^GENHOSP^MR"),
    )
    assert (ward.values("GENHOSP|B"), str(ward.timeline("GENHOSP|A").person.name), ward.held()) == (
        [4, 5],
        "GENHOSP|B",
        [],
    )


def test_a_patient_merged_after_the_trigger_is_written_to_under_the_new_id(ward):
    """eCRNow 541"""
    ward.feed(2, surgery(0.1), pulse(1), merge(2, "1001", "2002"))
    ward.wait_until(4)
    assert [it["subject"]["identifier"]["value"] for it in ward.assessments] == ["2002"]


def test_a_time_without_a_zone_comes_out_with_one(make_ward):
    """LinuxForHealth converter 55"""
    ward = make_ward('[sources.LAB]\ntimezone = "America/New_York"')
    ward.ingest(message("ORU^R01", "202603011155", pid(), obx(4)))
    assert fact_document(ward.timeline().person.name, ward.facts()[0])["observed_at"] == "2026-03-01T16:55:00Z"


def test_the_senders_offset_is_not_replaced_by_the_sites(make_ward):
    """ReportStream 6469"""
    ward = make_ward('[sources.LAB]\ntimezone = "America/New_York"')
    ward.ingest(message("ORU^R01", "20260301120000+0530", pid(), obx(4, f14="20260301113000+0530")))
    assert ward.facts()[0].observed_at == at(6)


@pytest.mark.parametrize(
    ("kind", "sent", "kept"), [("TS", "202603011200+0100", "2026-03-01T11:00:00Z"), ("XPN", "A^B", "A^B")]
)
def test_a_value_of_an_unusual_type_does_not_vanish(ward, kind, sent, kept):
    """Microsoft FHIR Converter 426"""
    ward.feed(1, result(1, obx(sent, "OTHER", kind=kind)))
    assert texts(ward) == [kept]


@pytest.mark.parametrize("value", [19, 0.1, 1234567.891])
def test_a_decimal_keeps_its_value_and_the_journal_keeps_its_spelling(ward, value):
    """fhir.resources 203"""
    ward.feed(1, observation("o1", 1, value, "OTHER"))
    with ward.site.database.read() as connection:
        assert f'"value": {value},'.encode() in connection.exec_driver_sql("SELECT raw FROM journal").scalar()
    assert ward.values("Patient/p1") == [value]
