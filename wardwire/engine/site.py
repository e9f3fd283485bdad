"""A site: a folder with wardwire.toml, maps, model bundles and the database."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path

import msgspec
from sqlalchemy import Connection, insert, select

from wardwire.adapters.outbound import Letterhead
from wardwire.adapters.sources import DEFAULT_SOURCE
from wardwire.engine import registry
from wardwire.engine.clock import wall_time
from wardwire.engine.config import FILE_NAME, Config, SiteError, first_config, parse_config, read_config
from wardwire.engine.store import tables
from wardwire.engine.store.database import Database, get_setting, put_setting
from wardwire.engine.store.patients import Patients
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
        cls, folder: Path, timezone: str, *, is_test: bool, fhir_url: str | None = None, lis: str | None = None
    ) -> "Site":
        text = first_config(timezone, fhir_url, lis)
        config = parse_config(text, "the new site")
        if (folder / FILE_NAME).exists() or (folder / DATABASE_NAME).exists():
            raise SiteError(f"{folder} is already a site")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "maps").mkdir(exist_ok=True)
        (folder / DATABASE_NAME).touch(mode=0o600)
        site = cls(folder, config, _new_database(folder, is_test, secrets.token_hex(32)))
        (folder / FILE_NAME).write_text(text, "utf-8")
        return site

    @classmethod
    def open(cls, folder: Path) -> "Site":
        config = read_config(folder)
        if not (folder / DATABASE_NAME).is_file():
            raise SiteError(f"{folder / DATABASE_NAME} is missing; restore it, or make a new site with `wardwire init`")
        database = Database(folder / DATABASE_NAME)
        database.migrate()
        return cls(folder, config, database)

    @classmethod
    @contextmanager
    def temporary(cls, config: Config, maps: SiteMaps | None = None) -> Iterator["Site"]:
        """A test site that is gone afterwards, for work on files. Its ids are the same on every run."""
        with tempfile.TemporaryDirectory(prefix="wardwire-") as name:
            folder = Path(name)
            with closing(cls(folder, config, _new_database(folder, True, "no site", durable=False))) as site:
                site.apply_maps(maps or SiteMaps())
                yield site

    def close(self) -> None:
        self.database.close()

    def patients(self, connection: Connection) -> Patients:
        return Patients(connection, self.config.identity.priority)

    @cached_property
    def letterhead(self) -> Letterhead:
        source = self.config.fhir.source if self.config.fhir else DEFAULT_SOURCE
        return Letterhead(self.is_test, source, self.config.systems)

    @cached_property
    def models(self) -> dict[str, Model]:
        return registry.installed_models(self.config)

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
        version = version or connection.scalar(_LAST_MAPS)
        if version is None:
            return Mapper(Tables(shipped()))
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


def _new_database(folder: Path, is_test: bool, secret: str, *, durable: bool = True) -> Database:
    database = Database(folder / DATABASE_NAME, durable=durable)
    database.migrate()
    with database.write() as connection:
        put_setting(connection, "kind", "test" if is_test else "production")
        put_setting(connection, "secret", secret)
    return database
