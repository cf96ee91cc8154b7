"""Starts a daemon from inside a job, without the job's noticing.

An ordinary child, however short-lived, sends the job SIGCHLD and can be returned by its `os.wait()`. A Linux child
that is cloned with no exit signal does neither, as long as it does not exec. So such a child calls system(3) for us.
"""

import ctypes
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from memwatch.interruptions import suppress_own
from memwatch.kernel_files import read_text

# As posix_spawn clones, so that no memory is copied, and with the descriptors shared, so that none is held open.
_CLONE_VM, _CLONE_FILES, _CLONE_VFORK = 0x100, 0x400, 0x4000
_WAIT_FOR_CLONES = 0x40000000  # __WALL
_STACK_BYTES = 256 << 10
_LONGEST_START_SECONDS = 60


def spawn_daemon(command: list[str], folder: Path, log: Path) -> None:
    """The command must fork and leave at once. It inherits descriptors and blocked signals, and sheds them itself."""
    start = f"cd {shlex.quote(str(folder))} && exec {shlex.join(command)}"
    if _run_unseen(f"exec </dev/null >/dev/null 2>&1; ({start}) >>{shlex.quote(str(log))} 2>&1 &"):
        return
    with log.open("ab") as output:
        subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=folder, timeout=_LONGEST_START_SECONDS
        )


def _run_unseen(script: str) -> bool:
    """False if it cannot be done here."""
    if sys.platform != "linux" or not os.access("/bin/sh", os.X_OK):
        return False
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    libc.clone.argtypes = (pointer, pointer, ctypes.c_int, ctypes.c_char_p)
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = (ctypes.addressof(stack) + _STACK_BYTES) & ~15
    # The child shares our memory, so no handler of the job's may run in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if _job_is_in_system():
            return False
        flags = _CLONE_VM | _CLONE_FILES | _CLONE_VFORK
        pid: int = libc.clone(ctypes.cast(libc.system, pointer), top, flags, os.fsencode(script))
        if pid > 0:
            with suppress_own(ChildProcessError):
                os.waitpid(pid, _WAIT_FOR_CLONES)
        return pid > 0
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _job_is_in_system() -> bool:
    """system(3) ignores two signals until its last caller returns. Were that our child, the job would go on so."""
    found = re.search(r"SigIgn:\s*([0-9a-f]+)", read_text("/proc/self/status"))
    ignored = int(found[1], 16) if found else -1
    keyboard = (signal.SIGINT, signal.SIGQUIT)
    return any(ignored >> (number - 1) & 1 and signal.getsignal(number) is not signal.SIG_IGN for number in keyboard)
