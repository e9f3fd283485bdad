"""MLLP frames: bytes in, frames out. TCP may split or join them anywhere."""

import re
from typing import NamedTuple

from wardwire.timeline.reading import Problem

START, END = b"\x0b", b"\x1c"
_BOUNDARY = re.compile(rb"[\x0b\x1c]")
_BETWEEN_FRAMES = b"\r\n\0 \t"
_CONTENT = re.compile(rb"[^\r\n\0 \t]")
_KEPT_OF_OVERSIZED = 4096


def frame(message: bytes) -> bytes:
    return START + message + END + b"\r"


class Frame(NamedTuple):
    content: bytes
    problem: Problem | None = None


class Deframer:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._started = False
        self._discarding = False  # the rest of a frame that has been refused for its size

    def __len__(self) -> int:
        return len(self._buffer)

    @property
    def is_midway(self) -> bool:
        return _CONTENT.search(self._buffer) is not None

    def feed(self, data: bytes) -> list[Frame]:
        # Nearly always, a read is one whole frame.
        is_one = not self._buffer and data[:1] == START and data.find(END) == len(data) - 2 and data[-1:] == b"\r"
        if is_one and data.find(START, 1) < 0 and len(data) - 3 <= self._limit:
            self._started = self._discarding = False
            return [Frame(data[1:-2])]
        frames: list[Frame] = []
        at = 0
        for boundary in _BOUNDARY.finditer(data):
            self._take(data[at : boundary.start()], frames)
            at = boundary.end()
            if boundary[0] == END and self._started and not self._discarding:
                frames.append(Frame(bytes(self._buffer)))
                self._buffer.clear()
            frames += self.abandon()
            self._started = boundary[0] == START
        self._take(data[at:], frames)
        return frames

    def abandon(self) -> list[Frame]:
        """Give up what has been received of a frame. It may be cut anywhere, even inside a number, so it is refused."""
        frames = []
        if self.is_midway:
            lacks = "ended without the end byte 0x1C" if self._started else "came without the start byte 0x0B"
            problem = Problem("structure", f"{len(self._buffer)} bytes {lacks}")
            frames.append(Frame(bytes(self._buffer.strip(_BETWEEN_FRAMES)), problem))
        self._buffer.clear()
        self._started = self._discarding = False
        return frames

    def _take(self, data: bytes, frames: list[Frame]) -> None:
        if self._discarding:
            return
        self._buffer += data
        if len(self._buffer) > self._limit:
            problem = Problem("size", f"the frame is longer than the limit of {self._limit} bytes")
            frames.append(Frame(bytes(self._buffer[:_KEPT_OF_OVERSIZED]), problem))
            self._buffer.clear()
            self._discarding = True
