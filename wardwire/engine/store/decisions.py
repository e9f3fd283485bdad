"""Stored decisions, and when each patient is next due."""

import zlib
from collections.abc import Collection, Iterable, Sequence

import msgspec
import safetensors.numpy
from sqlalchemy import Connection, Select, bindparam, delete, insert, select, update

from wardwire.engine.store import statements
from wardwire.engine.store.statements import ITEMS, AnyRow, count, select_in, upsert
from wardwire.engine.store.tables import decision, due, outbox
from wardwire.models.contract import Arrays
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import Decision

_DECISION = msgspec.json.Decoder(Decision)
_CURRENT = (
    select(decision.c.body)
    .where(decision.c.alias_id.in_(ITEMS), decision.c.is_current == True, decision.c.decided_at >= bindparam("since"))  # noqa: E712
    .order_by(decision.c.number)
)
_SUCCEEDED = (
    update(decision).where(decision.c.episode == bindparam("of"), decision.c.is_current).values(is_current=False)
)
_INSERT = (
    insert(decision)
    .values({it: bindparam(it.name) for it in decision.c if not it.primary_key})
    .returning(decision.c.number)
)
_MARKED = select(decision.c.number, decision.c.body, decision.c.is_shadow)
_WHOLE = select(decision.c.number, decision.c.body, decision.c.features)
_NEWEST_FIRST = (
    select(decision.c.body)
    .where(decision.c.alias_id.in_(ITEMS), decision.c.model == bindparam("model"))
    .order_by(decision.c.number.desc())
)
_LETTERS = (
    select(decision.c.body, outbox.c.payload)
    .join(outbox, outbox.c.decision == decision.c.number)
    .where(outbox.c.id.in_(ITEMS))
    .order_by(outbox.c.id)
)
_SCHEDULED = select(due).where(due.c.alias_id.in_(ITEMS))
_EARLIEST = select(due).where(due.c.model.in_(ITEMS)).order_by(due.c.due_at).limit(1)
_UNSCHEDULE = delete(due).where(due.c.alias_id == bindparam("of"), due.c.model == bindparam("name"))


def add(
    connection: Connection,
    made: Decision,
    arrays: Arrays,
    alias_id: int,
    entries: Iterable[int] = (),
    *,
    is_shadow: bool,
) -> int:
    statements.query(connection, _SUCCEEDED, of=made.episode)
    outcome = str(made.result.__struct_config__.tag)
    row = {
        "id": made.id,
        "model": made.model,
        "bundle": made.bundle,
        "alias_id": alias_id,
        "episode": made.episode,
        "decided_at": made.decided_at,
        "expires_at": made.expires_at,
        "is_current": True,
        "is_shadow": is_shadow,
        "is_alert": made.is_alert,
        "outcome": outcome,
        "body": msgspec.json.encode(made),
        "features": zlib.compress(safetensors.numpy.save(dict(arrays)), 1) if arrays else b"",
        "entries": msgspec.msgpack.encode(sorted({made.anchor.entry, *entries})),
    }
    count(connection, {("decisions", f"{made.model} {outcome}"): 1})
    number: int = statements.scalar(connection, _INSERT, **row)
    return number


def current(connection: Connection, alias_ids: Iterable[int], since: Instant) -> list[Decision]:
    """The last decision of each episode."""
    return [_DECISION.decode(body) for (body,) in select_in(connection, _CURRENT, alias_ids, since=since)]


def _marked(connection: Connection, query: Select[int, bytes, bool]) -> list[tuple[Decision, bool]]:
    """Oldest first, each with whether it was made in shadow."""
    return [(_DECISION.decode(body), is_shadow) for _, body, is_shadow in sorted(connection.execute(query))]


def standing_at(
    connection: Connection, alias_ids: Sequence[int] | None, now: Instant, models: Collection[str] = ()
) -> list[tuple[Decision, bool]]:
    """The unexpired decisions of these patients, or of all; by these models, or by all."""
    query = _MARKED.where(decision.c.expires_at > now, decision.c.is_current)
    # Through an expression, so that SQLite goes by the time and not through all that a model ever decided.
    query = query.where((decision.c.model + "").in_(models)) if models else query
    return _marked(connection, query if alias_ids is None else query.where(decision.c.alias_id.in_(alias_ids)))


def of_patients(
    connection: Connection, alias_ids: Sequence[int], since: Instant, until: Instant
) -> list[tuple[Decision, bool]]:
    # Naming both values lets the index reach the times.
    theirs = decision.c.alias_id.in_(alias_ids), decision.c.is_current.in_([True, False])
    return _marked(connection, _MARKED.where(*theirs, decision.c.decided_at.between(since, until)))


def last_alerts(connection: Connection, model: str, most: int) -> list[tuple[Decision, bool]]:
    query = _MARKED.where(decision.c.model == model, decision.c.is_alert == True)  # noqa: E712
    return _marked(connection, query.order_by(decision.c.decided_at.desc()).limit(most))


def is_shadow(connection: Connection, number: int) -> bool:
    return bool(connection.scalar(select(decision.c.is_shadow).where(decision.c.number == number)))


def _whole(rows: Iterable[AnyRow]) -> list[tuple[int, Decision, Arrays]]:
    return [
        (number, _DECISION.decode(body), safetensors.numpy.load(zlib.decompress(features)) if features else {})
        for number, body, features in sorted(rows)
    ]


def with_id(connection: Connection, decision_id: str) -> list[tuple[int, Decision, Arrays]]:
    """Each with its number, and the features that it was made from."""
    return _whole(connection.execute(_WHOLE.where(decision.c.id == decision_id)))


def between(
    connection: Connection, bundle: str, since: Instant, until: Instant, most: int
) -> list[tuple[Decision, Arrays]]:
    """The latest of a bundle's decisions in a period, oldest first."""
    query = _WHOLE.where(decision.c.bundle == bundle, decision.c.decided_at.between(since, until))
    rows = connection.execute(query.order_by(decision.c.decided_at.desc()).limit(most))
    return [(made, arrays) for _, made, arrays in _whole(rows)]


def first_told(connection: Connection, alias_ids: Iterable[int], model: str) -> dict[str, int]:
    """For each order's key, the factor that the lab was first told to run it at."""
    made = (_DECISION.decode(body) for (body,) in select_in(connection, _NEWEST_FIRST, alias_ids, model=model))
    return {it.anchor.key: it.diluted for it in made if it.is_told}


def of_letters(connection: Connection, letters: Iterable[int]) -> list[tuple[Decision, bytes]]:
    rows = select_in(connection, _LETTERS, letters)
    return [(_DECISION.decode(body), payload) for body, payload in rows]


def schedule(connection: Connection, alias_id: int, model: str, due_at: Instant | None) -> None:
    if due_at is None:
        connection.execute(_UNSCHEDULE, {"of": alias_id, "name": model})
    else:
        upsert(connection, due, [{"alias_id": alias_id, "model": model, "due_at": due_at}])


def schedule_by(connection: Connection, alias_id: int, model: str, due_at: Instant) -> Instant:
    """No later than this."""
    due_at = min(scheduled(connection, [alias_id]).get((alias_id, model), due_at), due_at)
    schedule(connection, alias_id, model, due_at)
    return due_at


def scheduled(connection: Connection, alias_ids: Iterable[int]) -> dict[tuple[int, str], Instant]:
    return {(alias_id, model): due_at for alias_id, model, due_at in select_in(connection, _SCHEDULED, alias_ids)}


def earliest(connection: Connection, models: Iterable[str]) -> tuple[int, str, Instant] | None:
    rows = statements.query(connection, _EARLIEST, items=tuple(models))
    return next(((alias_id, model, due_at) for alias_id, model, due_at in rows), None)


def retire_after(connection: Connection, time: Instant, now: Instant) -> int:
    """Decisions made after `time` no longer stand, and the whole schedule is looked at again."""
    ahead = update(decision).where(decision.c.expires_at > time, decision.c.decided_at > time, decision.c.is_current)
    retired = connection.execute(ahead.values(is_current=False).returning(decision.c.alias_id, decision.c.model)).all()
    if retired:
        connection.execute(update(due).values(due_at=now))
    for alias_id, model in set(retired):
        schedule(connection, alias_id, model, now)
    return len(retired)
