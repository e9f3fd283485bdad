"""Writing marked test resources to a FHIR server, reading them back, and deleting them."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from wardwire.adapters.fhir.access import ServerError
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.fhir.delivery import FhirDelivery
from wardwire.adapters.fhir.writer import DECISION_SYSTEM, TEST_LABEL, Json, write_observation, write_resource
from wardwire.adapters.outbound import Letterhead
from wardwire.engine.clock import wall_time
from wardwire.engine.connections import Destination
from wardwire.models.contract import Model
from wardwire.timeline.facts import Alias, Coding, Fact, Term
from wardwire.timeline.identity import Identifier, Person
from wardwire.timeline.instants import HOUR
from wardwire.timeline.results import Decision, Dilution, NotScored, Result, Risk, Withdrawn

_SYSTEM = "urn:wardwire:test-patient"
_TERM = Term("test", codings=(Coding("urn:wardwire:test", "test", "A test"),))
_TEXT = "A test by `wardwire check`. It is about nobody."


def round_trips(client: FhirClient, route: Destination, models: Mapping[str, Model]) -> Iterator[tuple[str, str]]:
    """What was tried, and its fault if it had one. All of it is about one new test Patient."""
    alias = Alias(_SYSTEM, secrets.token_hex(8))
    patient = {"resourceType": "Patient", "meta": {"security": [TEST_LABEL]}, "name": [{"family": "Wardwire test"}]}
    client.json("POST", "Patient", resource=patient | {"identifier": [{"system": _SYSTEM, "value": alias.value}]})
    made = [f"Patient/{it}" for it in client.patients_with(_SYSTEM, alias.value)]
    try:
        for model in models.values():
            is_order = model.answers_orders
            results: tuple[Result, ...] = (
                (Dilution(5, 0.5, _TEXT),)
                if is_order
                else (
                    Risk(0.125, wall_time() + HOUR, 0.1, 0.15, _TEXT),
                    NotScored("this is a test"),
                    Withdrawn("this is a test"),
                )
            )
            for write in (write_resource,) if is_order else (write_resource, write_observation):
                anchor, name = Fact("order" if is_order else "encounter", "", _TERM), secrets.token_hex(16)
                about = (
                    name,
                    model.name,
                    model.outcome,
                    anchor,
                    name,
                    wall_time(),
                    Person((Identifier(alias),), frozenset({alias})),
                )
                decisions = (
                    Decision(
                        *about,
                        wall_time(),
                        wall_time(),
                        0,
                        "",
                        "test",
                        it,
                        amends=bool(at),
                        is_sensitive=model.is_sensitive,
                    )
                    for at, it in enumerate(results)
                )
                resources = [write(it, Letterhead(True, "", scale=route.scale)) for it in decisions]
                faults = (_round_trip(client, route, resource, made) for resource in resources)
                yield f"{model.name} as {resources[0]['resourceType']}", next(filter(None, faults), "")
    finally:
        for path in reversed(dict.fromkeys(made)):
            with suppress(ServerError):
                client.request("DELETE", path)


def _round_trip(client: FhirClient, route: Destination, resource: Json, made: list[str]) -> str:
    kind, receipt = resource["resourceType"], FhirDelivery(client, route.write).send(msgspec.json.encode(resource))
    if receipt.outcome != "accepted":
        return f"{receipt.outcome}: {receipt.detail}"
    try:
        stored = (
            [client.json("GET", f"{kind}/{resource['id']}")]
            if route.write == "put"
            else client.with_identifier(kind, DECISION_SYSTEM, resource["id"])
        )
    except ServerError as error:
        return f"written, and not read back: {error}"
    made += [f"{kind}/{it.get('id')}" for it in stored]

    def gist(of: Json) -> list[object]:
        return [
            of.get("status"),
            of.get("valueQuantity", {}).get("value"),
            [it.get("probabilityDecimal") for it in of.get("prediction", ())],
        ]

    return "" if gist(resource) in map(gist, stored) else "what was read back is not what was written"
