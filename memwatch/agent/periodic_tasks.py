"""Background work, each piece as often as the schedule says."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memwatch.faults import Guard
from memwatch.schedule import Periodic
from memwatch.threads import Flag, start_thread

_BEAT = 2.0  # waking up costs as much as most tasks, so the rare ones wake up together
_BURST_SECONDS = 0.05  # news comes in bursts
_RETRY_SECONDS = 1.0


class Task(NamedTuple):
    """One piece of background work."""

    guard: Guard
    run: Callable[[], Periodic | None]  # returns the row of the schedule that holds for it now, or None if it failed
    is_urgent: bool = False  # also runs on `wake`, and once more on `stop`


class PeriodicTasks:
    """A thread that the job never waits for, except for a bounded time at its end."""

    def __init__(self, name: str, tasks: Sequence[Task]) -> None:
        self._name, self._tasks = name, tasks
        self._woken = Flag()
        self._stopping = False
        self._thread: threading.Thread | None = None
        self.wake = self._woken.set

    def start(self) -> None:
        if self._thread is None and not self._stopping:
            self._thread = start_thread(self._name, self._run)

    def stop(self, seconds: float) -> bool:
        """False if it is stuck."""
        self._stopping = True
        self._woken.set()
        if self._thread is None:  # as when Python is exiting, and starts no more threads
            self._run_last()
            return True
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        due, born = dict.fromkeys(self._tasks, 0.0), time.monotonic()
        while not self._stopping:
            woken = self._woken.is_set
            self._woken.clear()
            for task in self._tasks:
                if not self._stopping and ((woken and task.is_urgent) or time.monotonic() >= due[task]):
                    began = time.thread_time()
                    pace, now = task.guard.run(task.run), time.monotonic()
                    rest = pace.rest(time.thread_time() - began, now - born) if pace else _RETRY_SECONDS
                    due[task] = now + rest - ((now + rest) % _BEAT if rest > _BEAT else 0)
            if not self._stopping and self._woken.wait(min(due.values()) - time.monotonic()) and not self._stopping:
                time.sleep(_BURST_SECONDS)
        self._run_last()

    def _run_last(self) -> None:
        for task in self._tasks:
            # Twice if need be: without it, a job that ended well would be taken for killed.
            if task.is_urgent and not task.guard.run_anyway(task.run):
                task.guard.run_anyway(task.run)
