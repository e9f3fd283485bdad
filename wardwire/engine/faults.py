"""Describing our own faults without the patient data that an exception's text may hold."""

import sqlite3
import traceback
from pathlib import Path


def describe(error: BaseException) -> str:
    from sqlalchemy.exc import OperationalError  # here, so that `convert` need not load SQLAlchemy

    if isinstance(cause := error.__cause__, sqlite3.OperationalError):
        return f"the database said: {cause}"  # such as "database or disk is full"
    if isinstance(error, OperationalError):  # PostgreSQL's own words may quote a row
        return f"the database cannot be used: {type(error.orig).__name__}"
    frames = traceback.extract_tb(error.__traceback__)
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
    return f"{type(error).__name__} at {where}"
