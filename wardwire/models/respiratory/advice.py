"""From an ensemble's two risks to a preference, or to none."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wardwire.models.bundle import Bundle
from wardwire.models.contract import Array
from wardwire.models.metrics import T_95
from wardwire.models.respiratory.cohort import HFNC, NIV
from wardwire.timeline.results import Effect

EFFECT_FILES = "effect.onnx", "effect.safetensors"
INDIFFERENT = 0.001  # the paper's band
_LEAST_CHANCE = 0.1  # of each treatment, for a patient to be like those who got either


class Estimates(NamedTuple):
    """For each of some patients."""

    risks: NDArray[np.float64]  # [patient, treatment]
    margin: NDArray[np.float64]  # of the difference
    propensity: NDArray[np.float64]  # the chance of getting NIV

    @classmethod
    def of(cls, risks: Array, propensity: Array) -> "Estimates":
        """From [member, patient, ...]. The margin is for where one more model would fall, and not for their mean."""
        spread = np.std(risks[..., 1] - risks[..., 0], 0, ddof=1, dtype=float)
        return cls(risks.mean(0, dtype=float), T_95[len(risks)] * spread, propensity.mean(0, dtype=float))

    @property
    def difference(self) -> NDArray[np.float64]:
        return self.risks[:, 1] - self.risks[:, 0]

    @property
    def overlaps(self) -> NDArray[np.bool_]:
        return np.abs(self.propensity - 0.5) <= 0.5 - _LEAST_CHANCE

    @property
    def is_clear(self) -> NDArray[np.bool_]:
        return self.overlaps & (np.abs(self.difference) > np.maximum(self.margin, INDIFFERENT))


def estimate(bundle: Bundle, inputs: Array) -> Estimates:
    return Estimates.of(*bundle.outputs(EFFECT_FILES[0], inputs=inputs))


def confounded_bounds(hfnc: float, niv: float, propensity: float, gamma: float) -> tuple[float, float]:
    """The difference, if those who got the other treatment have up to `gamma` times the odds of those who got this."""

    def overall(risk: float, share_treated: float, factor: float) -> float:
        return share_treated * risk + (1 - share_treated) * risk * factor / (risk * factor + 1 - risk)

    low, high = (overall(niv, propensity, it) - overall(hfnc, 1 - propensity, 1 / it) for it in (1 / gamma, gamma))
    return low, high


def advise(found: Estimates, gamma: float, *, is_cautious: bool) -> Effect:
    """For the first patient."""
    (hfnc, niv), difference, margin = found.risks[0].tolist(), float(found.difference[0]), float(found.margin[0])
    low, high = max(difference - margin, -1), min(difference + margin, 1)
    is_stated = found.is_clear[0] if is_cautious else abs(difference) > INDIFFERENT
    preferred = (NIV if difference < 0 else HFNC) if is_stated else ""
    why_not = "the difference may be nil" if found.overlaps[0] else "patients like this one nearly all got the same one"
    least, most = confounded_bounds(hfnc, niv, float(found.propensity[0]), gamma)
    rationale = (
        f"{f'The estimate favours {preferred}' if preferred else f'No preference, because {why_not}'}. "
        f"Risk of invasive ventilation: {100 * hfnc:.1f}% if HFNC is given first, and {100 * niv:.1f}% if NIV is. "
        f"NIV minus HFNC is {100 * difference:+.1f} points (interval {100 * low:+.1f} to {100 * high:+.1f}). "
        f"A hidden confounder with an odds ratio of {gamma:g} could make it {100 * least:+.1f} to {100 * most:+.1f}. "
        "This estimate is observational, and is not an order."
    )
    return Effect((HFNC, NIV), (hfnc, niv), low, high, preferred, rationale)
