"""What the driver says of a GPU. Calls can hang, so they belong on a thread that nothing waits for."""

import os
from contextlib import suppress
from typing import Any

import pynvml

from memwatch.memory import DriverReading


class Nvml:
    """A `Driver`."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._handles: dict[str, Any] = {}

    def read(self, uuid: str) -> DriverReading:
        """By UUID, because NVML ignores CUDA_VISIBLE_DEVICES."""
        if uuid not in self._handles:
            try:
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            except pynvml.NVMLError:
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
        memory = pynvml.nvmlDeviceGetMemoryInfo(self._handles[uuid])
        used: dict[int, int] = {}
        with suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handles[uuid])
            used = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
        # In a container the list has the host's process ids. We use this GPU, so a lone entry is ours.
        ours = used.get(os.getpid()) or (sum(used.values()) if len(used) == 1 else None)
        return DriverReading(memory.total, memory.free, ours, None if ours is None else sum(used.values()) - ours)

    def close(self) -> None:
        pynvml.nvmlShutdown()
