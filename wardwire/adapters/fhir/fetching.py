"""Getting resources out of a FHIR server: what has changed, one patient's history, or a bulk export."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC
from typing import NamedTuple
from urllib.parse import quote, urljoin

import msgspec

from wardwire.adapters.fhir import views
from wardwire.adapters.fhir.access import ServerError, same_origin
from wardwire.adapters.fhir.client import UNSUPPORTED, FhirClient, checked, retry_after
from wardwire.adapters.fhir.reader import TYPES_READ
from wardwire.adapters.fhir.writer import Json
from wardwire.adapters.files import LONGEST_MESSAGE
from wardwire.timeline.instants import DAWN, Instant, iso, parse_iso

_MOST_PASSES = 5
# Epic and Cerner refuse an Observation search that has no category.
_BY_PATIENT = (
    *(("Observation", [("category", it)]) for it in ("laboratory", "vital-signs", "social-history", "survey")),
    *((kind, []) for kind in ("Encounter", "Condition", "Procedure", "ServiceRequest")),
    *((kind, []) for kind in ("MedicationRequest", "MedicationAdministration", "Appointment")),
)


def _updated_at(header: views.Header) -> Instant:
    try:
        return parse_iso(header.meta.last_updated or "", UTC).at
    except (ValueError, OverflowError):
        return DAWN


def poll(client: FhirClient, kind: str, since: Instant, take: Callable[[list[bytes]], None]) -> Instant:
    """Hand over all that has changed since then, and return the time through which nothing can have been missed.

    With pages by offset, an update in mid-search shifts another resource onto a page that has been read. So a search
    of several pages is run again, until it shows nothing that should have been seen.
    """
    query = [("_lastUpdated", f"ge{iso(since)[:19]}Z"), ("_sort", "_lastUpdated"), ("_count", "200")]
    seen, through = set[tuple[object, ...]](), DAWN
    for number in range(_MOST_PASSES):
        pages, was_missed = 0, False
        for page in client.pages(kind, query):
            headers = [msgspec.json.decode(raw, type=views.Header) for raw in page]
            new = {(it.id, it.meta.version_id, _updated_at(it)): raw for it, raw in zip(headers, page, strict=True)}
            new = {key: raw for key, raw in new.items() if key not in seen}
            take(list(new.values()))
            seen.update(new)
            through = max([through, *(at for *_, at in new if not number)])
            pages, was_missed = pages + 1, was_missed or any(at <= through for *_, at in new)
        if (pages <= 1 and not number) or not was_missed:
            return through
    return DAWN


def history(client: FhirClient, patient_id: str, on_unsupported: Callable[[str], None]) -> Iterator[bytes]:
    """By searches within the patient. What they refer to and we need, such as a Medication, is read too."""
    yield checked(client.request("GET", f"Patient/{quote(patient_id, safe='')}")).content
    wanted: set[str] = set()
    for kind, more in _BY_PATIENT:
        try:
            for raw in (
                raw for page in client.pages(kind, [("patient", patient_id), *more, ("_count", "200")]) for raw in page
            ):
                yield raw
                if kind.startswith("Medication"):
                    wanted.add(msgspec.json.decode(raw, type=_Drug).medication_reference.reference or "")
        except ServerError as error:
            if error.status not in UNSUPPORTED:
                raise
            on_unsupported(kind)
    for reference in sorted(it for it in wanted if it.removeprefix(f"{client.base_url}/").startswith("Medication/")):
        if (response := client.request("GET", reference)).status_code not in (*UNSUPPORTED, 410):
            yield checked(response).content


class _Drug(views.View, frozen=True):
    medication_reference: views.Reference = views.Reference()


class Export(NamedTuple):
    through: Instant
    resources: Iterator[bytes]
    errors: int  # files of them


def export(client: FhirClient, group: str | None, on_wait: Callable[[], None], kinds: Sequence[str] = ()) -> Export:
    """Start a Bulk Data export, and wait until its files are ready."""
    path, query = (
        f"Group/{quote(group, safe='')}/$export" if group else "$export",
        [("_type", ",".join(kinds or TYPES_READ))],
    )
    while (started := client.request("GET", path, query, headers={"Prefer": "respond-async"})).status_code == 429:
        time.sleep(retry_after(started) or 5)
    status_url, pause = checked(started).headers.get("Content-Location"), 0.5
    if started.status_code != 202 or not status_url:
        raise ServerError("the server did not start an export")
    while (status := client.request("GET", status_url, headers={"Accept": "application/json"})).status_code in (
        202,
        429,
        503,
    ):
        on_wait()
        time.sleep(retry_after(status) or (pause := min(2 * pause, 60)))
    try:
        manifest = checked(status).json()
        through, urls = parse_iso(manifest["transactionTime"], UTC).at, [it["url"] for it in manifest["output"]]
    except (ValueError, KeyError, TypeError):
        raise ServerError("the export's manifest cannot be read") from None
    needs_token = manifest.get("requiresAccessToken") is True
    return Export(
        through, (line for url in urls for line in _lines(client, url, needs_token)), len(manifest.get("error") or ())
    )


def _lines(client: FhirClient, url: str, needs_token: bool) -> Iterator[bytes]:
    for _ in range(4):
        if client.base_url.startswith("https:") and not url.startswith("https:"):
            raise ServerError("an export's file is not on HTTPS")
        with client.stream(
            "GET", url, headers={"Accept": "application/fhir+ndjson"}, is_public=not needs_token
        ) as response:
            if response.has_redirect_location:  # such as to a signed address in a bucket
                url = urljoin(url, response.headers["Location"])
                needs_token = needs_token and same_origin(url, client.base_url)
                continue
            rest = b""
            for chunk in checked(response).iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > LONGEST_MESSAGE:
                    raise ServerError(f"a line of an export's file is longer than the limit of {LONGEST_MESSAGE} bytes")
                yield from filter(None, map(bytes.strip, lines))
            yield from filter(None, [rest.strip()])
            return
    raise ServerError("an export's file is redirected again and again")


def subscribe(client: FhirClient, kind: str, endpoint: str, token: str, *, with_payload: bool) -> str:
    """Create a rest-hook Subscription, or renew the one that is there. Returns its status."""
    channel: Json = {"type": "rest-hook", "endpoint": endpoint, "header": [f"Authorization: Bearer {token}"]}
    wanted = {
        "resourceType": "Subscription",
        "status": "requested",
        "reason": "Wardwire's feed",
        "criteria": f"{kind}?",
    }
    resource = wanted | {"channel": channel | ({"payload": "application/fhir+json"} if with_payload else {})}
    known = (msgspec.json.decode(raw) for page in client.pages("Subscription", [("url", endpoint)]) for raw in page)
    ours = next(
        (
            it["id"]
            for it in known
            if it.get("criteria") == wanted["criteria"] and it.get("channel", {}).get("endpoint") == endpoint
        ),
        None,
    )
    stored = (
        client.json("PUT", f"Subscription/{ours}", resource=resource | {"id": ours})
        if ours
        else client.json("POST", "Subscription", resource=resource)
    )
    return str(stored.get("status", "requested"))
