"""Prints one line of JSON for each part. Run it on a quiet machine."""

import argparse
import json

from benchmarks.speed import commands, growth, listeners, rounds

PARTS = {
    "mllp": listeners.mllp,
    "dilution": listeners.dilution,
    "ingest": commands.ingest,
    "convert": commands.convert,
    "round": rounds.ileus_round,
    "growth": growth.growth,
    "start": listeners.start,
    "http": listeners.http,
    "postgresql": listeners.on_postgresql,
    "commands": commands.others,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
for name in parser.parse_args().parts:
    print(json.dumps({"part": name} | PARTS[name]()), flush=True)
