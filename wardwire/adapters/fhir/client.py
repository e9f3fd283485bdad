"""Writing resources to a FHIR server."""

from urllib.parse import quote

import httpx
import msgspec

from wardwire.adapters.fhir.views import Header
from wardwire.adapters.outbound import Receipt

MEDIA_TYPE = "application/fhir+json"
# These say that the server would never take this resource. Anything else may be mended at its end.
_REFUSALS = frozenset({400, 405, 410, 413, 415, 422})


class FhirClient:
    def __init__(self, base_url: str, timeout_s: float = 10) -> None:
        self._base_url = base_url.rstrip("/")
        # No redirects and no proxy from the environment: patient data goes to the named server only.
        headers = {"Content-Type": MEDIA_TYPE, "Accept": MEDIA_TYPE}
        self._http = httpx.Client(headers=headers, timeout=timeout_s, trust_env=False)
        self.last_reply = b""

    def send(self, payload: bytes) -> Receipt:
        """PUT a resource under its own id, which is safe to repeat. POST a Bundle, or what has no id."""
        try:
            header = msgspec.json.decode(payload, type=Header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            header = Header()
        path = "" if header.resource_type in ("Bundle", "") else f"/{quote(header.resource_type, safe='')}"
        method, path = ("PUT", f"{path}/{quote(header.id, safe='')}") if path and header.id else ("POST", path)
        self.last_reply = b""
        try:
            response = self._http.request(method, self._base_url + path, content=payload)
        except httpx.HTTPError as error:
            return Receipt("failed", type(error).__name__)
        self.last_reply = response.content
        detail = f"HTTP {response.status_code}"
        if response.status_code in _REFUSALS:
            return Receipt("refused", detail)
        if not response.is_success:
            return Receipt("failed", detail)
        if "html" in response.headers.get("Content-Type", "") and response.content:
            return Receipt("failed", f"{detail} with a web page, which is not a FHIR server's reply")
        return Receipt("accepted", detail)

    def close(self) -> None:
        self._http.close()
