"""Runs the doctor's processes, apart from the user's recordings, service and Alertmanager."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from memwatch.doctor.redact import redact
from memwatch.doctor.result import Failed, Skipped

_MEMWATCH = "from memwatch.cli.main import main; main()"
_ERROR_LINE = re.compile(r"^(?:[\w.]+(?:Error|Exception|Failed|Unsupported)\b|memwatch: off).*", re.MULTILINE)

Facts = dict[str, Any]


class Watched(NamedTuple):
    """A job that ran under memwatch."""

    facts: Facts  # what it wrote down
    process: dict[str, Any]  # of the public report


class Runner:
    """Any thread may use it. Everything that its jobs write stays in `folder`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._script = shutil.copy(Path(__file__).with_name("jobs.py"), folder)  # its lines then count as a user's
        # One context at a time: each takes memory, and a GPU in exclusive mode admits no second.
        self._gpu = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_cancelled = False

    def watched(self, job: str, on_gpu: bool = True) -> Watched:
        try:
            facts, processes = self._run_job(job, on_gpu, watched=True)
        except Failed as failure:
            self.unwatched(job, on_gpu)
            raise Failed(f"only with memwatch, the job {failure}") from None
        if not processes:
            raise Failed("the job ran, and nothing was recorded")
        return Watched(facts, processes[0])

    def unwatched(self, job: str, on_gpu: bool = True) -> Facts:
        try:
            return self._run_job(job, on_gpu, watched=False)[0]
        except Failed as failure:
            raise Skipped(f"even without memwatch, the job {failure}") from None

    def output_of(self, code: str) -> str:
        """Of a fresh Python that has the user's folder and settings."""
        return self._run(_python(code), nullcontext(), None, None)

    def cancel(self) -> None:
        self._is_cancelled = True
        for process in list(self._running):
            process.kill()

    def _run_job(self, job: str, on_gpu: bool, watched: bool) -> tuple[Facts, list[dict[str, Any]]]:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MEMWATCH_")}
        if paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        environment |= {
            "MEMWATCH_CONFIG": os.devnull,
            "MEMWATCH_DIR": "recordings",
            "MEMWATCH_SERVE": "0",
            "MEMWATCH_DISABLE": "0" if watched else "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self._folder / "inductor"),
            "TRITON_CACHE_DIR": str(self._folder / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool takes longer to start than these few kernels do
            "OMP_NUM_THREADS": "1",
        }
        if not _has_bytecode("torch"):  # as after uv or `pip --no-compile`: compile it once, not in every job
            environment |= {"PYTHONPYCACHEPREFIX": str(self._folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        command = [*_python(_MEMWATCH), "run", "--report", "report", sys.executable, str(self._script), job, "facts"]
        self._run(command, self._gpu if on_gpu else nullcontext(), folder, environment)
        try:
            facts, report = (json.loads((folder / name).read_bytes()) for name in ("facts", "report"))
        except (OSError, ValueError):
            raise Failed("ended without its results") from None
        return facts, report["processes"]

    def _run(
        self, command: list[str], turn: AbstractContextManager[Any], cwd: Path | None, env: dict[str, str] | None
    ) -> str:
        """A job makes its imports at once, and goes on when its standard input ends."""
        with tempfile.TemporaryFile(dir=self._folder) as out, tempfile.TemporaryFile(dir=self._folder) as errors:
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=errors, cwd=cwd, env=env) as child:
                self._running.add(child)
                try:
                    with turn:
                        child.communicate(timeout=0 if self._is_cancelled else self._seconds)
                except subprocess.TimeoutExpired:
                    child.kill()
                    raise Failed(f"did not end within {self._seconds:g} s") from None
                finally:
                    self._running.discard(child)
            out.seek(0)
            errors.seek(0)
            if status := child.returncode:
                ending = f"died of signal {-status}" if status < 0 else f"ended with status {status}"
                last_error = _ERROR_LINE.findall(errors.read().decode(errors="replace"))[-1:]
                raise Failed(": ".join([ending, *map(redact, last_error)]))
            return out.read().decode(errors="replace")


def _has_bytecode(package: str) -> bool:
    spec = find_spec(package)
    return bool(spec and spec.cached and os.path.exists(spec.cached))


def _python(code: str) -> list[str]:
    """It finds this very memwatch, installed or not."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!a}; {code}"]
