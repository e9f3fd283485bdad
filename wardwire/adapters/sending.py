"""Playing the sender's part, for `send` and the demo."""

import re

from wardwire.adapters.fhir.client import FhirClient
from wardwire.adapters.hl7v2.acks import ack_codes
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.hl7v2.mllp import MllpClient
from wardwire.adapters.outbound import Receipt

_DIAGNOSTICS = re.compile(rb'"severity":\s*"(?:error|fatal)"[^{}]*?"diagnostics":\s*"((?:[^"\\]|\\.)*)"')
_ERR = re.compile(rb"[\r\n](ERR[^\r\n]*)")


class Sender:
    def __init__(self, mllp: tuple[str, int], fhir_url: str) -> None:
        self._mllp, self._fhir = MllpClient(*mllp, timeout_s=60), FhirClient(fhir_url, timeout_s=60)

    def send(self, kind: str, raw: bytes) -> Receipt:
        """The detail quotes the receiver, so it is for a person's screen and not for a log."""
        if kind == "fhir":
            outcome, detail = self._fhir.send(raw)
            # A Bundle is answered with 200 even when some of its entries were refused.
            reasons = _DIAGNOSTICS.findall(self._fhir.last_reply)
            outcome = "refused" if reasons and outcome == "accepted" else outcome
        else:
            # A file may end its segments in LF. On the wire they end in CR.
            message = (raw.replace(b"\r\n", b"\r") if b"\r" in raw else raw.replace(b"\n", b"\r")).rstrip(b"\r") + b"\r"
            outcome, detail = self._mllp.send(message, expect_reply=bool(ack_codes(peek(message), [], "auto")))
            reasons = _ERR.findall(self._mllp.last_reply)
            # It was answered, so the next message can go, unless the fault was the receiver's own.
            if reasons and not any(b"|207" in reason for reason in reasons):
                outcome = "refused" if outcome == "failed" else outcome
        return Receipt(outcome, "; ".join([detail, *(reason.decode("utf-8", "replace") for reason in reasons)]))

    def close(self) -> None:
        self._mllp.close()
        self._fhir.close()
