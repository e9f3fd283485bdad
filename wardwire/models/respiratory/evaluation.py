"""Who reaches the second model of the chain, and the paper's tables on what became of them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from wardwire.models.bundle import Bundle
from wardwire.models.contract import Array, Example, Table
from wardwire.models.metrics import Floats, Ranking, figure
from wardwire.models.respiratory.advice import EFFECT_FILES, INDIFFERENT
from wardwire.models.respiratory.cohort import arrival
from wardwire.models.respiratory.features import COLUMN, NAMES
from wardwire.timeline.results import Decision, NotScored, Risk

_ADJUSTED_FOR = ("age", "male", "charlson", "sofa")
_TERMS = ("NIV concordance", "HFNC concordance", "Age", "Male", "Charlson", "SOFA", "Trigger risk")
_FEWEST_EVENTS = 20


class Treated(NamedTuple):
    """At T0, the stays whose next support was HFNC or NIV."""

    patients: list[str]
    inputs: Array
    trigger_risks: Array
    got_niv: Array
    outcomes: Array  # ventilated later in the stay
    died: Array  # or went to a hospice; NaN if not known


def why_no_estimate(bundle: Bundle, inputs: Array) -> str:
    if inputs[COLUMN["has_had_therapy"]]:
        return "one of them has already been given"
    if inputs[COLUMN["is_contraindicated"]]:
        return "a contraindication is recorded"
    return "" if EFFECT_FILES[0] in bundle.files else "too few patients had each in training"


def treated_at_t0(examples: Sequence[Example], risks: ArrayLike, threshold: float) -> Treated:
    scores = np.asarray(risks, np.float32)
    crossings = sorted(np.flatnonzero(scores >= threshold).tolist(), key=lambda at: -examples[at].decided_at)
    t0 = {(examples[at].source, examples[at].episode): at for at in crossings}.values()
    barring = [COLUMN["has_had_therapy"], COLUMN["is_contraindicated"]]
    rows = [at for at in t0 if "got_niv" in examples[at].details and not examples[at].arrays["inputs"][barring].any()]
    inputs = np.array([examples[at].arrays["inputs"] for at in rows], np.float32).reshape(-1, len(NAMES))
    details = (
        np.array([examples[at].details.get(it, np.nan) for at in rows], np.float32)
        for it in ("got_niv", "ventilated", "died")
    )
    return Treated([examples[at].patient for at in rows], inputs, scores[rows], *details)


def furthest(decisions: Sequence[Decision]) -> str:
    """How far along the chain one stay got, and why no further."""
    risks = [it.result for it in decisions if isinstance(it.result, Risk)]
    if not risks:
        reasons = Counter(it.result.reason for it in decisions if isinstance(it.result, NotScored))
        return f"Not scored, because {reasons.most_common(1)[0][0]}"
    if effect := next((it.effect for it in risks if it.effect), None):
        return f"Got an estimate: {f'{effect.preferred} preferred' if effect.preferred else 'no preference'}"
    t0 = next((it for it in risks if it.crossed_at is not None), None)
    if t0 is None:
        return "Scored, and never reached the threshold"
    return f"Reached T0 with no estimate, because {t0.rationale.partition('because ')[2].partition('.')[0]}"


def stays_table(decisions: Sequence[Decision]) -> Table:
    stays: dict[tuple[str, int], list[Decision]] = {}
    for decision in decisions:
        stays.setdefault((decision.episode, arrival(decision.anchor)), []).append(decision)
    counts = Counter(map(furthest, stays.values()))
    return Table(
        "ICU stays",
        "Each stay that reached hour 4, by how far it went along the chain.",
        ("", "Stays"),
        sorted(counts.items()),
    )


def odds_ratios(columns: Floats, outcomes: Floats) -> list[str | None]:
    """A logistic regression's, with Wald's p. None for a term that the data cannot settle."""
    design = np.c_[np.ones(len(outcomes)), columns - columns.mean(0)]
    ridge, beta = 1e-6 * np.eye(design.shape[1]), np.zeros(design.shape[1])
    for _ in range(25):
        chance = 0.5 + np.tanh(design @ beta / 2) / 2
        information = design.T @ (design * (chance * (1 - chance))[:, None]) + ridge
        beta += np.linalg.solve(information, design.T @ (outcomes - chance) - ridge @ beta)
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    return [
        f"{math.exp(it):.3f} (p {math.erfc(abs(it) / error / 2**0.5):.3f})" if error < 20 and abs(it) < 30 else None
        for it, error in zip(beta[1:], errors[1:], strict=True)
    ]


def effect_tables(treated: Treated, differences: Mapping[str, Floats], risks: Mapping[str, Floats]) -> list[Table]:
    """`differences` are NIV minus HFNC, by method. Preferences follow the paper's band, with no interval."""
    is_niv = treated.got_niv > 0
    rankings = {name: Ranking(np.where(is_niv, it[:, 1], it[:, 0]), treated.outcomes) for name, it in risks.items()}
    tables = [
        Table(
            "Ventilation under the therapy that was given",
            f"{is_niv.sum()} stays got NIV first after T0, and {(~is_niv).sum()} got HFNC.",
            ("Method", "AUC", "PR-AUC"),
            [(name, figure(it.auroc()), figure(it.average_precision())) for name, it in rankings.items()],
        )
    ]
    adjusted = np.c_[treated.inputs[:, [COLUMN[name] for name in _ADJUSTED_FOR]], treated.trigger_risks].astype(float)
    for name, outcomes in (("Invasive ventilation", treated.outcomes), ("Death or hospice", treated.died)):
        is_known, rates, ratios = ~np.isnan(outcomes), [], []
        is_whole = is_known & ~np.isnan(adjusted).any(1)
        for method, difference in differences.items():
            for_niv, for_hfnc = difference < -INDIFFERENT, difference > INDIFFERENT
            groups = for_niv & is_niv, for_niv & ~is_niv, for_hfnc & ~is_niv, for_hfnc & is_niv
            seen = [outcomes[group & is_known] for group in groups]
            rates.append([method, *(f"{it.mean():.1%} of {len(it)}" if len(it) else None for it in seen)])
            if outcomes[is_whole].sum() >= _FEWEST_EVENTS:
                ratios.append(
                    [
                        method,
                        *odds_ratios(np.c_[groups[0], groups[2], adjusted][is_whole], outcomes[is_whole].astype(float)),
                    ]
                )
        groups_named = (
            "NIV preferred, given",
            "NIV preferred, not given",
            "HFNC preferred, given",
            "HFNC preferred, not given",
        )
        note = "This is an association, which confounding can produce or hide."
        tables.append(Table(f"{name}, by concordance", note, ("Method", *groups_named), rates))
        tables += [Table(f"{name}: adjusted odds ratios", note, ("Method", *_TERMS), ratios)] if ratios else []
    return tables
