"""Connections, transactions and migrations, on SQLite or PostgreSQL.

On both, one transaction writes at a time. That keeps the journal, each patient and each merge in one order, however
many nodes there are.
"""

import os
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    create_engine,
    event,
    inspect,
    make_url,
    text,
)
from sqlalchemy.exc import DBAPIError, InterfaceError, InternalError, OperationalError

from wardwire.engine.store.statements import run
from wardwire.engine.store.turnstile import Turnstile

SCHEMA = "0001"
_MIGRATIONS = Path(__file__).parent / "migrations"
# A node that has lost its network must let go of its locks within about half a minute.
_SESSION = (
    "synchronous_commit=on tcp_keepalives_idle=10 tcp_keepalives_interval=5 tcp_keepalives_count=3 "
    "tcp_user_timeout=30000 jit=off"
)


class SchemaError(Exception):
    pass


def is_outage(error: BaseException) -> bool:
    """Whether the database is full, locked, damaged or gone, which is no fault of the message in hand."""
    is_too_long = str(getattr(error.__cause__, "sqlstate", "")).startswith("54")
    is_damaged = type(error.__cause__) is sqlite3.DatabaseError
    return is_damaged or (isinstance(error, OperationalError | InterfaceError | InternalError) and not is_too_long)


def _lock_number(name: str) -> int:
    return zlib.crc32(f"wardwire {name}".encode())


class Database:
    def __init__(self, place: Path | str, *, durable: bool = True, lock_seconds: float = 30) -> None:
        """`place` is a SQLite file, or a PostgreSQL URL."""
        self.is_shared, self._file = isinstance(place, str), place if isinstance(place, Path) else None
        # SQLite makes a second writer poll. Within one process, a lock hands over at once.
        self._writing, self._writer, self._queue = threading.Lock(), list[Connection](), list[None]()
        self._turnstile = Turnstile(self._file.with_suffix(".lock"), lock_seconds) if self._file and durable else None
        # Parameters are patient data, and errors end up in logs.
        options: dict[str, Any] = {"hide_parameters": True, "max_overflow": -1, "pool_size": 10}
        if isinstance(place, str):
            session = " ".join(f"-c {it}" for it in (*_SESSION.split(), f"lock_timeout={round(1000 * lock_seconds)}"))
            arguments = {"options": session, "connect_timeout": 5, "tcp_user_timeout": 30_000, "keepalives_idle": 10}
            self._engine = create_engine(
                make_url(place).set(drivername="postgresql+psycopg"), connect_args=arguments, **options
            )
            self._begin_read = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
            self._begin_write = f"SELECT pg_advisory_xact_lock({_lock_number('write')})"
            return
        self._engine = create_engine(URL.create("sqlite", database=str(place)), **options)
        self._begin_read, self._begin_write = "BEGIN", "BEGIN IMMEDIATE"

        @event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None  # we say when a transaction begins, and of which kind
            # FULL syncs the log at every commit, which is what lets an ACK be a promise.
            pragmas = (
                f"busy_timeout={round(1000 * lock_seconds)} journal_mode=WAL synchronous={'FULL' if durable else 'OFF'}"
            )
            for pragma in (
                *pragmas.split(),
                "fullfsync=ON",
                "cache_size=-16000",
                "secure_delete=ON",
                "wal_autocheckpoint=4000",
                "journal_size_limit=67108864",
            ):
                connection.execute(f"PRAGMA {pragma}")

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view."""
        with self._engine.begin() as connection:
            run(connection, self._begin_read)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """All or nothing, and on disk when the block ends."""
        with self._turn():
            # SQLite would go on writing to a file that has been deleted, and nobody would ever read it again.
            if self._file and not os.access(self._file, os.F_OK):
                gone = sqlite3.OperationalError("its file is gone")
                raise OperationalError(None, None, gone) from gone
            # Always the same connection, whose cache SQLite empties whenever another one writes.
            connection = self._writer.pop() if self._writer else self._engine.connect()
            try:
                with connection.begin():
                    run(connection, self._begin_write)
                    yield connection
            except BaseException:
                connection.close()
                raise
            self._writer.append(connection)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._queue.append(None)
        with self._writing:
            self._queue.pop()
            with self._turnstile or nullcontext():
                yield

    @property
    def is_wanted(self) -> bool:
        """Whether another thread is waiting to write."""
        return bool(self._queue)

    def claim(self, job: str, *, is_exclusive: bool = True) -> "Claim":
        return Claim(self._engine if self.is_shared else None, job, is_exclusive)

    def forget_deleted(self) -> None:
        """Empty SQLite's log, which still holds what was deleted. PostgreSQL's vacuum does this in its own time."""
        if not self.is_shared:
            with self._turn(), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def version(self) -> str | None:
        with self.read() as connection:
            is_new = not inspect(connection).has_table("alembic_version")
            found: str | None = None if is_new else connection.scalar(text("SELECT version_num FROM alembic_version"))
        return found

    def migrate(self) -> None:
        if (found := self.version()) == SCHEMA:
            return
        if found is not None and found > SCHEMA:
            raise SchemaError(f"the database has schema {found}, from a later release; this one reads up to {SCHEMA}")

        from alembic import command, config

        with self.write() as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")

    def close(self) -> None:
        while self._writer:
            self._writer.pop().close()
        self._engine.dispose()
        if self._turnstile:
            self._turnstile.close()


class Claim:
    """A job that one node does at a time. PostgreSQL frees it when that node's connection ends, however it ends."""

    def __init__(self, engine: Any, job: str, is_exclusive: bool) -> None:
        self._engine, self._connection, self._has_it = engine, list[Connection](), False
        self._take = f"SELECT pg_try_advisory_lock{'' if is_exclusive else '_shared'}({_lock_number(job)})"
        self.terms = 0  # how many times it has been won; what was cached in an earlier term may be stale

    def is_held(self) -> bool:
        """Take it if it is free. With SQLite there is one node, which has every job."""
        if self._engine is None:
            return True
        try:
            self._connection = self._connection or [
                self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
            ]
            has_it = bool(self._connection[0].exec_driver_sql("SELECT true" if self._has_it else self._take).scalar())
        except DBAPIError:
            self.close()
            raise
        self.terms += has_it and not self._has_it
        self._has_it = has_it
        return has_it

    def close(self) -> None:
        self._has_it = False
        while self._connection:
            with suppress(DBAPIError):
                (connection := self._connection.pop()).invalidate()
                connection.close()
