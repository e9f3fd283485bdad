"""Files and folders of HL7 v2 or FHIR, gzipped or not, as a stream of messages."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeAlias

import msgspec

from wardwire.adapters.hl7v2.batches import Piece, split_messages
from wardwire.timeline.reading import Problem

Format: TypeAlias = Literal["hl7", "fhir", "astm", "row", "operator"]

LONGEST_MESSAGE = 64 * 1024 * 1024
_MOST_SEGMENTS, _MOST_PARTS = 100_000, 3_000_000
_BOM = b"\xef\xbb\xbf"
_MESSAGE_SUFFIXES = frozenset({".hl7", ".er7", ".json", ".ndjson", ".jsonl"})
BROKEN_FILE = (OSError, EOFError, zlib.error)


class Item(NamedTuple):
    """One message, resource or row, and where it was found."""

    format: Format
    raw: bytes
    path: str = ""
    line: int = 0
    problem: Problem | None = None

    def place(self, problem: Problem) -> str:
        return f"{self.path} line {self.line + problem.line}" if self.line else self.path


def is_too_intricate(kind: Format, raw: bytes) -> Problem | None:
    """Each part of a message takes far more memory and time than its one byte of delimiter."""
    if len(raw) < _MOST_SEGMENTS:
        return None
    if kind != "fhir" and max(raw.count(b"\r"), raw.count(b"\n")) > _MOST_SEGMENTS:
        return Problem("size", f"it has more than the limit of {_MOST_SEGMENTS:,} segments")
    if sum(map(raw.count, b",[{" if kind == "fhir" else {*raw[3:8], *b"|^~&"})) > _MOST_PARTS:
        return Problem("size", f"it has more than the limit of {_MOST_PARTS:,} fields or elements")
    return None


def open_file(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return io.BufferedReader(gzip.open(path), 1 << 20) if is_gzipped else path.open("rb")


def find_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, and those in folders that hold no messages, such as a licence."""
    found: list[Path] = []
    passed_over: list[Path] = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        for file in sorted(path.rglob("*")):
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
                (found if _holds_messages(file) else passed_over).append(file)
    return found, passed_over


def _holds_messages(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if name in ("log.ndjson", "manifest.json"):  # of a bulk export
        return False
    if Path(name).suffix in _MESSAGE_SUFFIXES:
        return True
    try:
        with open_file(path) as file:
            head = file.read(4096)
    except BROKEN_FILE:
        return True  # so that it is reported
    return not name.endswith(".md") and (b'"resourceType"' in head or b"MSH|" in head or head.startswith(b"MSH"))


def read_file(path: Path, limit: int = LONGEST_MESSAGE) -> Iterator[Item]:
    """A fault in the file itself comes as a last item with a problem; what was read before it stands."""
    name, count = str(path), 0
    try:
        with open_file(path) as file:
            for item in _read(file, name, limit):
                count += 1
                yield item
    except BROKEN_FILE as error:
        reason = getattr(error, "strerror", None) or error
        yield Item("hl7", b"", name, 0, Problem("structure", f"cannot be read after {count} messages: {reason}"))


def split_bytes(data: bytes, limit: int) -> list[Item]:
    return list(_read(io.BytesIO(data), "caller", limit))


def _read(file: IO[bytes], name: str, limit: int) -> Iterator[Item]:
    head = file.read(4096)
    file.seek(len(_BOM) if head.startswith(_BOM) else 0)
    if b"\0" in head[:6]:
        yield Item("hl7", head, name, 1, Problem("structure", "it is in UTF-16, or is not text; save it as UTF-8"))
        return
    kind: Format = "fhir" if head.removeprefix(_BOM).lstrip()[:1] in (b"{", b"[") else "hl7"
    piece = None
    for piece in _split_json(file, limit) if kind == "fhir" else split_messages(_lines(file, limit), limit):
        yield Item(kind, piece.raw, name, piece.line, piece.problem)
    if piece is None:
        yield Item("hl7", b"", name, 0, Problem("missing", "there are no messages in it"))


def _lines(file: IO[bytes], limit: int) -> Iterator[bytes]:
    """Lines that end in CR, LF or both, with their bytes unchanged. Latin-1 maps each byte to one character."""
    text = io.TextIOWrapper(file, "latin-1", newline="")
    while line := text.readline(limit + 1):
        yield line.encode("latin-1")


def _split_json(file: IO[bytes], limit: int) -> Iterator[Piece]:
    too_long = Problem("size", f"the JSON document is longer than the limit of {limit} bytes; split it, or use NDJSON")
    lines = enumerate(iter(lambda: file.readline(limit + 1), b""), 1)
    head: list[tuple[int, bytes]] = []
    while len([line for _, line in head if line.strip()]) < 2 and (numbered := next(lines, None)):
        head.append(numbered)
    # In NDJSON each line is whole. Looking at two lets the first be a bad one.
    filled = [line for _, line in head if line.strip()]
    if filled[0].lstrip()[:1] == b"{" and any(line.lstrip()[:1] == b"{" and _is_json(line) for line in filled):
        for number, line in itertools.chain(head, lines):
            if len(line) > limit:
                yield Piece(line[:4096], number, too_long)
                return
            if line.strip():
                yield Piece(line.strip(), number)
        return
    document = b"".join(line for _, line in head) + file.read(limit + 1)
    if len(document) > limit:
        yield Piece(document[:4096], 1, too_long)
    elif document.lstrip()[:1] == b"[" and _is_json(document):
        yield from (Piece(bytes(raw), 1) for raw in msgspec.json.decode(document, type=list[msgspec.Raw]))
    else:
        yield Piece(document.rstrip(), 1)


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
