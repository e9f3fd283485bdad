"""A site's history as cases: each decision that a model would have made, and what came of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from joblib import Parallel, delayed, parallel_config
from sqlalchemy import select

from wardwire.engine.clock import wall_time
from wardwire.engine.connections import SiteError
from wardwire.engine.labels import Labels
from wardwire.engine.registry import Deployment
from wardwire.engine.replay import Story, replay
from wardwire.engine.review import Reviewer
from wardwire.engine.site import Site
from wardwire.engine.store import tables
from wardwire.engine.store.statements import chunks
from wardwire.mappings.mapper import Mapper
from wardwire.models.contract import Arrays, Example, Model, Occasion, Outcome
from wardwire.timeline.facts import Alias
from wardwire.timeline.history import History, Timeline
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import DAWN, NEVER, Instant
from wardwire.timeline.results import Decision, NotScored, Withdrawn

_PATIENTS_IN_SHARD, _SHARDS_IN_FLIGHT = 100, 16


class Case(NamedTuple):
    decision: Decision
    arrays: Arrays  # empty if it had no features
    patient: str  # by the name that they have in the end, so that a merged pair is one patient
    aliases: frozenset[Alias]
    outcome: Outcome | None
    closes_at: Instant
    strata: dict[str, str]

    @property
    def is_scored(self) -> bool:
        return not isinstance(self.decision.result, NotScored)

    def example(self, source: str = "") -> Example:
        assert self.outcome is not None
        patient = f"{source}|{self.patient}" if source else self.patient
        return Example(
            patient, self.decision.episode, self.decision.decided_at, self.arrays, *self.outcome, self.strata, source
        )


class Step(NamedTuple):
    """A row of an attrition table."""

    text: str
    patients: int
    decisions: int | None = None
    left_out: dict[str, int] = {}


def step(text: str, cases: list[Case], left_out: Iterable[str] = ()) -> Step:
    return Step(text, len({case.patient for case in cases}), len(cases), dict(Counter(left_out).most_common()))


@dataclass
class Cohort:
    cases: list[Case] = field(default_factory=list)
    patients: int = 0
    excluded: Counter[str] = field(default_factory=Counter)  # patients without any occasion, by reason
    known_through: Instant = DAWN

    def labelled(self, records: int) -> tuple[list[Case], list[Step]]:
        """The cases that have a score and a settled outcome, and how they were arrived at."""
        # A schedule runs on past the end of the data, into time that has not been recorded.
        due = [case for case in self.cases if case.decision.decided_at <= self.known_through]
        scored = [case for case in due if case.is_scored]
        closed = [case for case in scored if case.closes_at <= self.known_through]
        labelled = [case for case in closed if case.outcome]
        reasons = (case.decision.result.reason for case in due if isinstance(case.decision.result, NotScored))
        return labelled, [
            Step("Patient records at the site", records),
            Step("With a fact that can open an episode", self.patients),
            step("With a decision due", due, self.excluded.elements()),
            step("Scored", scored, reasons),
            step("Whose outcome window has closed", closed),
            step("With a known outcome", labelled),
        ]


@contextmanager
def workers(jobs: int, dask: str | None = None) -> Iterator[None]:
    """Where shards of patients and folds run, within this block. Workers are sent data, and need no database."""
    if dask is None:
        with parallel_config(n_jobs=jobs):
            yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise SiteError("--dask needs distributed; install Wardwire with its dask extra") from None
    with Client(dask, timeout=10), parallel_config(backend="dask", n_jobs=-1):  # type: ignore[no-untyped-call]
        yield


def patient_records(site: Site) -> int:
    with site.database.read() as connection:
        return len(connection.scalars(select(tables.fact.c.alias_id).distinct()).all())


def gather(
    site: Site,
    deployment: Deployment,
    histories: Iterable[History],
    labels: Labels | None = None,
    until: Instant | None = None,
) -> Cohort:
    """Replay each history. Nothing known after `until` is used, not even for a label."""
    until = until or (NEVER if site.is_test else wall_time())  # public test data is often dated in the future
    mapper, cohort = site.settle_maps(), Cohort()
    for shards in chunks(chunks(histories, _PATIENTS_IN_SHARD), _SHARDS_IN_FLIGHT):
        tasks = (delayed(_replay_shard)(deployment, mapper, shard, site.secret, labels, until) for shard in shards)
        for part in Parallel(n_jobs=1 if len(shards) == 1 else None)(tasks):
            cohort.cases += part.cases
            cohort.patients += part.patients
            cohort.excluded += part.excluded
            cohort.known_through = max(cohort.known_through, part.known_through)
    cohort.cases.sort(key=lambda case: (case.decision.decided_at, case.patient))
    return cohort


def _replay_shard(
    deployment: Deployment,
    mapper: Mapper,
    histories: list[History],
    secret: bytes,
    labels: Labels | None,
    until: Instant,
) -> Cohort:
    cohort, model = Cohort(patients=len(histories)), deployment.model
    for history in histories:
        # What has no date is known from the day of its import, which says nothing of how far the data reaches.
        dated = (fact.known_at for fact in history.versions if "known_at_import" not in fact.flags)
        cohort.known_through = max([cohort.known_through, min(max(dated, default=DAWN), until)])
        ending = history.timeline(AsOf(until))
        first = _in_hindsight(deployment, mapper, history, ending, secret)
        if first is None:
            first = _replayed(deployment, mapper, history, secret)
        endings = {history.alias: ending}
        for decision, arrays in first:
            if decision.alias not in endings:
                endings[decision.alias] = replace(history, alias=decision.alias).timeline(AsOf(until))
            cohort.cases.append(_case(model, decision, arrays, endings[decision.alias], labels))
        if not first:
            cohort.excluded[model.exclusion(ending)] += 1
    return cohort


def _replayed(deployment: Deployment, mapper: Mapper, history: History, secret: bytes) -> list[tuple[Decision, Arrays]]:
    """For each occasion, its first decision that had a score, since that is the one that was acted on."""
    first: dict[tuple[str, Instant], tuple[Decision, Arrays]] = {}
    for decision, arrays, *_ in replay(deployment, mapper, Story(history), secret):
        earlier = first.get(key := (decision.episode, decision.due_at))
        if not isinstance(decision.result, Withdrawn) and (not earlier or (arrays and not earlier[1])):
            first[key] = decision, arrays
    return list(first.values())


def _in_hindsight(
    deployment: Deployment, mapper: Mapper, history: History, ending: Timeline, secret: bytes
) -> list[tuple[Decision, Arrays]] | None:
    model = deployment.model
    has_short_cut = deployment.bundle is None and type(model).in_hindsight is not Model.in_hindsight
    found = model.in_hindsight(ending) if has_short_cut and history.was_never_revised else None
    reviewer = Reviewer(deployment, secret, mapper.version)
    return None if found is None else [reviewer.unscored(ending, *it) for it in found]


def _case(model: Model, decision: Decision, arrays: Arrays, later: Timeline, labels: Labels | None) -> Case:
    occasion = Occasion.of(decision)
    age = later.age_at(decision.decided_at)
    strata = model.strata(later, occasion) | {
        "Sex": (later.patient.details.get("sex") if later.patient else None) or "unknown",
        "Age": "unknown" if age is None else "49 or less" if age < 50 else "50 to 69" if age < 70 else "70 or more",
    }
    person = later.person
    return Case(
        decision,
        arrays,
        str(person.name),
        person.aliases,
        outcome_of(model, decision, later, labels),
        model.closes_at(occasion),
        strata,
    )


def outcome_of(model: Model, decision: Decision, later: Timeline, labels: Labels | None) -> Outcome | None:
    occasion = Occasion.of(decision)
    if decision.anchor.key not in later.remember("keys", lambda: {fact.key for fact in later.facts}):
        return None  # it was withdrawn, or was another patient's
    if labels is None:
        return model.label(later, occasion)
    return labels.outcome(later.person, decision, model.closes_at(occasion))
