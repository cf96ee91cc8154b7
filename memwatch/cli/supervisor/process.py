"""What Linux offers for tying one process to another, and for seeing what it is doing."""

import ctypes
import os
import select
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

ALL_SIGNALS = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
RUNNING, STOPPED = "R", "T"

_PR_SET_PDEATHSIG = 1
_SIGSET_BYTES = 128
_libc = ctypes.CDLL(None)


def end_with_parent(parent: int) -> None:
    """Call it just after a fork: if the parent is killed, so is this process. It lasts through an exec."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the third on, or none if they cannot be known."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # or else this /proc is another PID namespace's
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def state(pid: int) -> str | None:
    return next(iter(stat_fields(pid)), None)


def take_pending(numbers: frozenset[int] = ALL_SIGNALS) -> list[signal.struct_siginfo]:
    """Takes those of the blocked signals that have arrived."""
    return list(iter(lambda: signal.sigtimedwait(numbers, 0), None))


def take_next(seconds: float) -> signal.struct_siginfo | None:
    """Python's `sigtimedwait` must not do the waiting: if a stop outlasts its timeout, it makes up a signal."""
    _arrivals().poll(max(seconds, 0) * 1000)
    return signal.sigtimedwait(ALL_SIGNALS, 0)


@cache
def _arrivals() -> "select.poll":
    arrivals = select.poll()
    if (descriptor := _libc.signalfd(-1, b"\xff" * _SIGSET_BYTES, os.O_CLOEXEC)) >= 0:  # or else it polls
        arrivals.register(descriptor, select.POLLIN)
    return arrivals


def ignore_signals() -> None:
    """Drops those that are pending too."""
    for number in ALL_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
