"""Cuts the stream of model calls and optimizer steps into steps.

A step is measured in one or more segments, each with one input shape: micro-batches of differing shapes and
evaluation calls get their own. Without an optimizer, every outermost model call is a step.
"""

from typing import Any

from torch import is_grad_enabled
from torch.nn import Module

from memwatch.agent.sampler import Sampler
from memwatch.recording.model import Inputs
from memwatch.torch_private.modules import input_shapes

# More calls than this with no optimizer step are a loop of their own, unless steps have held as many before.
_LEAST_PATIENCE = 64


class StepFinder:
    def __init__(self, sampler: Sampler) -> None:
        self.steps = 0
        self.evaluation_steps = 0
        self._sampler = sampler
        self._trains = False
        self._trains_in_eval_mode = False
        self._calls = 0  # since the last optimizer step
        self._patience = _LEAST_PATIENCE
        self._lead = 0  # the id of the model that opened the segment
        self._evaluating = self._had_grad = False
        self._by_hand = self._marks_lead = False

    def model_called(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sampler = self._sampler
        self._calls += 1
        has_grad = is_grad_enabled()
        evaluating = not (has_grad and (self._trains_in_eval_mode or getattr(model, "training", False)))
        if sampler.shape is not None:
            if self._continues_segment(model, args, kwargs, evaluating):
                sampler.call_began(model)
                return
            self._close_between_calls()
        self._lead, self._evaluating, self._had_grad = id(model), evaluating, has_grad
        sampler.open(input_shapes(args, kwargs), evaluating, self.steps + 1, self.evaluation_steps, model)

    def model_returned(self, error: BaseException | None) -> None:
        if error is None and not self._trains:
            self.steps += 1
            self._sampler.ring.set_steps(self.steps)
        self._sampler.call_ended(error)

    def called_beside(self) -> None:
        self._sampler.calls_beside += 1
        self._sampler.shared = not self._trains

    def returned_beside(self, error: BaseException | None) -> None:
        if error is not None:
            self._sampler.call_ended(error)
        elif not self._trains:
            self.steps += 1
            self._sampler.ring.set_steps(self.steps)
        self._sampler.calls_beside -= 1

    def optimizer_stepped(self, by_hand: bool = False) -> None:
        sampler = self._sampler
        if sampler.shape is None or self._by_hand is not by_hand:
            return
        if self._evaluating:
            self._trains_in_eval_mode |= self._had_grad
            sampler.relabel(sampler.shape.inputs, False)
        if not self._trains:
            # The calls so far were counted as steps, but were warm-up or the parts of this one.
            self._trains, self.steps, self.evaluation_steps = True, 0, sampler.restart_counting()
        if self._calls > 1:
            self._patience = _LEAST_PATIENCE if self.evaluation_steps else max(self._patience, 2 * self._calls)
        self._calls = 0
        self.steps = steps = self.steps + 1
        sampler.close(steps, "steps", steps)

    def mark(self, inputs: Inputs | None) -> None:
        """A mark before any model call begins each step; one after ends it."""
        sampler, first = self._sampler, not self._by_hand
        if first:
            self._by_hand, self._marks_lead = True, not (self.steps or self._calls)
        if self._marks_lead:
            self._trains = True
            if sampler.shape is not None:
                sampler.close(self.steps, "steps", self.steps)
            self.steps += 1
            sampler.open(inputs or (), False, self.steps, 0)
        elif sampler.shape is not None or not first:
            if sampler.shape is None:
                sampler.open(inputs or (), False, self.steps + 1, self.evaluation_steps)
            elif inputs is not None:
                sampler.relabel(inputs, False)
            self.optimizer_stepped(by_hand=True)

    def evaluations_done(self) -> int:
        """Counts the open one too, which is only closed by the next call."""
        return self.evaluation_steps + (self._trains and self._evaluating and self._sampler.shape is not None)

    def finish(self, completed: bool) -> None:
        """The job is ending, in the middle of a step unless `completed`."""
        if self._sampler.shape is None:
            return
        if completed and self._marks_lead:
            self._sampler.close(self.steps, "steps", self.steps)
        elif completed:
            self._close_between_calls()
        elif not self._trains and not self._evaluating:
            self.steps = self._sampler.step - 1
            self._sampler.ring.set_steps(self.steps)

    def _continues_segment(
        self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any], evaluating: bool
    ) -> bool:
        shape = self._sampler.shape
        if shape is None or self._sampler.failed:
            return False
        if self._by_hand:
            return True
        if self._evaluating:
            # A teacher or a frozen backbone, and now the model that learns from it.
            if evaluating or self._calls != 2 or id(model) == self._lead:
                return False
            self._evaluating = False
            self._sampler.relabel(shape.inputs, False)
            return True
        if self._calls > self._patience:
            return False
        return evaluating or id(model) != self._lead or (self._trains and input_shapes(args, kwargs) == shape.inputs)

    def _close_between_calls(self) -> None:
        if not self._trains:
            self._sampler.close(self.steps, "calls", self.steps)
            return
        self.evaluation_steps += self._evaluating
        self._sampler.close(self.steps, "evaluation" if self._calls > self._patience else None, self._calls)
