"""Works out what a device holds outside torch's allocator, from readings that were not taken at the same moment."""

from collections import deque

from memwatch.memory import DeviceReading, DriverReading

_MOST_BOUNDS = 8


class OutsideTorch:
    """The driver is read on a thread that may not ask the allocator, so the cache's size then is only bracketed.

    If the cache stood still, the figures are exact. Otherwise each is a lower bound, and the highest of the last few
    is close: a cache is at its largest for most of a step.
    """

    def __init__(self) -> None:
        self._ours: deque[int] = deque(maxlen=_MOST_BOUNDS)
        self._everyones: deque[int] = deque(maxlen=_MOST_BOUNDS)

    @property
    def ours(self) -> int | None:
        """This process's context and libraries."""
        return max(self._ours, default=None)

    @property
    def everyones(self) -> int:
        """With other processes, and what the driver keeps for itself."""
        return max(self._everyones, default=0)

    def observe(self, before: DeviceReading, driver: DriverReading, after: DeviceReading) -> None:
        most_reserved = before.reserved + after.ever_reserved - before.ever_reserved
        if most_reserved < after.reserved:  # the job has reset the counter, or the allocator keeps none
            return
        is_exact = before.reserved == most_reserved == after.reserved
        if is_exact:
            self._ours.clear()
            self._everyones.clear()
        self._everyones.append(max(0, driver.total - driver.free - most_reserved))
        if driver.ours is not None and (is_exact or driver.ours > most_reserved):
            self._ours.append(max(0, driver.ours - most_reserved))
