"""The listeners of a service, on one event loop."""

import asyncio
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from wardwire.adapters.gate import Gate
from wardwire.engine.connections import SiteError
from wardwire.engine.exposure import exposures
from wardwire.engine.listener import gate_of, listen_mllp
from wardwire.engine.queries import Queries
from wardwire.engine.service import Service
from wardwire.web.app import create_app

_LONGEST_HEAD = 64 * 1024


class Ports(NamedTuple):
    mllp: int
    http: int
    astm: Mapping[str, int] = MappingProxyType({})  # by analyzer


def _gated(gate: Gate, head_seconds: float) -> type[asyncio.Protocol]:
    class Gated(HttpToolsProtocol):
        """Uvicorn sets no limit on how long a request's head may be, or may take."""

        _is_in, _head_bytes, _timer = False, 0, None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._is_in = gate.enter(transport)
            self._await_head() if self._is_in else transport.abort()

        def _await_head(self) -> None:
            self._timer = self._timer or self.loop.call_later(head_seconds, self.transport.abort)

        def data_received(self, data: bytes) -> None:
            if not self._is_in:
                return
            if self.cycle is None or self.cycle.response_complete:
                self._await_head()
            super().data_received(data)
            self._head_bytes += len(data) if self._timer else 0
            if self._head_bytes > _LONGEST_HEAD:
                self.transport.abort()

        def on_message_begin(self) -> None:
            self._await_head()
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._stop_waiting()
            super().on_headers_complete()

        def _stop_waiting(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer, self._head_bytes = None, 0

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            if self._is_in:
                gate.leave()
            super().connection_lost(exc)

    return Gated


def _bind(host: str, port: int, what: str) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        raise SiteError(f"cannot listen for {what} on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(service: Service, ports: Ports) -> Iterator[Ports]:
    """Run the service until the block ends. A port of 0 is any free one."""
    site = service.site
    host, tls = site.config.listen.host, site.config.listen.http_tls
    with service, ExitStack() as sockets:
        if faults := list(exposures(site)):
            raise SiteError("\n".join(faults))
        mllp_socket, http_socket = (
            sockets.enter_context(_bind(host, *it)) for it in ((ports.mllp, "MLLP"), (ports.http, "HTTP"))
        )
        astm = {
            name: sockets.enter_context(_bind(host, site.config.analyzers[name].port or 0, name))
            for name in service.astm
        }
        bound = Ports(
            mllp_socket.getsockname()[1],
            http_socket.getsockname()[1],
            {name: it.getsockname()[1] for name, it in astm.items()},
        )
        gate = gate_of(site, "HTTP")
        config = uvicorn.Config(
            create_app(service, gate),
            http=_gated(gate, site.config.limits.frame_seconds),
            ws="none",
            log_config=None,
            access_log=False,  # a URL can name a patient
            lifespan="off",
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        config.load()
        config.ssl = tls.context(site.folder, is_server=True) if tls else None
        http, ready = uvicorn.Server(config), Future[None]()

        async def listen() -> None:
            queries = Queries(service)
            mllp = await listen_mllp(service, queries, mllp_socket.dup())
            servers = [
                await queries.listen_astm(name, listener.dup(), gate_of(site, "ASTM"))
                for name, listener in astm.items()
            ]
            ready.set_result(None)
            await http.serve([http_socket.dup()])
            await mllp.close()
            for server in servers:
                server.close()

        def run() -> None:
            try:
                with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
                    runner.run(listen())
            except Exception as error:
                if ready.done():
                    raise
                ready.set_exception(error)

        thread = threading.Thread(target=run, name="listeners")
        thread.start()
        try:
            ready.result()
            threading.Thread(target=service.worker.warm_up, name="warming up").start()
            yield bound
        finally:
            http.should_exit = True
            thread.join()
