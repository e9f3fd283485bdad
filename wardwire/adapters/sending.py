"""Playing the sender's part, for `send` and the demo."""

import re
from urllib.parse import quote

import msgspec

from wardwire.adapters.fhir.access import Credentials, ServerError
from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.fhir.delivery import REFUSALS
from wardwire.adapters.fhir.views import Header
from wardwire.adapters.hl7v2.acks import ack_codes
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt

_DIAGNOSTICS = re.compile(rb'"severity":\s*"(?:error|fatal)"[^{}]*?"diagnostics":\s*"((?:[^"\\]|\\.)*)"')
_ERR = re.compile(rb"[\r\n](ERR[^\r\n]*)")


class Sender:
    def __init__(self, mllp: tuple[str, int], fhir_url: str, credentials: Credentials | None = None) -> None:
        credentials = credentials or Credentials()
        self._mllp, self._fhir = MllpClient(*mllp, 60, credentials.tls), FhirClient(fhir_url, credentials, 60)

    def _write(self, raw: bytes) -> tuple[Receipt, bytes]:
        """PUT a resource under its own id, which is safe to repeat. POST a Bundle, or what has no id."""
        try:
            header = msgspec.json.decode(raw, type=Header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            header = Header()
        path = "" if header.resource_type in ("Bundle", "") else quote(header.resource_type, safe="")
        method, path = ("PUT", f"{path}/{quote(header.id, safe='')}") if path and header.id else ("POST", path)
        try:
            reply = self._fhir.request(method, path, body=raw)
        except ServerError as error:
            return Receipt("failed", str(error)), b""
        is_taken, detail = (
            reply.is_success and "html" not in reply.headers.get("Content-Type", ""),
            f"HTTP {reply.status_code}",
        )
        return Receipt(
            "accepted" if is_taken else "refused" if reply.status_code in REFUSALS else "failed", detail
        ), reply.content

    def send(self, kind: str, raw: bytes) -> Receipt:
        """The detail quotes the receiver, so it is for a person's screen and not for a log."""
        if kind == "fhir":
            (outcome, detail, *_), reply = self._write(raw)
            # A Bundle is answered with 200 even when some of its entries were refused.
            reasons = _DIAGNOSTICS.findall(reply)
            outcome = "refused" if reasons and outcome == "accepted" else outcome
        else:
            # A file may end its segments in LF. On the wire they end in CR.
            message = (raw.replace(b"\r\n", b"\r") if b"\r" in raw else raw.replace(b"\n", b"\r")).rstrip(b"\r") + b"\r"
            outcome, detail, *_ = self._mllp.send(message, expect_reply=bool(ack_codes(peek(message), [], "auto")))
            reasons = _ERR.findall(self._mllp.last_reply)
            # It was answered, so the next message can go, unless the fault was the receiver's own.
            if reasons and not any(b"|207" in reason for reason in reasons):
                outcome = "refused" if outcome == "failed" else outcome
        return Receipt(outcome, "; ".join([detail, *(reason.decode("utf-8", "replace") for reason in reasons)]))

    def close(self) -> None:
        self._mllp.close()
        self._fhir.close()
