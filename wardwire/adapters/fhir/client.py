"""Talking to one FHIR server. Its token goes to no other host, by a redirect, a next link or anything else."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeAlias
from urllib.parse import urljoin

import httpx
import msgspec

from wardwire.adapters.fhir import views
from wardwire.adapters.fhir.access import Credentials, ServerError, Tokens, same_origin
from wardwire.adapters.files import LONGEST_MESSAGE

MEDIA_TYPE = "application/fhir+json"
UNSUPPORTED = frozenset({400, 403, 404, 405, 422, 501})  # how servers answer a search that they do not offer
LONGEST_PAUSE_SECONDS = 900
_MOST_PAGES = 100_000
Query: TypeAlias = Sequence[tuple[str, str]]
_NONE = Credentials()


class _Link(views.View, frozen=True):
    relation: str = ""
    url: str = ""


class _Page(views.Bundle, frozen=True):
    link: tuple[_Link, ...] = ()


class _Issue(views.View, frozen=True):
    severity: str = ""
    code: str = ""


class _Outcome(views.View, frozen=True):
    issue: tuple[_Issue, ...] = ()


def retry_after(response: httpx.Response) -> float:
    said = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        seconds = int(said) if said.isdecimal() else parsedate_to_datetime(said).timestamp() - time.time()
        return float(min(max(seconds, 0), LONGEST_PAUSE_SECONDS))
    return 0


def token_search(system: str, value: str) -> str:
    escapes = str.maketrans({mark: f"\\{mark}" for mark in "\\|,$"})
    return f"{system.translate(escapes)}|{value.translate(escapes)}"


class FhirClient:
    def __init__(self, base_url: str, credentials: Credentials = _NONE, timeout_s: float = 10) -> None:
        self.base_url, self.timeout_s = base_url.rstrip("/"), timeout_s
        # No redirects and no proxy from the environment: patient data goes to the named server only.
        self._http = httpx.Client(
            headers={"Accept": MEDIA_TYPE}, timeout=timeout_s, trust_env=False, verify=credentials.tls or True
        )
        self._tokens = Tokens(credentials, self._http, self.base_url)

    @contextmanager
    def stream(
        self,
        method: str,
        url: str,
        query: Query = (),
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        is_public: bool = False,
    ) -> Iterator[httpx.Response]:
        """`url` may be relative to the base. Only a public one may be elsewhere, and it is sent no token."""
        try:
            url = urljoin(f"{self.base_url}/", url) if url else self.base_url
            if not is_public and not same_origin(url, self.base_url):
                raise ServerError("it pointed to another host, which is not followed", was_unsent=True)
            for may_renew in (True, False):
                sent = {"Content-Type": MEDIA_TYPE} if body else {}
                sent |= {**(headers or {}), **({} if is_public else self._tokens.header())}
                request = self._http.build_request(method, url, params=tuple(query) or None, content=body, headers=sent)
                with closing(self._http.send(request, stream=True)) as response:
                    if not (response.status_code == 401 and may_renew and not is_public and self._tokens.drop()):
                        yield response
                        return
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(
                type(error).__name__, was_unsent=isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            ) from None

    def request(
        self,
        method: str,
        url: str,
        query: Query = (),
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Response:
        """Whatever its status."""
        with self.stream(method, url, query, body, headers) as response:
            content, deadline = bytearray(), time.monotonic() + 6 * self.timeout_s
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > LONGEST_MESSAGE or time.monotonic() > deadline:
                    raise ServerError("the reply is too long, or too slow")
        kept = [(name, value) for name, value in response.headers.items() if name != "content-encoding"]
        return httpx.Response(response.status_code, headers=kept, content=bytes(content))

    def json(self, method: str, url: str, query: Query = (), resource: object = None) -> dict[str, Any]:
        content = checked(
            self.request(method, url, query, None if resource is None else msgspec.json.encode(resource))
        ).content
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(content or "{}"), dict):
                return found
        raise ServerError("the reply is not FHIR")

    def pages(self, kind: str, query: Query) -> Iterator[list[bytes]]:
        """The matches of each page. A search that reports an error among its results is incomplete, and raises."""
        url, followed = kind, set[str]()
        while url:
            if url in followed or len(followed) > _MOST_PAGES:
                raise ServerError("its pages do not end")
            followed.add(url)
            try:
                page = msgspec.json.decode(checked(self.request("GET", url, query)).content, type=_Page, strict=False)
                entries = [
                    (msgspec.json.decode(it.resource, type=views.Header).resource_type, it.resource)
                    for it in page.entry
                    if it.resource
                ]
                outcomes = [
                    msgspec.json.decode(raw, type=_Outcome) for its, raw in entries if its == "OperationOutcome"
                ]
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                page = _Page()
            if page.resource_type != "Bundle":
                raise ServerError("the reply to a search is not a Bundle")
            yield [bytes(raw) for its, raw in entries if its != "OperationOutcome"]
            if any(issue.severity in ("error", "fatal") for outcome in outcomes for issue in outcome.issue):
                raise ServerError("the search reported an error among its results")
            url, query = next((link.url for link in page.link if link.relation == "next"), ""), ()

    def with_identifier(self, kind: str, system: str, value: str, *more: tuple[str, str]) -> list[dict[str, Any]]:
        """Checked here, since a server may ignore a parameter and answer with everything."""
        found = (
            json.loads(raw)
            for page in self.pages(kind, [("identifier", token_search(system, value)), *more])
            for raw in page
        )
        matches = {it.get("id"): it for it in found if it["resourceType"] == kind and has_identifier(it, system, value)}
        return list(matches.values())

    def patients_with(self, system: str, value: str) -> list[str]:
        """The ids of the records in use."""
        return [
            str(it["id"])
            for it in self.with_identifier("Patient", system, value)
            if it.get("active") is not False and all(link.get("type") != "replaced-by" for link in it.get("link", ()))
        ]

    def close(self) -> None:
        self._http.close()


def has_identifier(resource: Mapping[str, Any], system: str, value: str) -> bool:
    return any(
        (it.get("system"), it.get("value")) == (system, value) and it.get("use") != "old"
        for it in resource.get("identifier", ())
    )


def checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise ServerError(
            f"HTTP {response.status_code}",
            response.status_code,
            retry_after(response),
            was_unsent=response.is_client_error,
        )
    return response
