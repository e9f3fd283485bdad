"""One hour's features. The paper's lists are in a supplement that we do not have; these are our reconstruction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

import numpy as np

from wardwire.models.contract import Features
from wardwire.models.respiratory import cohort
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import Timeline
from wardwire.timeline.instants import DAWN, DAY, HOUR, Instant

BASELINE_HOURS, CARRIED_HOURS = 72, 24
PRESSURES = ("systolic_bp", "diastolic_bp", "mean_bp")
VITALS = (
    "heart_rate",
    "respiratory_rate",
    *PRESSURES,
    "temperature",
    "spo2",
    "etco2",
    "fio2",
    "oxygen_flow",
    "gcs",
    "urine_output",
    "weight",
)
LABS = tuple(
    "sodium potassium chloride bicarbonate anion_gap bun creatinine glucose calcium ionized_calcium magnesium "
    "phosphate lactate albumin bilirubin direct_bilirubin alt ast alkaline_phosphatase troponin_i troponin_t nt_probnp "
    "crp hemoglobin hematocrit wbc platelets lymphocytes rdw inr ptt fibrinogen ph pco2 po2 sao2 base_excess".split()
)
MEASURES = (*VITALS, *LABS)
# A gas that does not name its vessel is taken for arterial.
SOURCES = {name: name for name in MEASURES} | {f"arterial_{name}": name for name in ("ph", "pco2", "po2")}
GCS_PARTS = ("gcs_eye", "gcs_verbal", "gcs_motor")
DRUGS = tuple(
    (
        "opioid analgesic sedative paralytic vasopressor inotrope antibiotic corticosteroid diuretic "
        "bronchodilator anticoagulant insulin"
    ).split()
)
CHARLSON = {
    f"charlson:{name}": weight
    for weight, names in {
        1: (
            "myocardial_infarction heart_failure peripheral_vascular cerebrovascular dementia chronic_pulmonary "
            "rheumatic peptic_ulcer mild_liver diabetes"
        ),
        2: "diabetes_complicated hemiplegia renal cancer",
        3: "severe_liver",
        6: "metastatic hiv",
    }.items()
    for name in names.split()
}
_SUPERSEDED = {"diabetes": "diabetes_complicated", "mild_liver": "severe_liver", "cancer": "metastatic"}
_CCS = (
    "1 2 19 38 39 48 52 55 57 58 59 62 79 80 83 95 96 97 98 99 101 103 106 107 109 118 122 123 127 128 129 130 "
    "131 132 133 138 151 152 153 157 249 657 659 660 661"
)
COMORBIDITIES = (*CHARLSON, *(f"ccs:{number}" for number in _CCS.split()))
DEVICES = ("Room air", "Nasal cannula", "Face mask", "Tracheostomy collar", cohort.HFNC, cohort.NIV)
SIRS = ("sirs_temperature", "sirs_heart_rate", "sirs_breathing", "sirs_wbc")
SOFA = ("sofa_respiratory", "sofa_coagulation", "sofa_liver", "sofa_cardiovascular", "sofa_nervous", "sofa_renal")
NAMES = (
    *(f"{name}{part}" for part in ("", "=baseline", "=trend", "=hours_since") for name in MEASURES),
    *("age", "male", "hours_in_icu", "days_before_icu", "charlson", "has_had_therapy", "is_contraindicated"),
    *(*SIRS, "sirs", *SOFA, "sofa"),
    *(f"oxygen_device={device}" for device in DEVICES),
    *DRUGS,
    *COMORBIDITIES,
)
COLUMN = {name: column for column, name in enumerate(NAMES)}
_DRUGS, _COMORBIDITIES = frozenset(DRUGS), frozenset(COMORBIDITIES)
_UNMEASURED = (math.nan, math.nan, math.nan, BASELINE_HOURS)


def summarize(by_hour: Mapping[int, list[float]]) -> tuple[float, float, float, float]:
    """The value, baseline, trend and hours since, from the results of each hour ago, oldest first."""
    medians = [values[0] if len(values) == 1 else median(values) for values in by_hour.values()]
    since = min(by_hour)
    is_carried = since < CARRIED_HOURS
    trend = medians[-1] - medians[-2] if is_carried and len(medians) > 1 else math.nan
    return medians[-1] if is_carried else math.nan, sum(medians) / len(medians), trend, since


def _grade(value: float, *limits: float) -> float:
    """How many of the limits it has reached; they run in the direction of worse."""
    return math.nan if value != value else sum(value >= it if limits[0] < limits[1] else value < it for it in limits)


def criteria(now: Mapping[str, float], drugs: set[str], is_supported: bool) -> list[float]:
    """SIRS and SOFA, each with its total. Doses are not graded: an inotrope scores 2, and a vasopressor 3."""
    mean_bp = now["mean_bp"] if now["mean_bp"] == now["mean_bp"] else (now["systolic_bp"] + 2 * now["diastolic_bp"]) / 3
    sirs = [
        now["temperature"] > 38 or now["temperature"] < 36,
        now["heart_rate"] > 90,
        now["respiratory_rate"] > 20 or now["pco2"] < 32,
        now["wbc"] > 12 or now["wbc"] < 4,
    ]
    sofa = [
        _grade(100 * now["po2"] / now["fio2"], *(400, 300, 200, 100)[: 4 if is_supported else 2]),
        _grade(now["platelets"], 150, 100, 50, 20),
        _grade(now["bilirubin"], 1.2, 2, 6, 12),
        3 if "vasopressor" in drugs else 2 if "inotrope" in drugs else mean_bp < 70,
        _grade(now["gcs"], 15, 13, 10, 6),
        _grade(now["creatinine"], 1.2, 2, 3.5, 5),
    ]
    return [*sirs, sum(sirs), *sofa, sum(it for it in sofa if it == it)]


def charlson(groups: set[str]) -> int:
    lesser = {f"charlson:{mild}" for mild, severe in _SUPERSEDED.items() if f"charlson:{severe}" in groups}
    return sum(CHARLSON.get(group, 0) for group in groups - lesser)


def has_had_therapy(timeline: Timeline, stay: Fact) -> bool:
    """HFNC or NIV in this stay, or in the hours that led to it."""
    return any(it.kind != cohort.VENTILATION for it in cohort.support(timeline, cohort.arrival(stay) - 6 * HOUR))


def contraindications(timeline: Timeline, stay: Fact) -> list[Fact]:
    return cohort.in_force(timeline, cohort.CONTRAINDICATIONS, cohort.arrival(stay) - 14 * DAY)


def sample(timeline: Timeline, stay: Fact) -> Features:
    """Hour 0 is the one that ends now."""
    now, arrival = timeline.now, cohort.arrival(stay)
    hourly: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)
    basis, drugs, history, device = [], set[str](), set[str](), None
    parts: list[Fact] = []
    for fact in timeline.facts:
        at = DAWN if fact.observed_at is None else fact.observed_at
        ago = (now - at) // HOUR
        if fact.kind == "observation":
            if not 0 <= ago < BASELINE_HOURS:
                continue
            if fact.concept in SOURCES and fact.value is not None:
                hourly[SOURCES[fact.concept]].setdefault(ago, []).append(fact.value)
            elif fact.concept in GCS_PARTS:
                parts.append(fact)
            elif fact.concept == "oxygen_device":
                device = fact.text if ago < CARRIED_HOURS else None
            else:
                continue
        elif (
            fact.kind == "medication"
            and 0 <= ago < BASELINE_HOURS
            and fact.groups & _DRUGS
            and fact.status != "planned"
        ):
            if fact.status != "in-progress" and now - (fact.ended_at or at) >= DAY:
                continue
            drugs |= fact.groups
        elif fact.kind == "condition" and fact.status != "provisional" and fact.groups & _COMORBIDITIES:
            history |= fact.groups
        elif fact.kind != "patient" and not fact.groups & cohort.SUPPORT_GROUPS.keys():
            continue
        basis.append(fact)
    if "gcs" not in hourly:
        for ago, total in _gcs_totals(parts, now):
            hourly["gcs"].setdefault(ago, []).append(total)

    summaries = [summarize(hourly[name]) if name in hourly else _UNMEASURED for name in MEASURES]
    age, sex = timeline.age_at(arrival), timeline.patient.details.get("sex") if timeline.patient else None
    admitted = (
        it.observed_at
        for it in timeline.of_kind("encounter")
        if it.observed_at and cohort.is_open(it, now) and it.details.get("class") == "inpatient"
    )
    against = contraindications(timeline, stay)
    values = [
        *(part for parts in zip(*summaries, strict=True) for part in parts),
        math.nan if age is None else age,
        math.nan if sex not in ("male", "female") else sex == "male",
        (now - arrival) // HOUR,
        (arrival - min([arrival, *admitted])) / DAY,
        charlson(history),
        has_had_therapy(timeline, stay),
        bool(against),
        *criteria({name: it[0] for name, it in zip(MEASURES, summaries, strict=True)}, drugs, device == cohort.NIV),
        *(math.nan if device is None else device == it for it in DEVICES),
        *(name in drugs for name in DRUGS),
        *(name in history for name in COMORBIDITIES),
    ]
    earlier = [
        it
        for it in timeline.series("oxygen_device")
        if arrival - 6 * HOUR <= (it.observed_at or DAWN) <= now - BASELINE_HOURS * HOUR
    ]
    return Features({"inputs": np.array(values, np.float32)}, [*earlier, *against, *basis])


def _gcs_totals(parts: Sequence[Fact], now: Instant) -> Iterable[tuple[int, float]]:
    together: defaultdict[Instant, dict[str | None, float]] = defaultdict(dict)
    for fact in parts:
        together[fact.observed_at or DAWN][fact.concept] = fact.value or 0
    return (((now - at) // HOUR, sum(found.values())) for at, found in together.items() if len(found) == len(GCS_PARTS))
