"""wardwire.toml. An environment variable such as WARDWIRE_LISTEN__MLLP_PORT overrides a setting in it."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, IPvAnyNetwork, ValidationError, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from wardwire.adapters.analyzers import Analyzer
from wardwire.adapters.files import LONGEST_MESSAGE
from wardwire.adapters.sources import DEFAULT_SOURCE, Source, Sources
from wardwire.engine.connections import Destination, LisDestination, Server, SiteError, Tls, split_address
from wardwire.settings import Section

FILE_NAME = "wardwire.toml"
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Listen(Section):
    host: str = "127.0.0.1"
    mllp_port: int = Field(default=2575, ge=0, le=65535)
    http_port: int = Field(default=8080, ge=0, le=65535)
    allow: tuple[IPvAnyNetwork, ...] = ()  # if any are listed, no other address may connect
    mllp_tls: Tls | None = None
    http_tls: Tls | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(tls and not tls.certificate for tls in (self.mllp_tls, self.http_tls)):
            raise ValueError("a listener's TLS needs a certificate")
        if any(network.prefixlen == 0 for network in self.allow):
            raise ValueError("allow must not be every address")
        return self


class Limits(Section):
    message_bytes: int = Field(default=LONGEST_MESSAGE, ge=1024)
    buffered_bytes: int = Field(default=4 * LONGEST_MESSAGE, ge=1024)  # of messages under way, over all connections
    connections: int = Field(default=400, ge=1)  # for each listener
    backlog: int = Field(default=200_000, ge=1)
    frame_seconds: float = Field(default=30, gt=0)  # of silence in the middle of a frame or a request
    model_seconds: float = Field(default=10, gt=0)  # for one patient
    lock_seconds: float = Field(default=30, gt=0)  # of waiting for the database
    future_minutes: float = Field(default=10, ge=0)  # by which a sender's clock may be ahead of ours


class Retention(Section):
    """Without these, everything is kept."""

    message_days: int | None = Field(default=None, ge=7)
    decision_days: int | None = Field(default=None, ge=30)


class CdsHooks(Section):
    source: str = DEFAULT_SOURCE  # the inbound source whose Patient ids the EHR sends
    models: frozenset[str] | None = None  # by default, all that are not sensitive
    # For an EHR that signs its calls, in place of sending a token of ours.
    issuer: str = ""
    keys: Path | None = None  # its JWKS
    url: str = ""  # ours, as the EHR knows it, without /cds-services

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({bool(self.issuer), bool(self.keys), bool(self.url)}) > 1:
            raise ValueError("issuer, keys and url go together")
        return self


def _reachable(analyzer: Analyzer) -> Analyzer:
    if analyzer.address:
        split_address(analyzer.address)
    return analyzer


class Identity(Section):
    priority: tuple[str, ...] = ()
    authorities: dict[str, tuple[str, ...]] = {}  # each with its other names: FHIR systems, OIDs, HL7 namespaces


class Config(BaseSettings):
    model_config = SettingsConfigDict(extra="forbid", frozen=True, env_prefix="WARDWIRE_", env_nested_delimiter="__")

    timezone: ZoneInfo | None = None
    listen: Listen = Listen()
    limits: Limits = Limits()
    database: str = ""  # a PostgreSQL URL, or the place of one as a secret; otherwise SQLite, in the site's folder
    retention: Retention = Retention()
    fhir: Destination | None = None
    destinations: dict[Name, Destination] = {}
    servers: dict[Name, Server] = {}
    cds_hooks: CdsHooks = CdsHooks()
    lis: LisDestination | None = None
    analyzers: dict[str, Annotated[Analyzer, AfterValidator(_reachable)]] = {}
    identity: Identity = Identity()
    sources: dict[str, Source] = {}
    models: dict[str, dict[str, Any]] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    @property
    def routes(self) -> dict[str, Destination]:
        return ({"fhir": self.fhir} if self.fhir else {}) | self.destinations

    @property
    def senders(self) -> Sources:
        own_names = {other: name for name, others in self.identity.authorities.items() for other in others}
        return Sources(self.timezone, self.sources, own_names, self.analyzers)

    @property
    def systems(self) -> dict[str, str]:
        """The FHIR identifier system of each authority: the first of its names that is a URI."""
        return {name: uri for name, others in self.identity.authorities.items() for uri in others[::-1] if ":" in uri}


def faults(error: ValidationError, place: str, *within: str) -> Iterator[str]:
    for fault in error.errors():
        text = "is not a known setting" if fault["type"] == "extra_forbidden" else fault["msg"]
        yield f"{place}: {'.'.join(map(str, (*within, *fault['loc'])))}: {text.removeprefix('Value error, ')}"


def parse_config(text: str, place: str) -> Config:
    try:
        config = Config(**tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise SiteError(f"{place}: {error}") from None
    except ValidationError as error:
        raise SiteError("\n".join(faults(error, place))) from None
    if config.timezone is None:
        raise SiteError(f'{place}: timezone: is required, for example timezone = "America/Chicago"')
    if taken := config.destinations.keys() & {"fhir", "lis"}:
        raise SiteError(f"{place}: destinations: {min(taken)} is the name of a section of its own; choose another")
    if config.database and not re.match(r"env:|file:|postgres(ql)?://", config.database):
        raise SiteError(
            f'{place}: database: is not a URL such as "postgresql://wardwire@db/wardwire", "env:NAME" or "file:PATH"'
        )
    if "database" in (written := tomllib.loads(text)) and re.search(
        r"://[^/@]*:[^/]*@|password=", str(written["database"])
    ):
        raise SiteError(
            f'{place}: database: has a password in it; name the place of the URL, as "env:NAME" or "file:PATH"'
        )
    others = [other for names in config.identity.authorities.values() for other in set(names)]
    if shared := sorted({other for other in others if others.count(other) > 1}):
        raise SiteError(f"{place}: identity.authorities: {', '.join(shared)} is given to more than one authority")
    return config


def read_config(folder: Path) -> Config:
    path = folder / FILE_NAME
    try:
        config = parse_config(path.read_text("utf-8-sig"), str(path))
    except (FileNotFoundError, NotADirectoryError):
        raise SiteError(f"{folder} is not a site: it has no {FILE_NAME}. Make one with `wardwire init`.") from None
    except UnicodeDecodeError:
        raise SiteError(f"{path}: the file is not in UTF-8") from None
    for settings in config.models.values():
        # A model knows no folder, so the files that it reads are named in full.
        settings |= {name: str(folder.resolve() / str(it)) for name, it in settings.items() if name.endswith("_table")}
    return config


def first_config(timezone: str, fhir_url: str | None, lis: str | None, database: str = "") -> str:
    """The file that `init` writes."""

    def section(name: str, setting: str, value: str | None, example: str) -> str:
        # A JSON string is also a TOML string.
        return f"[{name}]\n{setting} = {json.dumps(value)}" if value else f'# [{name}]\n# {setting} = "{example}"'

    return f"""\
# The zone of times that come without one.
timezone = {json.dumps(timezone)}
{f"database = {json.dumps(database)}" if database else ""}

[listen]
host = "127.0.0.1"
mllp_port = 2575
http_port = 8080

# Where RiskAssessments go.
{section("fhir", "url", fhir_url, "https://ehr.example/fhir")}

# Where dilution instructions go.
{section("lis", "address", lis, "lis.example:2575")}

# One patient in both HL7 and FHIR: give each assigning authority its identifier system.
# [identity.authorities]
# GENHOSP = ["http://genhosp.example/mrn"]

# A sender that differs, by MSH-3 or by MSH-3@MSH-4.
# [sources."LAB@GENHOSP"]
# timezone = "America/Denver"
# encoding = "latin-1"
"""
