"""A process beside the job, which tells the signals that the job got too from those sent to the wrapper alone.

A signal does not say whom else it was sent to. But whatever reaches the job by its process group, its terminal, its
cgroup or its parent also reaches the witness, and nobody has a reason to signal the witness by itself.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path

from memwatch.cli.supervisor.process import STOPPED, end_with_parent, stat_fields, state, take_pending

_ASK, _STOPPING, _END_OF_ANSWER = b"?", b"s", b"\0"
_LOOK_SECONDS = 0.2
_ANSWER_SECONDS = 2  # a witness that takes longer is stopped
_ARGUMENTS_START = 45  # arg_start among the `stat_fields`


class Witness:
    """The wrapper's end. Make it with every signal blocked, before any thread starts."""

    def __init__(self, job: int, command: list[str]) -> None:
        wrapper = os.getpid()
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_ANSWER_SECONDS)
        self._has_asked = False
        self.pid = os.fork()
        if not self.pid:
            try:
                end_with_parent(wrapper)
                os.closerange(0, theirs.fileno())
                os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                _rename(len(command))
                _serve(theirs, wrapper, job)
            finally:
                os._exit(0)
        theirs.close()

    def collect(self) -> list[int]:
        """The signals that it has got since the last call."""
        answer = b""
        with suppress(OSError):
            if not self._has_asked:
                self._socket.sendall(_ASK)
                self._has_asked = True
            while not answer.endswith(_END_OF_ANSWER) and (more := self._socket.recv(4096)):
                answer += more
            self._has_asked = False
        return list(answer.removesuffix(_END_OF_ANSWER))

    def expect_stop(self) -> None:
        """The wrapper is about to stop because the job has, and must be woken if the job goes on without it."""
        self._socket.sendall(_STOPPING)

    def dismiss(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._socket.close()


def _serve(line: socket.socket, wrapper: int, job: int) -> None:
    """Between questions it does what a stopped wrapper cannot: pass on its SIGSTOP, and wake up with the job."""
    job_has_stopped = False
    questions = select.poll()
    questions.register(line, select.POLLIN)
    while True:
        if questions.poll(_LOOK_SECONDS * 1000):
            job_has_stopped = line.recv(1) == _STOPPING
            if not job_has_stopped:
                line.sendall(bytes(info.si_signo for info in take_pending()) + _END_OF_ANSWER)
        elif state(wrapper) == STOPPED:
            if state(job) == STOPPED:
                job_has_stopped = True
            elif job_has_stopped or signal.SIGCONT in signal.sigpending():
                os.kill(wrapper, signal.SIGCONT)
            else:
                os.kill(job, signal.SIGSTOP)


def _rename(job_words: int) -> None:
    """So that `pkill memwatch` misses the witness as it misses the job, and `pkill -f train.py` finds both."""
    with suppress(OSError, IndexError):
        Path("/proc/self/comm").write_text("witness")
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[: -job_words - 1]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(int(stat_fields(os.getpid())[_ARGUMENTS_START]))
            memory.write(b"\0".join(words).replace(b"memwatch", b"witness:"))
