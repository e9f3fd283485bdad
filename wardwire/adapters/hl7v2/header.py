"""The MSH segment: who sent a message, and in which character set."""

import re

from wardwire.adapters.hl7v2.message import ABSENT, Message, Segment, tokenize
from wardwire.adapters.sources import Sources
from wardwire.timeline.reading import Refusal

# HL7 table 0211. An empty MSH-18 means ASCII, and UTF-8 reads all ASCII the same.
_CHARACTER_SETS = {
    **{f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)},
    **dict.fromkeys(("", "ASCII", "ISO IR6", "UNICODE", "UNICODE UTF-8", "UTF-8", "UTF8"), "utf-8"),
    "ISO-8859-1": "latin-1",
    "WINDOWS-1252": "cp1252",
    "GB 18030-2000": "gb18030",
    "BIG-5": "big5",
    "KS X 1001": "euc_kr",
    "ISO IR87": "iso2022_jp",
}
_FIRST_LINE = re.compile(rb"[^\r\n]{0,8192}")


def sender(msh: Segment) -> str:
    application, facility = msh.get(3) or msh.get(3, 2), msh.get(4) or msh.get(4, 2)
    return f"{application}@{facility}" if facility else application or "hl7"


def peek(raw: bytes) -> Segment:
    """The header of a message that may be unreadable, so that a refusal can still be addressed."""
    line = _FIRST_LINE.match(raw)
    try:
        return tokenize(line[0].decode("latin-1")).msh if line else ABSENT
    except Refusal:
        return ABSENT


def decode(raw: bytes, sources: Sources) -> Message:
    if b"\0" in raw[:6]:
        raise Refusal("structure", "the message is in UTF-16 or UTF-32; send UTF-8 or a single-byte character set")
    if raw.isascii() and b"\x1b" not in raw and b"\\X" not in raw:
        return tokenize(raw.decode("ascii"))
    msh = peek(raw)
    declared = "ISO IR87" if "IR87" in msh.raw(18) else msh.get(18).upper()
    encoding = sources.get(sender(msh)).encoding or _CHARACTER_SETS.get(declared)
    remedy = "correct MSH-18, or set this sender's encoding in wardwire.toml"
    if encoding is None and not raw.isascii():
        raise Refusal("table", f'character set "{declared[:20]}" is not known; {remedy}', "MSH[1]-18")
    try:
        return tokenize(raw.decode(encoding or "ascii"), encoding or "ascii")
    except UnicodeDecodeError as error:
        line = len(raw[: error.start + 1].splitlines()) - 1
        raise Refusal("datatype", f"byte {error.start} is not {encoding}; {remedy}", "MSH[1]-18", line) from None
