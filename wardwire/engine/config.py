"""wardwire.toml. An environment variable such as WARDWIRE_LISTEN__MLLP_PORT overrides a setting in it."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from wardwire.adapters.analyzers import Analyzer
from wardwire.adapters.files import LONGEST_MESSAGE
from wardwire.adapters.hl7v2.writer import LisDialect
from wardwire.adapters.sources import DEFAULT_SOURCE, Source, Sources

FILE_NAME = "wardwire.toml"


class SiteError(Exception):
    """A site cannot be used as it is. The text names the place and the cause."""


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f'"{address}" is not HOST:PORT')
    return host.strip("[]"), int(port)


def _address(address: str) -> str:
    split_address(address)
    return address


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
        raise ValueError("is not the base URL of a FHIR server, such as https://ehr.example/fhir")
    return url


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Listen(_Section):
    host: str = "127.0.0.1"
    mllp_port: int = Field(default=2575, ge=0, le=65535)
    http_port: int = Field(default=8080, ge=0, le=65535)


class Limits(_Section):
    message_bytes: int = Field(default=LONGEST_MESSAGE, ge=1024)
    frame_seconds: float = Field(default=30, gt=0)  # of silence in the middle of a frame
    future_minutes: float = Field(default=10, ge=0)  # by which a sender's clock may be ahead of ours


class FhirDestination(_Section):
    url: Annotated[str, AfterValidator(check_url)]
    source: str = DEFAULT_SOURCE  # the inbound source that is this same server


class LisDestination(LisDialect):
    address: Annotated[str, AfterValidator(_address)]


def _reachable(analyzer: Analyzer) -> Analyzer:
    if analyzer.address:
        split_address(analyzer.address)
    return analyzer


class Identity(_Section):
    priority: tuple[str, ...] = ()
    authorities: dict[str, tuple[str, ...]] = {}  # each with its other names: FHIR systems, OIDs, HL7 namespaces


class Config(BaseSettings):
    model_config = SettingsConfigDict(extra="forbid", frozen=True, env_prefix="WARDWIRE_", env_nested_delimiter="__")

    timezone: ZoneInfo | None = None
    listen: Listen = Listen()
    limits: Limits = Limits()
    fhir: FhirDestination | None = None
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
    others = [other for names in config.identity.authorities.values() for other in set(names)]
    if shared := sorted({other for other in others if others.count(other) > 1}):
        raise SiteError(f"{place}: identity.authorities: {', '.join(shared)} is given to more than one authority")
    return config


def read_config(folder: Path) -> Config:
    path = folder / FILE_NAME
    try:
        return parse_config(path.read_text("utf-8-sig"), str(path))
    except (FileNotFoundError, NotADirectoryError):
        raise SiteError(f"{folder} is not a site: it has no {FILE_NAME}. Make one with `wardwire init`.") from None
    except UnicodeDecodeError:
        raise SiteError(f"{path}: the file is not in UTF-8") from None


def first_config(timezone: str, fhir_url: str | None, lis: str | None) -> str:
    """The file that `init` writes."""

    def section(name: str, setting: str, value: str | None, example: str) -> str:
        # A JSON string is also a TOML string.
        return f"[{name}]\n{setting} = {json.dumps(value)}" if value else f'# [{name}]\n# {setting} = "{example}"'

    return f"""\
# The zone of times that come without one.
timezone = {json.dumps(timezone)}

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
