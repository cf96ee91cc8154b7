"""Measures each segment on the training thread. This is the hot path: judging is left to `Judge`, in batches."""

from collections.abc import Sequence
from time import perf_counter

from torch.nn import Module
from torch.optim import Optimizer

from memwatch.agent.close_look import READINGS_WANTED, CloseLook
from memwatch.agent.failures import Failures
from memwatch.agent.judge import Judge
from memwatch.agent.leaks import Series
from memwatch.agent.memories import Memories
from memwatch.probes.cuda import Reading
from memwatch.recording.model import Inputs
from memwatch.recording.ring import BACKWARD, EVALUATION, FORWARD, IDLE, IN_FLIGHT_STEP, OPTIMIZER, PHASE, Ring, label
from memwatch.rules.spike import ShapeCost

_NO_SHAPE = ShapeCost(((-1,),), False)
# A job that may be over in seconds needs its readings and verdicts more than it needs the time that they take.
_YOUNG_STEPS = 3000
_BATCH_SECONDS, _BATCH_SAMPLES, _YOUNG_BATCH_SAMPLES = 2.0, 128, 24
# The host is read after up to this many times its last reading's cost, which on a fragmented heap is milliseconds.
_HOST_REST = 4000


class Sampler:
    def __init__(self, memories: Memories, judge: Judge, look: CloseLook, failures: Failures, steps: Ring) -> None:
        self.ring = steps
        self.shape: ShapeCost | None = None  # of the open segment
        self.calls_beside = 0  # under way on other threads
        self.shared = False  # with such calls, so that the segment's peak is not its own shape's doing
        self._previous = _NO_SHAPE
        self._memories, self._judge, self._look, self._failures = memories, judge, look, failures
        self._devices = memories.devices
        self._rule = judge.spikes.rule
        self._words = steps.words
        self._looking = False
        self._evaluation = False
        self._next_host = self._next_batch = 0.0
        self._born = perf_counter()
        self._batch_samples = _YOUNG_BATCH_SAMPLES
        self._next_host_step, self._host_level = 0, -1

    @property
    def failed(self) -> bool:
        return self._failures.in_segment

    @property
    def step(self) -> int:
        return self._words[IN_FLIGHT_STEP]

    def open(self, inputs: Inputs, evaluation: bool, step: int, evaluations: int, model: Module | None = None) -> None:
        """`model` is the one whose call opens the segment."""
        shape = self._previous
        if inputs != shape.inputs or evaluation is not shape.evaluation:
            shape = self._rule.shapes.get((inputs, evaluation)) or self._add_shape(inputs, evaluation)
            self._previous = shape
            self.ring.set_inputs(shape.label)
        self.shape, self._evaluation = shape, evaluation
        if shape.last_step != step + evaluations:
            shape.last_step = step + evaluations
            shape.steps += 1
        self._words[IN_FLIGHT_STEP] = step
        self._words[PHASE] = EVALUATION if evaluation else FORWARD
        if shape.readings < READINGS_WANTED or self._look.wanted or self._look.profile_is_due:
            self._looking = self._look.begin(shape, step)
            if model is not None:
                self.call_began(model)

    def call_began(self, model: Module) -> None:
        self._words[PHASE] = EVALUATION if self._evaluation else FORWARD
        if self._looking:
            self._look.call_began(model)

    def call_ended(self, error: BaseException | None) -> None:
        if error is not None or self._failures.in_segment:
            self._failures.call_ended(error)
        if error is None:
            self._words[PHASE] = IDLE if self._evaluation else BACKWARD
        if self._looking:
            self._look.call_ended()

    def optimizer_began(self, optimizer: Optimizer) -> None:
        if self.shape is not None:
            self._words[PHASE] = OPTIMIZER
        if self._looking or self._look.just_profiled:
            self._look.optimizer_began(optimizer, self.shape is not None)

    def relabel(self, inputs: Inputs, evaluation: bool) -> None:
        """The open segment has turned out to be something else."""
        old = self.shape
        new = self._rule.shapes.get((inputs, evaluation)) or self._add_shape(inputs, evaluation)
        if old is not None and new is not old:
            old.steps, old.readings = old.steps - 1, old.readings + (new.readings >= READINGS_WANTED)
            new.steps, new.last_step = new.steps + (new.last_step != old.last_step), old.last_step
            self.shape, self._evaluation = new, evaluation

    def restart_counting(self) -> int:
        """Makes the open segment part of step 1. Returns how many evaluation calls came before."""
        self._judge.restart()
        self.ring.clear()
        self._previous, self._next_host_step = _NO_SHAPE, 0
        for shape in self._rule.shapes.values():
            shape.last_step = -1
            shape.steps = shape.steps if shape.evaluation else min(shape.steps, 1)
        return sum(shape.steps for shape in self._rule.shapes.values() if shape.evaluation)

    def close(self, steps: int, series: Series | None, position: int) -> None:
        """`series` names the levels among which this one is judged for leaks, and `position` its place there."""
        shape, self.shape = self.shape, None
        if shape is None:
            return
        readings: Sequence[Reading] = ()
        host = host_cost = None
        counts = True
        if self._looking:
            self._looking = False
            readings, host_cost, counts = self._look.end(shape, series == "steps")
        else:
            for device in self._devices:
                readings = (*readings, device.take())
        if self._failures.unsettled:
            counts = self._failures.segment_closed(series == "steps") and counts
        now = perf_counter()
        if series and (now >= self._next_host or steps >= self._next_host_step):
            host = self._read_host(now, steps)
        judge = self._judge
        if series == "steps" or series == "calls":
            if readings:
                self.ring.add(steps, now + judge.clock_offset, readings[0][1], readings[0][2], shape.label)
            else:
                self.ring.add(steps, now + judge.clock_offset, self._host_level, -1, shape.label)
        self._words[PHASE] = IDLE
        judge.waiting.append((shape, counts, series, position, readings, host, host_cost, self.shared))
        if self.shared:
            self.shared = self.calls_beside > 0 and series == "calls"
        judge.steps = steps
        if now >= self._next_batch or len(judge.waiting) >= self._batch_samples:
            self._batch_samples = _YOUNG_BATCH_SAMPLES if steps < _YOUNG_STEPS else _BATCH_SAMPLES
            self._next_batch = 0.0 if judge.judge_on_training_thread() else now + _BATCH_SECONDS
            level = readings[0][1] if readings else self._host_level
            self._look.check_profile(now, level if series == "steps" else 0)

    def _read_host(self, now: float, steps: int) -> tuple[int, int] | None:
        host, age = self._memories.read_host(), now - self._born
        rest = (perf_counter() - now) * min(_HOST_REST, 100 + 100 * age + steps / 3)
        # However dear they are, the leak rule needs some tens of readings over the later part of a run.
        self._next_host, self._next_host_step = now + min(rest, 0.02 + age / 30), steps + 4 + steps // 100
        self._host_level = host[0] if host else -1
        return host

    def _add_shape(self, inputs: Inputs, evaluation: bool) -> ShapeCost:
        with self._judge.lock:
            shape = self._rule.add(inputs, evaluation)
        shape.label = label(inputs)
        return shape
