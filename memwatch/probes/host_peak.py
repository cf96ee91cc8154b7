"""The host's transient memory during a stretch of work, without resetting the job's `ru_maxrss`."""

import threading
import time

from memwatch.probes.host import HostProbe

# Memory is touched at a few GiB a second, so a spike worth an alert lasts several of these.
_INTERVAL = 0.003


class HostPeak:
    """A thread samples RSS between `begin` and `end`, and sleeps otherwise."""

    def __init__(self) -> None:
        self._probe = HostProbe()
        self._start = self._highest = 0
        self._sampling = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._sample_while_asked, name="memwatch-peak", daemon=True)
        self._thread.start()

    def begin(self) -> None:
        self._start = self._highest = self._probe.rss() or 0
        self._sampling.set()

    def sample(self) -> None:
        self._highest = max(self._probe.rss() or 0, self._highest)

    def end(self) -> int | None:
        """Bytes above the start."""
        self._sampling.clear()
        self.sample()
        return self._highest - self._start if self._start else None

    def close(self) -> None:
        self._closed = True
        self._sampling.set()
        self._thread.join()
        self._probe.close()

    def _sample_while_asked(self) -> None:
        while self._sampling.wait() and not self._closed:
            time.sleep(_INTERVAL)
            self.sample()
