"""Which destinations hear of a decision, in what form, and by what transport."""

from collections.abc import Collection
from dataclasses import replace

import msgspec

from wardwire.adapters.fhir.delivery import FhirDelivery
from wardwire.adapters.fhir.writer import write_observation, write_resource
from wardwire.adapters.hl7v2.flowsheet import write_result
from wardwire.adapters.outbound import Transport
from wardwire.engine import instructions
from wardwire.engine.connections import Destination, is_taken, mllp_client
from wardwire.engine.site import Site
from wardwire.timeline.results import Decision


def letters(site: Site, decision: Decision, destinations: Collection[str]) -> dict[str, bytes]:
    if decision.is_instruction:
        return instructions.letters(site, decision, destinations)
    routes = site.config.routes
    if "fhir" in destinations and "fhir" not in routes:  # a program that has embedded the engine takes them
        routes = routes | {
            "fhir": Destination(url="http://localhost", models=frozenset(site.models) if site.is_test else None)
        }
    return {
        name: written(site, decision, route)
        for name, route in routes.items()
        if name in destinations and is_taken(route.models, decision)
    }


def written(site: Site, decision: Decision, route: Destination) -> bytes:
    row = route.codes.get(decision.model, "")
    if route.address:
        return write_result(decision, (route.application, route.facility), row, instructions.stamp_of(site, decision))
    letterhead = replace(site.letterhead, source=route.source, scale=route.scale)
    is_observation = route.resource == "Observation"
    return msgspec.json.encode(
        write_observation(decision, letterhead, row) if is_observation else write_resource(decision, letterhead)
    )


def transport(site: Site, route: Destination) -> Transport:
    if route.address:
        return mllp_client(route, site.folder)
    return FhirDelivery(route.client(site.folder), route.write, finds_subject=route.subject == "search")
