"""Messages and resources for tests. Times are given in hours after T0."""

import itertools
import json

from wardwire.timeline.instants import HOUR, iso, parse_iso, to_datetime

T0 = parse_iso("2026-03-01T00:00:00Z", None).at
TROPONIN = "10839-9^Troponin I^LN"
POTASSIUM = "2823-3^Potassium^LN"
HEART_RATE = "8867-4^Heart rate^LN"
COLECTOMY = "0DTF0ZZ^Right colectomy^I10P"
LOINC = "http://loinc.org"
MRN = "http://genhosp.example/mrn"

_control_ids = itertools.count(1)


def at(hours):
    return T0 + round(hours * HOUR)


def dtm(hours):
    return to_datetime(at(hours)).strftime("%Y%m%d%H%M%S+0000")


def stamp(hours):
    return iso(at(hours))


def seg(name, **fields):
    """seg("OBX", f3="...", f5="...")"""
    numbered = {int(key[1:]): str(value) for key, value in fields.items()}
    return "|".join([name, *(numbered.get(n, "") for n in range(1, max(numbered, default=1) + 1))])


def pid(patient="1001", **fields):
    identifiers = patient if "^" in patient else f"{patient}^^^GENHOSP^MR"
    return seg("PID", **{"f1": 1, "f3": identifiers, "f5": "Test^Pat", "f7": "19600101", "f8": "F"} | fields)


def message(kind, hours, *segments, sender="LAB|GENHOSP", control_id=None, tail="P|2.5.1"):
    sent = hours if isinstance(hours, str) else dtm(hours)
    msh = f"MSH|^~\\&|{sender}|WW|GENHOSP|{sent}||{kind}|{control_id or next(_control_ids)}|{tail}"
    return ("\r".join([msh, *segments]) + "\r").encode()


def obx(value, code=POTASSIUM, unit="mmol/L", status="F", kind="NM", **fields):
    return seg("OBX", **{"f1": 1, "f2": kind, "f3": code, "f5": value, "f6": unit, "f11": status} | fields)


def result(hours, *results, patient="1001", filler=None, drawn=None, issued=None, **options):
    drawn = hours if drawn is None else drawn
    fields = {"f3": filler or f"R{drawn}", "f4": "PANEL", "f7": dtm(drawn)}
    fields |= {} if issued is None else {"f22": dtm(issued)}
    return message("ORU^R01", hours, pid(patient), seg("OBR", f1=1, **fields), *results, **options)


def troponin(hours, value, unit="ng/mL", status="F", code=TROPONIN, kind="NM", **options):
    return result(hours, obx(value, code, unit, status, kind), **options)


def order(hours, number="1", control="NW", patient="1001", code=TROPONIN, extra=(), **options):
    numbers = {"f2": f"P{number}", "f3": f"F{number}"}
    orc, obr = seg("ORC", f1=control, **numbers), seg("OBR", f1=1, f4=code, **numbers)
    return message("ORM^O01", hours, pid(patient), orc, obr, *extra, **options)


def adt(event, hours, *extra, patient="1001", visit="V1", ward="SURG", person=None, **visit_fields):
    pv1 = seg("PV1", **{"f1": 1, "f2": "I", "f3": ward, "f19": visit} | visit_fields)
    evn = seg("EVN", f1=event, f2=dtm(hours))
    return message(f"ADT^{event}", hours, evn, pid(patient, **person or {}), pv1, *extra, sender="ADT|GENHOSP")


def merge(hours, retired, survivor, event="A40"):
    prior = retired if "^" in retired else f"{retired}^^^GENHOSP^MR"
    return message(f"ADT^{event}", hours, pid(survivor), seg("MRG", f1=prior), sender="ADT|GENHOSP")


def unlink(hours, one, other):
    return message("ADT^A37", hours, pid(one), pid(other), sender="ADT|GENHOSP")


def surgery(hours, ended=0, action="", **options):
    """A three-hour colectomy."""
    return adt("A08", hours, seg("PR1", f1=1, f3=COLECTOMY, f5=dtm(ended - 3), f7=180, f20=action), **options)


def pulse(hours, value=80, status="F", **options):
    return result(hours, obx(value, HEART_RATE, "/min", status), **options)


def coded(code, system=LOINC, **more):
    return {"coding": [{"system": system, "code": code}], **more}


def resource(kind, name, patient="p1", **elements):
    return {"resourceType": kind, "id": name, "subject": {"reference": f"Patient/{patient}"}} | elements


def patient(name="p1", mrn="1001", **elements):
    mr = {"coding": [{"system": "http://terminology.hl7.org/CodeSystem/v2-0203", "code": "MR"}]}
    identifiers = [{"type": mr, "system": MRN, "value": mrn}]
    return {"resourceType": "Patient", "id": name, "identifier": identifiers, "birthDate": "1960-01-01"} | elements


def observation(name, hours, value=4.0, code="2823-3", unit="mmol/L", updated=None, **elements):
    said = {"status": "final", "code": coded(code), "effectiveDateTime": stamp(hours)}
    said |= {"valueQuantity": {"value": value, "unit": unit}} if value is not None else {}
    said |= {"meta": {"lastUpdated": stamp(updated)}} if updated is not None else {}
    return resource("Observation", name, **said | elements)


def bundle(*resources, kind="collection"):
    entries = [it if "resourceType" not in it else {"resource": it} for it in resources]
    return {"resourceType": "Bundle", "type": kind, "entry": entries}


def encoded(item):
    return ("hl7", item) if isinstance(item, bytes) else ("fhir", json.dumps(item).encode())
