"""`kill -9` at random moments under load, on SQLite and on two nodes of PostgreSQL, against an undisturbed run.

`lost` counts acknowledged messages that are not in the journal, and decisions that were not made or not delivered.
`duplicated` counts messages, decisions and results beyond the undisturbed run's. A delivery that a kill interrupts is
made again byte for byte, under the same id; those are counted as `repeated`.
"""

import argparse
import json
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random

import msgspec
from sqlalchemy import select

from tests import postgresql
from tests.processes import Wire, new_site, serve, settled
from wardwire.engine.charts import read_history
from wardwire.engine.site import Site
from wardwire.engine.store import tables
from wardwire.simulator import hospital, receivers
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.documents import fact_document
from wardwire.timeline.results import Decision


def gist(letter: bytes) -> str:
    """Without its ids, which differ from site to site."""
    return re.sub(r"\b[0-9a-f]{20,32}\b", "ID", letter.decode())


class Node:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name, self._stack, self.wire = folder, name, ExitStack(), None

    def restart(self) -> None:
        self.close()
        self.server = self._stack.enter_context(serve(self._folder, "--clock", "messages", log=f"{self._name}.log"))
        self.wire = self._stack.enter_context(Wire(self.server.mllp_port))

    def close(self) -> None:
        self._stack.close()


def run(folder: Path, feed: list[bytes], patients: list[str], kills: int, database: str) -> dict:
    rng, delivered, acked = Random(kills), [], 0
    with ExitStack() as stack:
        lis, fhir_url = (
            stack.enter_context(receivers.lis(delivered.append)),
            stack.enter_context(receivers.fhir_server(delivered.append)),
        )
        new_site(folder, lis=lis, fhir_url=fhir_url, database=database)
        nodes = [stack.enter_context(closing(Node(folder, name))) for name in ("ab" if database else "a")]
        for node in nodes:
            node.restart()
        for left in range(kills, -1, -1):
            victim, timer = rng.choice(nodes), None
            kill_at = acked + rng.randint(0, 2 * (len(feed) - acked) // (left + 2))
            with suppress(OSError):
                while acked < len(feed):
                    if left and not timer and acked >= kill_at:
                        (timer := threading.Timer(rng.uniform(0, 0.01), victim.server.process.kill)).start()
                    assert "MSA|AA|" in rng.choice(nodes).wire.exchange(feed[acked])
                    acked += 1
            if left:
                timer.join() if timer else victim.server.process.kill()
                assert victim.server.process.wait() == -9
                victim.restart()
        settled(folder)
    with closing(Site.open(folder)) as site, site.database.read() as connection:
        made = [msgspec.json.decode(it, type=Decision) for it in connection.scalars(select(tables.decision.c.body))]
        return {
            "messages": Counter(connection.scalars(select(tables.journal.c.raw))),
            "decisions": Counter((it.model, it.person.name, it.due_at, it.result) for it in made),
            "timelines": [
                [fact_document(name, it) for it in read_history(site, name).timeline().facts] for name in patients
            ],
            "results": Counter(map(gist, set(delivered))),
            "repeated": len(delivered) - len(set(delivered)),
            "acked": acked,
        }


def trial(kills: dict[str, int], patients: int) -> dict:
    """`kills` is by database: a PostgreSQL URL, or "" for SQLite."""
    events = hospital.simulate(cardiac=3 * patients, surgical=patients, icu=patients, seed=5)
    feed = [raw for _, raw in hospital.speak(events, "hl7", DIALECTS["standard"])]
    names, figures = sorted({f"SIMHOSP|{it.patient.mrn}" for it in events}), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        calm, are_equal = run(Path(scratch) / "calm", feed, names, 0, ""), True
        for number, (database, total) in enumerate(kills.items()):
            found = run(Path(scratch) / str(number), feed, names, total, database)
            for name, (one, other) in {"lost": (calm, found), "duplicated": (found, calm)}.items():
                for kind in ("messages", "decisions", "results"):
                    figures[name] += (surplus := one[kind] - other[kind]).total()
                    sys.stderr.writelines(f"{name} among {kind}: {it}\n" for it in surplus)
            figures.update(
                {"kills": total, "kills_postgresql" if database else "kills_sqlite": total}
                | {"acked": found["acked"], "results": found["results"].total(), "repeated": found["repeated"]}
            )
            are_equal &= found["timelines"] == calm["timelines"] and calm["messages"] == Counter(feed)
    return dict(figures) | {"timelines_equal": are_equal}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, nargs=2, default=(200, 50), metavar=("SQLITE", "POSTGRESQL"))
    kills, started = parser.parse_args().kills, time.monotonic()
    with postgresql.cluster() as cluster:
        figures = trial({"": kills[0], cluster.new_database(): kills[1]}, patients=max(kills[0] // 4, 4))
    print(json.dumps(figures | {"seconds": round(time.monotonic() - started)}))
