"""Finds the input shapes that need far more memory than the job's usual step."""

from collections import deque
from math import prod
from operator import attrgetter
from typing import NamedTuple

from memwatch.memory import HOST
from memwatch.phases import Inputs
from memwatch.wording import MIB

LEAST_EXCESS = 32 * MIB  # smaller differences endanger no job, and drown in the host's noise
OUTLIER_RATIO = 3  # over the usual step
GAP_RATIO = 2  # over the most expensive ordinary shape, so that the top of a continuous range is no outlier
CLIFF_RATIO = 2.5  # over what a neighbour predicts
RARE_SHARE = 0.3  # a more expensive shape that comes more often than this is how the job runs
SETTLING_STEPS = 64  # before which there is no usual step
PATIENCE_STEPS = 12  # to tell an outlier from the start of a costlier phase
MOST_TRACKED = 1024
_RECENT_STEPS = 128
_FARTHEST_NEIGHBOUR = 3  # a much smaller input predicts nothing


class ShapeCost:
    """One input shape, in training or in evaluation, and the bytes that it takes above its step's starting level."""

    __slots__ = ("cost", "decodes", "evaluation", "inputs", "last_round", "latest", "memory", "size", "steps")

    def __init__(self, inputs: Inputs, evaluation: bool) -> None:
        self.inputs = inputs
        self.evaluation = evaluation
        self.size = sum(map(prod, inputs))
        self.decodes = False  # one token of a generation
        self.memory = HOST  # where it costs most
        self.steps = 0
        self.last_round = -1
        self.cost: int | None = None
        self.latest: int | None = None

    def as_lists(self) -> list[list[int]]:
        return [list(shape) for shape in self.inputs]


class Spike(NamedTuple):
    """A shape that needs far more than the usual step."""

    shape: ShapeCost
    cost: int
    usual: int
    neighbour: ShapeCost | None  # the nearest cheap shape
    cliff: bool  # the input's size does not explain the cost
    beside_training: bool


def is_cliff(cost: int, size: int, neighbour_cost: int, neighbour_size: int) -> bool:
    """Whether a shape costs far more than its neighbour predicts, even if cost grows with the square of the size."""
    if size > _FARTHEST_NEIGHBOUR * neighbour_size:
        return False
    predicted = neighbour_cost * max(1.0, size / max(neighbour_size, 1)) ** 2
    return cost >= CLIFF_RATIO * predicted and cost - predicted >= LEAST_EXCESS


class SpikeRule:
    """Keeps each shape's cost, and `spikes` true."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[Inputs, bool], ShapeCost] = {}
        self.spikes: dict[ShapeCost, Spike] = {}
        self.distinct = 0
        self.usual = 0
        self.level = 0  # what a device holds between steps; an outlier must be large beside that too
        self._recent: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._ticks = 0
        self._next_review = SETTLING_STEPS
        self._suspects: dict[ShapeCost, int] = {}  # and the tick at which each is due
        self._trains = self._has_prompts = False

    def add(self, inputs: Inputs, evaluation: bool) -> ShapeCost:
        if len(self.shapes) >= MOST_TRACKED:
            self._forget_half()
        self.distinct += 1
        self.shapes[inputs, evaluation] = shape = ShapeCost(inputs, evaluation)
        if evaluation and inputs and len(inputs[0]) == 2:
            self._has_prompts |= inputs[0][1] > 1
            shape.decodes = self._has_prompts and inputs[0][1] == 1
        return shape

    def observe(self, shape: ShapeCost, cost: int | None) -> bool:
        """Counts one step of `shape`; `cost` is None if it went unmeasured. True if `spikes` changed."""
        self._ticks += 1
        if cost is not None and (cost != shape.cost or cost != shape.latest):
            self._revise(shape, cost)
        if not shape.evaluation and not self._trains:
            self._trains = True
            self._recent.clear()
        # Beside the tokens that follow it, every prompt would be a spike.
        if shape.cost is not None and shape.evaluation != self._trains and not shape.decodes:
            self._recent.append(shape.cost)
        return self._ticks >= self._next_review and self.review()

    def review(self, final: bool = False) -> bool:
        """Judges the suspects that are due, or all of them if the job is ending. True if `spikes` changed."""
        self._next_review = self._ticks + (PATIENCE_STEPS if self._suspects else _RECENT_STEPS)
        if len(self._recent) < (2 if final else PATIENCE_STEPS):
            return False
        self.usual = sorted(self._recent)[(len(self._recent) - 1) // 2]
        due = [shape for shape, tick in self._suspects.items() if final or tick <= self._ticks]
        for shape in due:
            del self._suspects[shape]
        before = set(self.spikes)
        for shape in before.union(due):
            if spike := self._judge(shape):
                self.spikes[shape] = spike
            else:
                self.spikes.pop(shape, None)
        return before != set(self.spikes)

    def cheap_neighbour(self, shape: ShapeCost, cost: float) -> ShapeCost | None:
        """The shape nearest in size among those of the same layout that need well under `cost`."""
        layout = list(map(len, shape.inputs))
        cheap = [
            other
            for other in self.shapes.values()
            if other.cost and other.cost * GAP_RATIO <= cost and list(map(len, other.inputs)) == layout
        ]
        return min(
            cheap, key=lambda other: (other.evaluation != shape.evaluation, abs(other.size - shape.size)), default=None
        )

    def _revise(self, shape: ShapeCost, cost: int) -> None:
        # The lesser of two readings, so that a checkpoint saved during one step is not blamed on its shape.
        revised = cost if shape.latest is None else min(cost, shape.latest)
        previous, shape.latest, shape.cost = shape.cost, cost, revised
        risen = previous is None or revised > 1.25 * previous
        if risen and revised >= max(GAP_RATIO * self.usual, self.usual + LEAST_EXCESS) and shape not in self._suspects:
            self._suspects[shape] = due = self._ticks + PATIENCE_STEPS
            self._next_review = min(self._next_review, max(due, SETTLING_STEPS))

    def _judge(self, shape: ShapeCost) -> Spike | None:
        cost = shape.cost or 0
        neighbour = self.cheap_neighbour(shape, cost)
        if cost - self.usual < LEAST_EXCESS or cost < GAP_RATIO * self.usual or len(self.shapes) < 2:
            return None
        cliff = (
            neighbour is not None
            and (neighbour.evaluation == shape.evaluation or shape.evaluation)
            and is_cliff(cost, shape.size, max(neighbour.cost or 0, self._least_expected(shape)), neighbour.size)
        )
        if cliff or self._is_outlier(shape, cost):
            return Spike(shape, cost, self.usual, neighbour, cliff, self._trains)
        return None

    def _least_expected(self, shape: ShapeCost) -> int:
        """The host is sampled, so its readings can be far too low, and a cheap neighbour proves little."""
        if shape.memory is not HOST:
            return self.usual
        others = [other for other in self.shapes.values() if other is not shape and other.size <= 1.5 * shape.size]
        costs = sorted(other.cost for other in others if other.cost is not None and other not in self.spikes)
        return max(self.usual, costs[round(0.9 * (len(costs) - 1))] if costs else 0)

    def _is_outlier(self, shape: ShapeCost, cost: int) -> bool:
        # From the highest cost that is common, so that a gap between two common kinds of step hides nothing above.
        ordinary = sorted(self._recent)[int((1 - RARE_SHARE) * (len(self._recent) - 1))]
        for step_up in sorted(other.cost for other in self.shapes.values() if other.cost is not None):
            if step_up >= max(GAP_RATIO * ordinary, OUTLIER_RATIO * self.usual, self.usual + LEAST_EXCESS):
                break
            ordinary = max(ordinary, step_up)
        if cost <= ordinary or cost - self.usual < self.level / 4:
            return False
        lately_above = sum(recent > ordinary for recent in list(self._recent)[-PATIENCE_STEPS:])
        return shape in self.spikes or lately_above <= 0.75 * PATIENCE_STEPS  # or else a costlier phase has begun

    def _forget_half(self) -> None:
        """Keeps the most frequent, the costliest, and an even spread between, so that no false gap opens."""
        by_cost = sorted(self.shapes.values(), key=lambda shape: shape.cost or 0, reverse=True)
        by_use = sorted(by_cost, key=attrgetter("steps"), reverse=True)
        eighth = MOST_TRACKED // 8
        kept = {*by_cost[:eighth], *by_use[:eighth], *by_cost[::4], *self.spikes, *self._suspects}
        self.shapes = {key: shape for key, shape in self.shapes.items() if shape in kept}
