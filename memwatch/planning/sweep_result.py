"""What `memwatch sweep --json` prints. Sizes are bytes, and an unknown value is None."""

from typing import TypedDict

from memwatch.recording.model import Convolution


class Measurement(TypedDict):
    """What one input shape needed."""

    inputs: list[list[int]]
    peak_bytes: int | None  # with the model's own tensors
    step_bytes: int | None  # without them
    search_peak_bytes: int | None  # of a first run under cudnn.benchmark
    oom: bool
    error: str | None
    convolution: Convolution | None  # the one with the largest workspace


class Remedy(Measurement):
    """A cliff, measured again with one change."""

    change: str
    how: str
    saves_bytes: int | None
    removes_cliff: bool


class SweptShape(Measurement):
    """One shape of a sweep, with its verdict."""

    cliff: bool
    neighbour: list[list[int]] | None  # the cheap shape that shows it to be a cliff
    remedies: list[Remedy]


class LargestBatch(TypedDict):
    """The largest batch that was found to fit."""

    batch: int
    inputs: list[list[int]]
    measured: bool  # or else scaled up from a smaller batch
    at_least: bool  # the search ended at its limit, or at an error other than lack of memory


class Sweep(TypedDict):
    """The whole result of `memwatch sweep`."""

    device: str
    backward: bool
    shapes: list[SweptShape]
    largest_batch: LargestBatch | None
    degraded: list[str]
