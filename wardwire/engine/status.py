"""Counts that say how a site is doing. None of them names a patient."""

from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from wardwire.engine.roster import Change, latest_changes
from wardwire.engine.site import Site
from wardwire.engine.store.tables import backlog, feed, finding, outbox, report, tally
from wardwire.timeline.instants import DAWN, iso

_FAMILIES = ("received", "facts", "set_aside", "skipped", "notes", "decisions", "deliveries")


def status(site: Site) -> dict[str, Any]:
    with site.database.read() as connection:
        tallies: dict[str, dict[str, int]] = {family: {} for family in (*_FAMILIES, "resent")}
        for family, name, total in connection.execute(select(tally).where(tally.c.total > 0).order_by(tally.c.name)):
            tallies[family][name] = total
        states = list(latest_changes(connection).values())
        pending = outbox.c.state == "pending"
        failing = select(outbox.c.destination, func.max(outbox.c.detail)).where(pending, outbox.c.detail != "")
        return {
            "site": "test" if site.is_test else "production",
            "received": sum(tallies["received"].values()),
            "resent": sum(tallies["resent"].values()),
            "backlog": connection.scalar(select(func.count()).select_from(backlog)),
            "quarantined": connection.scalar(
                select(func.count(finding.c.seq.distinct())).where(finding.c.is_held == True)  # noqa: E712
            ),
            "outbox_pending": connection.scalar(select(func.count()).where(pending)),
            "map_version": site.mapper(connection).version,
            "models": {it.model: f"{it.mode}, bundle {it.bundle}" for it in states},
            "alarms": _alarms(connection, states),
            "last_heard": {source: iso(at) for source, at in connection.execute(select(feed)) if at != DAWN},
            "failing": dict(connection.execute(failing.group_by(outbox.c.destination)).all()),
            "messages": tallies["received"],
            **{family: tallies[family] for family in _FAMILIES[1:]},
        }


def _alarms(connection: Connection, states: list[Change]) -> dict[str, str]:
    """From the last monitoring of the bundle that each model runs."""
    found = {}
    for state in (state for state in states if state.mode != "stopped"):
        query = select(report.c.body).where(report.c.bundle == state.bundle, report.c.kind == "monitoring")
        body = connection.scalar(query.order_by(report.c.id.desc()).limit(1))
        if body and (alarms := msgspec.json.decode(body)["alarms"]):
            found[state.model] = "; ".join(alarms)
    return found
