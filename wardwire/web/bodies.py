"""Reading a request's body, within limits of size, time and memory that hold after decompression too."""

import asyncio
import zlib

from fastapi import HTTPException, Request

from wardwire.adapters.files import Item
from wardwire.adapters.gate import Gate
from wardwire.engine.config import Limits
from wardwire.timeline.reading import Problem

_KEPT_OF_OVERSIZED = 4096
_SLOWEST_BYTES_PER_SECOND = 1000


class Bodies:
    def __init__(self, limits: Limits, gate: Gate) -> None:
        self._limits, self._gate = limits, gate

    async def read(self, request: Request, limit: int = 0) -> Item:
        limit, body = limit or self._limits.message_bytes, bytearray()
        try:
            problem = await self._fill(body, request, limit)
        except TimeoutError:
            raise HTTPException(408, "the body came too slowly") from None
        finally:
            self._gate.hold(-len(body))
        if problem:
            return Item("fhir", bytes(body[:_KEPT_OF_OVERSIZED]), "http", 0, problem)
        problem = (
            Problem("structure", "the body is XML; send FHIR as JSON") if body[:256].lstrip().startswith(b"<") else None
        )
        return Item("fhir", bytes(body).removeprefix(b"\xef\xbb\xbf"), "http", 0, problem)

    async def _fill(self, body: bytearray, request: Request, limit: int) -> Problem | None:
        gunzip = zlib.decompressobj(wbits=31) if request.headers.get("content-encoding", "").lower() == "gzip" else None
        async with asyncio.timeout(self._limits.frame_seconds) as deadline:
            async for chunk in request.stream():
                deadline.reschedule((deadline.when() or 0) + len(chunk) / _SLOWEST_BYTES_PER_SECOND)
                deadline.reschedule(
                    min(deadline.when() or 0, asyncio.get_running_loop().time() + self._limits.frame_seconds)
                )
                try:
                    more = gunzip.decompress(chunk, limit + 1 - len(body)) if gunzip else chunk
                except zlib.error:
                    self._gate.hold(len(chunk))
                    body += chunk
                    return Problem("structure", "the body is not valid gzip")
                body += more
                has_room = self._gate.hold(len(more))
                if len(body) > limit or (gunzip and len(gunzip.unused_data) > limit):
                    return Problem("size", f"the body is longer than the limit of {limit} bytes")
                if not has_room:
                    raise HTTPException(503, "too much is being sent at once; send it again", {"Retry-After": "5"})
        return None
