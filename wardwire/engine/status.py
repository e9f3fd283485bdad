"""Counts that say how a site is doing. None of them names a patient."""

from typing import Any

from sqlalchemy import func, select

from wardwire.engine.site import Site
from wardwire.engine.store.tables import backlog, deployment, finding, outbox, tally

_FAMILIES = ("received", "facts", "set_aside", "skipped", "notes", "decisions", "deliveries")


def status(site: Site) -> dict[str, Any]:
    with site.database.read() as connection:
        tallies: dict[str, dict[str, int]] = {family: {} for family in (*_FAMILIES, "resent")}
        for family, name, total in connection.execute(select(tally).where(tally.c.total > 0).order_by(tally.c.name)):
            tallies[family][name] = total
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
            "models": {
                row.model: f"{row.mode}, bundle {row.bundle}"
                for row in connection.execute(select(deployment).order_by(deployment.c.id))
            },
            "failing": dict(connection.execute(failing.group_by(outbox.c.destination)).all()),
            "messages": tallies["received"],
            **{family: tallies[family] for family in _FAMILIES[1:]},
        }
