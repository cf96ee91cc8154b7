"""Marks the shapes of a sweep that cost far more than their neighbours predict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod

from memwatch.planning.sweep_result import Measurement
from memwatch.rules.spike import is_cliff


def size_of(shape: Measurement) -> int:
    return sum(map(prod, shape["inputs"]))


def is_cliff_beside(shape: Measurement, neighbour: Measurement) -> bool:
    cost, usual = shape["step_bytes"], neighbour["step_bytes"]
    if usual is None:
        return False
    if cost is None:
        return shape["oom"] and size_of(neighbour) >= size_of(shape)
    # A step takes a byte an element at the very least, however little the host's coarse reading shows.
    return is_cliff(cost, size_of(shape), max(usual, size_of(neighbour)), size_of(neighbour))


def find_cliffs(shapes: Sequence[Measurement]) -> dict[int, int]:
    """By each cliff's index, that of its nearest cheap neighbour. A larger one wins a tie, as one can pad to it."""
    witnesses: dict[int, list[int]] = defaultdict(list)
    for line in _lines(shapes):
        for walk in (line[::-1], line):
            cheap = None  # cliffs are passed over, so that a run of them is marked whole
            for index in walk:
                if cheap is not None and is_cliff_beside(shapes[index], shapes[cheap]):
                    witnesses[index].append(cheap)
                elif shapes[index]["step_bytes"] is not None:
                    cheap = index

    def nearest(index: int) -> int:
        return min(witnesses[index], key=lambda other: abs(size_of(shapes[other]) - size_of(shapes[index])))

    return {index: nearest(index) for index in sorted(witnesses)}


def _lines(shapes: Sequence[Measurement]) -> Iterator[list[int]]:
    """The runs of shapes that differ along one axis alone. Dimensions that move together are one axis."""
    axes = list(dict.fromkeys(zip(*(chain(*shape["inputs"]) for shape in shapes), strict=True)))
    for axis in axes:
        lines = defaultdict(list)
        for index in sorted(range(len(shapes)), key=axis.__getitem__):
            lines[tuple(other[index] for other in axes if other is not axis)].append(index)
        yield from lines.values()
