"""The listeners of a service, on one event loop."""

import asyncio
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from wardwire import __version__
from wardwire.engine.config import SiteError
from wardwire.engine.listener import listen_mllp
from wardwire.engine.queries import Queries
from wardwire.engine.service import Service
from wardwire.web.dilution import dilution_routes
from wardwire.web.feed import feed_routes, refusal
from wardwire.web.metrics import SiteCollector


class Ports(NamedTuple):
    mllp: int
    http: int
    astm: Mapping[str, int] = MappingProxyType({})  # by analyzer


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    feed = feed_routes(service)
    app.include_router(feed, prefix="/fhir")
    app.include_router(feed, prefix="/sources/{source}/fhir")
    app.include_router(dilution_routes(service))
    registry = CollectorRegistry()
    registry.register(SiteCollector(service.site))

    @app.get("/")
    def index() -> Response:
        return PlainTextResponse(f"Wardwire {__version__}: /fhir, /dilution, /health, /metrics\n")

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"}) if service.is_healthy else JSONResponse({"status": "failing"}, 503)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def not_served(request: Request, error: HTTPException) -> Response:
        if error.status_code == 403:
            return refusal(403, "forbidden", error.detail)
        return refusal(error.status_code, "not-supported", f"{error.detail}: this endpoint only takes resources in")

    @app.exception_handler(ClientDisconnect)
    async def hung_up(request: Request, error: ClientDisconnect) -> Response:
        return refusal(400, "incomplete", "the body was cut short")

    return app


def _bind(host: str, port: int, what: str) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SiteError(f"cannot listen for {what} on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(service: Service, ports: Ports) -> Iterator[Ports]:
    """Run the service until the block ends. A port of 0 is any free one."""
    host = service.site.config.listen.host
    with service, ExitStack() as sockets:
        mllp_socket, http_socket = (
            sockets.enter_context(_bind(host, *it)) for it in ((ports.mllp, "MLLP"), (ports.http, "HTTP"))
        )
        analyzers = service.site.config.analyzers
        astm = {name: sockets.enter_context(_bind(host, analyzers[name].port or 0, name)) for name in service.astm}
        bound = Ports(
            mllp_socket.getsockname()[1],
            http_socket.getsockname()[1],
            {name: it.getsockname()[1] for name, it in astm.items()},
        )
        # No access log: a URL can name a patient.
        config = uvicorn.Config(
            create_app(service), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5
        )
        http, ready = uvicorn.Server(config), Future[None]()

        async def listen() -> None:
            queries = Queries(service)
            servers = [await listen_mllp(service, queries, mllp_socket.dup())]
            servers += [await queries.listen_astm(name, listener.dup()) for name, listener in astm.items()]
            ready.set_result(None)
            await http.serve([http_socket.dup()])
            for server in servers:
                server.close()

        def run() -> None:
            try:
                with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
                    runner.run(listen())
            finally:
                ready.cancel()

        thread = threading.Thread(target=run, name="listeners")
        thread.start()
        try:
            ready.result()
            yield bound
        finally:
            http.should_exit = True
            thread.join()
