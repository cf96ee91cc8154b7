"""Starts and wakes memwatch's threads inside a job."""

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, starmap
from queue import Empty, SimpleQueue
from typing import Any

from memwatch.interruptions import suppress_own


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """It takes no signal: one that it took would wake no sleep of the job's, and miss the job's `sigwait`."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    # That weak set runs Python when the object dies, and a signal handler's exception would be lost in there.
    vars(threading)["_dangling"].discard(thread)
    if sys.version_info >= (3, 12):
        _hide_from_profilers(thread)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def _hide_from_profilers(thread: Any) -> None:
    """From Python 3.12 on, cProfile puts the calls of all threads on one stack, where ours would garble the job's.

    So the thread suspends its own tracing, in C calls that come before its first Python frame.
    """
    api = ctypes.PyDLL(None)
    api.PyThreadState_Get.restype, api.PyThreadState_EnterTracing.argtypes = ctypes.c_void_p, (ctypes.c_void_p,)
    suspend_tracing = map(api.PyThreadState_EnterTracing, starmap(api.PyThreadState_Get, [()]))
    thread._bootstrap = partial(list, chain(suspend_tracing, starmap(thread._bootstrap, [()])))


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
