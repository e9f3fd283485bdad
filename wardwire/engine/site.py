"""A site: a folder with wardwire.toml, maps, model bundles and the database."""

import secrets
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path

import msgspec
from sqlalchemy import Connection, insert, select
from sqlalchemy.exc import ArgumentError

from wardwire.adapters.outbound import Letterhead
from wardwire.adapters.sources import DEFAULT_SOURCE
from wardwire.engine import registry
from wardwire.engine.clock import wall_time
from wardwire.engine.config import FILE_NAME, Config, first_config, parse_config, read_config
from wardwire.engine.connections import SiteError, read_secret
from wardwire.engine.store import audit, tables
from wardwire.engine.store.database import Database
from wardwire.engine.store.patients import Patients
from wardwire.engine.store.statements import get_setting, put_setting, scalar
from wardwire.mappings.catalogue import SiteMaps, Tables, shipped
from wardwire.mappings.mapper import Mapper
from wardwire.mappings.sitemaps import read_site_maps
from wardwire.models.contract import Model
from wardwire.timeline.instants import Instant

DATABASE_NAME = "wardwire.db"
_LAST_MAPS = select(tables.map_version.c.version).order_by(tables.map_version.c.id.desc()).limit(1)


class Site:
    def __init__(self, folder: Path, config: Config, database: Database) -> None:
        self.folder = folder
        self.config = config
        self.database = database
        with database.read() as connection:
            # In the database, and not in the config, so that no edit can turn a test site into a production one.
            self.is_test = get_setting(connection, "kind") == "test"
            self.secret = (get_setting(connection, "secret") or "").encode()
        self._mappers: dict[str, Mapper] = {}

    @classmethod
    def create(
        cls,
        folder: Path,
        timezone: str,
        *,
        is_test: bool,
        fhir_url: str | None = None,
        lis: str | None = None,
        database: str = "",
    ) -> "Site":
        text = first_config(timezone, fhir_url, lis, database)
        config = parse_config(text, "the new site")
        make_folder(folder)
        site = cls(folder, config, _stamped(new_database(folder, config), is_test, secrets.token_hex(32)))
        (folder / FILE_NAME).touch(mode=0o600)
        (folder / FILE_NAME).write_text(text, "utf-8")
        return site

    @classmethod
    def open(cls, folder: Path) -> "Site":
        config = read_config(folder)
        if not config.database and not (folder / DATABASE_NAME).is_file():
            raise SiteError(f"{folder / DATABASE_NAME} is missing; restore it, or make a new site with `wardwire init`")
        if (database := connect(folder, config)).version() is None:
            raise SiteError("the site's database is empty; restore it, or make a new site with `wardwire init`")
        database.migrate()
        return cls(folder, config, database)

    @classmethod
    @contextmanager
    def temporary(cls, config: Config, maps: SiteMaps | None = None) -> Iterator["Site"]:
        """A test site that is gone afterwards, for work on files. Its ids are the same on every run."""
        with tempfile.TemporaryDirectory(prefix="wardwire-") as name:
            folder = Path(name)
            (database := Database(folder / DATABASE_NAME, durable=False)).migrate()
            with closing(cls(folder, config, _stamped(database, True, "no site"))) as site:
                site.apply_maps(maps or SiteMaps())
                yield site

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def held(self, *, is_exclusive: bool = True) -> Iterator[None]:
        """A lock that is let go of however the process dies. Only on PostgreSQL can several services share it."""
        running = SiteError(f"`wardwire serve` is running on {self.folder}, and this cannot run beside it")
        if self.database.is_shared:
            with closing(self.database.claim("site", is_exclusive=is_exclusive)) as claim:
                if not claim.is_held():
                    raise running
                yield
            return
        with closing(
            sqlite3.connect(self.folder / "serve.lock", 2, isolation_level=None, check_same_thread=False)
        ) as lock:
            try:
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                raise running from None
            yield

    def audit(self, action: str, *patients: object, detail: str = "") -> None:
        with self.database.write() as connection:
            audit.record(connection, action, *patients, detail=detail)

    def patients(self, connection: Connection) -> Patients:
        return Patients(connection, self.config.identity.priority)

    @cached_property
    def letterhead(self) -> Letterhead:
        source = self.config.fhir.source if self.config.fhir else DEFAULT_SOURCE
        return Letterhead(self.is_test, source, self.config.systems)

    @cached_property
    def models(self) -> dict[str, Model]:
        models = registry.installed_models(self.config)
        named = {f"destinations.{name}": {*(it.models or ()), *it.codes} for name, it in self.config.routes.items()}
        for place, names in (named | {"cds_hooks": set(self.config.cds_hooks.models or ())}).items():
            if unknown := names - models.keys():
                raise SiteError(f"{FILE_NAME}: {place}: {min(unknown)} is not a model; they are {', '.join(models)}")
        return models

    @property
    def zone(self) -> tzinfo:
        return self.config.timezone or UTC

    def now(self, connection: Connection) -> Instant:
        """A test site that was last run on its feed's clock is still at that time."""
        feed_time = get_setting(connection, "feed_time")
        return int(feed_time) if feed_time else wall_time()

    def edited_maps(self) -> SiteMaps:
        """What is in maps/ now, applied or not."""
        return read_site_maps(self.folder / "maps", shipped())

    def mapper(self, connection: Connection, version: str | None = None) -> Mapper:
        """The maps in force, or an earlier version of them."""
        version = version or scalar(connection, _LAST_MAPS)
        if version is None:
            return self._mappers.get("") or self._mappers.setdefault("", Mapper(Tables(shipped())))
        if version not in self._mappers:
            body = connection.scalar(select(tables.map_version.c.body).where(tables.map_version.c.version == version))
            self._mappers[version] = Mapper(msgspec.json.decode(body, type=Tables), version)
        return self._mappers[version]

    def apply_maps(self, maps: SiteMaps) -> Mapper:
        new = Tables(shipped(), maps)
        with self.database.write() as connection:
            if connection.scalar(_LAST_MAPS) != new.version:
                row = {"version": new.version, "applied_at": wall_time(), "body": msgspec.json.encode(new)}
                connection.execute(insert(tables.map_version), row)
                audit.record(connection, "apply maps", detail=new.version)
            return self.mapper(connection)

    def settle_maps(self) -> Mapper:
        """The maps to work with. Edits count at once only while the site has no facts for them to change."""
        with self.database.read() as connection:
            is_empty = connection.scalar(select(tables.fact.c.id).limit(1)) is None
            in_force = self.mapper(connection)
        if is_empty and (self.folder / "maps").is_dir():
            return self.apply_maps(self.edited_maps())
        # Applying the same maps again takes up the catalogue of a new release.
        return self.apply_maps(in_force.tables.site) if in_force.catalogue.version != shipped().version else in_force


def make_folder(folder: Path) -> None:
    if (folder / FILE_NAME).exists() or (folder / DATABASE_NAME).exists():
        raise SiteError(f"{folder} is already a site")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    (folder / "maps").mkdir(0o700, exist_ok=True)


def connect(folder: Path, config: Config) -> Database:
    url = read_secret(config.database, folder) if config.database.startswith(("env:", "file:")) else config.database
    try:
        return Database(url or folder / DATABASE_NAME, lock_seconds=config.limits.lock_seconds)
    except ModuleNotFoundError:
        raise SiteError("PostgreSQL needs psycopg; install Wardwire with its postgresql extra") from None
    except (ArgumentError, ValueError):
        raise SiteError(f"{FILE_NAME}: database: does not give a PostgreSQL URL") from None


def new_database(folder: Path, config: Config) -> Database:
    if not config.database:
        (folder / DATABASE_NAME).touch(mode=0o600)
    if (database := connect(folder, config)).version() is not None:
        database.close()
        raise SiteError("that database already holds a site; for a further node, copy the site's folder")
    database.migrate()
    return database


def _stamped(database: Database, is_test: bool, secret: str) -> Database:
    with database.write() as connection:
        put_setting(connection, "kind", "test" if is_test else "production")
        put_setting(connection, "secret", secret)
    return database
