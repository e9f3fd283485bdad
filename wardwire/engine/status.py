"""Counts that say how a site is doing. None of them names a patient."""

from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from wardwire.engine.roster import HUNG, Change, latest_changes
from wardwire.engine.site import Site
from wardwire.engine.store.outbox import DEAD
from wardwire.engine.store.statements import ITEMS, select_in
from wardwire.engine.store.tables import backlog, feed, finding, journal, outbox, report, setting, tally, term
from wardwire.timeline.facts import Term
from wardwire.timeline.instants import DAWN, SECOND, iso

_FAMILIES = ("received", "facts", "set_aside", "skipped", "notes", "decisions", "deliveries")
_TERMS = select(term.c.body).where(term.c.id.in_(ITEMS))


def status(site: Site) -> dict[str, Any]:
    with site.database.read() as connection:
        tallies: dict[str, dict[str, int]] = {family: {} for family in (*_FAMILIES, "resent")}
        for family, name, total in connection.execute(select(tally).where(tally.c.total > 0).order_by(tally.c.name)):
            tallies.setdefault(family, {})[name] = total
        states = list(latest_changes(connection).values())
        pending = outbox.c.state == "pending"
        failing = select(outbox.c.destination, func.max(outbox.c.detail)).where(pending, outbox.c.detail != "")
        reading = select(setting).where(setting.c.name.startswith("failing:"), setting.c.value != "")
        oldest = connection.scalar(
            select(journal.c.received_at).where(journal.c.seq == select(func.min(backlog.c.seq)).scalar_subquery())
        )
        return {
            "site": "test" if site.is_test else "production",
            "received": sum(tallies["received"].values()),
            "resent": sum(tallies["resent"].values()),
            "backlog": connection.scalar(select(func.count()).select_from(backlog)),
            "quarantined": connection.scalar(
                select(func.count(finding.c.seq.distinct())).where(finding.c.is_held == True)  # noqa: E712
            ),
            "outbox_pending": connection.scalar(select(func.count()).where(pending)),
            "dead_letters": connection.scalar(select(func.count()).where(outbox.c.state.in_(DEAD))),
            "backlog_seconds": 0 if oldest is None else max(site.now(connection) - oldest, 0) // SECOND,
            "unmapped_codes": _unmapped_codes(site, connection, list(map(int, tallies.get("stray", ())))),
            "map_version": site.mapper(connection).version,
            "models": {it.model: f"{it.mode}, bundle {it.bundle}" for it in states},
            "alarms": _alarms(connection, states),
            "last_heard": {source: iso(at) for source, at in connection.execute(select(feed)) if at != DAWN},
            "failing": dict(connection.execute(failing.group_by(outbox.c.destination)).all())
            | {name.removeprefix("failing:"): fault for name, fault in connection.execute(reading)},
            "messages": tallies["received"],
            **{family: tallies[family] for family in _FAMILIES[1:]},
        }


def _unmapped_codes(site: Site, connection: Connection, numbers: list[int]) -> int:
    mapper, bodies = site.mapper(connection), select_in(connection, _TERMS, numbers)
    terms = (msgspec.json.decode(body, type=Term) for (body,) in bodies)
    return len(
        {
            (it.source, it.coding)
            for it in terms
            if not ((meaning := mapper.meaning(it)).is_ignored or (meaning.concept and not meaning.set_aside))
        }
    )


def _alarms(connection: Connection, states: list[Change]) -> dict[str, str]:
    """From the last monitoring of the bundle that each model runs."""
    found = {state.model: "it did not answer in time, and was stopped" for state in states if state.action == HUNG}
    for state in (state for state in states if state.mode != "stopped"):
        if alarms := (last_monitoring(connection, state.bundle) or {}).get("alarms"):
            found[state.model] = "; ".join(alarms)
    return found


def last_monitoring(connection: Connection, bundle: str) -> dict[str, Any] | None:
    query = select(report.c.body).where(report.c.bundle == bundle, report.c.kind == "monitoring")
    body = connection.scalar(query.order_by(report.c.id.desc()).limit(1))
    return msgspec.json.decode(body, type=dict[str, Any]) if body else None
