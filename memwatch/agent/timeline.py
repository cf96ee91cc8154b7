"""Cuts the stream of model calls and optimizer steps into phases, steps and intervals.

    setup | forward backward optimizer | between steps | forward backward forward ... | evaluation | evaluation | ...
          |<-------- interval ------->|               |<--- interval -->|<-- ...     |<-interval->|<-interval->|

Memory is measured by the interval, which has one input shape: micro-batches of differing shapes and evaluation calls
get their own. Without an optimizer, every outermost model call is a step.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import is_grad_enabled
from torch.nn import Module
from torch.optim import Optimizer

from memwatch.agent.oom_tracker import OomTracker
from memwatch.agent.sampler import Sampler
from memwatch.agent.step_profiler import READINGS_WANTED, StepProfiler
from memwatch.alerting.events import Event, TrainingBegan
from memwatch.memory import DeviceMemory
from memwatch.phases import BACKWARD, BETWEEN_STEPS, EVALUATION, FORWARD, OPTIMIZER, Inputs, InputShape, Loop
from memwatch.recording.ring import IN_FLIGHT_STEP, PHASE, STEPS, Ring, label
from memwatch.rules.spike import MOST_TRACKED
from memwatch.torch_private.modules import input_shapes

# More calls than this with no optimizer step are a loop of their own, unless steps have held as many before.
_LEAST_PATIENCE = 64
_NO_SHAPE = InputShape(((-1,),), False)
_TRAINING = Loop.TRAINING  # a member of an Enum is slow to look up


class Timeline:
    """Listens to the hooks, on the job's threads. It keeps the phase in the ring, where it survives a kill."""

    def __init__(
        self, sampler: Sampler, profiler: StepProfiler, ooms: OomTracker, ring: Ring, submit: Callable[[Event], None]
    ) -> None:
        self.steps = 0
        self.shape: InputShape | None = None  # of the open interval
        self._sampler, self._profiler, self._ooms, self._submit = sampler, profiler, ooms, submit
        self._ring, self._words = ring, ring.words
        self._shapes: dict[tuple[Inputs, bool], InputShape] = {}
        self._previous = _NO_SHAPE  # whose label the ring holds
        self._distinct = self._evaluations = 0
        self._trains = self._trains_in_eval_mode = False
        self._calls = 0  # since the last optimizer step
        self._patience = _LEAST_PATIENCE
        self._lead = 0  # the id of the model that opened the interval
        self._evaluating = self._had_grad = False
        self._by_hand = self._marks_lead = False
        self._calls_beside = 0  # under way on other threads
        self._is_alone = True  # or else the interval's peak is not its own shape's doing

    @property
    def evaluation_steps(self) -> int:
        """Counts the open one too, which is only closed by the next call."""
        return self._evaluations + (self._evaluating and self.shape is not None) if self._trains else 0

    def model_called(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        has_grad = is_grad_enabled()
        evaluating = not (has_grad and (self._trains_in_eval_mode or getattr(model, "training", False)))
        shape = self.shape
        if shape is not None and not self._continues_interval(shape, model, args, kwargs, evaluating):
            self._close_between_calls()
        if (shape := self.shape) is None:
            self._lead, self._evaluating, self._had_grad = id(model), evaluating, has_grad
            shape = self._open(input_shapes(args, kwargs), evaluating, self.steps + 1)
        self._words[PHASE] = EVALUATION if shape.evaluation else FORWARD
        if self._profiler.shape:
            self._profiler.call_began(model)

    def model_returned(self, error: BaseException | None) -> None:
        evaluation = self.shape is None or self.shape.evaluation
        if error is not None or self._ooms.in_interval:
            self._ooms.call_ended(error, self._sole_shape())
        if error is None:
            self._words[PHASE] = BETWEEN_STEPS if evaluation else BACKWARD
            if not self._trains:
                self._words[STEPS] = self.steps = self.steps + 1
        if self._profiler.shape:
            self._profiler.call_ended(evaluation)

    def called_beside(self) -> None:
        self._calls_beside += 1
        self._is_alone = self._trains

    def returned_beside(self, error: BaseException | None) -> None:
        self._calls_beside -= 1
        if error is not None:
            self._ooms.call_ended(error, self._sole_shape())
        elif not self._trains:
            self._words[STEPS] = self.steps = self.steps + 1

    def optimizer_began(self, optimizer: Optimizer) -> None:
        if self.shape is not None:
            self._words[PHASE] = OPTIMIZER
        if self._profiler.wants_optimizers:
            self._profiler.optimizer_began(optimizer, self.shape is not None)

    def optimizer_stepped(self, by_hand: bool = False) -> None:
        if self.shape is None or self._by_hand is not by_hand:
            return
        if self._evaluating:
            self._trains_in_eval_mode |= self._had_grad
            self._relabel(self.shape.inputs)
        if not self._trains:
            self._begin_training(self.shape)
        if self._calls > 1:
            self._patience = _LEAST_PATIENCE if self._evaluations else max(self._patience, 2 * self._calls)
        shape, self.shape, self._calls = self.shape, None, 0
        self.steps = steps = self.steps + 1
        self._words[PHASE] = BETWEEN_STEPS
        self._sampler.sample(shape, _TRAINING, steps, steps, True)  # `_close`, less a call at every step

    def mark(self, batch: object) -> None:
        """`memwatch.step`. A mark before any model call begins each step; one after ends it."""
        inputs, is_first = None if batch is None else input_shapes((batch,), {}), not self._by_hand
        if is_first:
            self._by_hand, self._marks_lead = True, not (self.steps or self._calls)
        if self._marks_lead:
            self._trains = True
            self._close(_TRAINING, self.steps)
            self.steps += 1
            self._open(inputs or (), False, self.steps)
            self._words[PHASE] = FORWARD
        elif self.shape is not None or not is_first:
            if self.shape is None:
                self._open(inputs or (), False, self.steps + 1)
            elif inputs is not None:
                self._relabel(inputs)
            self.optimizer_stepped(by_hand=True)

    def allocation_failed(self, memory: DeviceMemory, requested: int, free: int) -> None:
        self._ooms.allocation_failed(memory, requested, free, self._sole_shape())

    def error_raised(self, error: BaseException) -> None:
        """It is ending the job."""
        self._ooms.raised(error, self._sole_shape())

    def finish(self, completed: bool) -> None:
        """The job is ending, in the middle of a step unless `completed`."""
        if self.shape is None:
            return
        if completed and self._marks_lead:
            self._close(_TRAINING, self.steps)
        elif completed:
            self._close_between_calls()
        elif not self._trains and not self._evaluating:
            self._words[STEPS] = self.steps = self._words[IN_FLIGHT_STEP] - 1

    def drop_interval(self) -> None:
        """After a fault of ours, the hooks are deaf for a while."""
        self.shape, self._words[PHASE] = None, BETWEEN_STEPS
        self._calls_beside, self._is_alone = 0, True

    def _sole_shape(self) -> InputShape | None:
        return self.shape if self._is_alone else None

    def _continues_interval(
        self, shape: InputShape, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], evaluating: bool
    ) -> bool:
        if self._ooms.in_interval:
            return False
        if self._by_hand:
            return True
        if self._evaluating:
            # A teacher or a frozen backbone, and now the model that learns from it.
            if evaluating or self._calls != 2 or id(model) == self._lead:
                return False
            self._relabel(shape.inputs)
            return True
        if self._calls > self._patience:
            return False
        return evaluating or id(model) != self._lead or (self._trains and input_shapes(args, kwargs) == shape.inputs)

    def _open(self, inputs: Inputs, evaluation: bool, step: int) -> InputShape:
        shape = self._previous
        if inputs != shape.inputs or evaluation is not shape.evaluation:
            self._previous = shape = self._find_shape(inputs, evaluation)
            self._ring.set_inputs(shape.label)
        self._words[IN_FLIGHT_STEP], shape.last_round = step, step + self._evaluations
        self.shape, profiler = shape, self._profiler
        if shape.readings < READINGS_WANTED or profiler.wanted or profiler.timer.is_due:
            profiler.begin(shape, step)
        return shape

    def _close(self, loop: Loop | None, position: int) -> None:
        shape, self.shape = self.shape, None
        if shape is None:
            return
        is_alone = self._is_alone
        if not is_alone:
            self._is_alone = self._calls_beside <= 0 or self._trains
        self._words[PHASE] = BETWEEN_STEPS
        self._sampler.sample(shape, loop, position, self.steps, is_alone)

    def _close_between_calls(self) -> None:
        self._evaluations += self._evaluating
        if self._trains:
            self._close(Loop.EVALUATION if self._calls > self._patience else None, self._calls)
        else:
            self._close(Loop.INFERENCE, self.steps)

    def _relabel(self, inputs: Inputs) -> None:
        """The open interval has turned out to be training, on these inputs."""
        old, new, self._evaluating = self.shape, self._find_shape(inputs, False), False
        if old is not None and new is not old:
            old.readings += new.readings >= READINGS_WANTED  # or it would be sampled as new for ever
            self.shape, new.last_round = new, old.last_round

    def _begin_training(self, shape: InputShape) -> None:
        """The calls so far were counted as steps, but were warm-up or the parts of this one."""
        self._trains, self._is_alone, self.steps, shape.last_round = True, True, 0, 1 + self._evaluations
        self._submit(TrainingBegan(shape.last_round))
        self._sampler.restart()
        self._ring.clear()
        self._previous = _NO_SHAPE

    def _find_shape(self, inputs: Inputs, evaluation: bool) -> InputShape:
        if shape := self._shapes.get((inputs, evaluation)):
            return shape
        if len(self._shapes) >= MOST_TRACKED:
            latest = sorted(self._shapes.values(), key=attrgetter("last_round"))[MOST_TRACKED // 2 :]
            self._shapes = {(each.inputs, each.evaluation): each for each in latest}
        self._distinct += 1
        self._shapes[inputs, evaluation] = shape = InputShape(inputs, evaluation, self._distinct, label(inputs))
        return shape
