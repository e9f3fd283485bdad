"""Connections, transactions and migrations."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
    select,
    text,
)
from sqlalchemy.dialects.sqlite import insert

from wardwire.engine.store import tables

T = TypeVar("T")
AnyRow: TypeAlias = Row[*tuple[Any, ...]]
ITEMS: BindParameter[Any] = bindparam("items", expanding=True)  # see select_in

SCHEMA = "0001"
_MIGRATIONS = Path(__file__).parent / "migrations"
_MOST_PARAMETERS = 900


class SchemaError(Exception):
    pass


class Database:
    def __init__(self, path: Path, *, durable: bool = True) -> None:
        # Parameters are patient data, and errors end up in logs.
        self._engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True, max_overflow=-1)
        # SQLite makes a second writer poll. Within one process, a lock hands over at once.
        self._writing = threading.Lock()

        @event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None  # we say when a transaction begins, and of which kind
            # FULL syncs the log at every commit, which is what lets an ACK be a promise.
            sync = "FULL" if durable else "OFF"
            for pragma in ("busy_timeout=30000", "journal_mode=WAL", f"synchronous={sync}", "fullfsync=ON"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("PRAGMA cache_size=-32000")

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view."""
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """All or nothing, and on disk when the block ends."""
        with self._writing, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def migrate(self) -> None:
        with self.read() as connection:
            is_new = not inspect(connection).has_table("alembic_version")
            found = None if is_new else connection.scalar(text("SELECT version_num FROM alembic_version"))
        if found == SCHEMA:
            return
        if found is not None and found > SCHEMA:
            raise SchemaError(f"the database has schema {found}, from a later release; this one reads up to {SCHEMA}")
        from alembic import command, config

        with self.write() as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")

    def close(self) -> None:
        self._engine.dispose()


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def select_in(connection: Connection, statement: Executable, items: Iterable[object], **others: object) -> list[AnyRow]:
    """Run a statement that has `.in_(ITEMS)`, for any number of items."""
    return [
        row
        for chunk in chunks(items, _MOST_PARAMETERS)
        for row in connection.execute(statement, {"items": chunk} | others)
    ]


def insert_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[object, ...]]
) -> None:
    """Straight to the driver: for rows this narrow, SQLAlchemy's own handling costs as much as the insert."""
    if rows:
        names, marks = ", ".join(f'"{column}"' for column in columns), ", ".join("?" * len(columns))
        connection.exec_driver_sql(f'INSERT INTO "{table.name}" ({names}) VALUES ({marks})', list(rows))


def upsert(connection: Connection, table: Table, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        statement = insert(table)
        others = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
        if others:
            connection.execute(statement.on_conflict_do_update(list(table.primary_key), set_=others), rows)
        else:
            connection.execute(statement.on_conflict_do_nothing(), rows)


_TALLY = insert(tables.tally)
_ADD_TO_TALLY = _TALLY.on_conflict_do_update(
    ["family", "name"], set_={"total": tables.tally.c.total + _TALLY.excluded.total}
)


def count(connection: Connection, counts: Mapping[tuple[str, str], int]) -> None:
    if counts:
        rows = [{"family": family, "name": name, "total": total} for (family, name), total in counts.items()]
        connection.execute(_ADD_TO_TALLY, rows)


def get_setting(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(select(tables.setting.c.value).where(tables.setting.c.name == name))
    return value


def put_setting(connection: Connection, name: str, value: str) -> None:
    upsert(connection, tables.setting, [{"name": name, "value": value}])
