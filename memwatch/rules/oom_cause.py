"""Why an allocation failed."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from memwatch.recording.model import Step
from memwatch.rules.leak import Leak
from memwatch.rules.spike import ShapeCost

Cause = Literal["leak", "shape", "fragmentation", "other_process", "too_big", "unknown"]

# A leak or a neighbour that has taken less of the limit than this did not fill it.
MATERIAL_SHARE = 0.1


class Failure(NamedTuple):
    """The figures that decide the cause."""

    limit: int | None
    requested: int | None
    allocated: int | None
    start: int  # the level at which the step began
    others: int  # held by other processes
    leaked: int
    shape: ShapeCost | None
    workspace: bool  # the request was a convolution's, and far larger than its tensors


def find_cause(failure: Failure, shapes: Iterable[ShapeCost]) -> Cause:
    """`shapes` holds the costs of the steps that completed."""
    limit, shape = failure.limit, failure.shape
    if limit is None:
        return "leak" if failure.leaked else "unknown"
    completed = [other for other in shapes if other.cost is not None]
    predicted = _predicted_cost(shape, completed)
    needed = max((failure.allocated or 0) + (failure.requested or 0), failure.start + (predicted or 0))
    if failure.leaked >= MATERIAL_SHARE * limit and needed - failure.leaked <= limit:
        return "leak"
    if failure.others >= MATERIAL_SHARE * (limit + failure.others) and limit < needed <= limit + failure.others:
        return "other_process"
    # Enough free in total is no proof: the rest of the step must be known to fit too.
    if failure.allocated is not None and predicted is not None and needed <= limit:
        return "fragmentation"
    if shape is None:
        return "unknown"
    if shape.cost is None and (completed or failure.workspace):
        return "shape"
    return "too_big" if shape.cost is None else "unknown"


def sudden_leak(recent: Sequence[Step]) -> Leak | None:
    """A leak too fast for the leak rule: the level rose at most of the recent steps. Step 1 is left out."""
    levels = [(step["step"], step["level_bytes"] or 0) for step in recent if step["step"] > 1]
    rises = sorted((after - before) // (end - begin) for (begin, before), (end, after) in pairwise(levels))
    if len(rises) < 2 or rises[len(rises) // 4] <= 0:
        return None
    rate = rises[len(rises) // 2]
    onset = next(begin for (begin, before), (_, after) in pairwise(levels) if after > before)
    return Leak(onset, rate, min(levels[-1][1] - levels[0][1], rate * len(rises)) + rate * (onset == 2))


def _predicted_cost(shape: ShapeCost | None, completed: list[ShapeCost]) -> int | None:
    """From the completed shape nearest in size, in proportion."""
    if shape is None or shape.cost is not None:
        return shape.cost if shape else None
    alike = [other for other in completed if other.evaluation == shape.evaluation and other.size]
    nearest = min(alike, key=lambda other: abs(other.size - shape.size), default=None)
    return round((nearest.cost or 0) * shape.size / nearest.size) if nearest else None
