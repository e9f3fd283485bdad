"""HL7 version 2, and MLLP."""
