"""The host's transient memory during a stretch of work, without resetting the job's `ru_maxrss`."""

import threading
import time
from contextlib import suppress

from memwatch import schedule
from memwatch.interruptions import suppress_own
from memwatch.memory import HostReading
from memwatch.probes.host import HostProbe
from memwatch.threads import Flag, start_thread

# Memory is touched at a few GiB a second, so a spike worth an alert lasts several of these.
_INTERVAL = 0.003


class HostPeak:
    """A thread samples between `begin` and `end`, and sleeps otherwise.

    RSS misses what fits in freed heap, and the heap's own figures can take milliseconds, so both are used.
    """

    def __init__(self) -> None:
        self.kept = 0  # of the last stretch's peak, what was still held at its end
        self._probe = HostProbe()
        self._heap_budget = schedule.READING_THE_HEAP_FOR_A_PEAK.budget()
        self._start: HostReading | None = None
        self._highest = 0
        self._file_backed = 0
        self._sampling = Flag()
        self._closed = False
        self._thread: threading.Thread | None = None
        with suppress_own(RuntimeError):  # the main thread has ended, and the job's own calls of `sample` must do
            self._thread = start_thread("memwatch-peak", self._sample_while_asked)

    def begin(self) -> None:
        self._highest = 0
        self._start = self._probe.read()
        if self._start:
            self._file_backed = (self._probe.rss() or 0) - self._start.anonymous
            self._sampling.set()

    def sample(self, whatever_it_costs: bool = True) -> None:
        start = self._start
        if start is None:
            return
        if whatever_it_costs or self._heap_budget.allows():
            began = time.thread_time()
            now = self._probe.read() or start
            self._heap_budget.spend(time.thread_time() - began)
            growth = max(now.held - start.held, now.anonymous - start.anonymous)
        else:
            growth = (self._probe.rss() or 0) - self._file_backed - start.anonymous
        if start is self._start:  # the thread may have been overtaken by the next stretch
            self._highest = max(growth, self._highest)

    def end(self) -> int | None:
        """Bytes above the start."""
        self._sampling.clear()
        start, self._start = self._start, None
        if start is None:
            return None
        now = self._probe.read() or start
        self.kept = max(0, now.held - start.held)
        return max(self._highest, self.kept, now.anonymous - start.anonymous)

    def close(self) -> None:
        self._closed = True
        self._sampling.set()
        if self._thread:
            self._thread.join()
        self._probe.close()

    def _sample_while_asked(self) -> None:
        while self._sampling.wait() and not self._closed:
            time.sleep(_INTERVAL)
            with suppress(OSError):  # the job's own thread reads the same files, and tells of a lasting fault
                self.sample(whatever_it_costs=False)
