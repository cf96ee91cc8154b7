"""Hears which engine cuDNN runs, from its log callback. The text is no stable interface, so parsing may fail."""

import atexit
import ctypes
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from memwatch.interruptions import suppress_own

_LIBRARIES = ("libcudnn.so.9", "libcudnn.so.8")
_INFO = 3
_MOST_LINES = 1000
_MOST_NOTES = 8
# The message is a run of NUL-terminated lines, of which c_char_p would give only the first.
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

_OPERATION = re.compile(r"OPERATION_CONVOLUTION_(FORWARD|BACKWARD_DATA|BACKWARD_FILTER)_DESCRIPTOR")
_ENGINE = re.compile(r"engine_id: type=\w+; val=([0-9]{1,9});")
_NOTE = re.compile(r"CUDNN_NUMERICAL_NOTE_([A-Z0-9_x]{1,40}): type=bool; val=true;")


class Execution(NamedTuple):
    """One run of one engine."""

    operation: str  # FORWARD, BACKWARD_DATA or BACKWARD_FILTER
    engine: int
    notes: list[str]


def parse_execution(text: str) -> Execution | None:
    """Reads one `cudnnBackendExecute` message."""
    operation, engine = _OPERATION.search(text), _ENGINE.search(text)
    if not operation or not engine:
        return None
    return Execution(operation[1], int(engine[1]), _NOTE.findall(text)[:_MOST_NOTES])


class LogUnavailable(Exception):
    """The message says why."""


class CudnnLog:
    """Listens between `start` and `stop`, to the calling thread. Make it late: cuDNN's first call fixes its options."""

    def __init__(self) -> None:
        self.messages = 0  # since `start`, of any kind
        self._library = _loaded_library()
        self._callback = _Callback(self._receive)
        # With a null callback cuDNN would print to stderr, so a harmless C function stands in between uses.
        self._parked = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)
        self._thread: int | None = None
        self._interruption: BaseException | None = None

    def start(self, on_execution: Callable[[Execution | None], None]) -> None:
        mask, data, callback = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_void_p()
        self._library.cudnnGetCallback(ctypes.byref(mask), ctypes.byref(data), ctypes.byref(callback))
        if callback.value not in (None, self._parked.value) or os.environ.get("CUDNN_LOGDEST_DBG"):
            raise LogUnavailable("the job uses cuDNN's log itself")
        self.messages = 0
        self._on_execution, self._thread = on_execution, threading.get_ident()
        self._unraisable_hook, sys.unraisablehook = sys.unraisablehook, self._keep_interruption
        atexit.register(self._park)  # cuDNN's exit handlers would crash on a Python callback
        self._library.cudnnSetCallback(1 << _INFO, None, self._callback)

    def stop(self) -> BaseException | None:
        """Returns what a signal handler raised inside the callback, for the caller to raise in the job."""
        self._park()
        atexit.unregister(self._park)
        sys.unraisablehook = self._unraisable_hook
        interruption, self._interruption, self._thread = self._interruption, None, None
        del self._on_execution
        return interruption

    def _park(self) -> None:
        self._library.cudnnSetCallback(0, None, self._parked)

    def _receive(self, severity: int, _data: int, _debug: int, address: int) -> None:
        self.messages += 1
        if severity != _INFO or threading.get_ident() != self._thread:
            return
        line = ctypes.string_at(address)
        if b"cudnnBackendExecute" not in line:
            return
        lines: list[bytes] = []
        while line and len(lines) < _MOST_LINES:
            lines.append(line)
            address += len(line) + 1
            line = ctypes.c_char_p(address).value or b""
        self._on_execution(parse_execution(b"\n".join(lines).decode(errors="replace")))

    def _keep_interruption(self, unraisable: Any) -> None:
        # Ctrl-C during cuDNN's own code surfaces on entry to the callback, before any `try`, and ctypes drops it.
        trace = unraisable.exc_traceback
        if trace and trace.tb_frame.f_code is CudnnLog._receive.__code__:
            self._interruption = unraisable.exc_value
        else:
            self._unraisable_hook(unraisable)


def _loaded_library() -> ctypes.CDLL:
    for name in _LIBRARIES:
        with suppress_own(OSError):
            return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    raise LogUnavailable("this torch has no shared cuDNN library")
