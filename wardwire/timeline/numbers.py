"""Numbers as laboratories write them: with a comparator, a decimal comma, or their unit attached."""

import math
import re
from typing import NamedTuple

_NUMBER = re.compile(
    r"\s*(<=|>=|=<|=>|[<>=≤≥])?\s*([+\-−]?)([\d.,]{1,40})([eE][+-]?\d{1,3})?\s*([a-zA-Zµμ%°/]\S{0,20})?\s*", re.ASCII
)
_COMPARATORS = {None: None, "=": None, "≤": "<=", "=<": "<=", "≥": ">=", "=>": ">="}
_ONE_GROUP = re.compile(r"[1-9]\d{0,2},\d{3}")
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+,\d*")


class Number(NamedTuple):
    value: float
    comparator: str | None = None
    unit: str = ""


def read_number(text: str, *, unit: str = "", decimal_comma: bool | None = None) -> Number | None:
    """The number that `text` states, or None if it is anything else.

    "1,250" is either 1.25 or 1250, so it is a number only once `decimal_comma` says which.
    From a sender that writes decimal commas, "1.250" is in the same doubt.
    A word after the number must be `unit`, or look like a unit if `unit` is empty.
    """
    match = _NUMBER.fullmatch(text) if len(text) < 100 else None
    if not match:
        return None
    comparator, sign, digits, exponent, suffix = match.groups()
    if suffix and not (suffix.lower() == unit.lower() if unit else "/" in suffix[1:] or suffix == "%"):
        return None
    if decimal_comma and "." in digits and _ONE_GROUP.fullmatch(digits.replace(".", ",")):
        return None
    if "," in digits:
        if _ONE_GROUP.fullmatch(digits):
            if decimal_comma is None:
                return None
            digits = digits.replace(",", "." if decimal_comma else "")
        elif _COMMA_GROUPS.fullmatch(digits):
            digits = digits.replace(",", "")
        elif _POINT_GROUPS.fullmatch(digits):
            digits = digits.replace(".", "").replace(",", ".")
        else:
            digits = digits.replace(",", ".")
    try:
        value = float(digits + (exponent or ""))
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    return Number(-value if sign in ("-", "−") else value, _COMPARATORS.get(comparator, comparator), suffix or "")
