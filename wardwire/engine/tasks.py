"""Work for a person at the bench: a dilution that the analyzer cannot make, or a result to hold."""

from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, insert, select, update

from wardwire.adapters.analyzers import Work
from wardwire.engine.charts import NotFound
from wardwire.engine.instructions import letters
from wardwire.engine.site import Site
from wardwire.engine.store import audit, decisions, journal, outbox
from wardwire.engine.store.tables import task
from wardwire.timeline.instants import DAY, NEVER, Instant, iso
from wardwire.timeline.results import Decision, Dilution


def raise_for(connection: Connection, decision: Decision, work: Work) -> None:
    """A newer decision about an order ends its open dilution task. A hold stays until somebody closes it."""
    earlier = update(task).where(task.c.episode == decision.episode, task.c.state == "open", task.c.kind == "dilute")
    connection.execute(earlier.values(state="lapsed"))
    if work.by_hand or work.is_held:
        row = {"episode": decision.episode, "decision": decision.id, "kind": "hold" if work.is_held else "dilute"}
        row |= {
            "state": "open",
            "closed_by": "",
            "text": work.note,
            "specimen": decision.anchor.details.get("specimen") or "",
        }
        # A first run does not wait for a person, so after its deadline there is nothing left to save.
        times = {"raised_at": decision.decided_at, "lapses_at": NEVER if work.is_rerun else decision.expires_at}
        connection.execute(insert(task), row | times | {"factor": work.by_hand or 1})


def open_tasks(connection: Connection, now: Instant) -> list[dict[str, Any]]:
    rows = connection.execute(select(task).where(task.c.state == "open", task.c.lapses_at > now).order_by(task.c.id))
    return [
        {"task": it.id, "raised_at": iso(it.raised_at), "specimen": it.specimen}
        | {"to_do": "hold the result" if it.kind == "hold" else f"dilute 1:{it.factor} by hand", "why": it.text}
        for it in rows
    ]


def close(site: Site, number: int, by: str, *, is_done: bool, now: Instant | None = None) -> None:
    """A lapsed task can still be confirmed: if the tube has been diluted, its result must be checked as such."""
    with site.database.write() as connection:
        row = connection.execute(select(task).where(task.c.id == number, task.c.state.in_(("open", "lapsed")))).first()
        if row is None:
            raise NotFound(f"task {number} is not open")
        now = site.now(connection) if now is None else now
        connection.execute(
            update(task)
            .where(task.c.id == number)
            .values(state="done" if is_done else "declined", closed_by=by, closed_at=now)
        )
        audit.record(connection, "confirm task" if is_done else "decline task", detail=f"task {number}, by {by}")
        if row.kind != "dilute" or not is_done:
            return
        last = decisions.with_id(connection, row.decision)[-1][1]
        text = f"Diluted 1:{row.factor} by hand, by {by}. Enter that factor at the analyzer. Do not dilute on board."
        result = Dilution(1, rationale=text, made_by_hand=row.factor)
        seq = journal.filed_through(connection)
        made = replace(
            last, result=result, decided_at=now, seq=seq, amends=True, is_told=True, is_alert=False, diluted=row.factor
        )
        patients = site.patients(connection)
        patients.load([made.alias])
        stored = decisions.add(connection, made, {}, patients.ids[made.alias], is_shadow=False)
        payloads = letters(site, made, ["lis"] if site.config.lis else [])
        outbox.add(
            connection, stored, made, payloads, now + DAY, min(patients.relative_ids(made.alias)), is_retraction=True
        )
