"""The FHIR endpoint. It takes resources in, and is not a server to read them back from."""

import re
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from wardwire import __version__
from wardwire.adapters.fhir.client import MEDIA_TYPE
from wardwire.adapters.fhir.reader import TYPES_READ
from wardwire.adapters.fhir.views import Bundle
from wardwire.adapters.files import Item
from wardwire.adapters.sources import DEFAULT_SOURCE
from wardwire.engine.service import NotStored, Service
from wardwire.timeline.reading import Problem, Reading
from wardwire.web.bodies import Bodies

_ISSUE_TYPES = {
    "structure": "structure",
    "missing": "required",
    "datatype": "value",
    "table": "code-invalid",
    "size": "too-long",
}
_STATUS_CODES = {"size": 413, "processing": 422}
_PATHS = {
    "POST": re.compile(r"([A-Z]\w+)?"),
    "PUT": re.compile(r"[A-Z]\w+/[^/]+"),
    "DELETE": re.compile(r"[A-Z]\w+/[^/]+"),
}
_ENTRY = re.compile(r"Bundle\.entry\[(\d+)\]")
_SOURCE = re.compile(r"[\w.-]{1,64}", re.ASCII)


def _reply(resource: dict[str, Any], status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(resource), status_code, media_type=MEDIA_TYPE)


def _outcome(*issues: dict[str, Any]) -> dict[str, Any]:
    return {"resourceType": "OperationOutcome", "issue": issues}


def refusal(status_code: int, issue_type: str, text: str) -> Response:
    return _reply(_outcome({"severity": "error", "code": issue_type, "diagnostics": text}), status_code)


def _issue(problem: Problem) -> dict[str, Any]:
    text = f"line {problem.line + 1}: {problem}" if problem.line else str(problem)
    issue = {"severity": "error", "code": _ISSUE_TYPES.get(problem.cause, "business-rule"), "diagnostics": text}
    return issue | ({"expression": [problem.place]} if problem.place else {})


def feed_routes(service: Service, bodies: Bodies) -> APIRouter:
    router = APIRouter()

    @router.get("/metadata")
    def capabilities() -> Response:
        interactions = [{"code": code} for code in ("create", "update", "delete")]
        resources = [{"type": kind, "interaction": interactions, "updateCreate": True} for kind in TYPES_READ]
        statement = {
            "resourceType": "CapabilityStatement",
            "status": "active",
            "date": "2027-01-02",
            "kind": "capability",
        }
        rest = {"mode": "server", "resource": resources, "interaction": [{"code": "batch"}]}
        software = {"name": "Wardwire", "version": __version__}
        return _reply(statement | {"software": software, "fhirVersion": "4.0.1", "format": ["json"], "rest": [rest]})

    @router.post("")
    @router.api_route("/{path:path}", methods=list(_PATHS))
    async def receive(request: Request) -> Response:
        method, path = request.method, request.path_params.get("path", "").strip("/")
        source = request.path_params.get("source", DEFAULT_SOURCE)
        if not _PATHS[method].fullmatch(path) or not _SOURCE.fullmatch(source):
            return refusal(404, "not-supported", "use POST [base], POST [base]/Type, or PUT or DELETE [base]/Type/id")
        item = await bodies.read(request)
        if method == "POST" and not path and not item.raw and service.poll_soon(source):
            return Response()  # a Subscription's notice with no payload
        arrival = service.intake.receive(item, source, f"{method} {path}")
        try:
            await service.accept([arrival])
        except NotStored:
            response = refusal(503, "no-store", "the resource could not be stored; send it again")
            response.headers["Retry-After"] = "5"
            return response
        return _answer(item, arrival.reading, method, is_interaction=not path)

    return router


def _answer(item: Item, reading: Reading, method: str, *, is_interaction: bool) -> Response:
    if reading.refused:
        return _reply(_outcome(_issue(reading.problems[0])), _STATUS_CODES.get(reading.problems[0].cause, 400))
    if is_interaction and reading.message_type == "Bundle":
        bundle = msgspec.json.decode(item.raw, type=Bundle, strict=False)
        if bundle.type in ("batch", "transaction"):
            return _reply(_bundle_response(bundle, reading.problems))
    stored = {"severity": "information", "code": "informational", "diagnostics": "stored"}
    return _reply(
        _outcome(*map(_issue, reading.problems), stored), 201 if method == "POST" and not is_interaction else 200
    )


def _bundle_response(bundle: Bundle, problems: list[Problem]) -> dict[str, Any]:
    """A transaction is answered as a batch is: a bad entry does not cost us its neighbours."""
    issues: dict[int, list[dict[str, Any]]] = {}
    for problem in problems:
        if entry := _ENTRY.match(problem.place):
            issues.setdefault(int(entry[1]), []).append(_issue(problem))
    entries = [
        {
            "response": {"status": "400 Bad Request", "outcome": _outcome(*issues[at])}
            if at in issues
            else {"status": "200 OK"}
        }
        for at in range(len(bundle.entry))
    ]
    return {"resourceType": "Bundle", "type": f"{bundle.type}-response"} | ({"entry": entries} if entries else {})
