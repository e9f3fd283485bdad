"""Running a model's code so that it cannot hold up the feed for ever."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]


class Hung(Exception):
    def __init__(self, model: str) -> None:
        self.model = model


class Watchdog:
    """A review touches no store, so one that is given up on can be left to end by itself, or never."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._jobs: SimpleQueue[_Job | None] | None = None

    def call(self, model: str, work: Callable[[], T]) -> T:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            self._thread = threading.Thread(target=_run, args=(self._jobs,), name="models", daemon=True)
            self._thread.start()
        done = Future[T]()
        self._jobs.put((work, done))
        try:
            done.exception(self._seconds)
        except TimeoutError:
            self.close()
            # This ends a loop in Python, which would otherwise take half of the interpreter from now on.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            raise Hung(model) from None
        return done.result()

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None


def _run(jobs: SimpleQueue[_Job | None]) -> None:
    for work, done in iter(jobs.get, None):
        try:
            done.set_result(work())
        except (Exception, SystemExit) as error:
            done.set_exception(error)
