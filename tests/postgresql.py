"""A PostgreSQL server of our own, on loopback, from Debian's package or whichever is on the PATH."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.processes import free_port


def programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).parent


class Cluster:
    def __init__(self, folder, is_durable):
        self._folder, self._port, self._numbers, self._is_durable = folder, free_port(), itertools.count(), is_durable

    def run(self, program, *arguments):
        user = "postgres" if os.geteuid() == 0 else None  # it will not run as root
        command = [programs() / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, user=user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}" + ("" if self._is_durable else " -F")
        self.run("pg_ctl", "-l", self._folder / "log", "-o", options, "-w", "start")

    def stop(self):
        self.run("pg_ctl", "-m", "immediate", "-w", "stop")

    def new_database(self):
        base, name = f"postgresql://postgres@127.0.0.1:{self._port}", f"site{next(self._numbers)}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{base}/{name}"


@contextmanager
def cluster(*, is_durable=True):
    with tempfile.TemporaryDirectory(prefix="wardwire-postgresql-") as name:
        if os.geteuid() == 0:
            shutil.chown(name, "postgres")
        made = Cluster(Path(name), is_durable)
        made.run("initdb", "--no-sync", "-U", "postgres", "-A", "trust", "-E", "UTF8")
        made.start()
        try:
            yield made
        finally:
            made.stop()
