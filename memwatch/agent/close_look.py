"""The dearer measurements, taken only on new shapes and on a rare sample of steps."""

from collections.abc import Sequence
from time import perf_counter, thread_time

import torch
from torch.nn import Module
from torch.optim import Optimizer

from memwatch.agent.faults import Faults
from memwatch.agent.memories import Memories
from memwatch.budget import Budget
from memwatch.diagnosis.breakdown import Breakdown
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.probes.cuda import Reading
from memwatch.probes.host_peak import HostPeak
from memwatch.rules.spike import ShapeCost
from memwatch.torch_private.modules import compiled_frames
from memwatch.wording import MIB

# On the host a shape's cost is sampled this often, and then taken as known. A device's is read at every step.
READINGS_WANTED = 3
STUDY = "studying shapes"
_BREAKDOWN = "the breakdown"
_HOST_PEAK = "sampling host peaks"
_HOST_PEAK_SECONDS = 100e-6  # what waking the sampling thread costs
_MOST_PROFILE_SECONDS = 30
_LEAST_RISE = 2 * MIB


class CloseLook:
    def __init__(
        self, memories: Memories, study: ShapeStudy, breakdown: Breakdown, faults: Faults, share: float
    ) -> None:
        self._memories, self._study, self._breakdown, self._faults = memories, study, breakdown, faults
        self.wanted = study.wanted
        self.profile_is_due = True
        self.just_profiled = False  # until the next segment, since further optimizers step after a step has ended
        self._budget = Budget(share / 2, savings=0.1)
        self._host_peak: HostPeak | None = None
        self._rise_budget = Budget(0.0002, savings=0.05)
        self._largest = self._highest_level = self._first_use = self._fruitless = 0
        self._rise = self._other_rise = 0  # the one that is being looked into, and the last that was no first use
        self._segments = 0
        self._next_profile = self._profile_rest = 0.0
        self._shape: ShapeCost | None = None
        self._step = self._compiled = 0
        self._host_cost: int | None = None
        self._study_due = self._studying = self._sampling = self._profiling = False

    def check_profile(self, now: float, level: int) -> None:
        """`level` is after a training step, else 0. A new high may be parameters that have begun to train."""
        self.profile_is_due = now >= self._next_profile
        rise, self._highest_level = level - self._highest_level, max(level, self._highest_level)
        is_familiar = self._other_rise / 2 < rise < 2 * self._other_rise  # as a leak's is, in every batch
        if rise >= _LEAST_RISE and not is_familiar and self._rise_budget.allows():
            self._rise = rise
        self.profile_is_due |= self._rise > 0

    def begin(self, shape: ShapeCost, step: int) -> bool:
        """False if there is nothing to look at in this segment."""
        now = perf_counter()
        is_new = shape.readings < READINGS_WANTED
        self._profiling, self.just_profiled = self.profile_is_due, False
        self._study_due = (is_new and shape.steps == 1) or shape.inputs in self.wanted
        if self._profiling or self._segments < READINGS_WANTED:
            self._memories.find_devices()
        self._sampling = is_new and not self._memories.devices and (shape.size > self._largest or self._budget.allows())
        if not (self._profiling or self._study_due or self._sampling or (is_new and self._memories.devices)):
            return False
        self._shape, self._step, self._host_cost = shape, step, None
        self._segments += 1
        self._compiled = compiled_frames()
        if self._sampling:
            self._largest = max(self._largest, shape.size)
            self._faults.attempt(_HOST_PEAK, self._begin_host_peak)
            self._budget.spend(2 * (perf_counter() - now) + _HOST_PEAK_SECONDS)
        return True

    def call_began(self, model: Module) -> None:
        if self._study_due and self._shape:
            self._study_due, self._studying = False, True
            memory = self._memories.devices[0].name if self._memories.devices else "host"
            self._faults.attempt(STUDY, self._study.begin, model, self._shape.inputs, self._step, memory)
        elif self._studying:
            self._faults.attempt(STUDY, self._study.call_began)

    def call_ended(self) -> None:
        if self._studying:
            self._faults.attempt(STUDY, self._study.call_ended)
        evaluation = bool(self._shape and self._shape.evaluation)
        if self._sampling and self._host_peak:
            self._faults.attempt(_HOST_PEAK, self._host_peak.sample)
            if evaluation and not torch.is_grad_enabled():  # what follows is the next batch's loading
                self._end_host_peak(evaluation)
        if self._profiling and not evaluation:
            self._faults.attempt(_BREAKDOWN, self._breakdown.forward_ended, self._memories.devices)

    def optimizer_began(self, optimizer: Optimizer, in_segment: bool) -> None:
        self._breakdown.note_optimizer(optimizer)
        self.just_profiled = self.just_profiled and not in_segment
        if self._profiling:
            self._faults.attempt(_BREAKDOWN, self._breakdown.backward_ended, self._memories.devices)

    def end(self, shape: ShapeCost, stepped: bool) -> tuple[Sequence[Reading], int | None, bool]:
        """The devices' readings, the host's cost, and whether they are what this shape usually costs."""
        self._end_host_peak(shape.evaluation)
        self._end_study()
        devices = self._memories.devices
        if self._profiling and stepped:
            for device in devices:
                device.end_phase("optimizer")
        readings = [device.take() for device in devices]
        if self._profiling:
            self._end_profile(readings, stepped)
        # One-off costs: libraries loading, a compilation, cuDNN trying every engine.
        one_off = compiled_frames() != self._compiled or (
            (not shape.readings and torch.backends.cudnn.benchmark) if devices else self._segments == 1
        )
        shape.readings += bool(devices) or self._host_cost is not None or _HOST_PEAK in self._faults.reasons
        self._shape = None
        return readings, self._host_cost, not one_off

    def close(self) -> None:
        self._end_study()
        self._faults.attempt("closing the shape study", self._study.close)
        if self._host_peak:
            self._host_peak.close()
            self._host_peak = None

    def _begin_host_peak(self) -> None:
        self._host_peak = self._host_peak or HostPeak()
        self._host_peak.begin()

    def _end_host_peak(self, evaluation: bool) -> None:
        sampling, self._sampling = self._sampling, False
        if (
            sampling
            and self._host_peak
            and (above := self._faults.attempt(_HOST_PEAK, self._host_peak.end)) is not None
        ):
            self._host_cost = above if evaluation else above - self._host_peak.kept

    def _end_study(self) -> None:
        if self._studying:
            self._studying = False
            self._faults.attempt("ending a shape's study", self._study.end)

    def _end_profile(self, readings: Sequence[Reading], stepped: bool) -> None:
        began, worked = perf_counter(), thread_time()
        self._faults.attempt(_BREAKDOWN, self._breakdown.segment_ended, self._memories.devices, readings, stepped)
        self._profiling, self.just_profiled = False, True
        if self._rise:
            before, self._first_use = self._first_use, sum(each.bytes for each in self._breakdown.first_use.values())
            self._fruitless = self._fruitless + stepped if self._first_use == before else 0
            if self._fruitless > 1:  # one may be a first use that the previous profile had found already
                self._other_rise = self._rise
            self._rise, self.profile_is_due = 0, False
            self._rise_budget.spend(2 * (thread_time() - worked))  # with the readings at each phase
        # Often while the job sets itself up, then seldom.
        elif self._segments >= READINGS_WANTED:
            self._profile_rest = min(_MOST_PROFILE_SECONDS, 2 * self._profile_rest + 0.1)
            self._next_profile = began + max(self._profile_rest, 2000 * (perf_counter() - began))
            self.profile_is_due = False
