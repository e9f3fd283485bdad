"""The ward list, one patient, and one result."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from fastapi import HTTPException
from sqlalchemy import func, select

from wardwire.adapters.outbound import narrative
from wardwire.engine import explaining
from wardwire.engine.charts import NotFound, find_patient
from wardwire.engine.roster import latest_changes
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, tables
from wardwire.engine.store.facts import Facts
from wardwire.models.wording import ccs_names
from wardwire.timeline.facts import VOID, Fact
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAY, NEVER, Instant, parse_iso
from wardwire.timeline.results import Decision, Risk, Withdrawn, shown_probability
from wardwire.web.console.charts import Chart, Point
from wardwire.web.console.charts import chart as draw
from wardwire.web.console.pages import plain_unit

_MOST_ROWS = 200


def _risks(title: str, made: Sequence[Decision], since: Instant, until: Instant) -> Chart | None:
    """An amended result is drawn as replaced."""
    last = {it.id: it for it in made}
    points = [
        Point(it.decided_at, round(100 * chance, 1), f"/results/{it.id}", last[it.id] is not it)
        for it in made
        if (chance := shown_probability(it.result)) is not None
    ]
    return draw(title, "%", points, since, until, floor=0) if points else None


def ward(site: Site, models: Collection[str], chosen: str) -> dict[str, Any]:
    names = [name for name in models if not site.models[name].answers_orders]
    with site.database.read() as connection:
        now, modes, patients = site.now(connection), latest_changes(connection), site.patients(connection)
        standing = [
            it
            for it in decisions.standing_at(connection, None, now, names)
            if not it[0].track and not isinstance(it[0].result, Withdrawn)
        ]
        totals = {name: sum(it.model == name for it, _ in standing) for name in names}
        chosen = (
            chosen
            if chosen in names
            else max(names, key=lambda it: (not site.models[it].is_sensitive, totals[it]), default="")
        )
        rows = sorted(
            (it for it in standing if it[0].model == chosen), key=lambda it: -getattr(it[0].result, "probability", 2)
        )
        rows = rows[:_MOST_ROWS]
        patients.load(it.alias for it, _ in rows)
        earlier: defaultdict[str, list[Decision]] = defaultdict(list)
        for it, _ in decisions.of_patients(connection, list(patients.aliases), now - DAY, now):
            earlier[it.episode].append(it)
    site.audit("read ward list", *(it.person.name for it, _ in rows), detail=chosen)
    scored = [
        (it, is_shadow, _risks("", earlier[it.episode], now - DAY, now))
        for it, is_shadow in rows
        if isinstance(it.result, Risk)
    ]
    unscored = [(it, is_shadow) for it, is_shadow in rows if not isinstance(it.result, Risk)]
    mode = modes[chosen].mode if chosen in modes else "stopped"
    return {"now": now, "totals": totals, "chosen": chosen, "mode": mode, "scored": scored, "unscored": unscored}


def chart(site: Site, models: Collection[str], name: str, as_of: str, days: int) -> dict[str, Any]:
    try:
        known_by = parse_iso(as_of, site.zone).at if as_of else NEVER
    except (ValueError, OverflowError):
        raise HTTPException(400, "as known at is not a time, such as 2026-03-01T17:00") from None
    with site.database.read() as connection:
        patients, mapper, observed_at = site.patients(connection), site.mapper(connection), tables.fact.c.observed_at
        ids = patients.relative_ids(alias := find_patient(patients, name))
        # The window ends at the last thing that happened, so that an old stay is not an empty page.
        newest = select(func.max(observed_at)).where(tables.fact.c.alias_id.in_(ids), observed_at < known_by)
        until = connection.scalar(newest) or site.now(connection)
        history = Facts().since(connection, patients, alias, mapper, since := until - days * DAY)
        timeline = history.timeline(AsOf(known_by))
        made = [
            it
            for it in decisions.of_patients(connection, ids, since, known_by)
            if it[0].model in models and not it[0].track
        ]
    made = [it for it in made if it[0].alias in timeline.person.aliases]
    site.audit("read timeline", timeline.person.name)

    current = {(it.key, it.part, it.value, it.text) for it in timeline.facts}
    versions = (
        it for version in history.known(AsOf(known_by)) if version.kind == "observation" for it in mapper(version)
    )
    replaced = [it for it in versions if (it.key, it.part, it.value, it.text) not in current and it.status not in VOID]
    series: defaultdict[tuple[str, str], list[Point]] = defaultdict(list)
    for facts, is_replaced in ((timeline.facts, False), (replaced, True)):
        for it in facts:
            if it.kind == "observation" and it.concept and it.value is not None and it.observed_at is not None:
                series[it.concept, it.unit or ""].append(
                    Point(it.observed_at, it.value, f"/messages/{it.entry}", is_replaced)
                )
    times = [*(point.at for points in series.values() for point in points), *(it.decided_at for it, _ in made)]
    first, last, order = min(times, default=since), max(times, default=until), list(mapper.catalogue.concepts)
    risks = (_risks(f"{model} risk", [it for it, _ in made if it.model == model], first, last) for model in models)
    now_said = {(it.key, it.part): it for it in timeline.facts}
    return {
        "id": name,
        "as_of": as_of,
        "days": days,
        "person": timeline.person,
        "details": timeline.patient.details if timeline.patient else {},
        "first": first,
        "last": last,
        "risks": list(filter(None, risks)),
        "is_shadow": any(is_shadow for _, is_shadow in made),
        "series": [
            draw(key[0], plain_unit(key[1]), series[key], first, last)
            for key in sorted(series, key=lambda key: order.index(key[0]))
        ],
        "results": [(it, is_shadow, narrative(it)) for it, is_shadow in made[::-1][:20]],
        "reasons": []
        if as_of
        else [it for it in explaining.explain_patient(site, name) if it["model"] in models and it["why_no_score"]],
        "corrections": [(it, now_said.get((it.key, it.part))) for it in replaced[-50:]],
        "others": [it for it in timeline.facts if it.kind != "patient" and not _is_charted(it)][::-1][:100],
    }


def _is_charted(fact: Fact) -> bool:
    return fact.kind == "observation" and fact.concept is not None and fact.value is not None


def result(site: Site, models: Collection[str], name: str) -> dict[str, Any]:
    with site.database.read() as connection:
        stored = [made for _, made, _ in decisions.with_id(connection, name)]
    if not stored or stored[0].model not in models:
        raise NotFound("there is no such result, or it needs a permission that this token does not have")
    site.audit("read results", *(it.person.name for it in stored))
    accounts = explaining.explain_result(site, name)
    return {
        "versions": [(it, narrative(it), account) for it, account in zip(stored, accounts, strict=False)][::-1][:10],
        "names": ccs_names(),
    }
