"""LIS1 frames: STX, a digit, text, ETX or ETB, two checksum digits, CR, LF."""

import re
from collections.abc import Iterator
from typing import NamedTuple

ENQ, ACK, NAK, EOT, STX, ETX, ETB = b"\x05", b"\x06", b"\x15", b"\x04", b"\x02", b"\x03", b"\x17"

# Every edition takes frames of this much text. The current one allows longer, which we read and do not send.
TEXT_IN_FRAME, LONGEST_FRAME = 240, 64_000
_FRAME = re.compile(rb"\x02(([0-7])([^\x02-\x06\x15\x17]*)([\x03\x17]))([0-9A-Fa-f]{2})\r\n")


class Frame(NamedTuple):
    number: int
    text: bytes
    is_last: bool  # of its record


def _checksum(body: bytes) -> bytes:
    return b"%02X" % (sum(body) % 256)


def frames(message: bytes) -> Iterator[bytes]:
    """Each record begins a new frame. Frames are numbered from 1, and 7 is followed by 0."""
    number = 0
    for record in message.splitlines(keepends=True):
        for start in range(0, len(record), TEXT_IN_FRAME):
            number = (number + 1) % 8
            body = (
                b"%d" % number
                + record[start : start + TEXT_IN_FRAME]
                + (ETB if start + TEXT_IN_FRAME < len(record) else ETX)
            )
            yield STX + body + _checksum(body) + b"\r\n"


def read_frame(raw: bytes) -> Frame | None:
    """None if it is damaged."""
    match = _FRAME.fullmatch(raw)
    if not match or match[5].upper() != _checksum(match[1]):
        return None
    return Frame(int(match[2]), match[3], match[4] == ETX)
