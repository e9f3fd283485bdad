"""The outbox: each result that is to be sent, stored in the same transaction as its decision."""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, insert, select, update

from wardwire.engine.store.database import count
from wardwire.engine.store.tables import outbox
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import Decision


class Letter(NamedTuple):
    id: int
    episode: str
    is_retraction: bool
    is_superseded: bool
    expires_at: Instant
    attempts: int
    payload: bytes


_earlier = outbox.alias("earlier")
_IS_EARLIER = (_earlier.c.episode == outbox.c.episode) & (_earlier.c.id < outbox.c.id)
_NEXT = (
    select(*(outbox.c[name] for name in Letter._fields))
    .where(outbox.c.state == "pending", outbox.c.destination == bindparam("to"), outbox.c.retry_at <= bindparam("wall"))
    # `state` is compared through an expression so that SQLite goes by episode, and not through the whole queue.
    .where(~exists().where(_IS_EARLIER, _earlier.c.state + "" == "pending"))
    .order_by(outbox.c.id)
    .limit(1)
)
_WAS_TRIED = select(exists().where(outbox.c.id == bindparam("letter"), _IS_EARLIER, _earlier.c.attempts > 0))
_SUPERSEDE = (
    update(outbox)
    .where(outbox.c.episode == bindparam("of"), outbox.c.state + "" == "pending", ~outbox.c.is_retraction)
    .values(is_superseded=True, retry_at=0)
)
_CHANGE = update(outbox).where(outbox.c.id == bindparam("letter"))


def add(
    connection: Connection,
    decision: Decision,
    destination: str,
    payload: bytes,
    expires_at: Instant,
    *,
    is_retraction: bool,
) -> None:
    connection.execute(_SUPERSEDE, {"of": decision.episode})
    row = {
        "decision_id": decision.id,
        "episode": decision.episode,
        "destination": destination,
        "state": "pending",
        "is_retraction": is_retraction,
        "is_superseded": False,
        "expires_at": expires_at,
        "attempts": 0,
        "retry_at": 0,
        "detail": "",
        "payload": payload,
    }
    connection.execute(insert(outbox), row)


def next_letter(connection: Connection, destination: str, wall: Instant) -> Letter | None:
    """The oldest that may be tried now. Within an episode, none overtakes another."""
    row = connection.execute(_NEXT, {"to": destination, "wall": wall}).first()
    return Letter(*row) if row else None


def follows_an_attempt(connection: Connection, letter: Letter) -> bool:
    """Whether anything earlier in its episode may have arrived. A lost reply looks just like a lost letter."""
    return bool(connection.scalar(_WAS_TRIED, {"letter": letter.id}))


def mark_tried(connection: Connection, letter: Letter) -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "attempts": letter.attempts + 1})


def postpone(connection: Connection, letter: Letter, retry_at: Instant, detail: str) -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "retry_at": retry_at, "detail": detail})


def settle(connection: Connection, letter: Letter, destination: str, state: str, detail: str = "") -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "state": state} | ({"detail": detail} if detail else {}))
    count(connection, {("deliveries", f"{destination} {state}"): 1})


def last_id(connection: Connection) -> int:
    return connection.scalar(select(func.max(outbox.c.id))) or 0
