"""Reading a request's body, within a limit that holds after decompression too."""

import zlib

from fastapi import HTTPException, Request

from wardwire.adapters.files import Item
from wardwire.timeline.reading import Problem

_KEPT_OF_OVERSIZED = 4096


async def read_body(request: Request, limit: int) -> Item:
    if "origin" in request.headers:
        raise HTTPException(403, "a web page cannot write to the feed")
    too_long = Problem("size", f"the body is longer than the limit of {limit} bytes")
    is_gzipped = request.headers.get("content-encoding", "").lower() == "gzip"
    gunzip, body = zlib.decompressobj(wbits=31), bytearray()
    async for chunk in request.stream():
        try:
            body += gunzip.decompress(chunk, limit + 1 - len(body)) if is_gzipped else chunk
        except zlib.error:
            return Item("fhir", bytes(body + chunk), "http", 0, Problem("structure", "the body is not valid gzip"))
        if len(body) > limit or len(gunzip.unused_data) > limit:
            return Item("fhir", bytes(body[:_KEPT_OF_OVERSIZED]), "http", 0, too_long)
    is_xml = body.lstrip().startswith(b"<")
    problem = Problem("structure", "the body is XML; send FHIR as JSON") if is_xml else None
    return Item("fhir", bytes(body).removeprefix(b"\xef\xbb\xbf"), "http", 0, problem)
