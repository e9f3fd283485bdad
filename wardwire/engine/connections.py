"""The settings of the systems that a site talks to, and the clients made from them."""

import ipaddress
import os
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from wardwire.adapters.fhir.access import Credentials, assertion
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.fhir.reader import TYPES_READ
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.hl7v2.writer import LisDialect
from wardwire.adapters.sources import DEFAULT_SOURCE
from wardwire.settings import Section
from wardwire.timeline.results import Decision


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
    if (
        parts.scheme not in ("http", "https")
        or not parts.hostname
        or parts.query
        or parts.port == 0
        or "@" in parts.netloc
    ):
        raise ValueError("is not the base URL of a FHIR server, such as https://ehr.example/fhir")
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _names_a_secret(text: str) -> str:
    if not text.startswith(("env:", "file:")):
        raise ValueError('a secret is not written here; name its place, as "env:NAME" or "file:PATH"')
    return text


def read_secret(reference: str, folder: Path) -> str:
    kind, _, name = reference.partition(":")
    try:
        return (os.environ[name] if kind == "env" else (folder / name).read_text("utf-8")).strip()
    except KeyError:
        raise SiteError(f"the environment variable {name} is not set") from None
    except OSError as error:
        raise SiteError(f"{error.filename}: {error.strerror}") from None


Address = Annotated[str, AfterValidator(_address)]
Url = Annotated[str, AfterValidator(check_url)]
Secret = Annotated[str, AfterValidator(_names_a_secret)]


def is_taken(models: frozenset[str] | None, decision: Decision) -> bool:
    """Whether a receiver with this `models` setting gets a result. A sensitive one goes only where it is named."""
    return not decision.is_sensitive if models is None else decision.model in models


class Tls(Section):
    """PEM files. `ca` has signed the other side's certificate; for a listener, it makes one a must."""

    certificate: Path | None = None
    key: Path | None = None
    ca: Path | None = None

    def context(self, folder: Path, *, is_server: bool = False) -> ssl.SSLContext:
        purpose = ssl.Purpose.CLIENT_AUTH if is_server else ssl.Purpose.SERVER_AUTH
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca and folder / self.ca)
            if self.certificate:
                context.load_cert_chain(folder / self.certificate, self.key and folder / self.key, lambda: "")
        except OSError as error:
            names = ", ".join(str(it) for it in (self.certificate, self.key, self.ca) if it)
            raise SiteError(f"the TLS files {names} cannot be used: {error.strerror}") from None
        if is_server and self.ca:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class Remote(Section):
    url: Url = ""
    tls: Tls | None = None
    timeout_seconds: float = Field(default=10, gt=0, le=600)
    token: Secret | None = None
    client_id: str = ""
    private_key: Secret | None = None
    key_id: str = ""
    scope: str = "system/*.read system/*.write"
    token_url: Url = ""

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if bool(self.client_id) != bool(self.private_key) or (self.token and self.client_id):
            raise ValueError("give either token, or client_id with private_key")
        for parts in map(urlsplit, filter(None, (self.url, self.token_url))):
            if (
                (self.token or self.client_id or self.tls)
                and parts.scheme == "http"
                and not is_loopback(parts.hostname or "")
            ):
                raise ValueError("credentials are sent only over https")
        return self

    def client(self, folder: Path) -> FhirClient:
        token, key = (read_secret(it, folder) if it else "" for it in (self.token, self.private_key))
        credentials = Credentials(
            token,
            self.client_id,
            key,
            self.key_id,
            self.scope,
            self.token_url,
            self.tls.context(folder) if self.tls else None,
        )
        try:
            if key:
                assertion(credentials, self.url)
        except (ValueError, TypeError):
            raise SiteError(f"{self.private_key} is not an unencrypted PEM key, of RSA or of EC on P-384") from None
        return FhirClient(self.url, credentials, self.timeout_seconds)


class Server(Remote):
    """A FHIR server that we read. Its name is its source's."""

    url: Url
    scope: str = "system/*.read"
    poll_seconds: float = Field(default=60, ge=0)  # 0 for never
    overlap_seconds: float = Field(default=120, ge=1)  # since a server may show a change some time after it is dated
    types: tuple[Literal[*TYPES_READ], ...] = TYPES_READ  # type: ignore[valid-type]
    fetch_history: bool = True


class Destination(Remote):
    """Where risks go: a FHIR server by `url`, or an HL7 receiver by `address`."""

    address: Address = ""
    models: frozenset[str] | None = None  # by default, all that are not sensitive
    resource: Literal["RiskAssessment", "Observation"] = "RiskAssessment"
    write: Literal["put", "post"] = "put"
    scale: Literal["percent", "fraction"] = "percent"
    subject: Literal["search", "identifier"] = "search"
    source: str = DEFAULT_SOURCE  # the inbound source that is this same server
    codes: dict[str, str] = Field(default_factory=dict)  # for each model, its row as CODE or SYSTEM|CODE
    application: str = ""  # MSH-5
    facility: str = ""  # MSH-6

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        if bool(self.url) == bool(self.address):
            raise ValueError("give either url, for FHIR, or address, for HL7")
        return self


class LisDestination(LisDialect):
    address: Address
    tls: Tls | None = None
    timeout_seconds: float = Field(default=10, gt=0, le=600)


def mllp_client(to: Destination | LisDestination, folder: Path) -> MllpClient:
    return MllpClient(*split_address(to.address), to.timeout_seconds, to.tls.context(folder) if to.tls else None)
