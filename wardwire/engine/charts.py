"""Looking a patient up."""

from wardwire.engine.site import Site
from wardwire.engine.store.facts import Facts
from wardwire.engine.store.patients import Patients
from wardwire.timeline.facts import Alias
from wardwire.timeline.history import History


class NotFound(LookupError):
    """What a user named is not there."""


def find_patient(patients: Patients, name: str) -> Alias:
    found = patients.find(name)
    if len(found) != 1:
        choices = ", ".join(f"{alias.source}|{alias}" if alias.is_resource else str(alias) for alias in found)
        raise NotFound(f'"{name}" names {len(found)} patients: {choices}' if found else f'no patient is named "{name}"')
    return found[0]


def read_history(site: Site, name: str) -> History:
    with site.database.read() as connection:
        patients = site.patients(connection)
        return Facts().history(connection, patients, find_patient(patients, name), site.mapper(connection))
