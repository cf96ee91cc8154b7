"""The slow sources, read in the background: workers, the host's limit, the driver, and a job that has no steps."""

import time
from typing import TYPE_CHECKING

from memwatch.agent.judge import Judge
from memwatch.agent.memories import Memories
from memwatch.probes.cgroup import HostLimit
from memwatch.probes.workers import WorkersProbe, child_pids
from memwatch.recording.model import KillCounter
from memwatch.rules.leak import Level

if TYPE_CHECKING:
    from memwatch.probes.nvml import Nvml

_IDLE_SECONDS = 6.0


class Surroundings:
    """Each `read_` method returns the seconds until it is wanted again."""

    def __init__(self, memories: Memories, judge: Judge) -> None:
        self.kill_counter: KillCounter | None = None
        self.has_steps = False
        self._memories, self._judge = memories, judge
        self._workers = WorkersProbe()
        self._limit: HostLimit | None = None
        self._nvml: Nvml | None = None
        self._born = time.monotonic()
        self._workers_level: Level | None = None  # read, and not yet judged

    def read_workers(self) -> float:
        pids = child_pids()
        self._memories.workers = sizes = self._workers.read(pids)
        with self._judge.lock:
            steps, total = self._judge.steps, sum(sizes)
            before = self._workers_level
            if sizes and not (before and before[0] == steps):
                self._workers_level = steps, total, 0
                self._memories.traces["workers"].add((steps, steps, time.time(), total, total, total))
                # Only once the job has gone on: workers that are exiting after its last step resolve nothing.
                if before and before[0] < steps:
                    self._judge.leaks.observe({("workers", "steps"): [before]}, steps)
        # A young job is read often, so that a short one is judged too.
        age = time.monotonic() - self._born
        return min(_IDLE_SECONDS, max(0.03, age / 200) if pids else max(0.5, age / 5))

    def read_host_limit(self) -> float:
        self._limit = self._limit or HostLimit()
        self._memories.host_usage = usage = self._limit.usage()
        self.kill_counter = self._limit.kill_counter()
        if usage is None:
            return _IDLE_SECONDS
        judge = self._judge
        with judge.lock:
            judge.pressure.observe_host(usage, judge.steps)
            judge.leaks.host_limit.observe(judge.steps, usage.used)
            is_leaking = judge.leaks.verdict("host") or judge.leaks.verdict("workers")
        return 0.5 if is_leaking or usage.used > usage.limit / 2 else _IDLE_SECONDS

    def read_by_the_clock(self) -> float:
        if self.has_steps:
            return 3600
        with self._judge.lock:
            self._memories.find_devices()
            levels = {device.name: device.take()[1:3] for device in self._memories.devices}
            if host := self._memories.read_host():
                levels["host"] = host
            second = round(time.monotonic() - self._born)
            for memory, (level, peak) in levels.items():
                self._memories.traces[memory].add((0, 0, time.time(), level, level, peak))
                self._judge.leaks.observe({(memory, "clock"): [(second, level, 0)]}, 0)
        return 1

    def read_driver(self) -> float:
        from memwatch.probes.nvml import Nvml  # a job on the CPU never needs it

        self._nvml = self._nvml or Nvml()
        for device in list(self._memories.devices):
            # The driver's figures are only comparable with torch's if the cache stood still meanwhile.
            for _ in range(3):
                before = device.current()[1]
                view = self._nvml.read(device.uuid)
                if device.current()[1] == before:
                    device.set_driver_view(view, before)
                    break
        return min(_IDLE_SECONDS, 0.1 + (time.monotonic() - self._born) / 4)

    def close(self) -> None:
        if self._nvml:
            self._nvml.close()
