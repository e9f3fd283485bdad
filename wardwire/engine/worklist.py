"""What to run on a tube, for an analyzer or a rule that asks. Silence would stop the tube, so doubt means undiluted."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection

from wardwire.adapters.analyzers import Work
from wardwire.engine.instructions import as_work
from wardwire.engine.intake import Intake
from wardwire.engine.roster import latest_changes
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, journal, tubes
from wardwire.engine.store.facts import Facts
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import Instant
from wardwire.timeline.orders import is_open, results_of, tube_numbers
from wardwire.timeline.reading import Chart
from wardwire.timeline.results import Decision, Dilution, Rerun

_MOST_WAITING = 20_000


class Worklist:
    def __init__(self, site: Site) -> None:
        self._site, self._intake = site, Intake(site)
        self._per_thread = threading.local()

    def _facts(self) -> Facts:
        facts: Facts = vars(self._per_thread).setdefault("facts", Facts())
        return facts

    def work(self, specimen: str, now: Instant, analyzer: str = "", *, is_settled: bool = True) -> list[Work]:
        """Each open order on a tube. Unless `is_settled`, the backlog may hold news, and no dilution is given."""
        site = self._site
        with site.database.read() as connection:
            patients, mapper = site.patients(connection), site.mapper(connection)
            holders = tubes.holders(connection, patients, specimen, now)
            # Two patients with one barcode: running either's orders could put a result on the wrong chart.
            if len(holders) > 1:
                return []
            live = {name for name, it in latest_changes(connection).items() if it.mode == "live"}
            work: list[Work] = []
            for alias in holders:
                timeline = self._facts().since(connection, patients, alias, mapper, now - 2 * tubes.KEPT).timeline()
                standing = decisions.current(connection, patients.relative_ids(alias), now - tubes.KEPT)
                by_order = {it.anchor.key: it for it in standing if not it.track}
                for order in timeline.of_kind("order"):
                    if specimen in tube_numbers(order) and order.term.domain == "test":
                        work += _work(
                            timeline, order, by_order.get(order.key), now, analyzer, live if is_settled else set()
                        )
            if not is_settled:
                known = {it.order.key for it in work}
                work += {
                    it.order.key: it for it in self._unfiled(connection, specimen) if it.order.key not in known
                }.values()
        if not analyzer:
            return work
        asker = site.config.analyzers[analyzer]
        return [it if asker.can_make(it.factor) else it._replace(factor=1) for it in work if asker.test_code(it.order)]

    def tubes_of(self, charts: Iterable[Chart], now: Instant) -> list[str]:
        """The tubes that a message is about. A result may give only its order's number, and not the barcode."""
        found: set[str] = set()
        with self._site.database.read() as connection:
            patients, mapper = self._site.patients(connection), self._site.mapper(connection)
            for chart in charts:
                orders = [fact for fact in chart.facts if fact.kind == "order"]
                patients.load(aliases := [it.alias for it in chart.identifiers if it.identifies])
                for alias in (it for it in aliases if it in patients.ids):
                    timeline = self._facts().since(connection, patients, alias, mapper, now - 2 * tubes.KEPT).timeline()
                    orders += [it for it in timeline.of_kind("order") if results_of(it, chart.facts)]
                found.update(*map(tube_numbers, orders), filter(None, [chart.specimen]))
        return sorted(found)

    def _unfiled(self, connection: Connection, specimen: str) -> Iterator[Work]:
        """Orders that have been acknowledged, and that the worker has not reached."""
        for entry in journal.waiting(connection, _MOST_WAITING):
            if specimen.encode() in entry.raw:
                for chart in self._intake.read_again(entry).reading.charts:
                    names = tuple(it for it in chart.identifiers if it.identifies)
                    for order in chart.facts:
                        if names and order.kind == "order" and is_open(order) and specimen in tube_numbers(order):
                            yield Work(order, Person(names, frozenset(it.alias for it in names)))


def _work(
    timeline: Timeline, order: Fact, decision: Decision | None, now: Instant, analyzer: str, live: set[str]
) -> list[Work]:
    codes = {coding.code for coding in order.term.codings if coding.code}
    of_this_test = (
        it
        for it in timeline.of_kind("observation")
        if (order.candidate and it.candidate == order.candidate) or codes & {coding.code for coding in it.term.codings}
    )
    last_result = max((result.seq for result in results_of(order, of_this_test)), default=None)
    if decision and isinstance(decision.result, Rerun):
        return (
            [as_work(decision)]
            if (last_result or 0) <= decision.seq and not (analyzer and decision.result.by_hand)
            else []
        )
    is_made = bool(decision and isinstance(decision.result, Dilution) and decision.result.made_by_hand)
    if decision and is_made and (last_result or 0) <= decision.seq:
        return [as_work(decision)]
    if last_result is not None or not is_open(order):
        return []
    result = decision.result if decision and decision.model in live and now < decision.expires_at else None
    # A factor that was chosen for one analyzer's range is no guide for another's.
    if decision and isinstance(result, Dilution) and (not analyzer or result.analyzer in ("", analyzer)):
        return [as_work(decision)]
    return [
        Work(
            order,
            timeline.person,
            patient_name=(timeline.patient.details.get("name") if timeline.patient else "") or "",
        )
    ]


def work_document(specimen: str, work: Work) -> dict[str, Any]:
    return {
        "specimen": specimen,
        "placer": work.order.details.get("placer"),
        "filler": work.order.details.get("filler"),
        "test": work.order.term.coding.code,
        "dilution": work.factor,
        "by_hand": work.by_hand,
        "rerun": work.is_rerun,
        "hold": work.is_held,
        "note": work.note or None,
        "decision": work.decision or None,
    }
