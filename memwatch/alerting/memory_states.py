"""The level, peak and limit of each memory, as the evaluator knows them."""

from collections import deque
from collections.abc import Sequence

from memwatch.alerting.events import DriverRead
from memwatch.memory import DeviceIdentity, DeviceReading, DriverReading, Parts, Usage
from memwatch.recording.history import Trace
from memwatch.recording.model import Device, Host, KillCounter
from memwatch.rules.breakdown import device_breakdown, host_breakdown
from memwatch.rules.outside_torch import OutsideTorch

_MOST_UNMATCHED = 8


class MemoryState:
    """What all memories have."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.parts: Parts = {}  # as of the last profiled step

    @property
    def level(self) -> int | None:
        """What counts towards the limit between steps."""
        raise NotImplementedError

    @property
    def limit(self) -> int | None:
        raise NotImplementedError

    def headroom(self, now: float) -> int | None:
        """What is left beside the recent peak."""
        return None if self.level is None or self.limit is None else self.limit - self.level


class HostState(MemoryState):
    """This process on the host, under a limit that it shares."""

    def __init__(self) -> None:
        super().__init__()
        self.usage: Usage | None = None
        self.kill_counter: KillCounter | None = None
        self.rss: int | None = None
        self.pinned: int | None = None
        self.transient = 0  # the most that a step or its batch has taken

    @property
    def level(self) -> int | None:
        return self.usage.used if self.usage else None

    @property
    def limit(self) -> int | None:
        return self.usage.limit if self.usage else None

    def describe(self, workers: Sequence[int] | None, now: float) -> Host:
        return Host(
            rss_bytes=self.rss,
            peak_bytes=self.rss and max(self.rss, self.trace.recent_peak(now) or 0),
            pinned_bytes=self.pinned,
            workers=None if workers is None else len(workers),
            workers_bytes=None if workers is None else sum(workers),
            used_bytes=self.level,
            limit_bytes=self.limit,
            breakdown=host_breakdown(self.parts, self.rss),
        )


class WorkersState(MemoryState):
    """The DataLoader workers, which fill the host's limit."""

    def __init__(self, host: HostState) -> None:
        super().__init__()
        self.sizes: Sequence[int] | None = None
        self._host = host

    @property
    def level(self) -> int | None:
        return self._host.level

    @property
    def limit(self) -> int | None:
        return self._host.limit


class DeviceState(MemoryState):
    """One device. Until the job makes a step, only its driver is asked, and the figures are the driver's."""

    def __init__(self, device: DeviceIdentity) -> None:
        super().__init__()
        self.memory, self.uuid, self.total = device
        self.ceiling = self.total
        self.latest: DeviceReading | None = None
        self.driver: DriverReading | None = None
        self.has_steps = False
        self.outside_torch = OutsideTorch()
        self.phase_peaks: dict[str, int] = {}
        self.unmatched: deque[DriverRead] = deque(maxlen=_MOST_UNMATCHED)  # waiting for the allocator's next reading

    @property
    def level(self) -> int | None:
        return self.latest.allocated if self.latest else None

    @property
    def limit(self) -> int:
        """What torch's allocator can reach."""
        return min(self.ceiling, (self.driver.total if self.driver else self.total) - self.outside_torch.everyones)

    def headroom(self, now: float) -> int | None:
        if self.has_steps and self.latest:
            return self.limit - (self.trace.recent_peak(now) or self.latest.peak)
        return self.driver.free if self.driver else None

    def note_passing_reading(self, reading: DeviceReading) -> None:
        """In the middle of a step, or at the job's exit, only the counters say something of the job."""
        if self.latest and self.has_steps:
            reading = self.latest._replace(retries=reading.retries, ooms=reading.ooms)
        elif self.latest:
            reading = reading._replace(peak=max(reading.peak, self.latest.peak))
        self.latest = reading

    def match_driver(self, reading: DeviceReading, time: float) -> None:
        while self.unmatched and self.unmatched[0].time <= time:
            asked = self.unmatched.popleft()
            if asked.before:
                self.outside_torch.observe(asked.before, asked.reading, reading)

    def describe(self, now: float) -> Device:
        reading, driver, outside = self.latest, self.driver, self.outside_torch.ours
        recent_peak = self.trace.recent_peak(now) if self.has_steps else None
        return Device(
            name=self.memory.name,
            uuid=self.uuid,
            allocated_bytes=reading.allocated if reading else None,
            reserved_bytes=reading.reserved if reading else None,
            peak_bytes=max(recent_peak or 0, reading.peak) if reading else None,
            limit_bytes=self.limit if reading else None,
            total_bytes=driver.total if driver else self.total,
            free_bytes=driver.free if driver else None,
            outside_torch_bytes=outside,
            other_processes_bytes=driver.others if driver else None,
            fragmentation_ratio=reading.split / max(1, reading.reserved) if reading else None,
            retries=reading.retries if reading else None,
            ooms=reading.ooms if reading else None,
            breakdown=device_breakdown(self.parts, reading.allocated, reading.reserved, outside) if reading else {},
            phase_peaks=dict(self.phase_peaks),
        )
