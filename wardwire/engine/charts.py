"""Looking a patient up."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import Connection

from wardwire.engine.site import Site
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.journal import mentions
from wardwire.engine.store.patients import Patients
from wardwire.timeline.facts import Alias
from wardwire.timeline.history import History


class NotFound(LookupError):
    """What a user named is not there."""


def find_patient(patients: Patients, name: str) -> Alias:
    found = patients.find(name.replace("\0", ""))
    if len(found) != 1:
        choices = ", ".join(f"{alias.source}|{alias}" if alias.is_resource else str(alias) for alias in found)
        raise NotFound(f'"{name}" names {len(found)} patients: {choices}' if found else f'no patient is named "{name}"')
    return found[0]


def read_history(site: Site, name: str) -> History:
    with site.database.read() as connection:
        patients = site.patients(connection)
        return Facts().history(connection, patients, find_patient(patients, name), site.mapper(connection))


def patients_of(site: Site, connection: Connection, seqs: Iterable[int]) -> defaultdict[int, list[Alias]]:
    """Whom each journal entry is about, by the names that they are shown under."""
    rows, patients = mentions(connection, seqs), site.patients(connection)
    patients.load_ids(row.alias_id for row in rows)
    found: defaultdict[int, list[Alias]] = defaultdict(list)
    for seq, name in dict.fromkeys(
        (row.seq, patients.register.person(patients.aliases[row.alias_id]).name) for row in rows
    ):
        found[seq].append(name)
    return found
