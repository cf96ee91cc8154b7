"""Runs a function in DataLoader workers between their batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data._utils import worker

# Called once in each new worker. What it returns, if anything, is called whenever the worker has a new request.
Setup = Callable[[], Callable[[], None] | None]

_torch_loop: Any = worker._worker_loop


def attend_workers(setup: Setup) -> Callable[[], None]:
    """Applies to workers that start from now on, however they are started: `setup` must pickle. Returns the undo."""
    global _torch_loop
    _torch_loop = worker._worker_loop
    ours = worker._worker_loop = partial(_attended_loop, setup)

    def undo() -> None:
        if worker._worker_loop is ours:
            worker._worker_loop = _torch_loop

    return undo


def _attended_loop(setup: Setup, *arguments: Any) -> None:
    requests = arguments[2]
    if "get" not in vars(requests) and (between_batches := setup()):
        get = requests.get

        # Wrapping the queue, not the fetch, leaves the tracebacks of a dataset's errors as they were.
        def get_then_attend(*options: Any, **named: Any) -> Any:
            request = get(*options, **named)
            if type(request) is tuple:
                between_batches()
            return request

        requests.get = get_then_attend
    # The loop takes the dataset out of a list, so these arguments do not keep it.
    _torch_loop(*arguments)
