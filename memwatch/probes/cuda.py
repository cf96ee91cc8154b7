"""One CUDA device, as torch's allocator and the driver see it."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from memwatch.recording.model import Device
from memwatch.torch_private import allocator

if TYPE_CHECKING:
    from memwatch.probes.nvml import DriverView


class Reading(NamedTuple):
    start: int  # allocated at the previous reading
    allocated: int
    peak: int  # since the previous reading
    reserved: int
    split: int  # free pieces of blocks that are partly in use
    split_peak: int
    retries: int
    ooms: int


class DeviceProbe:
    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        properties = torch.cuda.get_device_properties(index)
        self.uuid, self.total = str(properties.uuid), properties.total_memory
        self.phase_peaks: dict[str, int] = {}
        self.limit: int = self.total
        self.driver: DriverView | None = None
        self.outside_torch: int | None = None
        self._take = allocator.shared_peaks().take
        self._earlier_peak = 0
        self.latest = Reading(0, 0, 0, 0, 0, 0, 0, 0)
        self.take()

    def take(self) -> Reading:
        stats, peak = self._take(self.index)
        if self._earlier_peak:
            peak, self._earlier_peak = max(peak, self._earlier_peak), 0
        split = stats["inactive_split_bytes"]["all"]
        figures = (
            self.latest[1],
            stats["allocated_bytes"]["all"]["current"],
            peak,
            stats["reserved_bytes"]["all"]["current"],
            split["current"],
            split["peak"],
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )
        self.latest = reading = tuple.__new__(Reading, figures)  # without the Python call of `Reading(...)`
        return reading

    def end_phase(self, phase: str) -> int:
        """Notes the peak since the previous phase ended; the next reading still covers it. Returns the level."""
        stats, self.phase_peaks[phase] = self._take(self.index)
        self._earlier_peak = max(self._earlier_peak, self.phase_peaks[phase])
        return int(stats["allocated_bytes"]["all"]["current"])

    def current(self) -> tuple[int, int]:
        """Allocated and reserved right now. Safe on any thread."""
        stats = allocator.stats(self.index)
        return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]

    def count_failures(self) -> None:
        """For a step that may never end."""
        stats = allocator.stats(self.index)
        self.latest = self.latest._replace(retries=stats["num_alloc_retries"], ooms=stats["num_ooms"])

    def set_driver_view(self, driver: "DriverView", reserved: int) -> None:
        """`reserved` is torch's at the same moment."""
        self.driver = driver
        self.outside_torch = None if driver.ours is None else max(0, driver.ours - reserved)
        self.limit = min(self.ceiling(), reserved + driver.free)

    def ceiling(self) -> int:
        return int(self.total * allocator.memory_fraction(self.index))

    def describe(self, peak: int | None, breakdown: dict[str, int]) -> Device:
        reading, driver = self.latest, self.driver
        return Device(
            name=self.name,
            uuid=f"GPU-{self.uuid}",
            allocated_bytes=reading.allocated,
            reserved_bytes=reading.reserved,
            peak_bytes=max(peak or 0, reading.peak),
            limit_bytes=self.limit,
            total_bytes=driver.total if driver else self.total,
            free_bytes=driver.free if driver else None,
            outside_torch_bytes=self.outside_torch,
            other_processes_bytes=driver.others if driver else None,
            fragmentation_ratio=reading.split / reading.reserved if reading.reserved else 0.0,
            retries=reading.retries,
            ooms=reading.ooms,
            breakdown=breakdown,
            phase_peaks=dict(self.phase_peaks),
        )
