"""Finds the largest batch that fits, with the other sizes of one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from memwatch.planning.sweep_result import LargestBatch, Measurement, SweptShape
from memwatch.planning.targets import Input
from memwatch.probes.cgroup import HostLimit

MOST_BATCH = 1 << 24


def search_largest_batch(
    call: Sequence[Input], shapes: Sequence[SweptShape], measure: Callable[[Sequence[Input]], Measurement]
) -> LargestBatch | None:
    """Doubles the batch until it fails, then bisects."""
    line = _batch_line(call, shapes)
    fits = max((batch for batch, shape in line.items() if shape["peak_bytes"] is not None), default=0)
    fails = min((batch for batch, shape in line.items() if shape["oom"] and batch > fits), default=None)
    for_memory = fails is not None
    while fails - fits > 1 if fails else 0 < fits < MOST_BATCH:
        batch = (fits + fails) // 2 if fails else min(2 * fits, MOST_BATCH)
        trial = measure(_with_batch(call, batch))
        if trial["peak_bytes"] is None:
            fails, for_memory = batch, trial["oom"]
        else:
            fits = batch
    return _largest(call, fits, measured=True, at_least=not for_memory)


def estimate_largest_batch(call: Sequence[Input], shapes: Sequence[SweptShape]) -> LargestBatch | None:
    """Scales the largest batch that ran, since filling the host to find out would put other programs at risk."""
    line = _batch_line(call, shapes)
    ran = [(batch, shape["step_bytes"]) for batch, shape in line.items() if shape["step_bytes"] and not shape["cliff"]]
    if not ran or not (usage := HostLimit().usage()):
        return None
    fits, cost = max(ran)
    fails = min((batch for batch, shape in line.items() if shape["oom"] and batch > fits), default=MOST_BATCH)
    scaled = max(fits, min(fits * (usage.limit - usage.used) // cost, fails - 1))
    return _largest(call, scaled, measured=fails == fits + 1, at_least=False)


def _with_batch(call: Sequence[Input], batch: int) -> list[Input]:
    """Inputs whose first size is that of the first input are taken to be batched."""
    return [
        replace(each, shape=(batch, *each.shape[1:])) if each.shape[0] == call[0].shape[0] else each for each in call
    ]


def _shapes(call: Sequence[Input], batch: int) -> list[list[int]]:
    return [list(each.shape) for each in _with_batch(call, batch)]


def _batch_line(call: Sequence[Input], shapes: Sequence[SweptShape]) -> dict[int, SweptShape]:
    return {shape["inputs"][0][0]: shape for shape in shapes if shape["inputs"] == _shapes(call, shape["inputs"][0][0])}


def _largest(call: Sequence[Input], batch: int, measured: bool, at_least: bool) -> LargestBatch | None:
    if not batch:
        return None
    return LargestBatch(batch=batch, inputs=_shapes(call, batch), measured=measured, at_least=at_least)
