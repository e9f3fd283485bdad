"""Suggesting a concept for a local code, from its name, its unit and its values. A person approves each one.

A name must be wholly accounted for: by a concept's name, and by words that change nothing, such as "serum" or
"manual". That is what keeps "Heart rate alarm, high" and "Respiratory rate (set)" from becoming vital signs.
"""

import difflib
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from wardwire.mappings import units
from wardwire.mappings.catalogue import Concept, fold
from wardwire.mappings.mapper import Mapper
from wardwire.mappings.specimens import specimen_kind, suits
from wardwire.timeline.facts import Term

_SYNONYMS = {
    "o2": "oxygen",
    "sat": "saturation",
    "sats": "saturation",
    "pulseox": "pulse oximetry",
    "pulseoximetry": "pulse oximetry",
    "oxim": "oximetry",
    "puls": "pulse",
    "press": "pressure",
    "bld": "blood",
    "sys": "systolic",
    "dia": "diastolic",
    "art": "arterial",
    "ven": "venous",
    "abs": "absolute",
    **dict.fromkeys(("bp", "abp", "nbp", "nibp", "ibp"), "blood pressure"),
}
# Where, how or when it was measured, or in which unit.
_NEUTRAL = frozenset(
    """
    serum plasma blood whole ser plas wb lab level value result count concentration measured measurement calculated calc
    poc poct bedside meter fingerstick finger stick capillary gas abg vbg auto automated stat random fasting cardiac
    arterial venous urine invasive noninvasive noninv inv manual cuff line monitor left right supine sitting
    oral axillary tympanic rectal core admission admit daily current actual total observed spontaneous mdc of in by the
    fahrenheit celsius f c kg lb lbs cm in inch inches m2 mmhg bpm
    """.split()
)
# With one of these left over, it is certainly something else.
_CHANGES_MEANING = frozenset(
    """
    alarm alarms limit limits high low hi lo upper lower max min maximum minimum set setting settings goal target
    desired ordered order threshold apnea backup vent ventilator ratio index percent percentile fraction delta
    change variation variability loss gain predicted ideal estimated dry previous prior baseline birth fetal
    maternal site source method type mode time date comment score apache pulmonary pulmonic pa cvp icp ventricular
    airway wedge pressure free clearance excretion mb a1c ab antibody antigen binding indirect bound mean
    corpuscular immature atypical reticulocyte nucleated smear clumps casts dose rate intake input infusion
    replacement challenge additional cerebral mixed central skin humidifier heater water pacer paced device non not
    inspired irrigant
    """.split()
)
_USUAL_UNITS = (
    *("mg/dL", "g/dL", "g/L", "mg/L", "ng/mL", "ng/L", "mmol/L", "umol/L", "U/L", "10*3/uL", "%", "s", "mL", "L/min"),
    *("Cel", "[degF]", "kg", "[lb_av]", "cm", "[in_i]", "mm[Hg]", "kPa", "/min", "kg/m2", "L/L"),
)
_MOSTLY = 0.8


class Suggestion(NamedTuple):
    concept: str
    is_sure: bool  # the whole name is accounted for, and the unit is the sender's own
    unit: str = ""  # to state in the map, if the sender gives none that we can read


@cache
def _words(name: str) -> tuple[str, ...]:
    # Drop a range in brackets, and full stops inside an abbreviation.
    plain = fold(re.sub(r"\([^()]*\d\s*-\s*\d[^()]*\)|(?<=[A-Za-z])\.", "", name).replace("_", " "))
    plain = re.sub(r"\bnon (?=inv)", "non", plain)
    spelled = (_SYNONYMS.get(word, word.replace("haem", "hem")) for word in plain.split())
    return tuple(dict.fromkeys(" ".join(spelled).split()))


@cache
def _same_word(sent: str, known: str) -> bool:
    """Allows a plural, a name cut short, and a slip in a long word."""
    if sent.removesuffix("s") == known.removesuffix("s") and min(len(sent), len(known)) > 2:
        return True
    if len(sent) >= 5 and known.startswith(sent):
        return True
    is_close = len(known) >= 8 and sent[:2] == known[:2] and difflib.SequenceMatcher(None, sent, known).ratio() >= 0.9
    return sent == known or is_close


def _name_fit(words: Sequence[str], concept: Concept) -> tuple[int, int] | None:
    """How many words are left unexplained, and minus how many are matched; lower is better."""
    vocabulary = {word for name in concept.names for word in _words(name)}
    matched = [
        len(name)
        for name in map(_words, concept.names)
        if all(any(_same_word(it, word) for it in words) for word in name)
    ]
    left = [it for it in words if it not in _NEUTRAL and not any(_same_word(it, word) for word in vocabulary)]
    if not matched or len(left) > 1 or _CHANGES_MEANING.intersection(left):
        return None
    return len(left), -max(matched)


def suggest(mapper: Mapper, term: Term, numbers: Sequence[float], texts: Sequence[str]) -> list[Suggestion]:
    """Best first. `numbers` and `texts` are samples of the values that came under this term."""
    name = term.display or term.coding.code
    words = _words(name)
    specimen = specimen_kind(f"{term.specimen} {name}")
    ranked = []
    for concept in mapper.catalogue.concepts.values():
        fit = _name_fit(words, concept)
        if fit is None or not suits(concept.specimen, specimen):
            continue
        if concept.molar_only and not mapper.is_molar(term) and set(words) - _NEUTRAL <= set(concept.molar_only):
            continue
        is_exact_specimen = concept.specimen == specimen or (concept.specimen, specimen) == ("blood", "")
        is_bedside = not concept.specimen and bool(term.specimen)  # a pulse oximeter has no specimen
        if concept.specimen in ("urine", "venous") and not is_exact_specimen:
            continue
        if specimen in ("urine", "other") and not concept.specimen and specimen_kind(term.specimen):
            continue
        unit = "" if term.domain == "test" else _unit_to_state(mapper, concept, term, words, numbers, texts)
        if unit is None or (fit[0] and not term.units and concept.type != "category"):
            continue
        is_sure = fit[0] == 0 and (bool(term.units) or concept.type in ("score", "category")) and not unit
        ranked.append(
            (
                (fit[0], is_bedside, fit[1], not is_exact_specimen, concept.specimen == "arterial"),
                Suggestion(concept.name, is_sure, unit),
            )
        )
    return [suggestion for _, suggestion in sorted(ranked)]


def _unit_to_state(
    mapper: Mapper, concept: Concept, term: Term, words: Sequence[str], numbers: Sequence[float], texts: Sequence[str]
) -> str | None:
    """None if the unit or the values rule the concept out. Empty if no unit is needed, or we cannot tell which."""
    if concept.type == "category":
        return None if len(numbers) > len(texts) else ""
    if concept.type == "pair":
        return ("" if term.units else concept.unit) if any("/" in text for text in texts) else None
    if not numbers and texts and not term.units:
        return None

    def fits(conversion: units.Conversion) -> bool:
        plausible = sum(concept.admits(conversion(number)) for number in numbers)
        return plausible >= _MOSTLY * len(numbers)

    conversion, reason = mapper.conversion(term.units, concept)
    if conversion:
        return "" if fits(conversion) else None
    if reason == "unit cannot be converted":
        return None
    spellings = mapper.catalogue.spellings
    for choices in ([unit for word in words if word in _NEUTRAL for unit in spellings.get(word, ())], _USUAL_UNITS):
        found = {it: unit for unit in reversed(choices) if (it := units.conversion(unit, concept, spellings))}
        if fitting := [unit for it, unit in found.items() if fits(it)]:
            return fitting[0] if len(fitting) == 1 else ""
    return None


def suggest_category(mapper: Mapper, concept: str, value: str) -> str:
    known = {fold(rule.value): rule.category for rule in mapper.catalogue.categories if rule.concept == concept}
    return next((known[close] for close in difflib.get_close_matches(fold(value), known, 1, 0.8)), "")
