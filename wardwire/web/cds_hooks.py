"""CDS Hooks: when a chart is opened, a card for each live and current result."""

import uuid
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from wardwire.adapters.fhir import reader
from wardwire.adapters.outbound import headline, narrative
from wardwire.engine.connections import SiteError, is_taken
from wardwire.engine.roster import latest_changes
from wardwire.engine.service import Service
from wardwire.engine.site import Site
from wardwire.engine.store import decisions
from wardwire.engine.store.audit import ACTOR
from wardwire.timeline.facts import Alias
from wardwire.timeline.instants import Instant
from wardwire.timeline.results import Decision, NotScored, Risk
from wardwire.web.bodies import Bodies
from wardwire.web.guard import Guard

_ID = "wardwire-patient-view"
_MARKDOWN = str.maketrans({mark: f"\\{mark}" for mark in "\\`*_[]<>#|&"})


class _Context(msgspec.Struct, rename="camel"):
    patient_id: str


class _Call(msgspec.Struct):
    hook: str
    context: _Context
    prefetch: dict[str, msgspec.Raw] = {}


def cds_routes(service: Service, guard: Guard, bodies: Bodies) -> APIRouter:
    router, site, viewer = APIRouter(prefix="/cds-services"), service.site, guard.requires("viewer")
    settings, keys = site.config.cds_hooks, _keys(site)

    async def may_see_distress(request: Request) -> bool:
        """Raises unless the caller has a viewer's token, or is the EHR by its signature."""
        token = request.headers.get("authorization", "").partition(" ")[2]
        if keys is None or token.count(".") != 2:
            return (await viewer(request)).sees_distress
        import jwt

        try:
            key, audience = (
                keys[jwt.get_unverified_header(token).get("kid", "")],
                settings.url.rstrip("/") + request.url.path,
            )
            jwt.decode(
                token,
                key.key,
                ["RS256", "RS384", "ES256", "ES384"],
                {"require": ["exp"]},
                audience=audience,
                issuer=settings.issuer,
                leeway=30,
            )
        except (jwt.PyJWTError, KeyError, TypeError):
            raise HTTPException(401, "the signature is not the EHR's, or is not for this URL") from None
        ACTOR.set(settings.issuer)
        return True

    @router.get("")
    async def discovery(request: Request) -> dict[str, Any]:
        await may_see_distress(request)
        about = {
            "hook": "patient-view",
            "id": _ID,
            "title": "Wardwire",
            "description": "The patient's current risk results.",
        }
        return {"services": [about | {"prefetch": {"patient": "Patient/{{context.patientId}}"}}]}

    @router.post(f"/{_ID}")
    async def patient_view(request: Request) -> dict[str, Any]:
        sees_distress = await may_see_distress(request)
        try:
            call = msgspec.json.decode((await bodies.read(request)).raw, type=_Call)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise HTTPException(400, "the body is not a CDS Hooks request with context.patientId") from None
        if call.hook != "patient-view":
            raise HTTPException(400, "this service is for the hook patient-view")
        current = await run_in_threadpool(_current, site, call, service.clock.now())
        return {
            "cards": [
                _card(it, site.is_test)
                for it in current
                if is_taken(settings.models, it) and (sees_distress or not it.is_sensitive)
            ]
        }

    return router


def _keys(site: Site) -> Any:
    if not (path := site.config.cds_hooks.keys):
        return None
    import jwt

    try:
        return jwt.PyJWKSet.from_json((site.folder / path).read_text("utf-8"))
    except (jwt.PyJWTError, ValueError):
        raise SiteError(f"{path} is not a JSON Web Key Set") from None


def _current(site: Site, call: _Call, now: Instant) -> list[Decision]:
    source = site.config.cds_hooks.source
    names = [own := Alias("Patient", call.context.patient_id.removeprefix("Patient/").replace("\0", ""), source)]
    for chart in reader.read(bytes(call.prefetch.get("patient", b"")), site.config.senders, source).charts:
        if (sent := [it.alias for it in chart.identifiers if it.identifies]) and own in sent:
            names += sent
    with site.database.read() as connection:
        patients, modes = site.patients(connection), latest_changes(connection)
        patients.load(names)
        people = {patients.register.person(alias) for alias in names if alias in patients.ids}
        # Identifiers that name two of our patients could put one's result on the other's screen.
        if len({person.name for person in people}) != 1:
            return []
        person = people.pop()
        found = decisions.standing_at(connection, [patients.ids[it] for it in person.aliases], now)
    site.audit("read results by CDS Hooks", person.name)
    return [
        it
        for it, is_shadow in found
        if not is_shadow
        and modes[it.model].mode == "live"
        and not it.is_instruction
        and isinstance(it.result, Risk | NotScored)
    ]


def _card(decision: Decision, is_test: bool) -> dict[str, Any]:
    summary = (
        headline(decision) if isinstance(decision.result, Risk) else f"{decision.outcome.display}. {headline(decision)}"
    )
    return {
        "uuid": str(uuid.UUID(decision.id)),
        "summary": (("TEST. " if is_test else "") + summary)[:139],
        "detail": narrative(decision).translate(_MARKDOWN),
        "indicator": "warning" if getattr(decision.result, "band", "") == "high" else "info",
        "source": {"label": f"Wardwire {decision.model}, bundle {decision.bundle}"},
    }
