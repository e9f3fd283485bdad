"""A stand-in LIS and a stand-in FHIR server, on loopback. They take what they are sent, and say so."""

import json
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from wardwire.adapters.files import LONGEST_MESSAGE
from wardwire.adapters.hl7v2.acks import write_ack
from wardwire.adapters.hl7v2.framing import Deframer, frame
from wardwire.adapters.hl7v2.header import peek
from wardwire.simulator.hospital import START


@contextmanager
def _running(server: socketserver.ThreadingTCPServer | ThreadingHTTPServer) -> Iterator[int]:
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def lis(on_message: Callable[[bytes], None], port: int = 0) -> Iterator[str]:
    """Yields its HOST:PORT."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            deframer = Deframer(LONGEST_MESSAGE)
            while data := self.request.recv(65536):
                for message, _ in deframer.feed(data):
                    on_message(message)
                    self.request.sendall(frame(write_ack(peek(message), "AA", [], START, is_test=True)))

    with _running(socketserver.ThreadingTCPServer(("127.0.0.1", port), Handler)) as bound:
        yield f"127.0.0.1:{bound}"


@contextmanager
def fhir_server(on_resource: Callable[[bytes], None], port: int = 0) -> Iterator[str]:
    """Yields its base URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_PUT(self) -> None:
            body = self.rfile.read(length := int(self.headers["Content-Length"]))
            if len(body) < length:  # the sender died
                return
            on_resource(body)
            self.send_response(201)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def do_GET(self) -> None:
            """Whoever is searched for is a patient here."""
            system, _, value = parse_qs(urlsplit(self.path).query).get("identifier", [""])[0].rpartition("|")
            patient = {"resourceType": "Patient", "id": f"p{value}", "identifier": [{"system": system, "value": value}]}
            body = json.dumps({"resourceType": "Bundle", "entry": [{"resource": patient}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with _running(ThreadingHTTPServer(("127.0.0.1", port), Handler)) as bound:
        yield f"http://127.0.0.1:{bound}/fhir"
