"""One name for each code system, whichever way it was written."""

from functools import lru_cache

from wardwire.timeline.facts import LOINC, SNOMED, UCUM

CONCEPTS = "urn:wardwire:concept"  # for a sender that does its own mapping

# The first short name of each is its entry in HL7 table 0396.
_NAMES = {
    LOINC: ("LN", "LOINC", "urn:oid:2.16.840.1.113883.6.1"),
    SNOMED: ("SCT", "SNOMED", "SNOMED-CT", "SNOMEDCT", "SNOMED CT", "urn:oid:2.16.840.1.113883.6.96"),
    UCUM: ("UCUM", "urn:oid:2.16.840.1.113883.6.8"),
    "http://hl7.org/fhir/sid/icd-10-cm": ("I10C", "ICD10CM", "ICD-10-CM", "ICD-10CM", "urn:oid:2.16.840.1.113883.6.90"),
    "http://hl7.org/fhir/sid/icd-10": ("I10", "ICD10", "ICD-10", "urn:oid:2.16.840.1.113883.6.3"),
    "http://www.cms.gov/Medicare/Coding/ICD10": (
        "I10P",
        "ICD10PCS",
        "ICD-10-PCS",
        "http://hl7.org/fhir/sid/icd-10-pcs",
        "urn:oid:2.16.840.1.113883.6.4",
    ),
    "http://hl7.org/fhir/sid/icd-9-cm": (
        "I9C",
        "I9",
        "I9CDX",
        "I9CP",
        "ICD9",
        "ICD-9",
        "ICD9CM",
        "ICD-9-CM",
        "urn:oid:2.16.840.1.113883.6.103",
        "urn:oid:2.16.840.1.113883.6.104",
    ),
    "http://www.ama-assn.org/go/cpt": ("C4", "CPT", "CPT4", "CPT-4", "urn:oid:2.16.840.1.113883.6.12"),
    "http://www.nlm.nih.gov/research/umls/rxnorm": ("RXNORM", "RXN", "urn:oid:2.16.840.1.113883.6.88"),
    "http://hl7.org/fhir/sid/ndc": ("NDC", "urn:oid:2.16.840.1.113883.6.69"),
    "http://www.whocc.no/atc": ("WC", "ATC", "urn:oid:2.16.840.1.113883.6.73"),
    "urn:iso:std:iso:11073:10101": ("MDC",),
    CONCEPTS: ("99WARDWIRE",),
}
_URIS = {name.lower(): uri for uri, names in _NAMES.items() for name in (uri, *names)}


@lru_cache(maxsize=1024)
def system_uri(name: str) -> str:
    """The FHIR URI of a standard system. A local system keeps its name."""
    return _URIS.get(name.strip().lower().replace("https://", "http://").rstrip("/"), name)


def hl7_system(uri: str) -> str:
    return _NAMES[uri][0] if uri in _NAMES else uri
