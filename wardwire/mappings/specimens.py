"""Which body fluid a specimen is, from its name or its code in HL7 table 0070 or 0487."""

import re

from wardwire.mappings.catalogue import fold

_KINDS = {
    "urine": r"urine|urinary|ur|urc|urt|urin|urns",
    "other": r"csf|cerebrospinal|spinal|pleural|plr|pleu|peritoneal|prt|ascites|ascitic|asc|synovial|snv|joint|"
    r"pericardial|amniotic|amn|dialysate|dialysis|diaf|drain|drainage|drn|fluid|flu|stool|stl|feces|sputum|spt|"
    r"saliva|sal|sweat|swt|semen|smn|marrow|mar|cord|bldco",
    "venous": r"venous|ven|bldv|vbg",
    "arterial": r"arterial|art|blda|abg",
    "blood": r"blood|bld|wb|serum|ser|plasma|plas|serplas|capillary|bldc",
}
_PATTERNS = {kind: re.compile(rf"\b(?:{words})\b") for kind, words in _KINDS.items()}


def specimen_kind(name: str) -> str:
    """urine, other, venous, arterial or blood; empty if the name does not say."""
    words = fold(name)
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(words)), "")


def suits(needed: str, kind: str) -> bool:
    """Whether a concept that is measured in `needed` can come from a specimen of this kind."""
    if not needed or not kind or needed == kind:
        return True
    return {needed, kind} in ({"blood", "venous"}, {"blood", "arterial"})
