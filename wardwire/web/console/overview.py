"""The first page: feeds, deliveries, models, and what needs attention now."""

from collections import Counter
from typing import Any

from sqlalchemy import func, select

from wardwire.engine.roster import latest_changes
from wardwire.engine.site import Site
from wardwire.engine.status import status
from wardwire.engine.store import tables
from wardwire.engine.store.journal import last_seq
from wardwire.timeline.instants import DAWN, HOUR, MINUTE

_MOST_COUNTED = 5000
_QUIET = HOUR


def overview(site: Site) -> dict[str, Any]:
    counts, journal, task = status(site), tables.journal.c, tables.task.c
    with site.database.read() as connection:
        now, modes = site.now(connection), latest_changes(connection)
        latest = connection.execute(
            select(journal.source, journal.received_at, journal.is_live).where(
                journal.seq > last_seq(connection) - _MOST_COUNTED
            )
        ).all()
        heard = connection.execute(
            select(tables.feed).where(tables.feed.c.heard_at > DAWN).order_by(tables.feed.c.source)
        ).all()
        tasks = connection.scalar(select(func.count()).where(task.state == "open", task.lapses_at > now))
    # The last hour, or as much of it as the newest entries cover.
    since = max(now - HOUR, min(at for _, at, _ in latest)) if len(latest) >= _MOST_COUNTED else now - HOUR
    recent = Counter(source for source, at, is_live in latest if is_live and at >= since)
    limits = {name: minutes for model in site.models.values() for name, minutes in model.settings.feeds.items()}
    feeds = [
        {"source": source, "rate": recent[source] * MINUTE / max(now - since, MINUTE // 60), "at": at, "ago": now - at}
        | {"is_silent": now - at > limits.get(source, limits.get(source.partition("@")[0], _QUIET / MINUTE)) * MINUTE}
        for source, at in heard
    ]
    attention = [
        *((f"Nothing has come from {it['source']} lately.", "/messages") for it in feeds if it["is_silent"]),
        *(
            (f"{name[0].upper()}{name[1:]} is failing: {why}.", "/deliveries")
            for name, why in counts["failing"].items()
        ),
        *((f"Model {name}: {why}.", "/models") for name, why in counts["alarms"].items()),
    ]
    for number, text, path in (
        (counts["backlog_seconds"] // 60, "Minutes that the backlog is behind", "/messages"),
        (tasks, "Tasks at the lab bench", "/bench"),
        (counts["dead_letters"], "Results that were refused or are held", "/deliveries"),
        (counts["quarantined"], "Messages in quarantine", "/messages?held=true"),
        (counts["unmapped_codes"], "Codes that reach no concept", "/mappings"),
    ):
        attention += [(f"{text}: {number:,}.", path)] if number else []
    deliveries: dict[str, dict[str, int]] = {
        name: {} for name in (*site.config.routes, *["lis"] * bool(site.config.lis))
    }
    for key, total in counts["deliveries"].items():
        deliveries.setdefault(key.rpartition(" ")[0], {})[key.rpartition(" ")[2]] = total
    decided = {
        name: sum(total for key, total in counts["decisions"].items() if key.partition(" ")[0] == name)
        for name in modes
    }
    return {
        "now": now,
        "counts": counts,
        "feeds": feeds,
        "attention": attention,
        "deliveries": deliveries,
        "modes": modes,
        "decided": decided,
    }
