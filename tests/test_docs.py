"""The manual's commands, settings, links and names."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import typer

from wardwire.cli.main import app
from wardwire.engine.config import parse_config
from wardwire.engine.registry import installed_models
from wardwire.simulator import hospital
from wardwire.simulator.dialects import DIALECTS
from wardwire.timeline.instants import DAY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A service in the foreground would never end, so each is started behind and waited for.
SERVING = """
serve() {
    wardwire serve "$@" 2>serve.log &
    until grep -qs listening serve.log; do kill -0 $!; sleep 0.1; done
}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def having(*languages):
    pages = [page for page in PAGES if any(blocks(page, it) for it in languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda it: it.stem)


@having("sh", "python")
def test_a_pages_commands_run(page, tmp_path):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    story = hospital.simulate(cardiac=1100 if page.stem == "go-live" else 5, seed=5, start=hospital.START - 400 * DAY)
    (tmp_path / "history").mkdir()
    feed = hospital.speak(story, "hl7", DIALECTS["standard"], is_test=False)
    (tmp_path / "history/feed.hl7").write_bytes(b"\n".join(raw for _, raw in feed))
    script = re.sub(r"(?m)^wardwire (serve.*?)&?$", r"\1", "".join(blocks(page, "sh")))
    script += "".join(f"python -c {shlex.quote(it)}\n" for it in blocks(page, "python"))
    settings = {"WARDWIRE_LISTEN__MLLP_PORT": "0", "WARDWIRE_LISTEN__HTTP_PORT": "0"}
    settings["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with (log := tmp_path / "log").open("w") as output:
        command = ["bash", "-eo", "pipefail", "-c", SERVING + script]
        shell = subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | settings, stdout=output, stderr=output, process_group=0
        )
    try:
        assert shell.wait(300) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.stem)
def test_every_command_and_option_that_is_named_exists(page):
    for line in re.findall(r"(?m)(?:^|`)wardwire ([a-z][^`#|\n]*)", page.read_text()):
        command, words = typer.main.get_command(app), line.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {"--help", *(name for it in command.params for name in (*it.opts, *it.secondary_opts))}
        assert {word for word in words if word.startswith("--")} <= known, line


@having("toml")
def test_a_pages_settings_are_taken(page):
    for text in blocks(page, "toml"):
        if "source" in tomllib.loads(text):  # the columns of an extract, which its own page runs
            continue
        assert installed_models(parse_config(f'timezone = "UTC"\n{text}', page.name))


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.stem)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else ()
        assert not heading or heading in [it.lower().replace(" ", "-") for it in titles], (path, heading)


def test_each_hazard_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/safety.md").read_text()))
    defined = set(re.findall(r"def (test_\w+)", "".join(it.read_text() for it in (ROOT / "tests").glob("*.py"))))
    assert (len(named) > 20, named - defined) == (True, set())
