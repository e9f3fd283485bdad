"""Whose tube a barcode is. An analyzer knows a sample by that alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import upsert
from wardwire.engine.store.tables import tube
from wardwire.timeline.facts import Alias, Fact
from wardwire.timeline.instants import DAY, Instant
from wardwire.timeline.orders import tube_numbers
from wardwire.timeline.reading import Chart, Refusal

KEPT = 7 * DAY  # labs use a barcode again after a while

_HOLDERS = select(tube.c.alias_id).where(
    tube.c.number == bindparam("number"), tube.c.ordered_at.between(bindparam("since"), bindparam("until"))
)


def _ordered_on(facts: Iterable[Fact]) -> Iterator[tuple[str, Fact]]:
    return (
        (number, it) for it in facts if it.kind == "order" and it.term.domain == "test" for number in tube_numbers(it)
    )


def add(connection: Connection, facts: Iterable[Fact], ids: Mapping[Alias, int]) -> None:
    rows = {(number, ids[order.alias], order.known_at) for number, order in _ordered_on(facts)}
    upsert(connection, tube, [dict(zip(("number", "alias_id", "ordered_at"), row, strict=True)) for row in rows])


def holders(connection: Connection, patients: Patients, number: str, now: Instant) -> list[Alias]:
    """One alias for each person who has had an order on this tube lately."""
    ids = connection.scalars(_HOLDERS, {"number": number, "since": now - KEPT, "until": now + DAY}).all()
    patients.load_ids(ids)
    return list(
        {patients.register.person(alias).name: alias for alias in map(patients.aliases.__getitem__, ids)}.values()
    )


class Bench:
    """Finds the patient of a result that names only its tube, within one transaction."""

    def __init__(self, connection: Connection, patients: Patients) -> None:
        self._connection, self._patients = connection, patients
        self._unsaved: defaultdict[str, list[Fact]] = defaultdict(list)

    def note(self, facts: Iterable[Fact]) -> None:
        for number, order in _ordered_on(facts):
            self._unsaved[number].append(order)

    def identify(self, chart: Chart, now: Instant) -> Chart:
        register = self._patients.register
        aliases = [order.alias for order in self._unsaved[chart.specimen] if -DAY <= now - order.known_at <= KEPT]
        aliases += holders(self._connection, self._patients, chart.specimen, now)
        people = {register.person(alias).name: alias for alias in aliases}
        if len(people) != 1:
            text = "is on orders of several patients" if people else "is on no order of the last week"
            raise Refusal("identity", f"it names no patient, and its specimen {text}", chart.place)
        return replace(chart, identifiers=[register.identifiers[alias] for alias in people.values()])
