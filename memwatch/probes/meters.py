"""Reads any memory of this process in one way, for diagnoses."""

from typing import Protocol

from memwatch.memory import DeviceMemory, Memory
from memwatch.probes.backend import Allocated
from memwatch.probes.cuda import BACKENDS
from memwatch.probes.host import HostProbe
from memwatch.probes.host_peak import HostPeak


class Meter(Protocol):
    """Its figures are only for comparing with each other."""

    def level(self) -> int:
        """Rises with any leak."""

    def peak_since_last(self) -> int:
        """The first call gives the present figure."""

    def close(self) -> None: ...


class DeviceMeter:
    """Asks the allocator, and resets nothing."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory, self._backend = memory, BACKENDS[memory.backend]
        self._last: Allocated | None = None

    def level(self) -> int:
        return self._backend.allocated(self._memory).current

    def peak_since_last(self) -> int:
        now = self._backend.allocated(self._memory)
        last, self._last = self._last or now, now
        # The peak counter is exact while it rises. Below it, what was allocated meanwhile is an upper bound.
        return min(now.peak, last.current + now.ever - last.ever)

    def close(self) -> None:
        pass


class HostMeter:
    """Samples on a thread, once it has been asked for a peak."""

    def __init__(self) -> None:
        self._host = HostProbe()
        self._peak: HostPeak | None = None
        self._last = self._host.rss() or 0

    def level(self) -> int:
        reading = self._host.read()
        return reading.held + reading.anonymous if reading else 0  # either may miss a leak

    def peak_since_last(self) -> int:
        self._peak = self._peak or HostPeak()
        top = self._last + (self._peak.end() or 0)
        self._last = self._host.rss() or 0
        self._peak.begin()
        return top

    def close(self) -> None:
        if self._peak:
            self._peak.close()
        self._host.close()


def open_meter(memory: Memory) -> Meter:
    return DeviceMeter(memory) if isinstance(memory, DeviceMemory) else HostMeter()
