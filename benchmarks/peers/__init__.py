"""Programs that we are compared with. They run in an environment of their own, which is made on first use."""

import json
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_ROOT = _HERE.parent.parent


def command(script: str, *arguments: object) -> list[str]:
    subprocess.run(["make", "--silent", ".venv-peers/installed"], cwd=_ROOT, check=True, stdout=sys.stderr)
    return [str(_ROOT / ".venv-peers/bin/python"), "-P", str(_HERE / f"{script}.py"), *map(str, arguments)]


def run(script: str, *arguments: object) -> dict:
    """The JSON that it prints last."""
    done = subprocess.run(command(script, *arguments), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"the peer {script} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
