"""The service's log: a JSON object a line, unless a person is watching."""

import json
import logging
import sys
from datetime import UTC, datetime

from wardwire.engine.faults import describe


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Only our own messages are known to hold no patient data. A library's arguments, and any exception's text, may.
        is_ours = record.name.startswith("wardwire")
        message = record.getMessage() if is_ours else str(record.msg).partition("\n")[0].partition("(")[0][:80]
        if record.exc_info and record.exc_info[1]:
            message += f": {describe(record.exc_info[1])}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if sys.stderr.isatty():
            return f"{time} {record.levelname} {message}"
        return json.dumps({"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message})


def start_log() -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    (ours := logging.getLogger("wardwire")).setLevel(logging.INFO)
    return ours
