"""Commands, timed from start to exit, as are their peers."""

import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.troponins import data_folder
from tests.processes import COMMAND, new_site, run
from wardwire.adapters.files import find_files, read_file


def seconds(*command: object) -> float:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert done.returncode in (0, 1), done.stderr  # 1 says that some input was refused
    return round(time.perf_counter() - started, 2)


def _compared(ours: Callable[[], float], theirs: Callable[[], float]) -> dict:
    """The median of three turns each."""
    our_seconds, their_seconds = map(statistics.median, zip(*[(ours(), theirs()) for _ in range(3)], strict=True))
    return {"seconds": our_seconds, "peer_seconds": their_seconds, "ratio": round(their_seconds / our_seconds, 2)}


def ingest() -> dict:
    folder = data_folder("mimic-iv-demo") / "fhir"

    def ours() -> float:
        with tempfile.TemporaryDirectory() as scratch:
            site = new_site(Path(scratch) / "site")
            for path in (Path(__file__).parents[2] / "examples/mimic-iv/maps").glob("*.csv"):
                (site / "maps" / path.name).write_bytes(path.read_bytes())
            return seconds(*COMMAND, "ingest", folder, "--site", site)

    return _compared(ours, partial(seconds, *peers.command("fhir_resources", folder)))


def convert() -> dict:
    """The peer gets the messages already split from their files. The large input is the corpus ten times."""
    corpus, figures = data_folder("").parent / "corpus/hl7v2", {}
    messages = [
        it.raw.decode("latin-1")
        for path in find_files([corpus])[0]
        for it in read_file(path)
        if it.format == "hl7" and not it.problem
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(messages, file)
        file.flush()
        for times in (1, 10):
            figures[times * len(messages)] = _compared(
                partial(seconds, *COMMAND, "convert", *[corpus] * times),
                partial(seconds, *peers.command("python_hl7", "parse", file.name, times)),
            )
    return figures


def others() -> dict:
    """Seconds, by the number of simulated patients."""
    figures = {"help": seconds(*COMMAND, "--help")}
    for patients in (100, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            site, feed = new_site(Path(scratch) / "site"), Path(scratch) / "feed.hl7"
            feed.write_text(run("simulate", "--patients", patients).stdout)
            found = figures[patients] = {"messages": feed.read_text().count("MSH|")}
            (site / "maps/codes.csv").write_text("code,concept,unit\nK1,potassium,mmol/L\n")
            someone = re.findall(r"PID\|1\|\|(\d+)", feed.read_text())[-1]
            for name, arguments in {
                "score": ("score", feed),
                "ingest": ("ingest", feed),
                "maps_apply": ("maps", "apply"),
                "explain": ("explain", someone),
                "train_ileus": ("train", "ileus"),
                "backtest_ileus": ("backtest", "ileus"),
                "backtest_dilution": ("backtest", "dilution"),
            }.items():
                found[name] = seconds(*COMMAND, *arguments, "--site", site)
    return figures
