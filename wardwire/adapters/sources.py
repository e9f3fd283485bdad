"""What a site knows about its senders that their messages do not say."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

from wardwire.adapters.analyzers import Analyzer
from wardwire.settings import Section

# The name in MSH-3, and the FHIR tag, by which we know our own output when an engine echoes it.
APPLICATION = "WARDWIRE"
ORIGIN_SYSTEM = "urn:wardwire:origin"
DEFAULT_SOURCE = "fhir"


def _known_encoding(name: str) -> str:
    try:
        if "MSH|".encode(name) != b"MSH|":
            raise ValueError(f'"{name}" does not keep ASCII as it is, which HL7 framing needs')
    except LookupError:
        raise ValueError(f'"{name}" is not a known encoding; try "utf-8", "latin-1" or "cp1252"') from None
    return codecs.lookup(name).name


class Source(Section):
    timezone: ZoneInfo | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    ack: Literal["auto", "original", "enhanced", "never"] = "auto"
    authority: str = ""  # for patient ids that come without one
    decimal_comma: bool | None = None
    delay_minutes: int = Field(
        default=60, ge=0, le=525_600
    )  # from an event to our knowing it, where history does not say


_DEFAULTS = Source()


@dataclass(frozen=True)
class Sources:
    timezone: tzinfo | None = None
    named: Mapping[str, Source] = field(default_factory=dict)
    authorities: Mapping[str, str] = field(default_factory=dict)  # any other name of an authority, to its own
    analyzers: Mapping[str, Analyzer] = field(default_factory=dict)

    def get(self, name: str) -> Source:
        """An HL7 sender is named APPLICATION@FACILITY. Settings for APPLICATION alone apply at every facility."""
        return self.named.get(name) or self.named.get(name.partition("@")[0], _DEFAULTS)

    def zone(self, source: Source) -> tzinfo:
        return source.timezone or self.timezone or UTC
