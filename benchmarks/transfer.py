"""The ways to transfer the ileus model, and two baselines, at four simulated site-systems.

Each site's messages are imported in its own dialect. The figures are simulated, and reproduce nothing in the paper.
"""

import argparse
import json

import numpy as np
from joblib import Parallel, delayed

from scripts.make_starters import cases_from
from wardwire.cli.common import print_table
from wardwire.engine.cases import workers
from wardwire.engine.training import Split
from wardwire.mappings.catalogue import CodeRule, SiteMaps
from wardwire.models.contract import Example, Training
from wardwire.models.ileus import features
from wardwire.models.ileus.evaluation import last_of_episodes
from wardwire.models.ileus.transfer import Transfer
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.simulator.surgical import SITE_SYSTEMS

MODALITIES = {
    "vitals": features.VITALS,
    "labs": features.MEASURES[len(features.VITALS) + 1 :],
    "nursing": [name for name in features.SERIES_NAMES if "=" in name],
}


def sides(name: str, seed: int, share: float) -> tuple[list[Example], list[Example]]:
    site = SITE_SYSTEMS[name]
    dialect = DIALECTS[site.dialect]
    events = hospital.simulate(cardiac=0, surgical=round(site.surgeries * share), seed=seed, site=site)
    rules = (CodeRule(code, concept, system=system, ehr=ehr) for system, code, _, concept, ehr in dialect.site_map())
    cases = cases_from("ileus", (raw for _, raw in hospital.speak(events, "hl7", dialect)), SiteMaps(tuple(rules)))[1]
    chosen = {case.patient for case in Split().training_cases(cases, b"")}
    return tuple([it.example(name) for it in cases if (it.patient in chosen) == side] for side in (True, False))


def described(examples: list[Example]) -> dict[str, float]:
    last = [examples[at] for at in last_of_episodes(examples)]
    seen = sum((~np.isnan(it.arrays["values"])).sum(0) for it in last) / (109 * len(last))
    missing = {name: 1 - np.mean([seen[features.COLUMN[it]] for it in some]) for name, some in MODALITIES.items()}
    shares = {"prevalence": np.mean([it.label for it in last])} | {
        f"{name}_missing": it for name, it in missing.items()
    }
    return {"surgeries": len(last)} | {name: round(float(it), 3) for name, it in shares.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the paper's sizes")
    share, figures = parser.parse_args().share, {"simulated": True}
    with workers(jobs=-1):
        made = Parallel()(delayed(sides)(name, seed, share) for seed, name in enumerate(SITE_SYSTEMS, 31))
        transfer = Transfer([example for train, _ in made for example in train], Training())
        for name, (train, test) in zip(SITE_SYSTEMS, made, strict=True):
            auroc = transfer.tables(name, test)[0]
            print(f"\n{name}, simulated: AUROC\n{auroc.note}")
            print_table(auroc.columns, auroc.rows)
            by_scheme = {row[0]: dict(zip(auroc.columns[1:], row[1:], strict=True)) for row in auroc.rows}
            figures[name] = described(train + test) | {"auroc": by_scheme}
    print(json.dumps(figures))
