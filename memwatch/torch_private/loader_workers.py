"""Runs a function in DataLoader workers between their batches."""

from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker

# A spawned worker may be unable to import memwatch, or find another version of it. So it is sent this text, and no
# reference to us. Importing torch comes first, since that is when `memwatch run` makes memwatch importable.
_IN_SPAWNED_WORKER = """
from torch.utils.data._utils.worker import _worker_loop
loop = loop or _worker_loop
try:
    from importlib import import_module
    from memwatch.torch_private.loader_workers import AttendedLoop
    loop = AttendedLoop(loop, getattr(import_module(module), name), argument)
except Exception:
    pass
"""

# Called once in each new worker. What it returns is called whenever the worker has a new request.
Setup = Callable[[str], Callable[[], None]]


class AttendedLoop:
    """Stands in for the function that each worker runs."""

    def __init__(self, loop: Callable[..., None], setup: Setup, argument: str) -> None:
        self._loop, self._setup, self._argument = loop, setup, argument

    def __call__(self, *arguments: Any) -> None:
        requests = arguments[2]
        if "get" not in vars(requests):
            get, between_batches = requests.get, self._setup(self._argument)

            # Wrapping the queue, not the fetch, leaves the tracebacks of a dataset's errors as they were.
            def get_then_attend(*options: Any, **named: Any) -> Any:
                request = get(*options, **named)
                if type(request) is tuple:
                    between_batches()
                return request

            requests.get = get_then_attend
        # The loop takes the dataset out of a list, so these arguments do not keep it.
        self._loop(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # torch's own loop cannot be pickled while its name leads to us. Another library's can.
        loop = None if getattr(self._loop, "__module__", None) == worker.__name__ else self._loop
        scope = {"module": self._setup.__module__, "name": self._setup.__name__, "argument": self._argument}
        return eval, ("exec(source) or loop", scope | {"loop": loop, "source": _IN_SPAWNED_WORKER})


def attend_workers(setup: Setup, argument: str) -> Callable[[], None]:
    """Applies to workers that start from now on, however they are started. Returns the undo."""
    loops: Any = worker
    original = loops._worker_loop
    loops._worker_loop = ours = AttendedLoop(original, setup, argument)

    def undo() -> None:
        if loops._worker_loop is ours:
            loops._worker_loop = original

    return undo
