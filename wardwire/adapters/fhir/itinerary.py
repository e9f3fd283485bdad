"""Where a patient was, and from when, by an Encounter's list of locations."""

from collections import defaultdict
from typing import NamedTuple

from wardwire.adapters.fhir import views
from wardwire.adapters.fhir.scope import Scope
from wardwire.timeline.instants import DAWN, NEVER, Instant, When

_NOWHERE = views.Reference()


class Place(NamedTuple):
    location: views.Reference = _NOWHERE
    since: When | None = None  # None: from the start of the encounter
    is_undated: bool = False  # it is one of several, and nothing says when the patient came to it


def itinerary(scope: Scope, encounter: views.Encounter, began: When | None, status: str) -> list[Place]:
    """Oldest first, and never empty. Of periods that overlap, the one that began last counts."""
    # A bed that is planned or held is not where the patient is.
    stays = [it for it in encounter.location if status == "planned" or it.status not in ("planned", "reserved")]
    if not any(it.period.start for it in stays):
        last = max(reversed(stays), key=lambda it: it.status == "active", default=views.Stay())
        return [Place(last.location, is_undated=len(stays) > 1)]
    moments: dict[Instant, When] = {}
    arriving: defaultdict[Instant, list[tuple[views.Reference, Instant]]] = defaultdict(list)
    for stay in stays:
        if start := scope.time(stay.period.start, "location.period.start"):
            end = scope.time(stay.period.end, "location.period.end") if stay.status != "active" else None
            arriving[start.at].append((stay.location, end.until if end else NEVER))
            moments[start.at] = start
            if end:
                moments.setdefault(end.until, When(end.until, end.until))
    places, present = [Place()], []
    for at in sorted(moments):
        present += arriving[at]
        while present and present[-1][1] <= at:
            present.pop()
        location = present[-1][0] if present else _NOWHERE
        if at <= (began.at if began else DAWN):
            places = [Place(location)]
        elif location != places[-1].location:
            places.append(Place(location, moments[at]))
    # The last end seldom agrees to the second with a finished visit's, and in an open one may be only an estimate.
    has_left = status != "finished" and all(it.status == "completed" for it in stays if it.period.start)
    return places if has_left or places[-1].location != _NOWHERE else places[:-1] or [Place(stays[-1].location)]
