"""Describing our own faults without the patient data that an exception's text may hold."""

import sqlite3
import traceback
from pathlib import Path

from sqlalchemy.exc import InterfaceError, InternalError, OperationalError


def describe(error: BaseException) -> str:
    if isinstance(cause := error.__cause__, sqlite3.OperationalError):
        return f"the database said: {cause}"  # such as "database or disk is full"
    if isinstance(error, OperationalError):  # PostgreSQL's own words may quote a row
        return f"the database cannot be used: {type(error.orig).__name__}"
    frames = traceback.extract_tb(error.__traceback__)
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
    return f"{type(error).__name__} at {where}"


def is_outage(error: BaseException) -> bool:
    """Whether the database is full, locked, damaged or gone, which is no fault of the message in hand."""
    is_too_long = str(getattr(error.__cause__, "sqlstate", "")).startswith("54")
    is_damaged = type(error.__cause__) is sqlite3.DatabaseError
    return is_damaged or (isinstance(error, OperationalError | InterfaceError | InternalError) and not is_too_long)
