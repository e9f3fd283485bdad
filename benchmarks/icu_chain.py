"""How far each ICU stay of the MIMIC-IV demo goes along the respiratory chain, with the example map and the starter."""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.troponins import data_folder
from tests.processes import run
from wardwire.engine import replay
from wardwire.engine.roster import Roster
from wardwire.engine.site import Site
from wardwire.models.contract import Model
from wardwire.models.respiratory.evaluation import furthest
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import History
from wardwire.timeline.identity import AsOf
from wardwire.timeline.instants import HOUR
from wardwire.timeline.results import Withdrawn

EXAMPLE = Path(__file__).parent.parent / "examples" / "mimic-iv"


def why_none(model: Model, history: History, stay: Fact) -> str:
    if stay.ended_at - stay.observed_at < 4 * HOUR:
        return "No decision, because it was shorter than 4 hours"
    return f"No decision, because {model.exclusion(history.timeline(AsOf(stay.observed_at + 4 * HOUR)))}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("mimic-iv-demo"))
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("init", folder, "--timezone", "America/New_York", "--test")
        shutil.copytree(EXAMPLE / "maps", folder / "maps", dirs_exist_ok=True)
        run("ingest", data / "fhir", "--site", folder)
        run("ingest", data / "csv", "--columns", EXAMPLE / "columns.toml", "--site", folder)
        print(run("backtest", "respiratory", "--site", folder, status=1).stdout)
        with closing(Site.open(folder)) as site:
            (deployment,) = (it for it in Roster(site).deployments() if it.model.name == "respiratory")
            model, mapper, fates, highest = deployment.model, site.settle_maps(), Counter(), 0
            for history in replay.cohort(site, model, mapper):
                made = [it.decision for it in replay.replay(deployment, mapper, replay.Story(history), site.secret)]
                made = [it for it in made if not isinstance(it.result, Withdrawn)]
                highest = max([highest, *(getattr(it.result, "probability", 0) for it in made)])
                timeline = history.timeline()
                for stay in (it for it in timeline.of_kind("encounter") if "part_of" in it.details and model.opens(it)):
                    own = [it for it in made if it.anchor.key == stay.key]
                    fates[furthest(own) if own else why_none(model, history, stay)] += 1
    threshold = deployment.bundle.manifest.parameters["threshold"]
    print(
        json.dumps(
            {"icu_stays": fates.total(), "highest_risk": round(highest, 3), "threshold": round(threshold, 3)} | fates
        )
    )
