"""Reading and writing many rows at once, on either database.

For rows this narrow, SQLAlchemy's handling of each parameter costs more than the database's work. So a statement is
rendered once for each size, and sizes are powers of two, which also lets the driver keep each one prepared.
"""

from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import BindParameter, ClauseElement, Connection, Table, bindparam, select
from sqlalchemy.exc import DBAPIError

from wardwire.engine.store import tables

T = TypeVar("T")
AnyRow: TypeAlias = Any  # a tuple whose columns are also attributes
ITEMS: BindParameter[Any] = bindparam("items", expanding=True)  # see select_in

_MOST_ITEMS, _MOST_ROWS = 512, 128


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def run(connection: Connection, text: str, values: Sequence[object] = ()) -> list[tuple[Any, ...]]:
    """Straight to the driver. Its errors are raised as SQLAlchemy's, without the values, which are patient data."""
    driver: Any = connection.connection.driver_connection
    try:
        cursor = driver.execute(text, values)
        return cursor.fetchall() if cursor.description else []
    except connection.dialect.loaded_dbapi.Error as error:
        raise DBAPIError.instance(None, None, error, connection.dialect.loaded_dbapi.Error) from error


class _Slot(NamedTuple):
    at: int


@lru_cache(maxsize=1024)
def _rendered(
    statement: ClauseElement, dialect: Any, shape: tuple[tuple[str, Any], ...]
) -> tuple[str, Sequence[Any], Any]:
    slots = (_Slot(at) for at in range(2**31))
    given = {
        name: next(slots) if size is None else list(size if isinstance(size, tuple) else islice(slots, size))
        for name, size in shape
    }
    compiled: Any = statement.compile(dialect=dialect(paramstyle="qmark" if dialect.name == "sqlite" else "format"))
    state = compiled.construct_expanded_state(given)
    names = [it.key or "" for it in getattr(statement, "exported_columns", ())]
    return state.statement, state.positional_parameters, namedtuple("Row", names, rename=True)._make  # type: ignore[attr-defined]


def query(connection: Connection, statement: ClauseElement, **parameters: Any) -> Sequence[AnyRow]:
    """A list is for an IN. So is a tuple, if it seldom changes. SQLite gives a truth value as 0 or 1."""
    shape, values = list[tuple[str, Any]](), list[object]()
    for name, given in parameters.items():
        if isinstance(given, list):
            shape.append((name, size := 1 << (len(given) - 1).bit_length() if given else 0))
            values += given + given[-1:] * (size - len(given))
        elif isinstance(given, tuple):
            shape.append((name, given))
        else:
            shape.append((name, None))
            values.append(given)
    dialect: Any = type(connection.dialect)
    text, slots, as_row = _rendered(statement, dialect, tuple(shape))
    return list(map(as_row, run(connection, text, [values[it[0]] if type(it) is _Slot else it for it in slots])))


def scalar(connection: Connection, statement: ClauseElement, **parameters: Any) -> Any:
    rows = query(connection, statement, **parameters)
    return rows[0][0] if rows else None


def select_in(
    connection: Connection, statement: ClauseElement, items: Iterable[object], **others: object
) -> list[AnyRow]:
    """Run a statement that has `.in_(ITEMS)`, for any number of items."""
    return [row for chunk in chunks(items, _MOST_ITEMS) for row in query(connection, statement, items=chunk, **others)]


@cache
def _insert(dialect: str, table: str, columns: tuple[str, ...], ending: str, rows: int) -> str:
    names, marks = (
        ", ".join(f'"{it}"' for it in columns),
        ", ".join(["?" if dialect == "sqlite" else "%s"] * len(columns)),
    )
    # A failure undoes the whole transaction, so SQLite need not keep a copy of each page to undo one statement by.
    verb = "INSERT OR FAIL" if dialect == "sqlite" else "INSERT"
    return f'{verb} INTO "{table}" ({names}) VALUES {", ".join([f"({marks})"] * rows)} {ending}'


def insert_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[object, ...]], ending: str = ""
) -> None:
    """With an `ending` that updates, no two rows may have one key."""
    at = 0
    while at < len(rows):
        size = min(1 << (len(rows) - at).bit_length() - 1, _MOST_ROWS)
        text = _insert(connection.dialect.name, table.name, tuple(columns), ending, size)
        run(connection, text, tuple(chain.from_iterable(rows[at : at + size])))
        at += size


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
    value: str | None = scalar(connection, _SETTING, name=name)
    return value


def put_setting(connection: Connection, name: str, value: str) -> None:
    upsert(connection, tables.setting, [{"name": name, "value": value}])
