"""The lab bench: tasks for a person, and the latest dilution instructions with what came of them."""

from typing import Any

from wardwire.engine import tasks
from wardwire.engine.site import Site
from wardwire.engine.store import decisions
from wardwire.engine.store.facts import Facts
from wardwire.timeline.instants import DAY
from wardwire.timeline.orders import results_of

_MOST_INSTRUCTIONS = 40


def bench(site: Site) -> dict[str, Any]:
    names, facts, rows = [name for name, it in site.models.items() if it.answers_orders], Facts(), []
    with site.database.read() as connection:
        now, patients, mapper = site.now(connection), site.patients(connection), site.mapper(connection)
        latest = [it for name in names for it in decisions.last_alerts(connection, name, _MOST_INSTRUCTIONS)]
        latest = sorted(latest, key=lambda it: -it[0].decided_at)[:_MOST_INSTRUCTIONS]
        patients.load(it.alias for it, _ in latest)
        for made, is_shadow in (it for it in latest if not it[0].track):
            later = facts.since(
                connection, patients, made.alias, mapper, made.due_at - DAY, made.due_at + 3 * DAY
            ).timeline()
            results = results_of(
                made.anchor, (it for it in later.of_kind("observation") if it.candidate == made.anchor.candidate)
            )
            rows.append(
                (made, is_shadow, results[-1] if results else None, site.models[made.model].minutes_saved(later, made))
            )
        to_do = tasks.open_tasks(connection, now)
    site.audit("read lab bench", *(made.person.name for made, *_ in rows))
    return {
        "tasks": to_do,
        "rows": rows,
        "saved": sum(minutes or 0 for _, is_shadow, _, minutes in rows if not is_shadow),
    }
