"""Mutation fuzzing of the readers, and of all that their output then goes through.

python -m tests.fuzzing hl7|fhir SECONDS [SEED]

It starts from simulated messages, and from the public files too if WARDWIRE_TEST_DATA is set.
"""

import faulthandler
import itertools
import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import msgspec

from tests import builders
from wardwire.adapters.fhir import reader as fhir
from wardwire.adapters.files import find_files, read_file
from wardwire.adapters.hl7v2 import reader as hl7
from wardwire.adapters.hl7v2.acks import ack_codes, read_ack, write_ack
from wardwire.adapters.hl7v2.batches import split_messages
from wardwire.adapters.hl7v2.header import peek
from wardwire.adapters.hl7v2.message import tokenize
from wardwire.adapters.sources import Sources
from wardwire.mappings.catalogue import Tables, shipped
from wardwire.mappings.mapper import Mapper
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.documents import fact_document
from wardwire.timeline.facts import Fact
from wardwire.timeline.history import History
from wardwire.timeline.identity import AsOf, Register
from wardwire.timeline.reading import Refusal
from wardwire.timeline.references import complete
from wardwire.timeline.registration import register_chart

HANG_SECONDS = 10
WORDS = [
    *'| ^ ~ \\ & "" \r \n \\X00\\ \\XFF\\ \\.br\\'.split(" "),
    *"MSH PID MRG OBX ORC OBR SPM PR1 RXA A40 A45 A37 A03 SN NM TS ED C W U".split(" "),
    *"0 -1 1e308 1e-999 9e99 NaN ٣ ² µ \0 <> >^ 120/80 1,000".split(" "),
    *"9999 0000 20260231 99991231235959 18000101000000+2359".split(" "),
    *(
        "2026-13",
        "2026-03-01T25:00:00Z",
        "8000-12-31T23:59:60-23:59",
        "2026-W10-1T00",
        "2026-03-01T00:00+99",
        "9" * 400,
    ),
    *("#", "#x", "urn:uuid:", "Patient/", "Patient?identifier=|", "Bundle", "Patient", "entered-in-error", "replaces"),
]


def seeds(kind, public=None):
    events = hospital.simulate(cardiac=1, surgical=1, seed=3)
    found = list({raw[:90] + raw[-9:]: raw for _, raw in hospital.speak(events, kind, DIALECTS["epic"])}.values())
    link = [{"type": "replaced-by", "other": {"reference": "Patient/p2"}}]
    found += [builders.merge(1, "A", "B")] if kind == "hl7" else [json.dumps(builders.patient(link=link)).encode()]
    folders = ["corpus/hl7v2"] if kind == "hl7" else ["data/vendor-sandbox-fhir", "data/mimic-iv-demo/fhir"]
    for path in find_files(Path(public) / it for it in folders)[0] if public else ():
        found += [item.raw for item in itertools.islice(read_file(path), 3) if len(item.raw) < 30_000]
    return found


def mutate_bytes(raw, rng, others):
    pieces = re.split(rb"([|^~\r\n\":,])", raw)
    for _ in range(rng.randint(1, 6)):
        at, other = rng.randrange(len(pieces)), rng.choice(others)
        start = rng.randrange(len(other))
        spliced = other[start : start + rng.randint(1, 300)]
        pieces[at] = rng.choice([rng.choice(WORDS).encode()] * 4 + [b"", spliced, pieces[at] * 50, rng.randbytes(2)])
    return b"".join(pieces)[: None if rng.random() < 0.95 else rng.randrange(len(raw))]


def mutate_json(raw, rng):
    document = json.loads(raw)
    slots, frontier = [], [document]
    while frontier:
        node = frontier.pop()
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            slots.append((node, key))
            frontier.append(node[key])
    for node, key in rng.sample(slots, min(len(slots), rng.randint(1, 4))):
        donor, donor_key = rng.choice(slots)
        copy = json.loads(json.dumps(donor[donor_key]))
        node[key] = rng.choice([rng.choice(WORDS)] * 5 + [copy] * 3 + [None, "", [], {}, 10**30, -1e308, True])
    return json.dumps(document).encode()


def digest(kind, raw, mapper, register, number):
    """Everything between the socket and the timeline, without the guards that would hide a fault."""
    if kind == "hl7":
        list(split_messages(raw.splitlines(keepends=True), 10**6))
        reading, msh = hl7.read(raw, Sources(), builders.T0 if number % 2 else None), peek(raw)
        for code in ack_codes(msh, reading.problems, "enhanced"):
            assert (
                tokenize(write_ack(msh, code, reading.problems, 0, False).decode("latin-1")).segments[1].get(1) == code
            )
        read_ack(raw, "1")
    else:
        reading = fhir.read(raw, Sources(), "fhir")
    referents = {referent.key: referent for referent in reading.referents}
    for chart in reading.charts:
        with suppress(Refusal):
            alias = register_chart(register, chart, AsOf(number, number), number).alias
            facts = [msgspec.structs.replace(complete(fact, referents), alias=alias) for fact in chart.facts]
            stored = msgspec.json.decode(msgspec.json.encode(facts), type=list[Fact])
            timeline = History(alias, register, stored, mapper).timeline()
            timeline.age_at(builders.T0)
            msgspec.json.encode([fact_document(alias, fact) for fact in timeline.facts])
    return reading.refused


def fuzz(kind, inputs, seed, keep_going):
    rng, runs, refused = Random(seed), 0, 0
    while keep_going(runs):
        if runs % 200 == 0:
            mapper, register = Mapper(Tables(shipped())), Register()
        raw = rng.choice(inputs)
        raw = mutate_json(raw, rng) if kind == "fhir" and rng.random() < 0.8 else mutate_bytes(raw, rng, inputs)
        try:
            refused += digest(kind, raw, mapper, register, runs)
        except Exception as error:
            error.add_note(f"input: {raw[:3000]!r}")
            raise
        runs += 1
    return runs, refused


def main(kind, seconds, seed="1"):
    deadline = time.monotonic() + float(seconds)

    def keep_going(runs):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        return time.monotonic() < deadline

    runs, refused = fuzz(kind, seeds(kind, os.environ.get("WARDWIRE_TEST_DATA")), int(seed), keep_going)
    print(json.dumps({"reader": kind, "seconds": float(seconds), "inputs": runs, "refused": refused}))


if __name__ == "__main__":
    main(*sys.argv[1:])
