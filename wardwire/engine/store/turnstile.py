"""One process at a time, from the start of a write to the end of the checkpoint that may follow its commit.

SQLite's own lock ends before that checkpoint. Up to version 3.51.2, another process's commit at that moment can corrupt
the database: sqlite.org/wal.html, "The WAL-Reset Bug". Most systems have such a version.
"""

import sqlite3
from pathlib import Path

from sqlalchemy.exc import OperationalError


class Turnstile:
    """The lock is that of an empty database, which works on any system and ends however its process does."""

    def __init__(self, path: Path, wait_seconds: float) -> None:
        self._path, self._wait_seconds = path, wait_seconds
        self._connection: sqlite3.Connection | None = None

    def __enter__(self) -> None:
        try:
            if self._connection is None:
                opened = sqlite3.connect(self._path, self._wait_seconds, isolation_level=None, check_same_thread=False)
                opened.execute("PRAGMA journal_mode=MEMORY")  # so that it needs no room on a full disk
                self._connection = opened
            self._connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            raise OperationalError(None, None, error) from error

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._connection.rollback()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
