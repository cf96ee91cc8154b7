"""The more expensive measurements, taken only on new shapes and on a rare sample of steps."""

from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from memwatch import schedule
from memwatch.agent.devices import Devices
from memwatch.alerting.events import Event, ShapeStudied, StepProfiled
from memwatch.diagnosis.breakdown import Breakdown
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.faults import Faults
from memwatch.memory import DeviceReading
from memwatch.phases import InputShape
from memwatch.probes.host_peak import HostPeak
from memwatch.torch_private.modules import compiled_frames
from memwatch.wording import MIB

# On the host a shape's cost is sampled this often, and then taken as known. A device's is read at every step.
READINGS_WANTED = 3
_HOST_PEAK_SECONDS = 100e-6  # what waking the sampling thread costs
_LEAST_RISE = 2 * MIB


class Measurement(NamedTuple):
    """The end of an interval that was looked at closely."""

    devices: Sequence[DeviceReading]
    host_cost: int | None
    is_typical: bool


class HostCost:
    """Samples the host's peak in an interval, for a model on the CPU."""

    def __init__(self, setting: float) -> None:
        self.is_sampling = False
        self._budget = schedule.SAMPLING_HOST_PEAKS.budget(setting)
        self._peak: HostPeak | None = None
        self._largest = 0

    def begin(self, shape: InputShape) -> None:
        if shape.size > self._largest or self._budget.allows():
            began, self._largest = perf_counter(), max(self._largest, shape.size)
            self._peak = self._peak or HostPeak()
            self._peak.begin()
            self.is_sampling = True
            self._budget.spend(2 * (perf_counter() - began) + _HOST_PEAK_SECONDS)

    def sample(self) -> None:
        if self._peak:
            self._peak.sample()

    def end(self, evaluation: bool) -> int | None:
        """What a training step keeps, such as optimizer state, is not its shape's doing."""
        self.is_sampling = False
        if self._peak is None or (above := self._peak.end()) is None:
            return None
        return above if evaluation else above - self._peak.kept

    def close(self) -> None:
        peak, self._peak, self.is_sampling = self._peak, None, False
        if peak:
            peak.close()


class ProfileTimer:
    """Says when a step is to be split into its parts: on the schedule, and when the level has risen to a new high.

    Such a rise may be the gradients and state of parameters that have begun to train, which is no leak.
    """

    def __init__(self) -> None:
        self.is_due = True
        self._born = perf_counter()
        self._next = 0.0
        self._rise_budget = schedule.PROFILING_A_RISE.budget()
        self._highest_level = self._first_use = self._fruitless = 0
        self._rise = 0  # that is being looked into
        self._other_rise = 0  # the last that was no first use

    def check(self, level: int) -> None:
        """`level` is after a training step, else 0."""
        rise, self._highest_level = level - self._highest_level, max(level, self._highest_level)
        is_familiar = self._other_rise / 2 < rise < 2 * self._other_rise  # as a leak's is, in every batch
        if rise >= _LEAST_RISE and not is_familiar and self._rise_budget.allows():
            self._rise = rise
        self.is_due = self._rise > 0 or perf_counter() >= self._next

    def done(self, cost: float, first_use: int, stepped: bool, is_settled: bool) -> None:
        if self._rise:
            self._fruitless = self._fruitless + stepped if first_use == self._first_use else 0
            if self._fruitless > 1:  # once proves nothing: the profile before may have found this first use
                self._other_rise = self._rise
            self._rise, self._first_use, self.is_due = 0, first_use, False
            self._rise_budget.spend(2 * cost)  # with the readings at each phase
        elif is_settled:
            now = perf_counter()
            self._next, self.is_due = now + schedule.PROFILING_A_STEP.rest(cost, now - self._born), False


class StepProfiler:
    """Runs the shape study, the host's sampling and the breakdown in those intervals that need them."""

    def __init__(
        self,
        devices: Devices,
        study: ShapeStudy,
        breakdown: Breakdown,
        submit: Callable[[Event], None],
        faults: Faults,
        setting: float,
    ) -> None:
        self.timer, self.wanted = ProfileTimer(), study.wanted
        self.shape: InputShape | None = None  # of the open interval, if it is being looked at
        self.wants_optimizers = False  # also after a profiled step has ended, since further optimizers step then
        self._devices, self._study, self._breakdown, self._submit = devices, study, breakdown, submit
        self._host = HostCost(setting)
        self._study_guard, self._breakdown_guard = faults.guard("studying shapes"), faults.guard("the breakdown")
        self._host_guard = faults.guard("sampling host peaks")
        self._intervals = self._step = self._compiled = 0
        self._host_cost: int | None = None
        self._study_is_due = self._is_studying = self._is_profiling = False

    def begin(self, shape: InputShape, step: int) -> None:
        if self.shape:  # an exception of the job's has cut the last one short, or another thread is just ending it
            self._end_host_cost(shape.evaluation)
            self._end_study()
            self.shape = None
        is_new, is_first, shape.was_seen = shape.readings < READINGS_WANTED, not shape.was_seen, True
        self._is_profiling = self.wants_optimizers = self.timer.is_due
        self._study_is_due = is_first or shape.inputs in self.wanted
        if self._is_profiling or self._intervals < READINGS_WANTED:
            self._devices.refresh()
        if is_new and not self._devices.probes:
            self._host_guard.run(self._host.begin, shape)
        if self._is_profiling or self._study_is_due or self._host.is_sampling or (is_new and self._devices.probes):
            self.shape, self._step, self._host_cost, self.wants_optimizers = shape, step, None, True
            self._intervals += 1
            self._compiled = compiled_frames()

    def call_began(self, model: Module) -> None:
        if self._study_is_due and self.shape:
            self._study_is_due, self._is_studying = False, True
            self._study_guard.run(self._study.begin, model, self.shape.inputs, self._step, self._devices.main_memory)
        elif self._is_studying:
            self._study_guard.run(self._study.call_began)

    def call_ended(self, evaluation: bool) -> None:
        if self._is_studying:
            self._study_guard.run_anyway(self._study.call_ended)
        if self._host.is_sampling:
            self._host_guard.run(self._host.sample)
            if evaluation and not torch.is_grad_enabled():  # what follows is the next batch's loading
                self._end_host_cost(evaluation)
        if self._is_profiling and not evaluation:
            self._breakdown_guard.run(self._breakdown.forward_ended, self._devices.probes)

    def optimizer_began(self, optimizer: Optimizer, in_interval: bool) -> None:
        self._breakdown.note_optimizer(optimizer)
        if in_interval and not self.shape:
            self.wants_optimizers = False
        if self._is_profiling:
            self._breakdown_guard.run(self._breakdown.backward_ended, self._devices.probes)

    def end(self, shape: InputShape, stepped: bool) -> Measurement:
        self._end_host_cost(shape.evaluation)
        self._end_study()
        probes = self._devices.probes
        if self._is_profiling and stepped:
            self._breakdown_guard.run(self._breakdown.optimizer_ended, probes)
        readings = tuple([probe.take() for probe in probes])
        self.wants_optimizers = self._is_profiling
        if self._is_profiling:
            self._end_profile(readings, stepped)
        # One-off costs: a compilation, cuDNN trying every engine, libraries loading.
        is_first_use = not shape.readings and self._devices.backend.searches_algorithms() if probes else False
        is_one_off = compiled_frames() != self._compiled or is_first_use or (not probes and self._intervals == 1)
        shape.readings += bool(probes) or self._host_cost is not None
        self.shape = None
        return Measurement(readings, self._host_cost, not is_one_off)

    def close(self) -> None:
        """Removes whatever has been installed in the job."""
        self._end_study()
        self._study_guard.run_anyway(self._study.close)
        self._host_guard.run_anyway(self._host.close)
        self.shape, self._is_profiling = None, False

    def _end_host_cost(self, evaluation: bool) -> None:
        if self._host.is_sampling:
            self._host_cost = self._host_guard.run_anyway(self._host.end, evaluation)

    def _end_study(self) -> None:
        if self._is_studying:
            self._study_guard.run_anyway(self._study.end)
            self._is_studying = False
            self._submit(ShapeStudied(self._study.convolution_passes))

    def _end_profile(self, readings: Sequence[DeviceReading], stepped: bool) -> None:
        began, self._is_profiling = thread_time(), False
        self._breakdown_guard.run(self._submit_profile, readings, stepped)
        first_use = sum(self._breakdown.first_use_bytes().values())
        self.timer.done(thread_time() - began, first_use, stepped, is_settled=self._intervals >= READINGS_WANTED)

    def _submit_profile(self, readings: Sequence[DeviceReading], stepped: bool) -> None:
        breakdown = self._breakdown
        phase_peaks = breakdown.interval_ended(readings, stepped)
        pinned = self._devices.backend.pinned_bytes() if readings else None
        self._submit(StepProfiled(breakdown.parts, phase_peaks, breakdown.first_use_bytes(), pinned))
