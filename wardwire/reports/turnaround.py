"""A lab's own turnaround times, with and without a dilution model."""

from collections.abc import Iterable
from typing import Any

from wardwire.engine.registry import Deployment
from wardwire.engine.replay import Story, replay
from wardwire.engine.site import Site
from wardwire.engine.store import decisions
from wardwire.engine.training import trained_on
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Occasion
from wardwire.models.dilution.model import SampleDilution
from wardwire.models.dilution.turnaround import Sample, compare
from wardwire.timeline.history import History
from wardwire.timeline.instants import DAWN, MINUTE
from wardwire.timeline.orders import results_of
from wardwire.timeline.results import Dilution


def turnaround(site: Site, model: SampleDilution, bundle: Bundle, histories: Iterable[History]) -> dict[str, Any]:
    """Over each order that has a result, of patients whom the bundle was not trained on."""
    mapper, seen, samples = site.settle_maps(), trained_on(site, bundle.id), []
    for history in histories:
        later = history.timeline()
        if not seen.isdisjoint(later.person.aliases):
            continue
        with site.database.read() as connection:
            patients = site.patients(connection)
            patients.load([history.alias])
            stored = decisions.first_told(connection, patients.relative_ids(history.alias), model.name)
        verdicts = replay(Deployment(model, bundle, "shadow"), mapper, Story(history), site.secret)
        for decision, arrays, *_ in {it.decision.episode: it for it in reversed(verdicts)}.values():
            order, assay = decision.anchor, model.assay_for(decision.anchor)[1]
            if (outcome := model.label(later, Occasion(order, decision.due_at, DAWN))) is None:
                continue
            reported = max(it.known_at for it in results_of(order, later.series(model.settings.analyte)))
            by_model = decision.result.factor if isinstance(decision.result, Dilution) else 1
            by_rule = min(assay.on_board, default=1) if arrays and model.baseline(arrays) >= 0 else 1
            actual = stored.get(order.key, 1)
            minutes = (reported - decision.decided_at) / MINUTE
            samples.append(
                Sample(assay, outcome.value or 0, minutes, actual if actual in assay.steps else 1, by_rule, by_model)
            )
    return {
        "site": "test" if site.is_test else "production",
        "model": model.name,
        "analyte": model.analyte_name,
        "bundle": bundle.id,
        "samples": len(samples),
        "over_range": sum(sample.ratio >= 1 for sample in samples),
        "policies": compare(samples) if samples else {},
    }
