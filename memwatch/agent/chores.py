"""Background work, each piece as often as it asks for and, once the job is not young, its share of time allows."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memwatch.agent.faults import Faults

_LONGEST_REST = 15.0
_BEAT = 2.0  # waking up costs as much as most chores, so the rare ones wake up together


class Chore(NamedTuple):
    name: str
    work: Callable[[], float]  # returns the least seconds until it is wanted again
    share: float
    urgent: bool = False  # also runs on `wake`, and once more on `stop`


class Chores:
    """A thread that the job never waits for, except for a bounded time at its end."""

    def __init__(self, name: str, chores: Sequence[Chore], faults: Faults) -> None:
        self._chores, self._faults = chores, faults
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.start, self.wake = self._thread.start, self._woken.set

    def stop(self, seconds: float) -> bool:
        """False if it is stuck."""
        self._stopping = True
        self._woken.set()
        if self._thread.ident:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        due, born = dict.fromkeys(self._chores, 0.0), time.monotonic()
        while True:
            woken, last = self._woken.is_set(), self._stopping
            self._woken.clear()
            for chore in self._chores:
                if (chore.urgent and (woken or last)) or (time.monotonic() >= due[chore] and not last):
                    began = time.thread_time()
                    rest = self._faults.attempt(chore.name, chore.work) or _LONGEST_REST
                    now = time.monotonic()
                    earned = min((time.thread_time() - began) / chore.share, _LONGEST_REST, (now - born) / 4)
                    rest = max(rest, earned)
                    due[chore] = now + rest - (now + rest) % _BEAT * (rest > _BEAT)
            if last:
                return
            if not self._stopping and self._woken.wait(min(due.values()) - time.monotonic()) and not self._stopping:
                time.sleep(0.05)  # news comes in bursts
