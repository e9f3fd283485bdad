import hl7
import pytest
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import T0, message, obx, pid, result
from wardwire.adapters.hl7v2.acks import ack_codes, read_ack, write_ack
from wardwire.adapters.hl7v2.batches import split_messages
from wardwire.adapters.hl7v2.framing import Deframer, frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.hl7v2.message import Delimiters, escape, tokenize
from wardwire.timeline.reading import Problem

words = st.text("abc XYZ019.-é", min_size=1, max_size=6).map(str.strip).filter(bool)
fields = st.lists(st.lists(words, min_size=1, max_size=3), min_size=1, max_size=3)


@given(st.lists(st.lists(fields, min_size=1, max_size=4), min_size=1, max_size=4), st.sampled_from(["|^~\\&", "#$%/@"]))
def test_tokenizer_agrees_with_python_hl7(segments, marks):
    lines = [
        marks[0].join(["ZZZ", *(marks[2].join(marks[1].join(repeat) for repeat in field) for field in segment)])
        for segment in segments
    ]
    text = "\r".join([f"MSH{marks}{marks[0]}APP", *lines])
    ours, theirs = tokenize(text), hl7.parse(text)
    assert ours.msh.get(3) == theirs["MSH.F3"] == "APP"
    for number, segment in enumerate(segments, 1):
        for at, field in enumerate(segment, 1):
            assert ours.segments[number].repeats(at) == field
            for component in range(1, len(field[0]) + 1):
                assert ours.segments[number].get(at, component) == theirs.extract_field("ZZZ", number, at, 1, component)


@given(st.text(max_size=30).filter(lambda text: text != '""'))
def test_escaped_text_stays_in_its_field_and_comes_back_whole(text):
    parsed = tokenize(f"MSH|^~\\&|A\rNTE|1||{escape(text)}|after")
    assert [segment.name for segment in parsed.segments] == ["MSH", "NTE"]
    assert parsed.segments[1].get(4) == "after"
    assert Delimiters().unescape(parsed.segments[1].raw(3)) == text


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (r"a\F\b\S\c\T\d\R\e\E\f", r"a|b^c&d~e\f"),
        (r"\E\F\E\ is not a bar", r"\F\ is not a bar"),
        (r"one\.br\two", "one\ntwo"),
        (r"\H\bold\N\ \XC2B5\g", "bold µg"),
        (r"C:\temp stays", r"C:\temp stays"),
        (r"\Zlocal\ stays", r"\Zlocal\ stays"),
    ],
)
def test_escapes_are_undone_once(sent, meant):
    assert Delimiters().unescape(sent) == meant


@given(
    st.lists(st.binary(max_size=20).map(lambda it: b"M" + it.translate(None, b"\x0b\x1c")), max_size=5),
    st.integers(1, 30),
)
def test_frames_survive_any_splitting_or_joining(messages, size):
    stream, deframer = b"".join(map(frame, messages)), Deframer(100)
    frames = [found for at in range(0, len(stream), size) for found in deframer.feed(stream[at : at + size])]
    assert frames == [(content, None) for content in messages]


def test_oversized_frame_is_refused_at_once_and_its_neighbour_is_read():
    deframer = Deframer(10)
    (refused,) = deframer.feed(b"\x0b" + b"x" * 11)
    assert "limit of 10 bytes" in refused.problem.text
    assert deframer.feed(b"x" * 1000 + b"\x1c\r" + frame(b"next")) == [(b"next", None)]


def test_frame_cut_off_by_the_next_one_is_refused_and_not_read_as_whole():
    cut, whole = Deframer(100).feed(b"\x0bOBX|1|NM|||4" + frame(b"next"))
    assert "without the end byte" in cut.problem.text
    assert whole == (b"next", None)


@pytest.mark.parametrize("ending", [b"\r", b"\n", b"\r\n"])
def test_a_batch_file_gives_its_messages_with_their_line_numbers(ending):
    lines = [
        b"# exported",
        b"FHS|^~\\&",
        b"BHS|^~\\&",
        b"\x0bMSH|^~\\&|A",
        b"PID|1",
        b"\x1c",
        b"",
        b"MSH|^~\\&|B",
        b"BTS|2",
    ]
    pieces = list(split_messages([line + ending for line in lines], 1000))
    assert pieces == [(b"MSH|^~\\&|A" + ending + b"PID|1", 4, None), (b"MSH|^~\\&|B", 8, None)]


def test_a_batch_with_a_wrong_count_keeps_its_messages_and_says_so():
    first, trailer = split_messages([b"BHS|^~\\&\r", b"MSH|^~\\&|A\r", b"BTS|3\r"], 1000)
    assert first.problem is None
    assert trailer.problem.text == "the batch says that it has 3 messages, and it has 1"


BAD, REFUSED = [Problem("missing", "no")], [Problem("processing", "no")]


@pytest.mark.parametrize(
    ("modes", "policy", "problems", "codes"),
    [
        ("|", "auto", [], ["AA"]),
        ("|", "auto", BAD, ["AE"]),
        ("|", "auto", REFUSED, ["AR"]),
        ("AL|", "auto", [], ["CA"]),
        ("AL|NE", "auto", BAD, ["CE"]),
        ("AL|NE", "auto", REFUSED, ["CR"]),
        ("AL|AL", "auto", [], ["CA"]),
        ("AL|AL", "enhanced", [], ["CA", "AA"]),
        ("AL|AL", "enhanced", BAD, ["CE"]),
        ("NE|AL", "auto", [], ["AA"]),
        ("ER|AL", "auto", [], ["AA"]),
        ("ER|NE", "auto", [], []),
        ("ER|NE", "auto", BAD, ["CE"]),
        ("SU|NE", "auto", BAD, []),
        ("NE|NE", "auto", [], []),
        ("NE|NE", "original", [], ["AA"]),
        ("AL|AL", "never", [], []),
    ],
)
def test_acknowledgment_follows_msh_15_and_16_and_the_policy(modes, policy, problems, codes):
    assert ack_codes(peek(message("ORU^R01", 0, tail=f"P|2.5.1|||{modes}")), problems, policy) == codes


@pytest.mark.parametrize("problems", [[], [Problem("datatype", "is not | a time", "OBX[2]-14")]])
def test_acknowledgments_pass_strict_validation(problems):
    ack = write_ack(peek(result(0, obx(4))), "AE" if problems else "AA", problems, T0, is_test=False).decode()
    parsed = parse_message(ack, validation_level=VALIDATION_LEVEL.STRICT)
    assert parsed.validate()
    assert [(err.err_2.to_er7(), err.err_3.cwe_1.to_er7()) for err in parsed.err] == [("OBX^2^14", "102")] * len(
        problems
    )


@pytest.mark.parametrize(
    ("segments", "outcome"),
    [
        (["MSA|AA|m1"], "accepted"),
        (["MSA|CA|m1"], "accepted"),
        (["MSA|AA|m1", pid(), "ORC|XR"], "accepted"),
        (["MSA|AA|m1", pid(), "ORC|UX"], "refused"),
        (["MSA|AE|m1"], "refused"),
        (["MSA|AR|m1"], "failed"),
    ],
)
def test_a_reply_is_judged_by_msa_and_orc(segments, outcome):
    assert read_ack(message("ORL^O34", 0, *segments), "m1").outcome == outcome


def test_a_reply_to_another_message_is_not_ours():
    assert read_ack(message("ACK", 0, "MSA|AA|m0"), "m1") is None
