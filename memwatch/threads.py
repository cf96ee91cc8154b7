"""Starts and wakes memwatch's threads inside a job."""

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from memwatch.interruptions import suppress_own


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """It takes no signal: one that it took would wake no sleep of the job's, and miss the job's `sigwait`."""
    thread = threading.Thread(target=_run_unprofiled, args=(target,), name=name, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def _run_unprofiled(target: Callable[[], None]) -> None:
    """From Python 3.12 on, cProfile puts the calls of all threads on one stack, where ours would garble the job's."""
    if sys.version_info < (3, 12):
        return target()
    api = ctypes.PyDLL(None)
    api.PyThreadState_Get.restype = ctypes.c_void_p
    state = ctypes.c_void_p(api.PyThreadState_Get())
    api.PyThreadState_EnterTracing(state)
    try:
        return target()
    finally:
        api.PyThreadState_LeaveTracing(state)


class Flag:
    """A `threading.Event` for one waiter that a signal handler's exception cannot leave locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake_ups: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._wake_ups.put(None)

    def clear(self) -> None:
        self.is_set = False

    def wait(self, seconds: float | None = None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        with suppress_own(Empty):
            while not (self.is_set and self._wake_ups.empty()):
                self._wake_ups.get(timeout=deadline and max(0, deadline - time.monotonic()))
        return self.is_set
