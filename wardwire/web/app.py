"""What is served over HTTP, and the role that each part needs."""

import logging

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from wardwire.adapters.gate import Gate
from wardwire.engine.charts import NotFound
from wardwire.engine.faults import describe
from wardwire.engine.roster import Refused
from wardwire.engine.service import Service
from wardwire.mappings.sitemaps import MapError
from wardwire.models.bundle import BundleError
from wardwire.web.bodies import Bodies
from wardwire.web.cds_hooks import cds_routes
from wardwire.web.console import console_routes, error_page
from wardwire.web.dilution import dilution_routes
from wardwire.web.feed import feed_routes, refusal
from wardwire.web.guard import Guard
from wardwire.web.metrics import SiteCollector

log = logging.getLogger(__name__)

_FOR_PROGRAMS = ("/fhir", "/sources/", "/dilution", "/cds-services", "/metrics", "/health")
_ISSUE_TYPES = {400: "invalid", 401: "login", 403: "forbidden", 408: "timeout", 503: "transient"}


def create_app(service: Service, gate: Gate) -> FastAPI:
    site, app = service.site, FastAPI(openapi_url=None, redirect_slashes=False)
    guard, bodies = Guard(site), Bodies(site.config.limits, gate)
    feed, as_feed = feed_routes(service, bodies), [Depends(guard.requires("feed"))]
    app.include_router(feed, prefix="/fhir", dependencies=as_feed)
    app.include_router(feed, prefix="/sources/{source}/fhir", dependencies=as_feed)
    app.include_router(dilution_routes(service, bodies), dependencies=as_feed)
    app.include_router(cds_routes(service, guard, bodies))
    app.include_router(console_routes(site, guard, bodies))
    registry = CollectorRegistry()
    registry.register(SiteCollector(site))
    ProcessCollector(registry=registry)

    @app.get("/health")
    @app.get("/health/ready")
    def ready() -> Response:
        why_not = service.why_not_ready()
        said = {"status": "failing" if why_not else "ok", "alive": service.is_alive, "ready": not why_not}
        return JSONResponse(said | ({"reason": why_not} if why_not else {}), 503 if why_not else 200)

    @app.get("/health/alive")
    async def alive() -> Response:
        return JSONResponse({"alive": service.is_alive}, 200 if service.is_alive else 503)

    @app.get("/metrics", dependencies=[Depends(guard.requires(None))])
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def refused(request: Request, error: Exception) -> Response:
        status, text, headers = _explained(error)
        if request.url.path.startswith(_FOR_PROGRAMS):
            response = refusal(status, _ISSUE_TYPES.get(status, "not-supported"), text)
        else:
            response = error_page(site, request, status, text)
        response.headers.update(headers)
        return response

    for kind in (
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        NotFound,
        Refused,
        MapError,
        BundleError,
        DBAPIError,
    ):
        app.add_exception_handler(kind, refused)
    return app


def _explained(error: Exception) -> tuple[int, str, dict[str, str]]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, dict(error.headers or {})
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{it['loc'][-1]}: {it['msg']}" for it in error.errors()), {}
    if isinstance(error, DBAPIError):
        log.error("a request failed: %s", describe(error))
        return 503, "the database cannot be used just now; try again", {"Retry-After": "5"}
    if isinstance(error, ClientDisconnect):
        return 400, "the body was cut short", {}
    return 404 if isinstance(error, NotFound) else 409, str(error), {}
