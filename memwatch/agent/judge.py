"""Feeds samples to the rules in batches, where caches are warm, and turns early warnings into alerts."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from operator import itemgetter

from memwatch.agent.alerts import AlertBook
from memwatch.agent.faults import Faults
from memwatch.agent.leaks import Leaks, Series
from memwatch.agent.memories import Memories
from memwatch.agent.pressure import Pressure
from memwatch.agent.spikes import Spikes
from memwatch.probes.cuda import DeviceProbe, Reading
from memwatch.rules.leak import Level, without_repeats
from memwatch.rules.spike import ShapeCost

# The shape; whether its cost is a usual one; the series and position; the devices; the host's levels; the host's cost;
# whether other threads' calls had a share in the cost.
Sample = tuple[ShapeCost, bool, Series | None, int, Sequence[Reading], tuple[int, int] | None, int | None, bool]
Levels = defaultdict[tuple[str, Series], list[Level]]


class Judge:
    def __init__(self, memories: Memories, leaks: Leaks, spikes: Spikes, alerts: AlertBook, faults: Faults) -> None:
        self.lock = threading.RLock()  # of the rules and alerts; never held during I/O of ours
        self.waiting: deque[Sample] = deque()
        self.steps = 0
        self.clock_offset = time.time() - time.perf_counter()
        self.leaks, self.spikes, self.pressure = leaks, spikes, Pressure(alerts)
        self._memories, self._faults = memories, faults
        self._judged_steps = 0
        self._file_backed: int | None = None

    def judge_on_training_thread(self) -> bool:
        """True if a diagnosis wants to be called again after the next step."""
        with self.lock:
            self.judge_waiting()
            return self.leaks.is_diagnosing() and bool(self._faults.attempt("leak diagnosis", self.leaks.diagnose))

    def judge_waiting(self) -> None:
        """The caller holds the lock."""
        if not self.waiting:
            return
        samples = [self.waiting.popleft() for _ in range(len(self.waiting))]
        now = time.time()
        self.clock_offset = now - time.perf_counter()
        first, self._judged_steps = min(self._judged_steps + 1, self.steps), self.steps
        levels: Levels = defaultdict(list)
        for number, device in enumerate(self._memories.devices):
            if seen := [(sample, sample[4][number]) for sample in samples if len(sample[4]) > number]:
                self._note_device(device, seen, levels, first, now)
        self._note_host(samples, levels, first, now)
        self._faults.attempt("the leak rule", self.leaks.observe, levels, self.steps)
        self._faults.attempt("the spike rule", self._observe_costs, samples)

    def restart(self) -> None:
        """Steps are counted from 1 again."""
        with self.lock:
            self.judge_waiting()
            self._memories.traces.clear()
            self.leaks.restart()
            self.steps = self._judged_steps = 0

    def _note_device(
        self, device: DeviceProbe, seen: list[tuple[Sample, Reading]], levels: Levels, first: int, now: float
    ) -> None:
        usual = []
        by_series: defaultdict[Series, list[Level]] = defaultdict(list)
        for (shape, counts, series, position, _, _, _, _), reading in seen:
            if counts:
                usual.append(reading)
            if series:
                by_series[series].append((position, reading[1], shape.size))
            if shape.evaluation and reading.peak > device.phase_peaks.get("evaluation", 0):
                device.phase_peaks["evaluation"] = reading.peak
        for name, every in by_series.items():
            levels[device.name, name] = without_repeats(every)
        _, held, peaks, *_ = zip(*map(itemgetter(1), seen), strict=True)
        self._memories.traces[device.name].add((first, self.steps, now, min(held), max(held), max(peaks)))
        if usual:
            self._faults.attempt("early warning", self.pressure.observe_device, device, usual, max(peaks), self.steps)

    def _note_host(self, samples: list[Sample], levels: Levels, first: int, now: float) -> None:
        held, resident, transient, largest = [], 0, 0, 0
        for shape, _, series, position, _, host, cost, _ in samples:
            if cost and cost > transient:
                transient = cost
            if host and series:
                levels["host", series].append((position, host[0], shape.size))
                held.append(host[0])
                resident, largest = host[1], max(largest, shape.size)
                last = series, position
        self.leaks.host_transient = max(self.leaks.host_transient, transient, 4 * largest)
        if held:
            if last[0] != "evaluation":
                levels["host", "resident"].append((last[1], resident, 0))
                if claims := self._memories.host.claims:
                    self.leaks.preallocation.observe(last[1], *claims)
                self.leaks.plans.observe(last[1], self.spikes.rule.distinct, self.spikes.convolution_passes)
            if self._file_backed is None or self.steps < 10:
                self._file_backed = max(0, (self._memories.host.rss() or 0) - resident)
            peak = max(resident, max(held) + transient) + self._file_backed
            self._memories.traces["host"].add((first, self.steps, now, min(held), max(held), peak))

    def _observe_costs(self, samples: list[Sample]) -> None:
        rule, devices = self.spikes.rule, self._memories.devices
        changed = False
        last: tuple[object, ...] = ()
        for shape, usual, _, _, readings, _, cost, shared in samples:
            counts = usual and not shared
            if readings and (shape, readings) == last and counts:  # as in most steps of a settled job
                changed |= rule.observe(shape, shape.latest)
                continue
            last = (shape, readings) if counts else ()
            for device, (start, allocated, peak, *_) in zip(devices, readings, strict=False):
                # What a training step leaves behind, such as optimizer state, is not its shape's doing.
                base = start if shape.evaluation else max(start, allocated)
                if cost is None or peak - base > cost:
                    cost, shape.memory, rule.level = peak - base, device.name, base
            if counts and readings and shape.cost is not None and (cost or 0) > 2 * (shape.latest or 0):
                self.spikes.note_jump(shape, cost or 0)
            changed |= rule.observe(shape, cost if counts else None)
        if changed or self.spikes.unexplained:
            self.spikes.update(self.steps)
