"""A seeded synthetic hospital that speaks HL7 v2 and FHIR. Nothing in it comes from a real patient."""
