"""Stored decisions, and when each patient is next due."""

import zlib
from collections.abc import Iterable, Mapping

import msgspec
import safetensors.numpy
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from wardwire.engine.store.database import ITEMS, count, select_in, upsert
from wardwire.engine.store.tables import decision, due
from wardwire.models.contract import Array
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
_SCHEDULED = select(due.c.alias_id, due.c.model).where(due.c.alias_id.in_(ITEMS))
_EARLIEST = select(due).where(due.c.model.in_(ITEMS)).order_by(due.c.due_at).limit(1)
_UNSCHEDULE = delete(due).where(due.c.alias_id == bindparam("of"), due.c.model == bindparam("name"))


def add(connection: Connection, made: Decision, arrays: Mapping[str, Array], alias_id: int, *, is_shadow: bool) -> None:
    connection.execute(_SUCCEEDED, {"of": made.episode})
    outcome = str(made.result.__struct_config__.tag)
    row = {
        "id": made.id,
        "model": made.model,
        "alias_id": alias_id,
        "episode": made.episode,
        "decided_at": made.decided_at,
        "expires_at": made.expires_at,
        "is_current": True,
        "is_shadow": is_shadow,
        "outcome": outcome,
        "body": msgspec.json.encode(made),
        "features": zlib.compress(safetensors.numpy.save(dict(arrays))) if arrays else b"",
    }
    connection.execute(insert(decision), row)
    count(connection, {("decisions", f"{made.model} {outcome}"): 1})


def current(connection: Connection, alias_ids: Iterable[int], since: Instant) -> list[Decision]:
    """The last decision of each episode."""
    return [_DECISION.decode(body) for (body,) in select_in(connection, _CURRENT, alias_ids, since=since)]


def unexpired(connection: Connection, now: Instant) -> list[Decision]:
    query = (
        select(decision.c.body).where(decision.c.is_current, decision.c.expires_at > now).order_by(decision.c.number)
    )
    return [_DECISION.decode(body) for body in connection.scalars(query)]


def every(connection: Connection) -> list[tuple[Decision, dict[str, Array]]]:
    rows = connection.execute(select(decision.c.body, decision.c.features).order_by(decision.c.number))
    return [
        (_DECISION.decode(body), safetensors.numpy.load(zlib.decompress(features)) if features else {})
        for body, features in rows
    ]


def schedule(connection: Connection, alias_id: int, model: str, due_at: Instant | None) -> None:
    if due_at is None:
        connection.execute(_UNSCHEDULE, {"of": alias_id, "name": model})
    else:
        upsert(connection, due, [{"alias_id": alias_id, "model": model, "due_at": due_at}])


def schedule_by(connection: Connection, alias_id: int, model: str, due_at: Instant) -> None:
    """No later than this."""
    already = connection.scalar(select(due.c.due_at).where(due.c.alias_id == alias_id, due.c.model == model))
    schedule(connection, alias_id, model, due_at if already is None else min(already, due_at))


def scheduled(connection: Connection, alias_ids: Iterable[int]) -> set[tuple[int, str]]:
    return {(alias_id, model) for alias_id, model in select_in(connection, _SCHEDULED, alias_ids)}


def earliest(connection: Connection, models: Iterable[str]) -> tuple[int, str, Instant] | None:
    row = connection.execute(_EARLIEST, {"items": list(models)}).first()
    return (row.alias_id, row.model, row.due_at) if row else None
