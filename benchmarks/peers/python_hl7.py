"""python-hl7: `serve` parses and acknowledges, and prints its port; `parse FILE TIMES` parses a JSON list."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import hl7

if sys.argv[1] == "parse":
    for text in json.loads(Path(sys.argv[2]).read_text()) * int(sys.argv[3]):
        with suppress(Exception):
            hl7.parse(text.replace("\r\n", "\r").replace("\n", "\r"))
    sys.exit()

import asyncio

from hl7.mllp import start_hl7_server


async def answer(reader, writer):
    with suppress(asyncio.IncompleteReadError):
        while True:
            writer.writemessage((await reader.readmessage()).create_ack())
            await writer.drain()


async def main():
    server = await start_hl7_server(answer, "127.0.0.1", 0, encoding="utf-8")
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
