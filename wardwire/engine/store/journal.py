"""The journal: every message as it came, once."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, bindparam, delete, func, select, update

from wardwire.adapters.files import Format
from wardwire.engine.store.statements import ITEMS, AnyRow, count, insert_rows, query, scalar, select_in
from wardwire.engine.store.tables import backlog, finding, journal, mention
from wardwire.timeline.instants import Instant
from wardwire.timeline.reading import Problem


class Entry(Struct):
    received_at: Instant
    is_live: bool
    is_refused: bool
    is_damaged: bool
    format: Format
    source: str
    request: str
    origin: str
    message_type: str
    control_id: str
    repeats: int | None
    raw: bytes
    seq: int = 0

    @property
    def digest(self) -> bytes:
        """Equal for a resend, even if a file has changed its line endings.

        A refused message has a digest of its own, so that it is taken when it is sent again after a fix here.
        """
        raw = self.raw.replace(b"\n", b"\r").strip(b"\r") if self.format == "hl7" else self.raw.strip()
        while self.format == "hl7" and b"\r\r" in raw:  # a list of its lines could take ten times its size
            raw = raw.replace(b"\r\r", b"\r")
        # Deleting a resource again, and an operator's command, are new acts each time.
        act = self.received_at if self.repeats or self.format == "operator" or self.request[:6] == "DELETE" else ""
        scope = f"{self.is_refused}|{self.source}|{self.request}|{self.repeats}|{act}\n"
        return hashlib.sha256(scope.encode() + raw).digest()[:20]


_FIELDS = [name for name in Entry.__struct_fields__ if name != "seq"]
_ENTRIES = select(*(journal.c[name] for name in Entry.__struct_fields__))
_BY_DIGEST = select(journal.c.digest, journal.c.seq).where(journal.c.digest.in_(ITEMS))
_BY_SEQ = _ENTRIES.where(journal.c.seq.in_(ITEMS)).order_by(journal.c.seq)
_BACKLOG = _ENTRIES.join(backlog, backlog.c.seq == journal.c.seq).order_by(backlog.c.seq).limit(bindparam("most"))
_LAST = select(func.max(journal.c.seq))
_FIRST_USE = (
    select(journal.c.control_id, func.min(journal.c.seq))
    .where(journal.c.source == bindparam("source"), journal.c.control_id.in_(ITEMS), ~journal.c.is_refused)
    .group_by(journal.c.control_id)
)
_FIRST_WAITING = select(func.min(backlog.c.seq))
_FINDINGS = select(finding.c.seq, finding.c.body).where(finding.c.is_held == bindparam("held")).order_by(finding.c.id)
_SOME_FINDINGS = _FINDINGS.where(finding.c.seq.in_(ITEMS))
_MENTIONS = select(mention).where(mention.c.seq.in_(ITEMS))
_DONE = delete(backlog).where(backlog.c.seq <= bindparam("last"))


def append(connection: Connection, entries: Sequence[Entry]) -> list[bool]:
    """Give each entry its seq, and say which are new. A resend gets the seq of the first copy."""
    digests = [entry.digest for entry in entries]
    known: dict[bytes, int] = {row.digest: row.seq for row in select_in(connection, _BY_DIGEST, digests)}
    seq = last_seq(connection)
    rows, is_new, counts = [], [], Counter[tuple[str, str]]()
    for entry, digest in zip(entries, digests, strict=True):
        is_new.append(digest not in known)
        if is_new[-1]:
            known[digest] = seq = seq + 1
            rows.append((*msgspec.structs.astuple(entry)[:-1], seq, digest))
        entry.seq = known[digest]
        if entry.repeats is None:
            counts[("received", entry.message_type or "unreadable") if is_new[-1] else ("resent", "")] += 1
    insert_rows(connection, journal, [*_FIELDS, "seq", "digest"], rows)
    count(connection, counts)
    return is_new


def last_seq(connection: Connection) -> int:
    return scalar(connection, _LAST) or 0


def filed_through(connection: Connection) -> int:
    """The last entry before the backlog."""
    first = connection.scalar(_FIRST_WAITING)
    return last_seq(connection) if first is None else first - 1


def last_enqueued(connection: Connection) -> int:
    return connection.scalar(select(func.max(backlog.c.seq))) or 0


def backlog_size(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(backlog)) or 0


def enqueue(connection: Connection, entries: Iterable[Entry]) -> None:
    insert_rows(connection, backlog, ["seq"], [(entry.seq,) for entry in entries])


def waiting(connection: Connection, most: int) -> list[Entry]:
    return _entries(query(connection, _BACKLOG, most=most))


def dequeue(connection: Connection, through: int) -> None:
    query(connection, _DONE, last=through)


def fetch(connection: Connection, seqs: Iterable[int]) -> list[Entry]:
    return _entries(select_in(connection, _BY_SEQ, sorted(seqs)))


def _entries(rows: Iterable[AnyRow]) -> list[Entry]:
    return [Entry(at, bool(live), bool(refused), bool(damaged), *rest) for at, live, refused, damaged, *rest in rows]


def mentions(connection: Connection, seqs: Iterable[int]) -> list[AnyRow]:
    """Whom these entries are about: each row has an `alias_id` and a `seq`."""
    return select_in(connection, _MENTIONS, seqs)


def reused_control_ids(connection: Connection, entries: Sequence[Entry]) -> dict[int, int]:
    """For each entry whose sender used its MSH-10 before, on other content: the entry that had it first."""
    entries = [entry for entry in entries if entry.control_id and entry.repeats is None]
    first = {
        (source, control_id): seq
        for source in {entry.source for entry in entries}
        for control_id, seq in select_in(
            connection, _FIRST_USE, [entry.control_id for entry in entries if entry.source == source], source=source
        )
    }
    return {it.seq: seq for it in entries if (seq := first.get((it.source, it.control_id), it.seq)) < it.seq}


def add_findings(connection: Connection, findings: Iterable[tuple[int, Problem]], *, is_held: bool) -> None:
    rows = [(seq, is_held, msgspec.json.encode(problem)) for seq, problem in findings]
    insert_rows(connection, finding, ["seq", "is_held", "body"], rows)


def findings(connection: Connection, *, is_held: bool, seqs: Sequence[int] | None = None) -> dict[int, list[Problem]]:
    rows = (
        query(connection, _FINDINGS, held=is_held)
        if seqs is None
        else select_in(connection, _SOME_FINDINGS, seqs, held=is_held)
    )
    found: dict[int, list[Problem]] = {}
    for seq, body in rows:
        found.setdefault(seq, []).append(msgspec.json.decode(body, type=Problem))
    return found


def release(connection: Connection, seq: int) -> None:
    connection.execute(update(finding).where(finding.c.seq == seq).values(is_held=False))


def drop_repeated_findings(connection: Connection) -> None:
    firsts = select(func.min(finding.c.id)).group_by(finding.c.seq, finding.c.body)
    connection.execute(delete(finding).where(finding.c.id.not_in(firsts)))
