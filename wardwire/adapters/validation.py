"""Strict checks by independent libraries. The service itself takes much that these refuse."""

import json
import tempfile

from wardwire.adapters.files import Item


def strict_faults(item: Item) -> list[str]:
    if item.problem:
        return [str(item.problem)]
    return _hl7_faults(item.raw) if item.format == "hl7" else _fhir_faults(item.raw)


def _hl7_faults(raw: bytes) -> list[str]:
    from hl7apy.parser import parse_message

    text = "\r".join(line.decode("utf-8", "replace") for line in raw.splitlines() if line.strip())
    with tempfile.NamedTemporaryFile("r") as report:  # it raises the first fault, and lists them all only in a file
        try:
            parse_message(text).validate(report.name)
        except Exception as error:  # hl7apy has no one class for what bad input makes it raise
            listed = [line.removeprefix("Error: ").strip() for line in report if line.startswith("Error")]
            return listed or [str(error) or type(error).__name__]
    return []


def _fhir_faults(raw: bytes) -> list[str]:
    from fhir.resources.R4B import get_fhir_model_class
    from pydantic import ValidationError

    try:
        document = json.loads(raw)
        get_fhir_model_class(kind := document["resourceType"]).model_validate(document)
    except ValidationError as error:
        return [f"{'.'.join(map(str, (kind, *it['loc'])))}: {it['msg']}" for it in error.errors()]
    except json.JSONDecodeError as error:
        return [f"not valid JSON: {error}"]
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return ["it is not a FHIR R4 resource, or holds one of an unknown type"]
    return []
