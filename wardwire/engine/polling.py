"""Reading from a site's FHIR servers: changes as a live feed, and histories and exports as imports."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from sqlalchemy import select, update

from wardwire.adapters.fhir import fetching
from wardwire.adapters.fhir.access import ServerError
from wardwire.adapters.files import Item
from wardwire.engine.charts import NotFound
from wardwire.engine.clock import wall_time
from wardwire.engine.connections import Server
from wardwire.engine.importing import ingest
from wardwire.engine.reader import OnProblem, Summary
from wardwire.engine.site import Site
from wardwire.engine.store import decisions, tables
from wardwire.engine.store.statements import get_setting, put_setting
from wardwire.timeline.identity import Person
from wardwire.timeline.instants import DAWN, HOUR, SECOND

log = logging.getLogger(__name__)

_FIRST_LOOK_BACK = HOUR
_SOONEST_SECONDS, _AFTER_A_FAULT_SECONDS = 0.2, 5


def server_named(site: Site, name: str) -> Server:
    if name not in site.config.servers:
        raise NotFound(f"wardwire.toml has no [servers.{name}]; it has {', '.join(site.config.servers) or 'none'}")
    return site.config.servers[name]


class _Reader:
    def __init__(self, site: Site, name: str, job: str) -> None:
        self._site, self._name, self._job, self._server = site, name, job, server_named(site, name)
        self._client, self._claim = self._server.client(site.folder), site.database.claim(f"{job} {name}")
        self._rests_until, self._faults = 0.0, dict[str, str]()

    def _note(self, what: str, error: ServerError | None) -> None:
        """Each change between working and failing, for the log and for `status`."""
        if self._faults.get(what) != (text := str(error or "")):
            if error:
                log.warning("%s of %s from %s failed: %s", self._job, what, self._name, error)
            with self._site.database.write() as connection:
                put_setting(connection, f"failing:{self._job} of {what} from {self._name}", text)
            self._faults[what] = text

    def close(self) -> None:
        self._claim.close()
        self._client.close()


class Poller(_Reader):
    """A cursor moves only after what it covers is in the journal, so a crash repeats and never skips."""

    def __init__(self, site: Site, name: str, accept: Callable[[Sequence[Item], str], None]) -> None:
        super().__init__(site, name, "polling")
        self._accept, self._next_at, self._taken = accept, 0.0, dict[str, set[int]]()

    def hurry(self) -> None:
        """A Subscription has said that there is news."""
        self._next_at = 0

    def step(self) -> bool:
        if time.monotonic() < max(self._next_at, self._rests_until) or not self._claim.is_held():
            return False
        self._next_at, self._rests_until = (
            time.monotonic() + self._server.poll_seconds,
            time.monotonic() + _SOONEST_SECONDS,
        )
        for kind in self._server.types:
            try:
                self._poll(kind)
            except ServerError as error:
                self._note(kind, error)
                self._next_at = min(
                    self._next_at,
                    time.monotonic() + _AFTER_A_FAULT_SECONDS * (1 + 60 * (error.status in (400, 403, 404))),
                )
                if error.retry_after or error.status == 429:
                    self._rests_until = time.monotonic() + (error.retry_after or _AFTER_A_FAULT_SECONDS)
                    break
            else:
                self._note(kind, None)
        return False

    def _poll(self, kind: str) -> None:
        key, before, taken = _cursor(self._name, kind), self._taken.get(kind, set()), set[int]()
        with self._site.database.read() as connection:
            stored = get_setting(connection, key)
        cursor = int(stored) if stored else self._move(key, wall_time() - _FIRST_LOOK_BACK)

        def take(resources: list[bytes]) -> None:
            # The overlap brings the same ones each time. The journal would know them, and count each as a resend.
            if new := [Item("fhir", raw, "poll") for raw in resources if hash(raw) not in before]:
                self._accept(new, self._name)
            taken.update(map(hash, resources))

        through = fetching.poll(self._client, kind, cursor - round(self._server.overlap_seconds * SECOND), take)
        self._taken[kind] = taken
        # One resource that is dated in the future must not carry the cursor past all that come before then.
        if (through := min(through, wall_time())) > cursor:
            self._move(key, through)

    def _move(self, key: str, cursor: int) -> int:
        with self._site.database.write() as connection:
            put_setting(connection, key, str(cursor))
        return cursor


class Historian(_Reader):
    """Fetches the record of each patient who has entered a cohort."""

    def __init__(self, site: Site, name: str) -> None:
        super().__init__(site, name, "history")

    def step(self) -> bool:
        if time.monotonic() < self._rests_until or not self._claim.is_held():
            return False
        site, wanted = self._site, tables.wanted.c
        ours = (wanted.server == self._name) & ~wanted.is_fetched
        with site.database.read() as connection:
            if (
                alias_id := connection.scalar(select(wanted.alias_id).where(ours).order_by(wanted.asked_at).limit(1))
            ) is None:
                return False
            patients = site.patients(connection)
            patients.load_ids([alias_id])
            person = patients.register.person(patients.aliases[alias_id])
        fault = None
        try:
            for patient_id in self._ids_of(person):
                resources = fetching.history(
                    self._client, patient_id, lambda kind: log.info("%s offers no search of %s", self._name, kind)
                )
                ingest(site, (Item("fhir", raw, "history") for raw in resources), self._name, lambda *_: None)
        except ServerError as error:
            fault, self._rests_until = error, time.monotonic() + (error.retry_after or _AFTER_A_FAULT_SECONDS)
        self._note("patients", fault)
        with site.database.write() as connection:
            # After a fault it goes to the back of the queue, so that one patient cannot hold up the rest.
            is_done = fault is None or fault.status in (404, 410)
            connection.execute(
                update(tables.wanted)
                .where(ours, wanted.alias_id == alias_id)
                .values(is_fetched=is_done, asked_at=wall_time())
            )
            for name in (name for name, model in site.models.items() if model.is_scheduled and fault is None):
                decisions.schedule_by(connection, alias_id, name, DAWN)
        return fault is None

    def _ids_of(self, person: Person) -> list[str]:
        """Never a guess: of several records with one identifier, none is read."""
        if known := [it.value for it in person.aliases if it.is_resource and it.source == self._name]:
            return known
        for alias in (it.alias for it in person.identifiers if it.identifies and not it.alias.source):
            system = self._site.config.systems.get(alias.authority, alias.authority)
            if ":" in system and len(found := self._client.patients_with(system, alias.value)) == 1:
                return found
        return []


def _cursor(server: str, kind: str) -> str:
    return f"cursor:{server}:{kind}"


def backfill(
    site: Site,
    name: str,
    group: str | None,
    on_problem: OnProblem,
    shown: Callable[[Iterable[Item]], Iterable[Item]],
    on_wait: Callable[[], None],
) -> tuple[Summary, int]:
    """Import a bulk export, and have polling go on from it. Also returns how many files of errors it came with."""
    server = server_named(site, name)
    with closing(server.client(site.folder)) as client:
        export = fetching.export(client, group, on_wait, server.types)
        summary = ingest(
            site,
            shown(Item("fhir", raw, "export", line) for line, raw in enumerate(export.resources, 1)),
            name,
            on_problem,
        )
    with site.database.write() as connection:
        for key in (_cursor(name, kind) for kind in server.types):
            put_setting(connection, key, get_setting(connection, key) or str(export.through))
    return summary, export.errors
