"""Each model's card, reports and drift, and a candidate beside the bundle in use."""

from typing import Any

import msgspec
import numpy as np
from sqlalchemy import select

from wardwire.engine.charts import NotFound
from wardwire.engine.roster import Roster, changes, reports
from wardwire.engine.site import Site
from wardwire.engine.status import last_monitoring
from wardwire.engine.store import decisions, tables
from wardwire.models.bundle import BundleError
from wardwire.timeline.instants import DAWN, NEVER

_MOST_COMPARED = 300


def cards(site: Site, roster: Roster) -> list[dict[str, Any]]:
    found = []
    for name, state in roster.states().items():
        try:
            manifest, fault = roster.usable(name, state.bundle).manifest, ""
        except BundleError as error:
            manifest, fault = None, str(error)
        with site.database.read() as connection:
            watched = last_monitoring(connection, state.bundle)
            pair = [
                decisions.between(connection, it, DAWN, NEVER, _MOST_COMPARED)
                for it in (state.bundle, state.candidate)
                if state.candidate
            ]
            judged = [it for bundle in (state.bundle, state.candidate) for it in reports(connection, bundle)]
            log = changes(connection, name)[::-1][:5]
        drift = sorted((watched or {}).get("drift", {}).items(), key=lambda it: -it[1].get("psi", 0))[:5]
        card = {"model": site.models[name], "state": state, "manifest": manifest, "fault": fault, "log": log}
        found.append(
            card | {"reports": judged, "watched": watched, "drift": drift, "beside": _beside(*pair) if pair else None}
        )
    return found


def _beside(*sides: list[Any]) -> dict[str, Any]:
    """On the occasions that both scored."""
    live, shadow = (
        {
            (it.alias, it.anchor.key, it.due_at): it
            for it, arrays in side
            if getattr(it.result, "probability", None) is not None
        }
        for side in sides
    )
    both = [(live[key], shadow[key]) for key in live.keys() & shadow.keys()]
    gaps = [abs(one.result.probability - other.result.probability) for one, other in both]
    alerts = [sum(pair[side].is_alert for pair in both) for side in (0, 1)]
    return {"occasions": len(both), "gap": float(np.mean(gaps)) if gaps else None, "alerts": alerts}


def report(site: Site, number: int) -> dict[str, Any]:
    with site.database.read() as connection:
        body = connection.scalar(
            select(tables.report.c.body).where(tables.report.c.id == number, tables.report.c.kind == "backtest")
        )
    if body is None:
        raise NotFound(f"there is no report {number}")
    return msgspec.json.decode(body, type=dict[str, Any])
