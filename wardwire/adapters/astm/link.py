"""One LIS1 connection. It is half duplex: a side asks for the line with ENQ, sends frames, and lets go with EOT."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from wardwire.adapters.astm.framing import ACK, ENQ, EOT, LONGEST_FRAME, NAK, STX, frames, read_frame

_MOST_TRIES = 6
_TERMINATOR = re.compile(rb"(?:^|\r)L[^\w\r][^\r]*\r\Z")


@dataclass(frozen=True)
class Timers:
    """In seconds, as the standard sets them."""

    reply: float = 15
    frame: float = 30
    busy: float = 10
    yielded: float = 20  # for the instrument to take the line after a collision


class Link:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        store: Callable[[bytes, bool], Awaitable[bool]],
        limit: int,
        timers: Timers,
    ) -> None:
        """`store` gets each message, and whether it is whole, and says if it is safe on disk."""
        self._reader, self._writer, self._store, self._limit, self._timers = reader, writer, store, limit, timers
        self._outgoing: asyncio.Queue[tuple[bytes, asyncio.Future[bool]]] = asyncio.Queue()

    def send(self, message: bytes) -> asyncio.Future[bool]:
        """Queue a message for when the line is free. The answer is whether every frame was acknowledged."""
        done = asyncio.get_running_loop().create_future()
        self._outgoing.put_nowait((message, done))
        return done

    async def run(self) -> None:
        """Until the other side hangs up."""
        waiting = asyncio.ensure_future(self._outgoing.get())
        try:
            while True:
                byte = asyncio.ensure_future(self._reader.read(1))
                try:
                    await asyncio.wait((byte, waiting), return_when=asyncio.FIRST_COMPLETED)
                finally:
                    byte.cancel()
                await asyncio.wait((byte,))
                if byte.cancelled():
                    message, done = waiting.result()
                    is_sent = not done.done() and await self._transmit(message)
                    waiting = asyncio.ensure_future(self._outgoing.get())
                    if not done.done():
                        done.set_result(is_sent)
                elif not byte.result():
                    return
                elif byte.result() == ENQ:
                    await self._receive()
        except (OSError, asyncio.IncompleteReadError):
            pass
        finally:
            unsent = [waiting.result()] if waiting.done() else []
            waiting.cancel()
            for _, done in unsent + [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]:
                done.cancel()
            self._writer.close()

    async def _next_of(self, *wanted: bytes, seconds: float) -> bytes | None:
        """Anything else is line noise. None on a time-out."""
        try:
            async with asyncio.timeout(seconds):
                while (byte := await self._reader.readexactly(1)) not in wanted and wanted:
                    pass
        except TimeoutError:
            return None
        return byte

    async def _receive(self) -> None:
        self._writer.write(ACK)
        text, last = b"", 0
        try:
            while await self._next_of(STX, EOT, seconds=self._timers.frame) == STX:
                async with asyncio.timeout(self._timers.frame):
                    raw = STX + await self._reader.readuntil(b"\n")
                frame = read_frame(raw) if len(raw) <= LONGEST_FRAME and len(text) <= self._limit else None
                if frame is None or frame.number not in (last % 8, (last + 1) % 8) or (not last and frame.number != 1):
                    self._writer.write(NAK)
                    continue
                # The same number again means that our ACK was lost.
                if frame.number != last % 8:
                    longer = text + frame.text + (b"\r" if frame.is_last and not frame.text.endswith(b"\r") else b"")
                    is_whole = frame.is_last and bool(_TERMINATOR.search(longer[-200:]))
                    # Its last frame is acknowledged only once the message is on disk.
                    if is_whole and not await self._store(longer, True):
                        self._writer.write(NAK)
                        continue
                    text, last = b"" if is_whole else longer, last + 1
                self._writer.write(ACK)
        except (TimeoutError, asyncio.LimitOverrunError):
            pass
        finally:
            if text:
                await self._store(text, False)

    async def _transmit(self, message: bytes) -> bool:
        if not await self._take_line():
            return False
        try:
            for frame in frames(message):
                for _ in range(_MOST_TRIES):
                    self._writer.write(frame)
                    reply = await self._next_of(seconds=self._timers.reply)
                    if reply is None:
                        return False
                    # EOT accepts the frame and asks us to stop, which a sender may ignore. Anything else is a NAK.
                    if reply in (ACK, EOT):
                        break
                else:
                    return False
            return True
        finally:
            self._writer.write(EOT)

    async def _take_line(self) -> bool:
        for _ in range(_MOST_TRIES):
            self._writer.write(ENQ)
            reply = await self._next_of(ACK, NAK, ENQ, seconds=self._timers.reply)
            if reply == ACK:
                return True
            if reply is None:
                self._writer.write(EOT)
                return False
            # When both ask at once the instrument wins, and asks again. If it is busy, it may have something to say.
            if await self._next_of(ENQ, seconds=self._timers.yielded if reply == ENQ else self._timers.busy):
                await self._receive()
        return False
