"""Why a result is what it is, worked out again from what was stored; and why a patient has none."""

from functools import partial
from typing import Any

import msgspec

from wardwire.engine.charts import find_patient
from wardwire.engine.review import is_the_engines, score
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, journal, outbox
from wardwire.engine.store.facts import Facts
from wardwire.models import profiles
from wardwire.models.attribution import contributors
from wardwire.models.contract import Arrays, Occasion, same_arrays
from wardwire.models.evaluation import Json
from wardwire.timeline.documents import fact_document
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAWN, iso
from wardwire.timeline.results import Decision, NotScored

_MAIN_CONTRIBUTORS = 8


def explain_result(site: Site, decision_id: str) -> list[Json]:
    """One explanation for each version of the result with this id, oldest first."""
    with site.database.read() as connection:
        stored = decisions.with_id(connection, decision_id)
    return [_explain(site, *it) for it in stored]


def _explain(site: Site, number: int, decision: Decision, logged: Arrays) -> Json:
    roster = Roster(site)
    # With the settings, maps, bundle and journal as they were, whatever they are now.
    model = type(roster.model(decision.model))(decision.model, decision.settings)
    bundle = roster.bundle(decision.model, decision.bundle)
    with site.database.read() as connection:
        patients, mapper = site.patients(connection), site.mapper(connection, decision.map_version)
        patients.load([decision.alias])
        history = Facts().history(connection, patients, decision.alias, mapper, model.inputs, decision.decided_at)
        timeline = history.timeline(AsOf(decision.decided_at, decision.seq))
        again, features = score(model, bundle, timeline, Occasion.of(decision))
        basis = (
            [decision.anchor, *(it for it in features.basis if it.key != decision.anchor.key)]
            if features
            else [decision.anchor]
        )
        entries = journal.fetch(connection, {fact.entry for fact in basis})
        is_shadow = decisions.is_shadow(connection, number)
        deliveries = outbox.record_of(connection, number)
    is_the_models = not is_the_engines(decision.result)
    arrays = features.arrays if features else {}
    same_features = same_arrays(arrays, logged)
    values = (
        dict(zip(profiles.flat_names(bundle.manifest.feature_names), profiles.latest(logged).tolist(), strict=True))
        if logged
        else {}
    )
    is_scored = bool(logged) and same_features and not isinstance(decision.result, NotScored)
    main = (
        contributors(partial(model.predict, bundle), model.feature_names, logged)[:_MAIN_CONTRIBUTORS]
        if is_scored
        else []
    )
    return summary(decision) | {
        "recomputed": msgspec.to_builtins(again) if is_the_models else None,
        "reproduced": _same(again, decision.result) and same_features if is_the_models else None,
        "is_shadow": is_shadow,
        "bundle": decision.bundle,
        "map_version": decision.map_version,
        "journal_through": decision.seq,
        "settings": decision.settings,
        "features": {name: float(f"{value:.6g}") for name, value in values.items() if value == value},
        "contributors": {name: round(change, 4) for name, change in main},
        "facts": [fact_document(decision.person.name, fact) for fact in basis],
        "messages": [
            {"entry": it.seq, "received_at": iso(it.received_at), "source": it.source, "type": it.message_type}
            | {"control_id": it.control_id, "origin": it.origin}
            for it in entries
        ],
        "deliveries": deliveries,
    }


def _same(one: Any, other: Any) -> bool:
    """Another processor may differ in the last bits of a probability."""
    probabilities = [getattr(it, "probability", None) for it in (one, other)]
    if None in probabilities:
        return bool(one == other)
    return abs(one.probability - other.probability) < 1e-5 and getattr(one, "factor", 1) == getattr(other, "factor", 1)


def summary(decision: Decision) -> Json:
    return {
        "id": decision.id,
        "model": decision.model + (" (candidate)" if decision.track else ""),
        "patient": str(decision.person.name),
        "decided_at": iso(decision.decided_at),
        "expires_at": iso(decision.expires_at),
        "result": msgspec.to_builtins(decision.result),
        "is_alert": decision.is_alert,
    }


def explain_patient(site: Site, name: str) -> list[Json]:
    """For each model: the patient's latest results, and if none is current, why not."""
    states, facts, found = Roster(site).states(), Facts(), []
    with site.database.read() as connection:
        patients, mapper, now = site.patients(connection), site.mapper(connection), site.now(connection)
        alias = find_patient(patients, name)
        person = patients.register.person(alias)
        stored = decisions.current(connection, [patients.ids[it] for it in person.aliases], DAWN)
        for model in site.models.values():
            timeline = facts.history(connection, patients, alias, mapper, model.inputs, now).timeline(AsOf(now))
            results = sorted((it for it in stored if it.model == model.name), key=lambda it: it.decided_at)[-5:]
            current = [it.result for it in results if it.expires_at > now and not it.track]
            mode = states[model.name].mode if model.name in states else "stopped"
            why_not: str | None
            if current:
                why_not = getattr(current[-1], "reason", None)
            elif mode == "stopped":
                why_not = "the model is stopped, or has no bundle"
            elif not model.occasions(timeline):
                why_not = model.exclusion(timeline)
            elif model.is_scheduled:
                why_not = "a decision is due and has not been made yet; is `wardwire serve` running?"
            else:
                why_not = (
                    "its decision has expired"
                    if results
                    else "what would have called for one was imported, and not received live"
                )
            found.append(
                {"model": model.name, "mode": mode, "why_no_score": why_not, "results": list(map(summary, results))}
            )
    return found
