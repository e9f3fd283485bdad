"""A proxy on loopback that does to requests what networks and busy servers do."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def http_server(answer, tls=None):
    """`answer(method, path, headers, body)` gives a status, headers and a body; or None, to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def handle_it(self):
            reply = answer(
                self.command, self.path, self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0)))
            )
            with suppress(OSError):
                if reply:
                    self.send_response(reply[0])
                    for header in (reply[1] | {"Content-Length": len(reply[2])}).items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(reply[2])

        do_GET = do_PUT = do_POST = do_DELETE = handle_it

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def proxy(upstream, fault_for, stall_seconds=0.5):
    """`fault_for(method, path)` is "", "drop" the reply, "stall" before passing it on, or a status to answer with."""
    origin = upstream.removesuffix("/fhir")

    def answer(method, path, headers, body):
        if isinstance(fault := fault_for(method, path), int):
            return fault, {"Retry-After": "1"} if fault == 429 else {}, b""
        time.sleep(stall_seconds * (fault == "stall"))
        passed = {name: value for name, value in headers.items() if name.lower() in ("content-type", "if-none-exist")}
        reply = client.request(method, origin + path, content=body, headers=passed)
        return (
            None if fault == "drop" else (reply.status_code, {}, reply.content.replace(origin.encode(), url.encode()))
        )

    with httpx.Client() as client, http_server(answer) as url:
        yield f"{url}/fhir"
