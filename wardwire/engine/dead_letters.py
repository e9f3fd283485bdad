"""Results that a destination refused, or that are held because something about them cannot be known."""

from typing import Any

import msgspec
from sqlalchemy import Connection, exists, select, update

from wardwire.engine.charts import NotFound
from wardwire.engine.roster import Refused, latest_changes
from wardwire.engine.site import Site
from wardwire.engine.store import audit
from wardwire.engine.store.outbox import DEAD
from wardwire.engine.store.tables import decision, outbox
from wardwire.timeline.instants import DAY, iso
from wardwire.timeline.results import Decision

_DEAD = (
    select(outbox, decision.c.body)
    .join(decision, decision.c.number == outbox.c.decision)
    .where(outbox.c.state.in_(DEAD))
)


def listed(connection: Connection, most: int | None = None) -> list[dict[str, Any]]:
    """Newest first."""
    ids = sorted(connection.scalars(select(outbox.c.id).where(outbox.c.state.in_(DEAD))), reverse=True)[:most]
    rows = connection.execute(_DEAD.where(outbox.c.id >= min(ids, default=0)).order_by(outbox.c.id.desc()))
    return [
        {"letter": row.id, "state": row.state, "destination": row.destination, "model": row.model, "result": made.id}
        | {"patient": str(made.person.name), "decided_at": iso(made.decided_at), "reason": row.detail}
        for row, made in ((it, msgspec.json.decode(it.body, type=Decision)) for it in rows)
    ]


def settle(site: Site, letter: int, *, resend: bool, may_be_sensitive: bool = True) -> None:
    """Send it again, or take it off the list. What has expired or been overtaken is never sent."""
    with site.database.write() as connection:
        if (row := connection.execute(_DEAD.where(outbox.c.id == letter)).first()) is None:
            raise NotFound(f"letter {letter} is not a dead letter")
        made, now = msgspec.json.decode(row.body, type=Decision), site.now(connection)
        if made.is_sensitive and not may_be_sensitive:
            raise NotFound(f"letter {letter} is not a dead letter")
        changes: dict[str, object] = {"state": "dismissed"}
        if resend:
            later = (outbox.c.episode == row.episode, outbox.c.destination == row.destination, outbox.c.id > letter)
            if row.is_superseded or connection.scalar(
                select(exists().where(*later, outbox.c.decision == decision.c.number, decision.c.id == made.id))
            ):
                raise Refused(f"letter {letter} has been overtaken by a newer result; dismiss it")
            if not row.is_retraction and (
                row.expires_at <= now or latest_changes(connection)[row.model].mode != "live"
            ):
                raise Refused(f"letter {letter} has expired, or its model is not live; dismiss it")
            # Whoever resends has looked, so the doubt is theirs and no longer holds it back.
            changes = {"state": "pending", "in_doubt": False, "retry_at": 0, "detail": "", "called_for_at": now + 1}
            changes |= {"expires_at": max(row.expires_at, now + DAY)} if row.is_retraction else {}
        connection.execute(update(outbox).where(outbox.c.id == letter), changes)
        audit.record(
            connection, "resend letter" if resend else "dismiss letter", made.person.name, detail=f"letter {letter}"
        )
