"""Which of our routes a server says that it offers."""

from collections.abc import Iterator
from typing import NamedTuple

from wardwire.adapters.fhir.access import ServerError
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.fhir.writer import Json


class Verdict(NamedTuple):
    works: bool | None  # None where the statement does not say
    why: str = ""


_UNSAID = Verdict(None, "its statement lists no resources")


class Capabilities:
    def __init__(self, statement: Json) -> None:
        try:
            self._rest: Json = next((it for it in statement.get("rest", ()) if it.get("mode") != "client"), {})
            self._resources = {it["type"]: it for it in self._rest.get("resource", ())}
            version = str(statement["fhirVersion"])
        except (KeyError, TypeError, AttributeError):
            raise ServerError("its /metadata is not a CapabilityStatement") from None
        if not version.startswith("4."):
            raise ServerError(f"it speaks FHIR {version[:10]}, and not R4")

    @classmethod
    def of(cls, client: FhirClient) -> "Capabilities":
        return cls(client.json("GET", "metadata"))

    def _offers(self, kind: str, interaction: str, parameter: str = "") -> Verdict:
        if not self._resources:
            return _UNSAID
        if (resource := self._resources.get(kind)) is None:
            return Verdict(False, f"it has no {kind}")
        if all(it.get("code") != interaction for it in resource.get("interaction", ())):
            return Verdict(False, f"it offers no {interaction} of {kind}")
        names = {it.get("name") for it in (*resource.get("searchParam", ()), *self._rest.get("searchParam", ()))}
        return (
            Verdict(None, f"it lists no {parameter} parameter for {kind}")
            if parameter and parameter not in names
            else Verdict(True)
        )

    def route(self, kind: str, write: str) -> Verdict:
        found = self._offers(kind, "update" if write == "put" else "create")
        if found.works and write == "put" and not (may_create := self._resources[kind].get("updateCreate")):
            return Verdict(may_create, "it does not say that a PUT may create")
        if found.works and write == "post" and not self._offers(kind, "search-type", "identifier").works:
            return Verdict(True, "with no search by identifier listed, a result whose reply is lost may be held")
        return found

    def routes(self) -> Iterator[tuple[str, Verdict]]:
        for kind in ("RiskAssessment", "Observation"):
            for write in ("put", "post"):
                yield f'resource = "{kind}", write = "{write}"', self.route(kind, write)
        yield "finding a Patient by identifier", self._offers("Patient", "search-type", "identifier")
        yield "polling", self._offers("Observation", "search-type", "_lastUpdated")
        yield "a patient's history", self._offers("Observation", "search-type", "patient")
        yield "Subscriptions", self._offers("Subscription", "create")
        has_export = any(
            "export" in str(it.get("name"))
            for part in (self._rest, *self._resources.values())
            for it in part.get("operation", ())
        )
        yield (
            "bulk export",
            Verdict(True) if has_export else Verdict(False, "it lists no $export") if self._resources else _UNSAID,
        )
