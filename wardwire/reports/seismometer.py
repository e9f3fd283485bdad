"""A backtest's predictions and outcomes, as a folder that Epic's seismometer can open."""

import hashlib
import hmac
import json
from collections.abc import Sequence
from pathlib import Path

from wardwire.engine.cases import Case
from wardwire.models.evaluation import Json
from wardwire.spreadsheets import write_sheet
from wardwire.timeline.instants import iso


def export(folder: Path, report: Json, cases: Sequence[Case], secret: bytes) -> None:
    """Patients get pseudonyms. Times are real, so the files are still patient data."""
    strata = list(dict.fromkeys(kind for case in cases for kind in case.strata))
    predictions, events = [], {}
    for case in cases:
        decision = case.decision
        who = (
            "p" + hmac.new(secret, case.patient.encode(), hashlib.sha256).hexdigest()[:16],
            "e" + decision.episode[:16],
        )
        score = round(getattr(decision.result, "probability", 0), 6)
        predictions.append(
            (*who, iso(decision.decided_at)[:19], score, int(decision.is_alert), *map(case.strata.get, strata))
        )
        # Dated at the close of the window, which is after every prediction of the episode.
        happened = int(bool(case.outcome and case.outcome.happened))
        events[who] = (*who, "Outcome", iso(max(case.closes_at, decision.expires_at))[:19], happened)
    tables: dict[str, tuple[Sequence[str], Sequence[Sequence[object]]]] = {
        "predictions.csv": (("Id", "Episode", "Time", "Score", "Alert", *strata), predictions),
        "events.csv": (("Id", "Episode", "Type", "EventTime", "Value"), list(events.values())),
    }
    for name, (columns, rows) in tables.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            write_sheet(file, columns, rows)
    usage = {"entity_id": "Id", "context_id": "Episode", "primary_output": "Score", "primary_target": "Outcome"}
    cohorts = [{"source": kind} for kind in strata]
    outcome = {"source": "Outcome", "display_name": "Outcome", "usage": "target"}
    paths = {"prediction_path": "predictions.csv", "event_path": "events.csv", "metadata_path": "metadata.json"}
    types = {"Id": "object", "Episode": "object", "Time": "datetime64[ns]", "Score": "float64"}
    # JSON is also YAML.
    documents = {
        "config.yml": {
            "other_info": {"data_dir": ".", "info_dir": "outputs", "usage_config": "usage_config.yml"}
            | {"prediction_definition": "dictionary.yml", "event_definition": "dictionary.yml"}
            | paths
        },
        "usage_config.yml": {"data_usage": usage | {"predict_time": "Time", "cohorts": cohorts, "events": [outcome]}},
        "dictionary.yml": {
            "predictions": [{"name": name, "dtype": dtype} for name, dtype in types.items()],
            "events": [{"name": "Outcome", "dtype": "int"}],
        },
        "metadata.json": {"modelname": f"{report['model']} {report['bundle']}", "thresholds": [report["threshold"]]},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1) + "\n", "utf-8")
