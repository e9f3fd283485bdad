"""Connections, transactions and migrations, on SQLite or PostgreSQL.

On both, one transaction writes at a time. That keeps the journal, each patient and each merge in one order, however
many nodes there are.
"""

import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import (
    URL,
    BindParameter,
    Connection,
    Executable,
    Row,
    Table,
    bindparam,
    create_engine,
    event,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError, OperationalError

from wardwire.engine.store import tables

T = TypeVar("T")
AnyRow: TypeAlias = Row[*tuple[Any, ...]]
ITEMS: BindParameter[Any] = bindparam("items", expanding=True)  # see select_in

SCHEMA = "0001"
_MIGRATIONS = Path(__file__).parent / "migrations"
_MOST_PARAMETERS = 900
# A node that has lost its network must let go of its locks within about half a minute.
_SESSION = (
    "synchronous_commit=on tcp_keepalives_idle=10 tcp_keepalives_interval=5 tcp_keepalives_count=3 "
    "tcp_user_timeout=30000 jit=off"
)


class SchemaError(Exception):
    pass


def _lock_number(name: str) -> int:
    return zlib.crc32(f"wardwire {name}".encode())


class Database:
    def __init__(self, place: Path | str, *, durable: bool = True, lock_seconds: float = 30) -> None:
        """`place` is a SQLite file, or a PostgreSQL URL."""
        self.is_shared, self._file = isinstance(place, str), place if isinstance(place, Path) else None
        # SQLite makes a second writer poll. Within one process, a lock hands over at once.
        self._writing, self._writer = threading.Lock(), list[Connection]()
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
            connection.exec_driver_sql(self._begin_read)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """All or nothing, and on disk when the block ends."""
        with self._writing:
            # SQLite would go on writing to a file that has been deleted, and nobody would ever read it again.
            if self._file and not self._file.exists():
                gone = sqlite3.OperationalError("its file is gone")
                raise OperationalError(None, None, gone) from gone
            # Always the same connection, whose cache SQLite empties whenever another one writes.
            connection = self._writer.pop() if self._writer else self._engine.connect()
            try:
                with connection.begin():
                    connection.exec_driver_sql(self._begin_write)
                    yield connection
            except BaseException:
                connection.close()
                raise
            self._writer.append(connection)

    def claim(self, job: str, *, is_exclusive: bool = True) -> "Claim":
        return Claim(self._engine if self.is_shared else None, job, is_exclusive)

    def forget_deleted(self) -> None:
        """Empty SQLite's log, which still holds what was deleted. PostgreSQL's vacuum does this in its own time."""
        if not self.is_shared:
            with self._writing, self._engine.connect() as connection:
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


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def select_in(connection: Connection, statement: Executable, items: Iterable[object], **others: object) -> list[AnyRow]:
    """Run a statement that has `.in_(ITEMS)`, for any number of items."""
    return [
        row
        for chunk in chunks(items, _MOST_PARAMETERS)
        for row in connection.execute(statement, {"items": chunk} | others).all()
    ]


@cache
def _insert(dialect: str, table: str, columns: tuple[str, ...], ending: str) -> str:
    names, marks = (
        ", ".join(f'"{it}"' for it in columns),
        ", ".join(["?" if dialect == "sqlite" else "%s"] * len(columns)),
    )
    return f'INSERT INTO "{table}" ({names}) VALUES ({marks}) {ending}'


def insert_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[object, ...]], ending: str = ""
) -> None:
    """Straight to the driver: for rows this narrow, SQLAlchemy's own handling costs as much as the insert."""
    if rows:
        connection.exec_driver_sql(_insert(connection.dialect.name, table.name, tuple(columns), ending), list(rows))


@cache
def _or_update(table: Table) -> str:
    keys = ", ".join(f'"{column.name}"' for column in table.primary_key)
    others = ", ".join(f'"{it.name}" = excluded."{it.name}"' for it in table.c if not it.primary_key)
    return f"ON CONFLICT ({keys}) DO {f'UPDATE SET {others}' if others else 'NOTHING'}"


def upsert(connection: Connection, table: Table, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        insert_rows(
            connection, table, list(rows[0]), [tuple(row[name] for name in rows[0]) for row in rows], _or_update(table)
        )


def count(connection: Connection, counts: Mapping[tuple[str, str], int]) -> None:
    adding = "ON CONFLICT (family, name) DO UPDATE SET total = tally.total + excluded.total"
    insert_rows(
        connection, tables.tally, ("family", "name", "total"), [(*key, it) for key, it in counts.items() if it], adding
    )


_SETTING = select(tables.setting.c.value).where(tables.setting.c.name == bindparam("name"))


def get_setting(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(_SETTING, {"name": name})
    return value


def put_setting(connection: Connection, name: str, value: str) -> None:
    upsert(connection, tables.setting, [{"name": name, "value": value}])
