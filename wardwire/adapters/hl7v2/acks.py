"""Acknowledgments: the ones that we owe, and the ones that we get."""

import random
import re
from collections.abc import Sequence
from functools import lru_cache

from wardwire.adapters.hl7v2.datatypes import write_time
from wardwire.adapters.hl7v2.message import Delimiters, Segment, escape, tokenize
from wardwire.adapters.outbound import Receipt
from wardwire.adapters.sources import APPLICATION
from wardwire.timeline.instants import Instant
from wardwire.timeline.reading import Problem, Refusal

# Table 0357.
_ERRORS = {
    "structure": ("100", "Segment sequence error"),
    "missing": ("101", "Required field missing"),
    "datatype": ("102", "Data type error"),
    "table": ("103", "Table value not found"),
    "processing": ("202", "Unsupported processing id"),
    "version": ("203", "Unsupported version id"),
}
_APPLICATION_ERROR = ("207", "Application internal error")
_PLACE = re.compile(r"([A-Z0-9]{3})\[(\d+)\](?:-(\d+))?")
_MOST_ERRORS = 20


def ack_codes(msh: Segment, problems: Sequence[Problem], policy: str) -> list[str]:
    """The MSA-1 of each reply that is due, in order."""
    cause = problems[0].cause if problems else None
    # A sender may try an AR again, which is right when the fault was ours.
    application = "AA" if cause is None else "AR" if cause in ("processing", "version", "internal") else "AE"
    commit = "CA" if cause is None else "CR" if cause in ("processing", "version") else "CE"
    accept_when, apply_when = msh.get(15).upper(), msh.get(16).upper()
    if policy == "never":
        return []
    if policy == "original" or not (accept_when or apply_when):
        return [application]

    def wanted(condition: str) -> bool:
        return condition not in ("NE", "SU" if cause else "ER")

    codes = [commit] if wanted(accept_when or ("NE" if wanted(apply_when) else "AL")) else []
    # Most senders read one reply for each message, and would take a second for the next message's.
    if apply_when and wanted(apply_when) and (not codes or (policy == "enhanced" and cause is None)):
        codes.append(application)
    return codes


def _echo(marks: Delimiters, raw: str) -> str:
    if raw.isalnum():
        return raw
    first = next(filter(None, raw.split(marks.repeat)), "")
    return "^".join(escape(marks.unescape(component)) for component in first.split(marks.component))


@lru_cache(maxsize=256)
def _answering(marks: Delimiters, is_test: bool, *said: str) -> tuple[str, str, str, str]:
    """What all ACKs to one sender's messages of one type share. `said` is its MSH-3 to 6, 9, 11 and 12."""
    sender, facility, receiver, at, *rest = said
    msh = Segment(["MSH", *rest], marks)
    version = msh.get(3) if re.fullmatch(r"2\.\d(\.\d)?", msh.get(3)) else "2.5.1"
    message_type = f"ACK^{escape(msh.get(1, 2))}" + ("^ACK" if version >= "2.3.1" else "")
    parties = _echo(marks, receiver) or APPLICATION, *(_echo(marks, it) for it in (at, sender, facility))
    processing = "T" if is_test else escape(msh.get(2)) or "P"
    return "|".join(parties), message_type.rstrip("^"), f"{processing}|{version}", version


def write_ack(msh: Segment, code: str, problems: Sequence[Problem], now: Instant, is_test: bool) -> bytes:
    """`msh` was decoded as Latin-1, so that what we echo goes back as the bytes that came."""
    fields, marks = msh.first_fields(13), msh.delimiters
    parties, message_type, ending, version = _answering(marks, is_test, *fields[3:7], fields[9], *fields[11:13])
    segments = [
        f"MSH|^~\\&|{parties}|{write_time(now)}||{message_type}|{random.getrandbits(80):020x}|{ending}",
        f"MSA|{code}|{_echo(marks, fields[10])}" + (f"|{escape(str(problems[0])[:80])}" if problems else ""),
    ]
    for problem in problems[:_MOST_ERRORS]:
        number, name = _ERRORS.get(problem.cause, _APPLICATION_ERROR)
        place = _PLACE.fullmatch(problem.place)
        location = [part or "" for part in place.groups()] if place else ["", "", ""]
        # ERR-1 is the only field before v2.5, and is withdrawn from v2.7.
        old_style = "^".join([*location, f"{number}&{name}&HL70357"]) if version < "2.5" else ""
        where = "^".join(location).rstrip("^")
        segments.append(f"ERR|{old_style}|{where}|{number}^{name}^HL70357|E||||{escape(problem.text[:250])}")
    return ("\r".join(segments) + "\r").encode("latin-1", "replace")


def read_ack(reply: bytes, control_id: str) -> Receipt | None:
    """What a reply says of the message with this MSH-10, or None if it is about another."""
    try:
        message = tokenize(reply.decode("latin-1").strip())
    except Refusal:
        return Receipt("failed", "the reply is not HL7")
    msa = message.first("MSA")
    code = msa.get(1).upper()
    if code not in ("AA", "CA", "AE", "CE", "AR", "CR"):
        return Receipt("failed", "the reply has no acknowledgment code")
    if msa.get(2) != control_id:
        return None
    error = message.first("ERR").get(3)
    detail = f"{code} {error}" if error.isdigit() else code
    if code in ("AR", "CE"):
        return Receipt("failed", detail)
    if code in ("AE", "CR"):
        return Receipt("refused", detail)
    # An ORL can accept the message and still turn down the change.
    control = next((it.get(1) for it in message.segments if it.name == "ORC" and it.get(1) in ("UA", "UX", "UC")), "")
    return Receipt("refused", f"{code} with ORC-1 {control}") if control else Receipt("accepted", code)
