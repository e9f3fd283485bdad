"""Running a bundle's six networks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from wardwire.models.attribution import inputs_of
from wardwire.models.bundle import Bundle
from wardwire.models.contract import Array, Arrays
from wardwire.models.ileus.features import SERIES_NAMES, STATIC_NAMES, STEP
from wardwire.models.sequences import carry_forward
from wardwire.timeline.instants import DAY

MEMBERS, HIDDEN = 6, 32
_MOST_AT_ONCE = 32
_LAST_DAY = DAY // STEP
_NOTHING_YET = np.zeros((1, MEMBERS * HIDDEN), np.float32)
_SERIES = {name: columns for name, (_, columns) in inputs_of({"values": SERIES_NAMES}).items() if columns != [0]}
_STATIC = {"age": slice(0, 1), "sex": slice(1, 2), "kind of operation": slice(2, len(STATIC_NAMES))}
_OWNS = np.array([np.isin(range(len(SERIES_NAMES)), columns) for columns in _SERIES.values()])  # [input, column]


def member_risks(bundle: Bundle, batch: Sequence[Arrays]) -> Array:
    """[item, member], at each item's last step. Items of one length go through together, so that none is padded."""
    alike: defaultdict[int, list[int]] = defaultdict(list)
    for at, arrays in enumerate(batch):
        alike[len(arrays["values"])].append(at)
    found = np.empty((len(batch), MEMBERS), np.float32)
    for rows in alike.values():
        for some in (rows[start : start + _MOST_AT_ONCE] for start in range(0, len(rows), _MOST_AT_ONCE)):
            values, static = (np.stack([batch[at][name] for at in some]) for name in ("values", "static"))
            state = _NOTHING_YET.repeat(len(some), 0)
            found[some] = bundle.run(**carry_forward(values), static=static, state=state)[:, :, -1].T
    return found


def last_day(bundle: Bundle, arrays: Arrays) -> tuple[Array, float | None, list[tuple[str, float]]]:
    """Each member's risk, the change in 24 hours, and how far each input moved it in that time.

    An input's part is found by running the last day again without it. The days before are run only once.
    """
    values, static = arrays["values"], arrays["static"][None]
    start, whole = max(len(values) - _LAST_DAY, 0), carry_forward(values)
    state, earlier = _NOTHING_YET, None
    if start:
        risks, state = bundle.outputs(
            **{name: it[None, :start] for name, it in whole.items()}, static=static, state=state
        )
        earlier = float(risks[:, 0, -1].mean())

    is_present = _OWNS @ whole["mask"][start:].sum(0) > 0
    unseen = carry_forward(np.where(np.arange(len(values))[:, None] < start, values, np.nan))
    left_out = np.pad(_OWNS[is_present], ((1, len(_STATIC)), (0, 0)))[:, None]
    series = {name: np.where(left_out, unseen[name][start:], it[start:]) for name, it in whole.items()}
    statics = static.repeat(len(left_out), 0)
    for row, columns in enumerate(_STATIC.values(), -len(_STATIC)):
        statics[row, columns] = np.nan
    members = bundle.run(**series, static=statics, state=state.repeat(len(left_out), 0))[:, :, -1]
    risk, *without = members.mean(0).tolist()
    names = [*(name for name, present in zip(_SERIES, is_present, strict=True) if present), *_STATIC]
    parts = [(name, risk - other) for name, other in zip(names, without, strict=True)]
    return members[:, 0], None if earlier is None else risk - earlier, parts
