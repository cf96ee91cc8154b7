"""The memories that this process uses (its devices, the host, its workers): their probes, limits and histories."""

import os
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from memwatch.agent.faults import Faults
from memwatch.probes.cgroup import Usage
from memwatch.probes.cuda import DeviceProbe
from memwatch.probes.host import HostProbe
from memwatch.recording.history import Trace
from memwatch.recording.model import Host
from memwatch.torch_private import allocator

_CUDA = "sampling CUDA"


class Memories:
    def __init__(self, faults: Faults) -> None:
        self.devices: list[DeviceProbe] = []  # only ever appended to, so that readings keep their positions
        self.traces: defaultdict[str, Trace] = defaultdict(Trace)
        self.host = HostProbe()
        self.host_usage: Usage | None = None
        self.workers: list[int] | None = None
        self.on_new_device: Callable[[], None] = lambda: None
        self._faults = faults

    def find_devices(self) -> None:
        self._faults.attempt(_CUDA, self._find_devices)

    def _find_devices(self) -> None:
        if torch.cuda.is_initialized() and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            self._faults.turn_off(_CUDA, "with PYTORCH_NO_CUDA_MEMORY_CACHING the allocator keeps no statistics")
        known = {device.index for device in self.devices}
        for index in allocator.devices_in_use():
            if index not in known:
                self.devices.append(DeviceProbe(index))
                self.devices[-1].limit = self.devices[-1].ceiling()
                self.on_new_device()

    def read_host(self) -> tuple[int, int] | None:
        return self._faults.attempt("sampling the host", self.host.read)

    def device(self, name: str) -> DeviceProbe | None:
        return next((device for device in self.devices if device.name == name), None)

    def room(self, memory: str) -> tuple[int | None, int | None]:
        """What is left beside the recent peak, and the limit."""
        if device := self.device(memory):
            peak = self.traces[memory].recent_peak(time.time()) or device.latest.peak
            return device.limit - peak, device.limit
        usage = self.host_usage
        return (usage.limit - usage.used, usage.limit) if usage else (None, None)

    def describe_host(self, breakdown: dict[str, int]) -> Host:
        rss, usage, workers = self.host.rss(), self.host_usage, self.workers
        peak = self.traces["host"].recent_peak(time.time())
        return Host(
            rss_bytes=rss,
            peak_bytes=rss and max(rss, peak or 0),
            pinned_bytes=self._faults.attempt("pinned memory", allocator.pinned_bytes) if self.devices else None,
            workers=None if workers is None else len(workers),
            workers_bytes=None if workers is None else sum(workers),
            used_bytes=usage.used if usage else None,
            limit_bytes=usage.limit if usage else None,
            breakdown=breakdown,
        )
