"""How far each ICU stay of the MIMIC-IV demo goes along the respiratory chain, with the example map and the starter."""

import argparse
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.troponins import data_folder
from tests.processes import run
from wardwire.engine import replay
from wardwire.engine.site import Site
from wardwire.models.respiratory.cohort import arrival
from wardwire.timeline.instants import HOUR

EXAMPLE = Path(__file__).parent.parent / "examples" / "mimic-iv"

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
        report = json.loads(next(folder.glob("reports/*/report.json")).read_text())
        with closing(Site.open(folder)) as site:
            model = site.models["respiratory"]
            timelines = (history.timeline() for history in replay.cohort(site, model, site.settle_maps()))
            stays = [
                it
                for timeline in timelines
                for it in timeline.of_kind("encounter")
                if model.opens(it) and "part_of" in it.details
            ]
    short = sum(it.ended_at - arrival(it) < 4 * HOUR for it in stays)
    print(json.dumps({"icu_stays": len(stays), "Shorter than 4 hours": short} | dict(report["tables"][0]["rows"])))
