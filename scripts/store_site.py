"""Store a small simulated site in fixtures/sites, with what it holds. Run it when a release changes a format."""

import json
import tempfile
from contextlib import closing
from pathlib import Path

from scripts.make_starters import spoken
from wardwire import __version__
from wardwire.api import Engine
from wardwire.engine import backups
from wardwire.engine.site import Site
from wardwire.engine.status import status
from wardwire.engine.store.audit import ACTOR
from wardwire.simulator import hospital

if __name__ == "__main__":
    ACTOR.set("fixture")
    path, events = (
        Path(__file__).parent.parent / "fixtures" / "sites" / __version__,
        hospital.simulate(cardiac=4, surgical=1, icu=1, eye=1, seed=1),
    )
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        Site.create(folder := Path(name), "UTC", is_test=True).close()
        (folder / "maps" / "codes.csv").write_text("code,concept\nK,potassium\n")
        with Engine(folder, clock="messages") as engine:
            results = [
                it
                for raw in (*spoken(events), b"not a message")
                for it in engine.feed(raw).results
                if it.reason is None
            ]
            timelines = {it: engine.timeline(it) for it in sorted({f"SIMHOSP|{event.patient.mrn}" for event in events})}
        with closing(Site.open(folder)) as site:
            backups.backup(site, Path(f"{path}.tar.gz"))
            counts = {it: status(site)[it] for it in ("received", "quarantined", "decisions", "deliveries", "models")}
    kept = {
        name: [[it[key] for key in ("kind", "concept", "value", "observed_at")] for it in facts]
        for name, facts in timelines.items()
    }
    expected = {"counts": counts, "results": list({it.model: it.id for it in results}.values()), "timelines": kept}
    Path(f"{path}.json").write_text(json.dumps(expected) + "\n")
