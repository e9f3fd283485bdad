"""Running a model over stored history as the engine would have run it, on the history's own clock."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from wardwire.engine.announcing import Verdict
from wardwire.engine.registry import Deployment
from wardwire.engine.review import Reviewer, concerns, opens_episode
from wardwire.engine.site import Site
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.statements import chunks
from wardwire.mappings.mapper import Mapper
from wardwire.models.contract import Inputs, Model
from wardwire.timeline.facts import Alias, Fact
from wardwire.timeline.history import History
from wardwire.timeline.identity import AsOf, Link
from wardwire.timeline.instants import DAWN, NEVER, Instant
from wardwire.timeline.results import Decision

_PATIENTS_AT_ONCE = 50


def cohort(site: Site, model: Model, mapper: Mapper, *, whole: bool = False) -> Iterator[History]:
    """Each patient who has anything that can open one of the model's episodes; with its inputs only, or whole."""
    facts, done = Facts(), set[int]()
    with site.database.read() as connection:
        for some in chunks(facts.holders_of(connection, mapper, model), _PATIENTS_AT_ONCE):
            patients, aliases = site.patients(connection), []
            patients.load_ids(some)
            for alias_id in some:
                if alias_id not in done:
                    aliases.append(patients.aliases[alias_id])
                    done.update(patients.relative_ids(aliases[-1]))
            yield from facts.histories(connection, patients, aliases, mapper, None if whole else model.inputs)


class Story:
    """A history renumbered in the order that it became known, whatever order it was imported in."""

    def __init__(self, history: History) -> None:
        # A fact that was imported ahead of its encounter has a stand-in time, until a fuller copy gives the real one.
        dated = {(it.key, it.entry, it.part) for it in history.versions if "known_at_import" not in it.flags}
        facts = [
            it
            for it in history.versions
            if "known_at_import" not in it.flags or (it.key, it.entry, it.part) not in dated
        ]
        links = history.register.links(history.alias)
        known = {(fact.known_at, fact.seq) for fact in facts} | {(link.known_at, link.seq) for link in links}
        known |= {(fact.opened_at, fact.seq) for fact in facts if fact.opened_at is not None}
        number = {moment: seq for seq, moment in enumerate(sorted(known), 1)}
        self.moments = [AsOf(time, seq) for (time, _), seq in number.items()]
        self.facts: defaultdict[int, list[Fact]] = defaultdict(list)
        self.links: defaultdict[int, list[Link]] = defaultdict(list)
        register = history.register.without_links()
        for link in links:
            self.links[seq := number[link.known_at, link.seq]].append(link)
            register.add(replace(link, seq=seq))
        versions = []
        for fact in facts:
            seqs = sorted({number[time, fact.seq] for time in (fact.opened_at, fact.known_at) if time is not None})
            versions.append(replace(fact, seq=seqs[0]))
            for seq in seqs:
                self.facts[seq].append(versions[-1])
        self.history = History(history.alias, register, versions, history.mapping)


class _Window:
    """As in live scoring, results and doses from before a model's lookback are left out. So are those still to come.

    Otherwise each decision would look through all of a long stay. The window moves in strides.
    """

    def __init__(self, history: History, inputs: Inputs, mapper: Mapper) -> None:
        self._history, self._lookback, self._until = history, inputs.lookback, DAWN
        self._views: dict[Alias, History] = {}
        self._last_needed: defaultdict[str, Instant] = defaultdict(lambda: DAWN)  # by key
        for fact in history.versions:
            is_passing = (
                fact.kind in ("observation", "medication") and not mapper.meaning(fact.term).names & inputs.lasting
            )
            at = fact.observed_at if is_passing and fact.observed_at is not None else NEVER
            self._last_needed[fact.key] = max(at, self._last_needed[fact.key])

    def of(self, alias: Alias, now: Instant) -> History:
        if now > self._until or not self._views:
            self._views, self._until, since = {}, now + self._lookback // 4, now - self._lookback
            self._versions = [
                it
                for it in self._history.versions
                if self._last_needed[it.key] >= since and it.first_known_at <= self._until
            ]
        if alias not in self._views:
            self._views[alias] = History(alias, self._history.register, self._versions, self._history.mapping)
        return self._views[alias]


def replay(deployment: Deployment, mapper: Mapper, story: Story, secret: bytes) -> list[Verdict]:
    """Every decision for one patient. The schedule runs on to the end of each episode, past the last message."""
    model, reviewer = deployment.model, Reviewer(deployment, secret, mapper.version)
    window = _Window(story.history, model.inputs, mapper)
    standing: dict[str, Decision] = {}
    due: dict[Alias, Instant] = {}
    seen: set[str] = set()
    verdicts: list[Verdict] = []

    def visit(alias: Alias, as_of: AsOf, *, on_schedule: bool) -> None:
        review = reviewer.review(window.of(alias, as_of.time), as_of, list(standing.values()), on_schedule=on_schedule)
        verdicts.extend(review.verdicts)
        standing.update({verdict.decision.episode: verdict.decision for verdict in review.verdicts})
        due.pop(alias, None)
        if review.next_due is not None:
            due[alias] = max(review.next_due, as_of.time + 1)

    for as_of in (*story.moments, AsOf(NEVER, len(story.moments) + 1)):
        while due and due[alias := min(due, key=due.__getitem__)] < as_of.time:
            visit(alias, AsOf(due[alias], as_of.seq - 1), on_schedule=True)
        for episode in [key for key, it in standing.items() if it.decided_at < as_of.time - model.inputs.lookback]:
            del standing[episode]
        facts, is_followed = story.facts[as_of.seq], bool(due or standing)
        aliases = [
            fact.alias
            for fact in facts
            if opens_episode(model, fact, mapper)
            or (is_followed and concerns(model, fact, mapper, fact.key in seen, standing.values()))
        ]
        aliases += [end for link in story.links[as_of.seq] if is_followed for end in (link.alias, link.to)]
        seen.update(fact.key for fact in facts)
        for alias in dict.fromkeys(aliases):
            visit(alias, as_of, on_schedule=False)
    return verdicts
