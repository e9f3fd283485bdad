"""Real serial troponins through the whole service: python-hl7 sends them, and hl7apy checks each instruction.

The shipped starter was trained on hospital B, so on that file this checks the path and not the model.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import hl7
from hl7.client import MLLPClient
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

from benchmarks.troponins import OVER_RANGE, data_folder, messages, read_samples
from tests.processes import run, serve, settled
from wardwire.simulator import receivers


def measure(path: Path) -> dict[str, object]:
    samples, instructions = read_samples(path), []
    feed = list(messages(samples))
    with tempfile.TemporaryDirectory() as folder, receivers.lis(instructions.append) as lis:
        run("init", folder, "--timezone", "UTC", "--test", "--lis", lis)
        with serve(Path(folder), "--clock", "messages") as server, MLLPClient("127.0.0.1", server.mllp_port) as client:
            started = time.perf_counter()
            accepted = sum(b"MSA|AA|" in client.send_message(raw.decode()) for raw in feed)
            settled(Path(folder))
            seconds = time.perf_counter() - started
    valid = sum(parse_message(it.decode(), validation_level=VALIDATION_LEVEL.STRICT).validate() for it in instructions)
    diluted = {hl7.parse(raw.decode())["ORC.F2"].removeprefix("P") for raw in instructions}
    repeats = [sample for sample in samples if sample.prior is not None]
    over = {sample.number for sample in repeats if sample.value >= OVER_RANGE}
    by_rule = {sample.number for sample in repeats if sample.prior >= OVER_RANGE}
    return {
        "messages": len(feed),
        "accepted": accepted,
        "seconds": round(seconds, 1),
        "instructions": len(instructions),
        "valid": valid,
        "repeat_samples": len(repeats),
        "over_range": len(over),
        "caught": len(diluted & over),
        "needless": len(diluted - over),
        "lowest_needless_ng_per_ml": min((it.value for it in samples if it.number in diluted - over), default=None),
        "rule_caught": len(by_rule & over),
        "rule_needless": len(by_rule - over),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data_folder("physionet-2019"))
    print(json.dumps(measure(parser.parse_args().data / "hospital_B.csv.gz")))
