"""A fault of ours is logged once and turns one part off, which is tried again later. The job goes on."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import TypeVar

from memwatch.interruptions import is_interruption, pass_on_interruption, suppress_own
from memwatch.privacy import describe_error
from memwatch.threads import start_thread

T = TypeVar("T")

FIRST_BACK_OFF, LONGEST_BACK_OFF = 0.25, 600.0
_QUIET_SECONDS = 60
_LOG_SECONDS = 5


def log(message: str, level: int = logging.WARNING, **data: object) -> None:
    """Warning is the lowest level that shows with no logging set up. `data` become attributes of the record.

    A log handler swallows every exception, and on the main thread one may be a signal handler's. So another thread
    writes the message while that one waits.
    """
    write, writer = partial(_write, copy_context(), message, level, data), None
    if threading.current_thread() is threading.main_thread():
        with suppress_own(RuntimeError, AttributeError):  # Python is exiting, or this is Windows
            writer = start_thread("memwatch-log", write)
    if writer:
        writer.join(_LOG_SECONDS)
    else:
        write()


def _write(context: Context, message: str, level: int, data: dict[str, object]) -> None:
    """The logger is looked up late, because `dictConfig` disables those that exist when the job configures logging."""
    with suppress_own(Exception):  # the job's own handlers
        context.run(logging.getLogger("memwatch").log, level, "memwatch: %s", message, extra=data)


class Faults:
    """The guards of all parts of one agent."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.unlogged: deque[str] = deque()
        self._guards: dict[str, Guard] = {}

    def guard(self, part: str, logs_at_once: bool = True) -> "Guard":
        """A part that runs under a lock leaves the logging to whoever calls `flush` afterwards."""
        return self._guards.setdefault(part, Guard(part, self, logs_at_once))

    def flush(self) -> None:
        while self.unlogged:
            with suppress_own(IndexError):  # another thread was quicker
                log(self.unlogged.popleft())

    def describe(self) -> list[str]:
        return [f"{guard.part} is off ({reason})" for guard in list(self._guards.values()) if (reason := guard.reason)]


class Guard:
    """Runs one part's work, and after a fault skips it for twice as long as after the one before."""

    def __init__(self, part: str, faults: Faults, logs_at_once: bool) -> None:
        self.part = part
        self.reason: str | None = None  # until what failed has worked again
        self._faults, self._logs_at_once = faults, logs_at_once
        self._back_off = self._retry_at = 0.0
        self._failed_work: object = None

    @property
    def is_resting(self) -> bool:
        return self.reason is not None and self._faults.clock() < self._retry_at

    def run(self, work: Callable[..., T], /, *arguments: object) -> T | None:
        return None if self.reason and self.is_resting else self.run_anyway(work, *arguments)

    def run_anyway(self, work: Callable[..., T], /, *arguments: object) -> T | None:
        """For what cannot wait: removing a patch, or the last write."""
        try:
            result = work(*arguments)
        except Exception as error:
            if is_interruption(error):
                raise
            self._failed_work = _kind_of(work, arguments)
            self.turn_off(describe_error(error))
            return None
        if self.reason and self._has_recovered(_kind_of(work, arguments)):
            self.reason = None
        return result

    def fail(self, error: Exception) -> None:
        """For a part that catches its own errors."""
        pass_on_interruption(error)
        self.turn_off(describe_error(error))

    def turn_off(self, reason: str) -> None:
        now, is_first = self._faults.clock(), not self._back_off
        is_new_trouble = is_first or now > self._retry_at + LONGEST_BACK_OFF
        self._back_off = FIRST_BACK_OFF if is_new_trouble else min(2 * self._back_off, LONGEST_BACK_OFF)
        self.reason, self._retry_at = reason, now + self._back_off
        if is_first:
            self._faults.unlogged.append(f"{self.part} is off, and the job goes on ({reason})")
            if self._logs_at_once:
                self._faults.flush()

    def _has_recovered(self, work: object) -> bool:
        """A part has several functions, and one that works says little of the one that failed."""
        return work == self._failed_work or self._faults.clock() > self._retry_at + _QUIET_SECONDS


def _kind_of(work: Callable[..., object], arguments: tuple[object, ...]) -> object:
    return getattr(work, "__qualname__", None), *map(type, arguments[:1])
