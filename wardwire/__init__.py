"""Wardwire: HL7 v2 and FHIR R4 feeds in, patient timelines and clinical model results out."""

__version__ = "0.1.0"
