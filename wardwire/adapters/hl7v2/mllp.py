"""MLLP over TCP: the listener, and a blocking client."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from wardwire.adapters.gate import Gate
from wardwire.adapters.hl7v2.acks import read_ack
from wardwire.adapters.hl7v2.framing import Deframer, Frame, frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.outbound import Receipt

_READ_BYTES = 256 * 1024
_LONGEST_REPLY = 1024 * 1024


# Takes frames, and a function to call with the replies, later and on the same loop.
Answer: TypeAlias = Callable[[list[Frame], Callable[[list[bytes]], None]], None]


class Listener:
    def __init__(self, answer: Answer, gate: Gate, *, limit: int, frame_timeout_s: float) -> None:
        self.answer, self.gate, self.limit, self.frame_timeout_s = answer, gate, limit, frame_timeout_s
        self.conversations: set[_Conversation] = set()

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Conversation(self), sock=listener, ssl=tls, ssl_handshake_timeout=10 if tls else None, backlog=1024
        )

    async def close(self) -> None:
        """What is being stored is still answered. The rest was not acknowledged, and will be sent again."""
        self._server.close()
        for conversation in list(self.conversations):
            conversation.finish()
        for _ in range(500):
            if self.conversations:
                await asyncio.sleep(0.01)


class _Conversation(asyncio.Protocol):
    """A sender that runs ahead of its replies, or does not read them, is not read from. That is the back-pressure."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._deframer = listener, Deframer(listener.limit)
        self._frames: list[Frame] = []
        self._timer: asyncio.TimerHandle | None = None
        self._held_bytes = 0
        self._is_answering = self._is_clogged = self._is_paused = self._is_ending = False

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        if self._listener.gate.enter(transport):
            self._listener.conversations.add(self)
        else:
            self._is_ending = True
            transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._is_ending:
            return
        self._frames += self._deframer.feed(data)
        if self._timer:
            self._timer.cancel()
        # An idle connection may stay for days. Only a frame that has begun must finish.
        seconds, is_midway = self._listener.frame_timeout_s, self._deframer.is_midway
        self._timer = asyncio.get_running_loop().call_later(seconds, self._give_up) if is_midway else None
        if self._count_buffer():
            self._go_on()
        else:
            self._deframer = Deframer(self._listener.limit)
            self._count_buffer()
            self.finish()

    def _count_buffer(self) -> bool:
        before, self._held_bytes = self._held_bytes, len(self._deframer)
        return before == self._held_bytes or self._listener.gate.hold(self._held_bytes - before)

    def _give_up(self) -> None:
        if self._is_paused:  # the silence is ours
            self._timer = asyncio.get_running_loop().call_later(self._listener.frame_timeout_s, self._give_up)
            return
        self._frames += self._deframer.abandon()
        self._count_buffer()
        self._go_on()

    def _go_on(self) -> None:
        if self._frames and not self._is_answering:
            frames, self._frames, self._is_answering = self._frames, [], True
            self._listener.answer(frames, self._reply)
        elif self._is_ending and not self._is_answering:
            self._transport.close()
        if (
            must_wait := self._is_clogged or bool(self._frames)
        ) != self._is_paused and not self._transport.is_closing():
            self._is_paused = must_wait
            self._transport.pause_reading() if must_wait else self._transport.resume_reading()

    def _reply(self, replies: list[bytes]) -> None:
        self._is_answering = False
        if replies and not self._transport.is_closing():
            self._transport.write(b"".join(map(frame, replies)))
        self._go_on()

    def pause_writing(self) -> None:
        self._is_clogged = True

    def resume_writing(self) -> None:
        self._is_clogged = False
        self._go_on()

    def finish(self) -> None:
        self._is_ending = True
        self._go_on()

    def eof_received(self) -> bool:
        self._frames += self._deframer.abandon()
        self.finish()
        return self._transport.get_extra_info("sslcontext") is None  # TLS cannot be half closed

    def connection_lost(self, exc: Exception | None) -> None:
        if self in self._listener.conversations:
            self._listener.conversations.remove(self)
            self._listener.gate.leave()
            if self._timer:
                self._timer.cancel()
            self._is_paused = False
            self._give_up()


class MllpClient:
    """Sends one message at a time over a connection that it keeps, and waits for that message's own reply."""

    def __init__(self, host: str, port: int, timeout_s: float = 10, tls: ssl.SSLContext | None = None) -> None:
        self._address, self._tls = (host, port), tls
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None
        self._deframer = Deframer(_LONGEST_REPLY)
        self._replies: deque[Frame] = deque()
        self.last_reply = b""

    def send(self, payload: bytes, *, in_doubt: bool = False, expect_reply: bool = True) -> Receipt:
        """A resend has the same MSH-10, which is how HL7 lets a receiver know it."""
        was_open = self._socket is not None
        try:
            receipt = self._exchange(payload, expect_reply)
        except OSError as error:
            self.close()
            if was_open and isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError):
                # Receivers close idle connections, and we learn of it only now.
                return self.send(payload, expect_reply=expect_reply)
            return Receipt("failed", error.strerror or str(error))
        if receipt.outcome == "failed":
            self.close()
        return receipt

    def connect(self) -> socket.socket:
        plain = socket.create_connection(self._address, self._timeout_s)
        return self._tls.wrap_socket(plain, server_hostname=self._address[0]) if self._tls else plain

    def _exchange(self, payload: bytes, expect_reply: bool) -> Receipt:
        self.last_reply = b""
        self._socket = self._socket or self.connect()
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
