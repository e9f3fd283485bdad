"""Backing a site up while it runs, restoring it, and moving it to PostgreSQL. Both databases give the same backup."""

import json
import os
import re
import shutil
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from sqlalchemy import Connection, func, select, text
from sqlmodel import SQLModel

from wardwire.adapters.files import BROKEN_FILE
from wardwire.engine.config import FILE_NAME, parse_config
from wardwire.engine.connections import SiteError
from wardwire.engine.site import DATABASE_NAME, Site, make_folder, new_database
from wardwire.engine.store import audit
from wardwire.engine.store.database import Database
from wardwire.engine.store.statements import insert_rows, put_setting

_DATABASE_LINE = re.compile(r"^[ \t]*database[ \t]*=.*\n?", re.MULTILINE)
_ROWS_AT_ONCE = 500


def copy_tables(source: Connection, target: Connection) -> None:
    for table in SQLModel.metadata.sorted_tables:
        for rows in source.execute(select(table), execution_options={"yield_per": _ROWS_AT_ONCE}).partitions():
            insert_rows(target, table, table.c.keys(), list(map(tuple, rows)))
        serial = table.autoincrement_column
        if (
            serial is not None
            and target.dialect.name == "postgresql"
            and (last := target.scalar(select(func.max(serial))))
        ):
            target.execute(
                text("SELECT setval(pg_get_serial_sequence(:of, :name), :last)"),
                {"of": table.name, "name": serial.name, "last": last},
            )


def backup(site: Site, path: Path) -> None:
    """The database as it was at one moment, with the settings, maps and tables. Bundles are in the database."""
    if path.exists():
        raise SiteError(f"{path} is already there; a backup is never written over another")
    site.audit("back up")
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=path.parent) as name:
        snapshot, packed = Path(name) / DATABASE_NAME, Path(name) / "packed"
        with closing(Database(snapshot, durable=False)) as copy:
            copy.migrate()
            with site.database.read() as source, copy.write() as target:
                copy_tables(source, target)
        tables = {
            Path(it)
            for settings in site.config.models.values()
            for key, it in settings.items()
            if key.endswith("_table")
        }
        tables |= {site.folder.resolve() / it.settings.labels for it in site.models.values() if it.settings.labels}
        packed.touch(0o600)
        with packed.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, dereference=True) as archive:
                archive.add(snapshot, DATABASE_NAME)
                for part in (site.folder.resolve() / FILE_NAME, site.folder.resolve() / "maps", *sorted(tables)):
                    if part.exists() and part.resolve().is_relative_to(site.folder.resolve()):
                        archive.add(part, part.resolve().relative_to(site.folder.resolve()))
            file.flush()
            os.fsync(file.fileno())
        packed.rename(path)


def _with_database(settings: str, database: str) -> str:
    return (f"database = {json.dumps(database)}\n" if database else "") + _DATABASE_LINE.sub("", settings)


def restore(path: Path, folder: Path, database: str = "") -> None:
    """Into a new folder. Whatever was called for before now may have been sent since the backup, and will be held."""
    with ExitStack() as stack:
        folder.parent.mkdir(parents=True, exist_ok=True)
        unpacked = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".restore-", dir=folder.parent)))
        try:
            with tarfile.open(path) as archive:
                archive.extractall(unpacked, filter="data")
            settings = _with_database((unpacked / FILE_NAME).read_text("utf-8-sig"), database)
            (unpacked / DATABASE_NAME).stat()
        except (tarfile.TarError, *BROKEN_FILE) as error:
            raise SiteError(
                f"{path} is not a whole Wardwire backup: {getattr(error, 'strerror', None) or error}"
            ) from None
        config = parse_config(settings, f"{path}: {FILE_NAME}")
        (copy := stack.enter_context(closing(Database(unpacked / DATABASE_NAME, durable=False)))).migrate()
        make_folder(folder)
        restored = stack.enter_context(closing(new_database(folder, config)))
        with copy.read() as source, restored.write() as target:
            copy_tables(source, target)
            put_setting(target, "restored_at", str(Site(folder, config, copy).now(target)))
            audit.record(target, "restore")
        shutil.copytree(
            unpacked, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"{DATABASE_NAME}*", FILE_NAME)
        )
    # Last, since it is what makes the folder a site.
    (folder / FILE_NAME).touch(0o600)
    (folder / FILE_NAME).write_text(settings, "utf-8")


def move(site: Site, database: str) -> Path:
    """From SQLite to an empty PostgreSQL database. Returns where the old file is kept."""
    if site.database.is_shared:
        raise SiteError("this site is already on PostgreSQL; to move it, back it up and restore it")
    path = site.folder / FILE_NAME
    settings = _with_database(path.read_text("utf-8-sig"), database)
    # Writing, so that no other command adds what the copy would miss.
    with (
        site.held(),
        site.database.write() as source,
        closing(new_database(site.folder, parse_config(settings, "--to"))) as moved,
    ):
        with moved.write() as target:
            copy_tables(source, target)
            audit.record(target, "move to PostgreSQL")
        path.write_text(settings, "utf-8")
    site.close()
    return (site.folder / DATABASE_NAME).rename(site.folder / f"{DATABASE_NAME}.moved")
