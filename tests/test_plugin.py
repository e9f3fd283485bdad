"""The example plug-in, installed as a package of its own, goes the whole way."""

import os
import subprocess
import sys
from pathlib import Path
from random import Random

from tests.builders import obx, result
from tests.processes import run
from wardwire.api import Engine


def test_a_model_in_another_package_is_trained_checked_and_served(tmp_path, monkeypatch):
    source, packages, site = Path(__file__).parents[1] / "examples" / "plugin", tmp_path / "packages", tmp_path / "site"
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target", packages, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.syspath_prepend(packages)
    rng, history = Random(1), tmp_path / "history.hl7"
    with history.open("wb") as file:
        for number in range(1000):
            usual = rng.gauss(3.8, 0.5)
            for day in range(3):
                value, hours = round(rng.gauss(usual, 0.2), 2), number + 24 * day
                file.write(result(hours, obx(value), patient=str(number)))

    run("init", site, "--timezone", "UTC", "--test")
    for command in (["ingest", history], ["train", "potassium"], ["backtest", "potassium"]):
        done = run(*command, "--site", site)
    bundle = done.stdout.rpartition("bundle ")[2][:12]
    run("models", "promote", "potassium", bundle, "--site", site)
    assert "0 rules broken" in run("models", "check", "potassium", "--site", site).stdout

    with Engine(site, clock="messages") as engine:
        low, high = (engine.feed(result(999, obx(it), patient=f"N{it}")).results[0] for it in (3, 5))
    assert low.probability > 0.8 > 0.1 > high.probability
    assert low.resource["prediction"][0]["outcome"]["coding"][0]["code"] == "low-potassium"
