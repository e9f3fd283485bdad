"""MLLP over TCP: the listener, and a blocking client."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from wardwire.adapters.hl7v2.acks import read_ack
from wardwire.adapters.hl7v2.framing import Deframer, Frame, frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.outbound import Receipt

_READ_BYTES = 256 * 1024
_LONGEST_REPLY = 1024 * 1024


async def listen(
    listener: socket.socket,
    answer: Callable[[list[Frame]], Awaitable[list[bytes]]],
    *,
    limit: int,
    frame_timeout_s: float,
) -> asyncio.Server:
    """Serve until closed. Nothing more is read from a sender until its frames are answered, which is back-pressure."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        deframer = Deframer(limit)
        is_open = True
        try:
            while is_open:
                try:
                    # An idle connection may stay for days. Only a frame that has begun must finish.
                    async with asyncio.timeout(frame_timeout_s if deframer.is_midway else None):
                        data = await reader.read(_READ_BYTES)
                except TimeoutError:
                    frames = deframer.abandon()
                except OSError:
                    is_open, frames = False, deframer.abandon()
                else:
                    is_open, frames = bool(data), deframer.feed(data) if data else deframer.abandon()
                if frames and (replies := await answer(frames)) and not writer.is_closing():
                    writer.write(b"".join(map(frame, replies)))
                    with suppress(OSError):
                        await writer.drain()
        except asyncio.CancelledError:
            pass  # the service is stopping; what was not acknowledged will be sent again
        finally:
            writer.close()

    return await asyncio.start_server(converse, sock=listener, limit=_READ_BYTES)


class MllpClient:
    """Sends one message at a time over a connection that it keeps, and waits for that message's own reply."""

    def __init__(self, host: str, port: int, timeout_s: float = 10) -> None:
        self._address = host, port
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None
        self._deframer = Deframer(_LONGEST_REPLY)
        self._replies: deque[Frame] = deque()
        self.last_reply = b""

    def send(self, payload: bytes, *, expect_reply: bool = True) -> Receipt:
        was_open = self._socket is not None
        try:
            receipt = self._exchange(payload, expect_reply)
        except OSError as error:
            self.close()
            if was_open and isinstance(error, ConnectionError):
                # Receivers close idle connections, and we learn of it only now.
                return self.send(payload, expect_reply=expect_reply)
            return Receipt("failed", error.strerror or str(error))
        if receipt.outcome == "failed":
            self.close()
        return receipt

    def _exchange(self, payload: bytes, expect_reply: bool) -> Receipt:
        self.last_reply = b""
        if self._socket is None:
            self._socket = socket.create_connection(self._address, self._timeout_s)
        self._socket.settimeout(self._timeout_s)
        self._socket.sendall(frame(payload))
        control_id, deadline = peek(payload).get(10), time.monotonic() + self._timeout_s
        while expect_reply:
            while not self._replies:
                self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
                data = self._socket.recv(_READ_BYTES)
                if not data:
                    raise ConnectionError("the receiver closed the connection without a reply")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                self._replies.extend(self._deframer.feed(data))
            self.last_reply = self._replies.popleft().content
            if receipt := read_ack(self.last_reply, control_id):
                return receipt
        return Receipt("accepted", "no reply was asked for")

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket, self._deframer = None, Deframer(_LONGEST_REPLY)
        self._replies.clear()
