"""Who read which patient, and who changed what."""

import getpass
import os
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, insert, select

from wardwire.engine.clock import wall_time
from wardwire.engine.store.tables import audit
from wardwire.timeline.instants import iso

ACTOR: ContextVar[str] = ContextVar("actor", default="")  # set for each HTTP request


def actor() -> str:
    """The token's name, or else the operating system's account."""
    account = f"uid {os.getuid()}" if hasattr(os, "getuid") else ""
    with suppress(KeyError, OSError):  # a container's user may have no name
        account = getpass.getuser()
    return ACTOR.get() or account


def record(connection: Connection, action: str, *patients: object, detail: str = "") -> None:
    row = {"at": wall_time(), "actor": actor(), "action": action, "detail": detail.replace("\0", "")}
    connection.execute(insert(audit), [row | {"patient": str(it)} for it in dict.fromkeys(patients or [""])])


def latest(connection: Connection, most: int, patients: list[str] | None = None) -> list[dict[str, Any]]:
    query = select(audit).where(*([] if patients is None else [audit.c.patient.in_(patients)]))
    rows = connection.execute(query.order_by(audit.c.id.desc()).limit(most)).all()[::-1]
    return [
        {"at": iso(it.at), "who": it.actor, "action": it.action, "patient": it.patient, "detail": it.detail}
        for it in rows
    ]
