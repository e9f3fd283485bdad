"""The real engine and a real database, in this process, on a clock that the test sets."""

import json
from collections import defaultdict

import hl7
from sqlalchemy import select

from tests.builders import T0, at, encoded
from wardwire.adapters.files import Item
from wardwire.adapters.outbound import Receipt
from wardwire.engine import repairs
from wardwire.engine.charts import read_history
from wardwire.engine.clock import Clock
from wardwire.engine.courier import Courier
from wardwire.engine.importing import ingest
from wardwire.engine.intake import Intake, admit
from wardwire.engine.site import Site
from wardwire.engine.status import status
from wardwire.engine.store import decisions, tables
from wardwire.engine.worker import Worker
from wardwire.timeline.identity import EVERYTHING, AsOf
from wardwire.timeline.instants import SECOND


class HandClock(Clock):
    time = T0

    def now(self):
        return self.time


class Mailbox:
    def __init__(self):
        self.letters = []

    def send(self, payload, *, in_doubt=False):
        self.letters.append(payload)
        return Receipt("accepted")

    def close(self):
        pass


class Ward:
    def __init__(self, folder, settings="", *, is_test=True, maps=None, database=""):
        Site.create(
            folder, "UTC", is_test=is_test, fhir_url="http://127.0.0.1:1/fhir", lis="127.0.0.1:1", database=database
        ).close()
        for name, text in (maps or {}).items():
            (folder / "maps" / name).write_text(text, "utf-8")
        self.folder, self.clock, self.site = folder, HandClock(), None
        self.boxes = defaultdict(Mailbox)
        self.lis, self.ehr = self.boxes["lis"], self.boxes["fhir"]
        self.restart(settings)

    def restart(self, more_settings=""):
        self.close()
        with (self.folder / "wardwire.toml").open("a") as file:
            file.write(f"\n{more_settings}\n")
        self.site = Site.open(self.folder)
        names = ["lis", *self.site.config.routes]
        self.intake, self.worker = Intake(self.site, self.clock), Worker(self.site, self.clock, names)
        self.couriers = [Courier(self.site.database, name, self.boxes[name], self.clock) for name in names]

    def close(self):
        for part in (self.worker, *self.couriers, self.site) if self.site else ():
            part.close()

    def sent_to(self, destination):
        return [json.loads(letter) for letter in self.boxes[destination].letters]

    def accept(self, hours, *items, source="fhir", request=""):
        """Journal, as a listener would, without working on it."""
        self.clock.time = at(hours)
        arrivals = [self.intake.receive(Item(*encoded(item)), source, request) for item in items]
        with self.site.database.write() as connection:
            admit(connection, arrivals)
        return [reading for _, reading in arrivals]

    def feed(self, hours, *items, deliver=True, **options):
        readings = self.accept(hours, *items, **options)
        self.worker.drain()
        # Long enough for the schedule to stop waiting for the rest of a late sender's queue.
        self.clock.time += 11 * SECOND
        self.worker.drain()
        if deliver:
            self.deliver()
        return readings

    def wait_until(self, hours, deliver=True):
        self.feed(hours, deliver=deliver)

    def deliver(self):
        for courier in self.couriers:
            while courier.step():
                pass

    def ingest(self, *items, source="fhir"):
        problems = []
        ingest(self.site, [Item(*encoded(it)) for it in items], source, lambda _, problem: problems.append(problem))
        return problems

    def timeline(self, name="GENHOSP|1001", hours=None):
        return read_history(self.site, name).timeline(EVERYTHING if hours is None else AsOf(at(hours)))

    def facts(self, kind="observation", name="GENHOSP|1001", hours=None):
        return self.timeline(name, hours).of_kind(kind)

    def values(self, name="GENHOSP|1001", hours=None):
        return [fact.value for fact in self.facts("observation", name, hours)]

    def status(self):
        return status(self.site)

    def held(self):
        return [str(problem) for _, problems in repairs.quarantined(self.site) for problem in problems]

    def logged(self):
        """Each decision, with its features."""
        with self.site.database.read() as connection:
            ids = set(connection.scalars(select(tables.decision.c.id)))
            return [it[1:] for it in sorted(row for name in ids for row in decisions.with_id(connection, name))]

    def decisions(self):
        return [decision for decision, _ in self.logged()]

    @property
    def assessments(self):
        return self.sent_to("fhir")

    @property
    def instructions(self):
        """Each as its placer number and TCD-2."""
        messages = [hl7.parse(letter.decode()) for letter in self.lis.letters]
        return [(str(it.segment("ORC")[2]), str(it.segment("TCD")[2])) for it in messages]
