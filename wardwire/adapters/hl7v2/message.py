"""Splitting an HL7 v2 message into segments, fields and components: split first, then unescape once."""

import re
from functools import lru_cache
from typing import NamedTuple

from wardwire.timeline.reading import Refusal

NULL = '""'  # "delete the stored value", where an empty field says nothing

_SEGMENT_NAME = re.compile(r"[A-Z][A-Z0-9]{2}")
# In a message whose segments end in CR, a bare LF is text, unless one of these follows it.
_MIXED_ENDING = (
    r"\n(?=(?:MSA|ERR|EVN|PID|PD1|NK1|PV1|PV2|MRG|AL1|DG1|PR1|IN1|ORC|OBR|OBX|NTE|SPM|SAC|TQ1|TCD|RX[ACEOR]|SCH|"
    r"AI[SGLP]|PRB|FT1|Z[A-Z0-9]{2})%s)"
)


class Delimiters(NamedTuple):
    field: str = "|"
    component: str = "^"
    repeat: str = "~"
    escape: str = "\\"
    subcomponent: str = "&"
    truncation: str = "#"
    encoding: str = "utf-8"  # of the bytes in a \X..\ escape

    def unescape(self, text: str) -> str:
        """An escape that is not closed, or that we do not know, stays as it was sent."""
        if text == NULL:
            return ""
        if self.escape not in text:
            return text
        return _escapes(self.escape).sub(lambda match: self._escaped(match[1]), text)

    def _escaped(self, name: str) -> str:
        if name[0] == "X":
            return bytes.fromhex(name[1:]).decode(self.encoding, "backslashreplace")
        if name[0] == ".":
            return "\n" if name[1:3] in ("br", "sp", "ce") else ""
        plain = (self.field, self.component, self.repeat, self.escape, self.subcomponent, self.truncation, "", "")
        return plain["FSRETPHN".index(name)]


@lru_cache(maxsize=32)
def _escapes(escape: str) -> re.Pattern[str]:
    mark = re.escape(escape)
    return re.compile(rf"{mark}([FSRETPHN]|X(?:[0-9A-Fa-f]{{2}})+|\.(?:br|sp|ce|fi|nf|in|ti|sk) ?[+-]?\d*){mark}")


_TO_ESCAPE = str.maketrans(
    {"\\": "\\E\\", "|": "\\F\\", "^": "\\S\\", "~": "\\R\\", "&": "\\T\\"}
    | {chr(code): f"\\X{code:02X}\\" for code in (*range(32), 127)}
)


def escape(text: str) -> str:
    """Make text safe in a message that uses the standard delimiters."""
    return text.translate(_TO_ESCAPE)


class Segment:
    """Fields are numbered as the standard numbers them. What is not there reads as empty."""

    __slots__ = ("_fields", "delimiters", "line", "name", "ordinal")

    def __init__(self, fields: list[str], delimiters: Delimiters, line: int = 0, ordinal: int = 1) -> None:
        self.name = fields[0]
        self._fields = fields
        self.delimiters = delimiters
        self.line = line
        self.ordinal = ordinal  # among the segments of its name

    def __bool__(self) -> bool:
        return bool(self.name)

    def raw(self, field: int) -> str:
        return self._fields[field] if field < len(self._fields) else ""

    def first_fields(self, count: int) -> list[str]:
        """Raw, with empty ones to make up the number."""
        return self._fields + [""] * (count - len(self._fields))

    def get(self, field: int, component: int = 1) -> str:
        """One component of the first repeat: its first subcomponent, unescaped and trimmed."""
        if field >= len(self._fields) or not (text := self._fields[field]):
            return ""
        if component == 1 and text.isalnum():
            return text
        marks = self.delimiters
        components = text.partition(marks.repeat)[0].split(marks.component, component)
        if component > len(components):
            return ""
        text = components[component - 1]
        return text if text.isalnum() else marks.unescape(text.partition(marks.subcomponent)[0]).strip()

    def repeats(self, field: int) -> list[list[str]]:
        """The components of each repeat, still escaped."""
        marks = self.delimiters
        return [repeat.split(marks.component) for repeat in self.raw(field).split(marks.repeat) if repeat]

    def text(self, field: int) -> str:
        """A whole field as prose, a line for each repeat. Senders often leave ^ and & unescaped in it."""
        marks = self.delimiters
        return "\n".join(marks.unescape(repeat) for repeat in self.raw(field).split(marks.repeat)).strip()

    def place(self, field: int = 0) -> str:
        return f"{self.name}[{self.ordinal}]-{field}" if field else f"{self.name}[{self.ordinal}]"


ABSENT = Segment([""], Delimiters())


class Message(NamedTuple):
    segments: list[Segment]
    stray_breaks: int = 0  # line breaks that fell inside a field

    @property
    def msh(self) -> Segment:
        return self.segments[0]

    def first(self, name: str) -> Segment:
        return next((segment for segment in self.segments if segment.name == name), ABSENT)


@lru_cache(maxsize=32)
def _delimiters(declared: str, encoding: str) -> Delimiters:
    marks = declared[:1] + declared[1:].partition(declared[:1] or "|")[0]
    marks = marks.replace("\\\\", "\\")  # pasted from a string in a program
    if not 3 <= len(marks) <= 6 or len(set(marks)) < len(marks) or any(c.isalnum() or c.isspace() for c in marks):
        raise Refusal("structure", "MSH-1 and MSH-2 must be distinct delimiters, such as |^~\\&", "MSH[1]-2")
    # Early versions let a sender leave out delimiters that it does not use. A CR cannot occur inside a segment.
    field, component, repeat, escape, subcomponent = [*marks, "\r", "\r"][:5]
    return Delimiters(field, component, repeat, escape, subcomponent, marks[5:] or "#", encoding)


def tokenize(text: str, encoding: str = "utf-8") -> Message:
    if not text.startswith("MSH"):
        raise Refusal("structure", "a message must begin with an MSH segment")
    marks = _delimiters(text[3:10], encoding)
    if "\n" not in text:
        lines = text.split("\r")
    elif "\r" not in text:
        lines = text.split("\n")
    else:
        lines = re.sub(_MIXED_ENDING % re.escape(marks.field), "\r", text.replace("\r\n", "\r")).split("\r")
    segments: list[Segment] = []
    seen: dict[str, int] = {}
    strays: dict[int, list[str]] = {}
    separator = marks.field
    for number, line in enumerate(lines):
        fields = line.split(separator)
        if fields[0] not in seen and (len(fields) == 1 or not _SEGMENT_NAME.fullmatch(fields[0])):
            bare = line.strip()
            if not bare:
                continue
            if bare[3:4] not in ("", separator) or not _SEGMENT_NAME.match(bare.upper() if bare[3:] else bare):
                strays.setdefault(len(segments) - 1, []).append(line)
                continue
            fields = (bare[:3].upper() + bare[3:]).split(separator)
        name = fields[0]
        if name == "MSH":
            fields.insert(1, separator)  # MSH-1 is the separator itself
        seen[name] = ordinal = seen.get(name, 0) + 1
        segments.append(Segment(fields, marks, number, ordinal))
    for at, pieces in strays.items():
        *whole, cut = (old := segments[at]).first_fields(0)
        fields = whole + "\n".join([cut, *pieces]).split(separator)
        segments[at] = Segment(fields, marks, old.line, old.ordinal)
    return Message(segments, sum(map(len, strays.values())))
