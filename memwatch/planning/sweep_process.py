"""Runs shapes in a fresh process: torch keeps its choice of engine for life, and the kernel may kill a large shape."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence

from memwatch.errors import MemwatchError
from memwatch.planning.sweep_result import Measurement
from memwatch.planning.sweep_worker import Setup, unmeasured
from memwatch.planning.targets import Input

MOST_DEATHS = 3
_INSIDE = "_MEMWATCH_IN_SWEEP"


class SweepProcess:
    """Starts at the first `measure`, and again after a shape has killed it."""

    def __init__(self, setup: Setup) -> None:
        if _INSIDE in os.environ:
            raise MemwatchError("the model's module starts a sweep on import: put it under `if __name__ == '__main__'`")
        self.degraded: str | None = None
        self._setup = setup
        self._child: subprocess.Popen[bytes] | None = None
        self._deaths = 0

    def measure(self, call: Sequence[Input]) -> Measurement:
        if self._deaths >= MOST_DEATHS:
            return unmeasured(call, error=f"not run, after {MOST_DEATHS} shapes had killed the process")
        requests: list[object] = [call] if self._child else [self._setup, call]
        child = self._child = self._child or _start()
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):  # its answer, or its exit status, says why
            for request in requests:
                pickle.dump(request, child.stdin)
            child.stdin.flush()
        try:
            answer = pickle.load(child.stdout)
        except EOFError:
            status = child.wait()
            self.close()
            self._deaths += 1
            killed = status == -signal.SIGKILL
            return unmeasured(call, oom=killed, error=None if killed else f"the process ended with status {status}")
        if isinstance(answer, MemwatchError):
            raise answer
        measurement: Measurement = answer[0]
        self.degraded = answer[1]
        return measurement

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


def _start() -> subprocess.Popen[bytes]:
    environment = {_INSIDE: "1", "MEMWATCH_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # torch warns at each failed allocation, which here is a result
    return subprocess.Popen(
        [sys.executable, "-c", "from memwatch.planning.sweep_worker import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**quiet, **os.environ, **environment},
    )
