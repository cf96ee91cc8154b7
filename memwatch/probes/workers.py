"""The memory that belongs to this process's DataLoader workers alone."""

import mmap
import multiprocessing.process
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from memwatch import schedule
from memwatch.kernel_files import read_numbers

_WORKER_NAME = b"pt_data_worker"  # what torch calls each worker's main thread


def child_pids() -> list[int]:
    """`active_children()` would reap them, which is the job's business."""
    pids = []
    for child in list(multiprocessing.process._children):  # type: ignore[attr-defined]
        with suppress(ValueError):  # closed
            pids.append(child.pid)
    return pids


class WorkersProbe:
    """RSS counts shared pages once per worker and misses copy-on-write, while the exact figure costs 10 ms a GiB.

    So the exact figure is read as the budget allows, and moved along with RSS in between.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = Path(proc)
        self._shared: dict[int, int] = {}  # by worker: resident anonymous bytes that are not its own
        self._budget = schedule.READING_WORKERS_EXACTLY.budget()

    def read(self, pids: list[int]) -> list[int]:
        """Each worker's bytes."""
        private = {}
        exact = self._budget.allows()
        for pid in pids:
            folder = self._proc / str(pid)
            with suppress(OSError):  # it has exited
                if pid in self._shared or (folder / "comm").read_bytes().startswith(_WORKER_NAME):
                    _, resident, file_backed, *_ = (folder / "statm").read_bytes().split()
                    if anonymous := (int(resident) - int(file_backed)) * mmap.PAGESIZE:
                        if exact or pid not in self._shared:
                            self._shared[pid] = self._measure_shared(folder, anonymous, exact)
                        private[pid] = max(0, anonymous - self._shared[pid])
        self._shared = {pid: self._shared[pid] for pid in private}
        return list(private.values())

    def _measure_shared(self, folder: Path, anonymous: int, exact: bool) -> int:
        if not exact:
            return anonymous  # a new worker starts with nothing of its own
        started = perf_counter()
        rollup = read_numbers(folder / "smaps_rollup")
        self._budget.spend(perf_counter() - started)
        return anonymous - rollup.get("Private_Dirty", 0)
