"""Tells the job's exceptions from ours.

Python runs a signal handler in whatever code the main thread is in, ours included, and what the handler raises is
meant for the job. So no `except` or `suppress` that can run on a thread of the job's may do without this check.
"""

import signal
import sys
from itertools import pairwise
from traceback import walk_tb
from types import FrameType, TracebackType

_OURS_OR_CALLED_BY_US = sys.stdlib_module_names | {"memwatch", "torch", "pynvml", "msgspec"}


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, or another thread threw it into this one, as time-out libraries do."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if any(_is_signal_handler(frame, caller) for caller, frame in pairwise(frames)):
        return True
    is_jobs_kind = _is_jobs(type(error).__module__) or (type(error) is TimeoutError and error.errno is None)
    return is_jobs_kind and not (frames and _is_jobs(frames[-1].f_globals.get("__name__")))


def pass_on_interruption(error: BaseException) -> None:
    """For the first line of an `except` block."""
    if is_interruption(error):
        try:
            raise error
        finally:
            del error  # it would be in a cycle with this frame


class suppress_own:
    """Like `contextlib.suppress`, but lets an interruption through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)


def _is_jobs(module: object) -> bool:
    return type(module) is not str or module.partition(".")[0] not in _OURS_OR_CALLED_BY_US


def _is_signal_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have uninstalled itself, or deleted that argument."""
    code, variables = frame.f_code, frame.f_locals
    if str(frame.f_globals.get("__name__")).startswith("memwatch."):
        return False
    values = list(variables.values())
    values += [part for value in values if type(value) is tuple for part in value[-1:]]  # *args
    if any(value is caller for value in values):
        return True
    if code.co_argcount >= 2 and code.co_varnames[code.co_argcount - 1] not in variables:
        return _is_jobs(frame.f_globals.get("__name__"))
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is code for handler in handlers)
