"""Cutting a file or a frame into its messages."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from wardwire.timeline.reading import Problem

# What surrounds a message in a file: a byte-order mark, MLLP bytes left in by a capture, indentation.
_PADDING = b"\xef\xbb\xbf\x0b\x1c \t\r\n"
_OPENER = re.compile(rb"(MSH|FHS|BHS|BTS|FTS)(?:[^\w\s]|$)")
# Files joined end to end, the first without a final line ending.
_RUN_ON = re.compile(rb"(?=MSH\|\^~\\&)")


class Piece(NamedTuple):
    raw: bytes
    line: int
    problem: Problem | None = None  # set if it is known to be bad before it is read


def split_messages(lines: Iterable[bytes], limit: int) -> Iterator[Piece]:
    """`lines` keep their endings. Batch headers are dropped, and a trailer's count is checked."""
    parts: list[bytes] = []
    start = size = in_batch = 0
    for number, whole in enumerate(lines, 1):
        for line in _RUN_ON.split(whole) if whole.find(b"MSH|^~", 1) > 0 else (whole,):
            bare = line.lstrip(_PADDING)
            opener = _OPENER.match(bare)
            if opener:
                if parts:
                    yield _piece(parts, start, size, limit)
                parts, size = [], 0
                if opener[1] == b"BTS":
                    yield from _check_count(bare.strip(_PADDING), number, in_batch)
                if opener[1] != b"MSH":
                    in_batch = 0
                    continue
                in_batch, line = in_batch + 1, bare
            elif not parts and (not bare or bare.startswith(b"#")):
                continue
            if not parts:
                start = number
            if size <= limit:
                parts.append(line)
            size += len(line)
    if parts:
        yield _piece(parts, start, size, limit)


def _piece(parts: list[bytes], line: int, size: int, limit: int) -> Piece:
    if size > limit:
        return Piece(
            b"".join(parts)[:4096], line, Problem("size", f"the message has {size} bytes; the limit is {limit}")
        )
    # Comments and blank lines between messages belong to neither.
    while len(parts) > 1 and (not (last := parts[-1].strip(_PADDING)) or (last.startswith(b"#") and b"|" not in last)):
        parts.pop()
    return Piece(b"".join(parts).rstrip(b"\x0b\x1c\x1a\r\n"), line)


def _check_count(trailer: bytes, line: int, found: int) -> Iterator[Piece]:
    stated = trailer[4:].partition(trailer[3:4] or b"|")[0].strip()
    if stated.isdigit() and len(stated) < 10 and int(stated) != found:
        text = f"the batch says that it has {int(stated)} messages, and it has {found}"
        yield Piece(trailer, line, Problem("structure", text, "BTS[1]-1"))
