"""Measures each segment on the training thread. This is the hot path: judging is left to `Judge`, in batches."""

from collections.abc import Sequence
from time import perf_counter

from torch.nn import Module

from memwatch.agent.close_look import READINGS_WANTED, CloseLook
from memwatch.agent.failures import Failures
from memwatch.agent.judge import Judge
from memwatch.agent.leaks import Series
from memwatch.agent.memories import Memories
from memwatch.probes.cuda import Reading
from memwatch.recording import ring
from memwatch.recording.model import Inputs
from memwatch.rules.spike import ShapeCost

_BATCH_SECONDS = 0.02
# The host is read after this many times its last reading's cost, which on a fragmented heap is milliseconds.
_HOST_REST = 200
_LEAST_HOST_REST, _MOST_YOUNG_HOST_REST = 0.002, 0.02
_YOUNG_SECONDS = 20


class Sampler:
    def __init__(self, memories: Memories, judge: Judge, look: CloseLook, failures: Failures, steps: ring.Ring) -> None:
        self.ring = steps
        self.shape: ShapeCost | None = None  # of the open segment
        self.step = 0
        self._memories, self._judge, self._look, self._failures = memories, judge, look, failures
        self._rule = judge.spikes.rule
        self._words = steps.words
        self._looking = False
        self._evaluation = False
        self._next_host = self._next_batch = 0.0
        self._young_until = perf_counter() + _YOUNG_SECONDS
        self._host_level = -1

    @property
    def failed(self) -> bool:
        return self._failures.in_segment

    def open(self, inputs: Inputs, evaluation: bool, step: int, evaluations: int) -> None:
        self.shape = shape = self._rule.shapes.get((inputs, evaluation)) or self._add_shape(inputs, evaluation)
        self.step, self._evaluation = step, evaluation
        if shape.last_step != step + evaluations:
            shape.last_step = step + evaluations
            shape.steps += 1
        self.ring.begin(step, shape.label)
        if shape.readings < READINGS_WANTED or self._look.has_requests():
            self._looking = self._look.begin(shape, step)

    def call_began(self, model: Module) -> None:
        self._words[ring.PHASE] = ring.EVALUATION if self._evaluation else ring.FORWARD
        if self._looking:
            self._look.call_began(model)

    def call_ended(self, error: BaseException | None) -> None:
        if error is not None or self._failures.in_segment:
            self._failures.call_ended(error)
        if error is None:
            self._words[ring.PHASE] = ring.IDLE if self._evaluation else ring.BACKWARD
        if self._looking:
            self._look.call_ended()

    def optimizer_began(self) -> None:
        if self.shape is not None:
            self._words[ring.PHASE] = ring.OPTIMIZER
            if self._looking:
                self._look.optimizer_began()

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
        for shape in self._rule.shapes.values():
            shape.last_step = -1
            shape.steps = shape.steps if shape.evaluation else min(shape.steps, 1)
        return sum(shape.steps for shape in self._rule.shapes.values() if shape.evaluation)

    def close(self, steps: int, series: Series | None, position: int) -> None:
        """`series` names the levels among which this one is judged for leaks, and `position` its place there."""
        shape, self.shape = self.shape, None
        if shape is None:
            return
        memories = self._memories
        readings: Sequence[Reading] = ()
        host = host_cost = None
        counts = True
        if self._looking:
            self._looking = False
            readings, host_cost, counts = self._look.end(shape, series == "steps")
        elif memories.devices:
            readings = [device.take() for device in memories.devices]
        if self._failures.unsettled:
            counts = self._failures.segment_closed(series == "steps") and counts
        now = perf_counter()
        if series and now >= self._next_host:
            host = self._read_host(now)
        if series == "steps" or series == "calls":
            level, peak = readings[0][1:3] if readings else (self._host_level, -1)
            self.ring.add(steps, now + self._judge.clock_offset, level, peak, shape.label)
        self._words[ring.PHASE] = ring.IDLE
        self._judge.waiting.append((shape, counts, series, position, readings, host, host_cost))
        self._judge.steps = steps
        if now >= self._next_batch:
            urgent = self._judge.judge_on_training_thread()
            self._next_batch = 0.0 if urgent else now + _BATCH_SECONDS

    def _read_host(self, now: float) -> tuple[int, int] | None:
        host = self._memories.read_host()
        rest = max(_LEAST_HOST_REST, (perf_counter() - now) * _HOST_REST)
        # A short job needs its few readings more than it needs the time that they take.
        self._next_host = now + (min(rest, _MOST_YOUNG_HOST_REST) if now < self._young_until else rest)
        self._host_level = host[0] if host else -1
        return host

    def _add_shape(self, inputs: Inputs, evaluation: bool) -> ShapeCost:
        with self._judge.lock:
            shape = self._rule.add(inputs, evaluation)
        shape.label = ring.label(inputs)
        return shape
