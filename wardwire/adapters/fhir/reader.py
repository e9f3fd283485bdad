"""One FHIR resource or Bundle to a Reading."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from wardwire.adapters.fhir import observations, resources, views
from wardwire.adapters.fhir.scope import Scope, Target, locate, resource_key
from wardwire.adapters.sources import ORIGIN_SYSTEM, Sources
from wardwire.timeline.instants import NEVER
from wardwire.timeline.reading import Chart, Reading, Refusal

V = TypeVar("V")
MOST_NESTED_BUNDLES = 4


def _decoder(view: type[V]) -> msgspec.json.Decoder[V]:
    # Not strict, since some servers quote their decimals.
    return msgspec.json.Decoder(view, strict=False)


_HEADER, _BUNDLE = _decoder(views.Header), _decoder(views.Bundle)
_READERS: dict[str, tuple[msgspec.json.Decoder[Any], Callable[[Scope, Any], Chart | None]]] = {
    "Patient": (_decoder(views.Patient), resources.read_patient),
    "Encounter": (_decoder(views.Encounter), resources.read_encounter),
    "Observation": (_decoder(views.Observation), observations.read_observation),
    "DiagnosticReport": (_decoder(views.DiagnosticReport), observations.read_report),
    "MedicationAdministration": (_decoder(views.MedicationUse), resources.read_administration),
    "MedicationRequest": (_decoder(views.MedicationUse), resources.read_prescription),
    "ServiceRequest": (_decoder(views.ServiceRequest), resources.read_request),
    "Procedure": (_decoder(views.Procedure), resources.read_procedure),
    "Condition": (_decoder(views.Condition), resources.read_condition),
    "Appointment": (_decoder(views.Appointment), resources.read_appointment),
    "Medication": (_decoder(views.Medication), resources.read_medication),
    "Specimen": (_decoder(views.Specimen), resources.read_specimen),
    "Location": (_decoder(views.Location), resources.read_location),
}
TYPES_READ = tuple(_READERS)
_TYPE_NAME = re.compile(r"[A-Z][A-Za-z]{2,40}")
_ID = re.compile(r"[^\s/#|\x00]{1,256}")


def read(raw: bytes, sources: Sources, source: str, request: str = "") -> Reading:
    """Never raises for bad input. `request` is the HTTP method and path, such as "PUT Observation/7"."""
    reading = Reading(source)
    method, _, path = request.partition(" ")
    reader = _Reader(reading, sources)
    try:
        if method == "DELETE":
            reading.message_type, reading.needs_request = "DELETE", True
            reader.delete(path, "")
        else:
            reader.resource(raw, "", {}, locate(path) if method == "PUT" else None, expected=path)
    except Refusal as refused:
        return reading.refuse(refused.problem)
    if reading.sent_at is None:
        facts = (fact for chart in reading.charts for fact in chart.facts if fact.kind != "patient" or fact.status)
        times = (fact.known_at for fact in facts)
        reading.sent_at = max((time for time in times if time != NEVER), default=None)
    return reading


def _decode(decoder: msgspec.json.Decoder[V], raw: bytes | msgspec.Raw, place: str) -> V:
    try:
        return decoder.decode(raw)
    except msgspec.ValidationError as error:
        text, _, path = str(error).partition(" - at `$")
        raise Refusal("datatype", text.replace("`", ""), (place + path.rstrip("`")).lstrip(".")) from None
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = bytes(raw)[: int(offset[1]) if offset else None].count(b"\n")
        raise Refusal("structure", f"not valid JSON: {str(error).rpartition(': ')[2]}", place, line) from None
    except UnicodeDecodeError:
        raise Refusal("structure", "not valid JSON: it is not in UTF-8", place) from None
    except RecursionError:
        raise Refusal("size", "the JSON is nested too deeply", place) from None


class _Reader:
    def __init__(self, reading: Reading, sources: Sources) -> None:
        self._reading = reading
        self._sources = sources
        self._source = sources.get(reading.source)

    def resource(
        self,
        raw: bytes | msgspec.Raw,
        place: str,
        bundle: Mapping[str, Target],
        own: Target | None,
        *,
        expected: str = "",
    ) -> None:
        reading = self._reading
        header = _decode(_HEADER, raw, place)
        kind = header.resource_type
        if not _TYPE_NAME.fullmatch(kind):
            raise Refusal("missing", "is not a FHIR resource: it has no resourceType", place)
        place = place or kind
        reading.message_type = reading.message_type or kind
        if header.id is not None and not _ID.fullmatch(header.id):
            raise Refusal("datatype", "is not a FHIR id", f"{place}.id")
        if expected and (kind != expected.partition("/")[0] or (own and header.id not in (None, own.id))):
            raise Refusal("structure", "its type or id is not the one in the URL", place)
        reading.needs_request = reading.needs_request or bool(expected and own and header.id is None)
        marks = header.meta.security + header.meta.tag
        reading.is_test = reading.is_test or any(mark.code == "HTEST" for mark in marks)
        # Without an id, the same content is the same resource.
        own = own or Target(kind, header.id or hashlib.sha256(raw).hexdigest()[:32])
        if any(mark.system == ORIGIN_SYSTEM for mark in marks):
            reading.skipped[f"{kind}: our own output, echoed back"] += 1
        elif kind == "Bundle":
            self._bundle(_decode(_BUNDLE, raw, place), place)
        elif kind in _READERS:
            self._clinical(raw, Scope(reading, self._sources, self._source, bundle, place, own._replace(type=kind)))
        else:
            reading.skipped[f"{kind}: resource type is not used"] += 1

    def _clinical(self, raw: bytes | msgspec.Raw, scope: Scope, *, is_contained: bool = False) -> None:
        decoder, read_view = _READERS[scope.own.type]
        view = _decode(decoder, raw, scope.place)
        if chart := read_view(scope, view):
            chart.place = scope.place
            self._reading.charts.append(chart)
        for number, inner in enumerate(() if is_contained else view.contained):
            place = f"{scope.place}.contained[{number}]"
            header = _decode(_HEADER, inner, place)
            if header.resource_type in _READERS:
                own = Target(header.resource_type, f"{scope.own.id}#{header.id or number}", scope.own.server)
                inside = Scope(scope.reading, scope.sources, scope.source, scope.bundle, place, own)
                try:
                    self._clinical(inner, inside, is_contained=True)
                except Refusal as refused:
                    self._reading.problems.append(refused.problem)

    def _bundle(self, bundle: views.Bundle, place: str) -> None:
        if place.count(".resource") > MOST_NESTED_BUNDLES:
            raise Refusal("size", f"Bundles are nested more than {MOST_NESTED_BUNDLES} deep", place)
        targets = [_entry_target(entry) for entry in bundle.entry]
        by_url = {
            it.full_url: target for it, target in zip(bundle.entry, targets, strict=True) if it.full_url and target
        }
        scope = Scope(self._reading, self._sources, self._source, by_url, place, Target("Bundle", ""))
        if sent := scope.time(bundle.timestamp, "timestamp"):
            self._reading.sent_at = sent.at
        for number, (entry, target) in enumerate(zip(bundle.entry, targets, strict=True)):
            try:
                if entry.request.method == "DELETE":
                    self.delete(entry.request.url, f"{place}.entry[{number}].request.url")
                elif entry.resource:
                    self.resource(entry.resource, f"{place}.entry[{number}].resource", by_url, target)
            except Refusal as refused:
                self._reading.problems.append(refused.problem)

    def delete(self, url: str, place: str) -> None:
        target = locate(url)
        if target is None:
            raise Refusal("structure", "a delete must name a type and an id", place)
        self._reading.deletions.append(resource_key(self._reading.source, target))


def _entry_target(entry: views.Entry) -> Target | None:
    """The name by which an entry's resource is known outside its Bundle."""
    try:
        header = _decode(_HEADER, entry.resource, "")
    except Refusal:
        return None
    url = entry.full_url or ""
    located = locate(url) or (locate(entry.request.url) if entry.request.method == "PUT" else None)
    name = header.id or (located.id if located else url.rpartition(":")[2] if url.startswith("urn:") else "")
    return Target(header.resource_type, name, located.server if located else "") if name else None
