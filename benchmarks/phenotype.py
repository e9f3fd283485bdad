"""The distress phenotype and features on public records, with every encounter taken as a visit.

None of these sets has an eye clinic. It prints the records behind five positives of each, to be read.
"""

import argparse
import json
from collections import Counter
from datetime import UTC
from pathlib import Path

from benchmarks.troponins import data_folder
from wardwire.cli.common import Input
from wardwire.engine import replay
from wardwire.engine.config import Config
from wardwire.engine.importing import ingest
from wardwire.engine.site import Site
from wardwire.models.distress import phenotype
from wardwire.models.distress.features import EVER, Record
from wardwire.models.distress.vocabulary import CODED
from wardwire.timeline.instants import DAY, iso


def survey(folder: Path) -> dict[str, int]:
    counts = Counter[str]()
    with Site.temporary(Config()) as site:
        ingest(site, Input([folder]), "fhir", print)
        model = site.models["distress"]
        model.opens = lambda fact: True
        for history in replay.cohort(site, model, site.settle_maps(), whole=True):
            timeline = history.timeline()
            for fact in (it for it in timeline.facts if it.term.domain in ("diagnosis", "procedure", "drug")):
                counts.update(
                    [fact.term.domain, *[f"{fact.term.domain}_grouped"] * (not fact.groups.isdisjoint(CODED))]
                )
            record, starts = (
                Record(timeline, UTC, model.specialty),
                [it.observed_at for it in timeline.of_kind("encounter")],
            )
            positive = [at for at in starts if record.has_distress(at)]
            flags = sum(
                int((record.features(at, EVER, None, {}, use_race=True).arrays["inputs"] == 1).sum()) for at in starts
            )
            counts.update(
                patients=1,
                encounters=len(starts),
                flags=flags,
                positive_encounters=len(positive),
                positive_patients=bool(positive),
            )
            if positive and counts["positive_patients"] <= 5:
                print(f"{timeline.person.name}, positive at {iso(positive[0])[:10]}")
                near = (
                    it
                    for it in timeline.facts
                    if it.groups & phenotype.GROUPS and abs(it.observed_at - positive[0]) <= 181 * DAY
                )
                first = {
                    (it.kind, it.term.display or it.term.coding.code, it.encounter): it for it in reversed(list(near))
                }
                print(
                    *(
                        f"  {iso(it.observed_at)[:10]} {kind} {name}"
                        for (kind, name, _), it in list(first.items())[::-1][:8]
                    ),
                    sep="\n",
                )
    return dict(sorted(counts.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    folder = parser.parse_args().data
    names = ("mimic-iv-demo/fhir", "synthea-bundles", "synthea-bulk-10")
    print(json.dumps({str(folder): survey(folder)} if folder else {name: survey(data_folder(name)) for name in names}))
