"""One resource, with all that its surroundings say about how to read its references and times."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from wardwire.adapters.fhir import views
from wardwire.adapters.sources import Source, Sources
from wardwire.timeline.facts import RESOURCE_KEY, Alias, Coding, Domain, Fact, Term
from wardwire.timeline.identity import Identifier
from wardwire.timeline.instants import DAWN, MINUTE, NEVER, Instant, When, parse_iso
from wardwire.timeline.reading import Reading, Refusal
from wardwire.timeline.systems import system_uri

_LITERAL = re.compile(r"(?:(https?://.*)/)?([A-Z][A-Za-z]+)/([^/?#\s]+)(?:/_history/[^/]*)?")
_CONDITIONAL = re.compile(r"Patient\?identifier=([^&]+)")


class Target(NamedTuple):
    type: str
    id: str
    server: str = ""


def locate(url: str) -> Target | None:
    """What a relative, absolute or versioned URL names."""
    match = _LITERAL.fullmatch(url)
    return Target(match[2], match[3], (match[1] or "").partition("://")[2].lower()) if match else None


def resource_key(source: str, target: Target) -> str:
    return f"{RESOURCE_KEY}{source}|{target.type}/{target.id}"


@lru_cache(maxsize=16384)
def term(domain: Domain, source: str, concept: views.Concept, units: tuple[str | None, ...] = ()) -> Term:
    return Term(domain, source, codings(concept), tuple(dict.fromkeys(filter(None, units))))


def codings(concept: views.Concept) -> tuple[Coding, ...]:
    found = [Coding(system_uri(it.system or ""), it.code or "", it.display or "") for it in concept.coding]
    found = [coding for coding in found if coding.code or coding.display]
    if concept.text and all(coding.display != concept.text for coding in found):
        found.append(Coding("", "", concept.text))
    return tuple(found)


@dataclass
class Scope:
    reading: Reading
    sources: Sources
    source: Source
    bundle: Mapping[str, Target]  # by fullUrl
    place: str
    own: Target

    @property
    def key(self) -> str:
        return resource_key(self.reading.source, self.own)

    def term(self, domain: Domain, concept: views.Concept, *units: str | None) -> Term:
        return term(domain, self.reading.source, concept, units)

    def target(self, reference: views.Reference, expected: str) -> Target | None:
        url = reference.reference
        if not url:
            return None
        if url.startswith("#"):
            return Target(expected, self.own.id + url)
        found = self.bundle.get(url) or locate(url)
        if found is None and url.startswith("urn:"):
            # The entry that it names may have come in another bundle.
            found = Target(reference.type or expected, url.rpartition(":")[2])
        if found and found.type == expected:
            return found if found.server else found._replace(server=self.own.server)
        return None

    def referent(self, role: str, reference: views.Reference, expected: str) -> dict[str, str]:
        target = self.target(reference, expected)
        return {role: resource_key(self.reading.source, target)} if target else {}

    def identifier(self, identifier: views.Identifier) -> Identifier | None:
        value = (identifier.value or "").strip()
        if not value:
            return None
        system = identifier.system or self.source.authority
        alias = Alias(self.sources.authorities.get(system, system), value, "" if system else self.reading.source)
        id_type = next((coding.code for coding in identifier.type.coding if coding.code), identifier.type.text or "")
        return Identifier(alias, id_type.upper()[:20])

    def resource_identifier(self, target: Target) -> Identifier:
        return Identifier(Alias("Patient", target.id, self.reading.source), issuer=target.server)

    def patient(self, reference: views.Reference, element: str = "subject") -> list[Identifier]:
        found = []
        if target := self.target(reference, "Patient"):
            found.append(self.resource_identifier(target))
        logical = reference.identifier
        if conditional := _CONDITIONAL.fullmatch(reference.reference or ""):
            system, _, value = unquote(conditional[1]).rpartition("|")
            logical = views.Identifier(system=system, value=value)
        elif reference.reference and not target:
            logical = None
        if logical and reference.type in (None, "Patient") and (identifier := self.identifier(logical)):
            found.append(identifier)
        if not found:
            raise Refusal("missing", "must refer to a Patient, by reference or by identifier", self.at(element))
        return found

    def at(self, element: str) -> str:
        return f"{self.place}.{element}"

    def time(self, text: str | None, element: str) -> When | None:
        if not text:
            return None
        try:
            moment = parse_iso(text, self.sources.zone(self.source))
        except (ValueError, OverflowError):
            raise Refusal("datatype", "is not a FHIR date or dateTime", self.at(element)) from None
        has_zone = text[-1] == "Z" or "+" in text or "-" in text[10:]
        if not has_zone and len(text) > 10 and not (self.source.timezone or self.sources.timezone):
            self.reading.notes["times without a zone, read as UTC"] = 1
        return moment

    def date(
        self,
        fact: Fact,
        resource: views.Clinical,
        began: When | None,
        *,
        ended: When | None = None,
        recorded: When | None = None,
        changed: When | None = None,
    ) -> Fact:
        """Give a fact its times, as history would have known them. `recorded` is the resource's own word on that.

        `changed` is when it came to be as this version has it, if that was after it began.
        """
        if began:
            fact.observed_at = began.at
            fact.flags += began.flags
        updated = self.time(resource.meta.last_updated, "meta.lastUpdated")

        def estimate(moment: When) -> Instant:
            """After the source's usual delay, unless the server is known to have had it sooner."""
            usual = moment.until + self.source.delay_minutes * MINUTE
            return min(usual, max(updated.at, moment.until)) if updated else usual

        if recorded:
            fact.known_at = recorded.until
        else:
            moment = changed or began or ended
            fact.known_at = estimate(moment) if moment else NEVER
            fact.flags += ("known_at_estimated",)
        if ended:
            fact.ended_at = ended.at
            end_known_at = ended.until if recorded else estimate(ended)
            if end_known_at > fact.known_at:
                fact.opened_at, fact.known_at = fact.known_at, end_known_at
        if visit := self.target(resource.encounter, "Encounter"):
            fact.encounter = visit.id
            if began is None:
                fact.references = fact.references | {"encounter": resource_key(self.reading.source, visit)}
        return self.version(fact, resource.meta)

    def version(self, fact: Fact, meta: views.Meta) -> Fact:
        if updated := self.time(meta.last_updated, "meta.lastUpdated"):
            fact.revised_at = updated.at
            if fact.status in ("corrected", "withdrawn", "cancelled") and DAWN < fact.known_at < updated.at:
                # Many servers leave `issued` alone when they correct a result.
                fact.known_at, fact.opened_at = updated.at, None
        if meta.version_id and meta.version_id.isdecimal() and len(meta.version_id) < 18:
            fact.revision = int(meta.version_id)
        return fact
