"""The `wardwire` command, as a user runs it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

from wardwire.adapters.hl7v2.framing import Deframer
from wardwire.engine.site import Site
from wardwire.engine.status import status

COMMAND = [sys.executable, "-m", "wardwire"]


def run(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def new_site(folder, settings="", is_test=True, **destinations):
    Site.create(folder, "UTC", is_test=is_test, **destinations).close()
    with (folder / "wardwire.toml").open("a") as file:
        file.write(settings)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def json_lines(done):
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition did not come about"
        time.sleep(0.03)
    return outcome


def settled(folder):
    with closing(Site.open(folder)) as site:
        return wait_for(
            lambda: not (counts := status(site))["backlog"] and not counts["outbox_pending"] and counts, 300
        )


class Server(NamedTuple):
    process: subprocess.Popen
    mllp_port: int
    url: str

    def stop(self):
        """Also through a wrapper, which passes no signal on."""
        os.killpg(self.process.pid, signal.SIGTERM)
        self.process.wait()


@contextmanager
def serve(folder, *options, log="serve.log", wrapper=(), **popen):
    command = [*wrapper, *COMMAND, "serve", "--site", str(folder), "--mllp-port", "0", "--http-port", "0", *options]
    log = folder / log
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, process_group=0, **popen) as process:
        try:
            pattern = r"MLLP on 127.0.0.1:(\d+), FHIR on (\S+)/fhir"
            found = wait_for(lambda: re.search(pattern, log.read_text()) or process.poll() is not None)
            assert found is not True, log.read_text()
            yield Server(process, int(found[1]), found[2])
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


class Wire:
    """A bare socket, for sending what no well-behaved client would."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), 20)
        self._deframer, self._replies = Deframer(10**6), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def reply(self):
        while not self._replies:
            data = self.socket.recv(65536)
            if not data:
                raise ConnectionError
            self._replies += self._deframer.feed(data)
        return self._replies.pop(0).content.decode("latin-1")

    def exchange(self, message):
        self.socket.sendall(b"\x0b" + message + b"\x1c\r")
        return self.reply()
