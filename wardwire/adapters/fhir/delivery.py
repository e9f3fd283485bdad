"""Putting a result on the right chart at a FHIR server, once."""

import hashlib
import json
from typing import Literal
from urllib.parse import quote

import httpx
import msgspec

from wardwire.adapters.fhir.access import ServerError
from wardwire.adapters.fhir.client import UNSUPPORTED, FhirClient, checked, has_identifier, token_search
from wardwire.adapters.fhir.writer import DECISION_SYSTEM, UNKNOWN_AUTHORITY, Json
from wardwire.adapters.outbound import Receipt

VERSION_SYSTEM = "urn:wardwire:decision-version"
# These say that the server would never take this resource. Anything else may be mended at its end.
REFUSALS = frozenset({400, 404, 405, 410, 413, 415, 422})


class _Held(Exception):
    """It cannot be known whose chart it is, or whether it is there already."""


class FhirDelivery:
    def __init__(
        self, client: FhirClient, write: Literal["put", "post"] = "put", *, finds_subject: bool = True
    ) -> None:
        self._client, self._write, self._finds_subject = client, write, finds_subject

    def send(self, payload: bytes, *, in_doubt: bool = False) -> Receipt:
        resource, is_writing = json.loads(payload), False
        try:
            if self._finds_subject:
                self._address(resource)
            request = self._plan(resource, hashlib.sha256(payload).hexdigest()[:32], in_doubt)
            if request is None:
                return Receipt("accepted", "it was already there")
            is_writing = True
            response = self._write_it(resource, *request)
            if "html" in response.headers.get("Content-Type", "") or not _is_fhir(response.content):
                raise ServerError(f"HTTP {response.status_code} with a reply that is not FHIR")
        except _Held as held:
            return Receipt("held", str(held), was_unsent=True)
        except ServerError as error:
            if is_writing and error.status in REFUSALS:
                return Receipt("refused", str(error), was_unsent=True)
            was_unsent = error.was_unsent or not is_writing
            # A request that we gave up on may still be on its way, and a search would not find it yet.
            settling = (
                self._client.timeout_s if self._write == "post" and "Timeout" in str(error) and not was_unsent else 0
            )
            return Receipt("failed", str(error), max(error.retry_after, settling), was_unsent)
        return Receipt("accepted", f"HTTP {response.status_code}")

    def _address(self, resource: Json) -> None:
        """Make the subject the server's own Patient."""
        subject = resource["subject"]
        identifier, given = subject.get("identifier"), subject.get("reference")
        if identifier is None or identifier["system"].startswith(UNKNOWN_AUTHORITY):
            if given or any(label["code"] == "HTEST" for label in resource["meta"].get("security", ())):
                return
            raise _Held("the patient's authority has no identifier system; give it one in [identity.authorities]")
        try:
            found = self._client.patients_with(identifier["system"], identifier["value"])
        except ServerError as error:
            if error.status not in UNSUPPORTED or error.status == 403:
                raise
            if given:
                return
            raise _Held(f"the server cannot search for a Patient by identifier ({error})") from None
        if len(found) != 1:
            raise _Held(f"{len(found) or 'no'} Patients at the server have the patient's identifier")
        subject["reference"] = f"Patient/{found[0]}"
        if given and given != subject["reference"]:  # so our ids are not this server's
            resource.pop("encounter", None)
            for cited in resource.get("basis", ()):
                cited.pop("reference", None)

    def _plan(self, resource: Json, version: str, in_doubt: bool) -> tuple[str | None, str] | None:
        """The id to put it under, if any, and the search that guards a POST. None if this version has arrived."""
        if self._write == "put":
            return resource["id"], ""
        decision_id = resource.pop("id")
        resource["identifier"].append({"system": VERSION_SYSTEM, "value": version})
        earlier: list[Json] = []
        if in_doubt or resource["status"] != "final":
            # Epic and Cerner search only within a patient.
            scope = [
                ("patient", it) for it in [resource["subject"].get("reference")] if it and resource["status"] == "final"
            ]
            try:
                earlier = self._client.with_identifier(resource["resourceType"], DECISION_SYSTEM, decision_id, *scope)
            except ServerError as error:
                if error.status not in UNSUPPORTED:
                    raise
                if in_doubt:
                    raise _Held(
                        "a reply was lost, and the server cannot be searched to see whether it arrived"
                    ) from None
        if any(has_identifier(it, VERSION_SYSTEM, version) for it in earlier):
            return None
        return earlier[0]["id"] if len(
            earlier
        ) == 1 else None, f"identifier={quote(token_search(VERSION_SYSTEM, version), ':|')}"

    def _write_it(self, resource: Json, name: str | None, guard: str) -> httpx.Response:
        kind = resource["resourceType"]
        if name:
            response = self._client.request(
                "PUT", f"{kind}/{quote(name, safe='')}", body=msgspec.json.encode(resource | {"id": name})
            )
            # Where nothing can be updated, an amendment is a further resource with the same identifier.
            if self._write == "put" or response.status_code not in (403, 404, 405, 501):
                return checked(response)
        body = msgspec.json.encode(resource)
        response = self._client.request("POST", kind, body=body, headers={"If-None-Exist": guard})
        if response.status_code in (400, 412, 501):  # as servers that have no conditional create answer one
            response = self._client.request("POST", kind, body=body)
        return checked(response)

    def close(self) -> None:
        self._client.close()


def _is_fhir(content: bytes) -> bool:
    """Or empty, which a server may answer. An OperationOutcome with an error is no success either."""
    try:
        reply: Json = json.loads(content) if content.strip() else {"resourceType": ""}
        issues = reply.get("issue", ()) if reply["resourceType"] == "OperationOutcome" else ()
        return all(it["severity"] not in ("error", "fatal") for it in issues)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False
