"""The outbox: each result that is to be sent, stored in the same transaction as its decision."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, insert, select, update

from wardwire.adapters.outbound import Receipt
from wardwire.engine.store import decisions
from wardwire.engine.store.statements import count, query
from wardwire.engine.store.tables import outbox
from wardwire.timeline.instants import MINUTE, Instant
from wardwire.timeline.results import Decision

DEAD = ("refused", "held")
LONGEST_WAIT = 20 * MINUTE


class Letter(NamedTuple):
    id: int
    episode: str
    is_retraction: bool
    is_superseded: bool
    expires_at: Instant
    attempts: int
    in_doubt: bool
    called_for_at: Instant
    payload: bytes


_earlier = outbox.alias("earlier")
_IS_EARLIER = (_earlier.c.episode == outbox.c.episode) & (_earlier.c.id < outbox.c.id)
_IS_WAITING = (_earlier.c.destination + "" == outbox.c.destination) & (_earlier.c.id < outbox.c.id)
# Columns are compared through an expression so that SQLite goes by episode or patient, and not through the whole queue.
_NEXT = (
    select(*(outbox.c[name] for name in Letter._fields))
    .where(outbox.c.state == "pending", outbox.c.destination == bindparam("to"))
    # A time too far ahead was set before the clock jumped back.
    .where(~outbox.c.retry_at.between(bindparam("soon"), bindparam("far")))
    .where(~exists().where(_IS_EARLIER, _IS_WAITING, _earlier.c.state + "" == "pending"))
    .where(~exists().where(_earlier.c.alias_id == outbox.c.alias_id, _earlier.c.state == "pending", _IS_WAITING))
    .order_by(outbox.c.id)
    .limit(1)
)
_WAS_TRIED = select(
    exists().where(
        outbox.c.id == bindparam("letter"), _IS_EARLIER, _earlier.c.in_doubt | (_earlier.c.state + "" == "sent")
    )
)
_SUPERSEDE = (
    update(outbox)
    .where(outbox.c.episode == bindparam("of"), (outbox.c.state + "").in_(("pending", *DEAD)), ~outbox.c.is_retraction)
    .values(is_superseded=True, retry_at=0)
)
_INSERT = insert(outbox).inline().values({it: bindparam(it.name) for it in outbox.c if not it.primary_key})
_CHANGE = update(outbox).where(outbox.c.id == bindparam("letter"))


def _row(number: int, decision: Decision, destination: str, payload: bytes) -> dict[str, object]:
    return {
        "decision": number,
        "model": decision.model,
        "episode": decision.episode,
        "destination": destination,
        "payload": payload,
        "expires_at": decision.expires_at,
        "alias_id": 0,
        "called_for_at": decision.decided_at if decision.amends else min(decision.due_at, decision.decided_at),
        "state": "pending",
        "in_doubt": False,
        "is_retraction": False,
        "is_superseded": False,
        "attempts": 0,
        "retry_at": 0,
        "detail": "",
    }


def add(
    connection: Connection,
    number: int,
    decision: Decision,
    payloads: Mapping[str, bytes],
    expires_at: Instant,
    alias_id: int,
    *,
    is_retraction: bool,
) -> None:
    """Whatever of its episode is still waiting is superseded, even if this one has nowhere to go."""
    query(connection, _SUPERSEDE, of=decision.episode)
    for destination, payload in payloads.items():
        terms = {"expires_at": expires_at, "is_retraction": is_retraction, "alias_id": alias_id}
        query(connection, _INSERT, **_row(number, decision, destination, payload) | terms)


def note_answer(
    connection: Connection, destination: str, decision_ids: Iterable[str], payload: bytes, receipt: Receipt
) -> None:
    """The answer to a query does not wait in the outbox. It is put here afterwards, as the record of its decisions."""
    state = "sent" if receipt.outcome == "accepted" else "unanswered"
    for number, decision, _ in (decisions.with_id(connection, it)[-1] for it in decision_ids):
        outcome = {"state": state, "attempts": 1, "detail": receipt.detail}
        query(connection, _INSERT, **_row(number, decision, destination, payload) | outcome)
    count(connection, {("deliveries", f"{destination} {state}"): 1})


def cancel(connection: Connection, model: str) -> None:
    """Drop a model's waiting results. What takes an earlier result back still goes."""
    waiting = update(outbox).where(outbox.c.state == "pending", outbox.c.model == model, ~outbox.c.is_retraction)
    dropped = connection.scalars(waiting.values(state="stopped").returning(outbox.c.destination))
    count(connection, Counter(("deliveries", f"{destination} stopped") for destination in dropped))


def record_of(connection: Connection, number: int) -> list[dict[str, object]]:
    tries = select(outbox.c.destination, outbox.c.state, outbox.c.attempts, outbox.c.detail)
    return [row._asdict() for row in connection.execute(tries.where(outbox.c.decision == number))]


def next_letter(connection: Connection, destination: str, wall: Instant) -> Letter | None:
    """The oldest that may be tried now. Within an episode or a patient, none overtakes another."""
    rows = query(connection, _NEXT, to=destination, soon=wall + 1, far=wall + LONGEST_WAIT)
    return Letter(*rows[0]) if rows else None


def follows_an_attempt(connection: Connection, letter: Letter) -> bool:
    """Whether anything earlier in its episode may have arrived. A lost reply looks just like a lost letter."""
    return bool(connection.scalar(_WAS_TRIED, {"letter": letter.id}))


def mark_tried(connection: Connection, letter: Letter) -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "attempts": letter.attempts + 1, "in_doubt": True})


def mark_unsent(connection: Connection, letter: Letter) -> None:
    """This try is known not to have arrived, so the doubt is what it was before."""
    connection.execute(_CHANGE, {"letter": letter.id, "in_doubt": letter.in_doubt})


def postpone(connection: Connection, letter: Letter, retry_at: Instant, detail: str) -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "retry_at": retry_at, "detail": detail})


def settle(connection: Connection, letter: Letter, destination: str, state: str, detail: str = "") -> None:
    connection.execute(_CHANGE, {"letter": letter.id, "state": state} | ({"detail": detail} if detail else {}))
    count(connection, {("deliveries", f"{destination} {state}"): 1})


def last_id(connection: Connection) -> int:
    return connection.scalar(select(func.max(outbox.c.id))) or 0


def is_moving(connection: Connection, destinations: Iterable[str]) -> bool:
    """Whether one of these has letters waiting, and none that has failed."""
    waiting = select(outbox.c.destination, func.max(outbox.c.detail)).where(outbox.c.state == "pending")
    failures = dict(connection.execute(waiting.group_by(outbox.c.destination)).all())
    return any(failures.get(name) == "" for name in destinations)
