"""The devices that this process uses."""

import time
from collections.abc import Callable

from memwatch.alerting.events import DeviceRead, Event
from memwatch.faults import Faults
from memwatch.memory import HOST, DeviceReading, Memory
from memwatch.probes.backend import Backend, DeviceProbe


class Devices:
    """For the job's own threads: the allocator's mutex may be held by one of them while it waits for the GIL."""

    def __init__(
        self, backend: Backend, submit: Callable[[Event], None], faults: Faults, on_found: Callable[[], None]
    ) -> None:
        self.backend = backend
        self.probes: list[DeviceProbe] = []  # only ever appended to, so any thread may go through it
        self._submit, self._on_found = submit, on_found
        self._guard = faults.guard(f"sampling {backend.name}")

    @property
    def main_memory(self) -> Memory:
        """Where the model is."""
        return self.probes[0].device.memory if self.probes else HOST

    def refresh(self) -> dict[Memory, DeviceReading]:
        """Looks for new devices, and reads each without disturbing the measurement of the open interval."""
        return self._guard.run(self._refresh) or {}

    def _refresh(self) -> dict[Memory, DeviceReading]:
        known = {probe.device.memory for probe in self.probes}
        found = [self.backend.probe(memory) for memory in self.backend.devices_in_use() if memory not in known]
        readings: dict[Memory, DeviceReading] = {}
        for probe in (*self.probes, *found):
            readings[probe.device.memory] = reading = probe.peek()
            self._submit(DeviceRead(probe.device, reading, probe.ceiling(), time.monotonic()))
        if found:
            self.probes += found
            self._on_found()
        return readings
