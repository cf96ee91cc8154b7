"""The leak search as it runs in a DataLoader worker, where memory can also grow with no new object at all."""

from pathlib import Path

from torch.utils.data import get_worker_info

from memwatch.diagnosis.census import Census
from memwatch.diagnosis.growth import Suspect
from memwatch.diagnosis.leak_search import LeakSearch
from memwatch.diagnosis.places import format_path, last_name
from memwatch.diagnosis.source_lines import Source
from memwatch.kernel_files import read_numbers
from memwatch.memory import HOST
from memwatch.recording.model import Finding
from memwatch.schedule import Budget
from memwatch.user_code import user_lines
from memwatch.wording import format_bytes

_LEAST_ITEMS = 1_000
_COPY_ADVICE = (
    "keep the samples in a few large buffers (numpy arrays of numbers or fixed-width strings, tensors, Arrow tables) "
    "rather than in many Python objects"
)


class WorkerLeakSearch(LeakSearch):
    """Its steps are this worker's batches. Each step of the job takes a batch from one worker, so the rates agree."""

    unit = "batch"

    def __init__(self, bytes_per_step: float | None) -> None:
        super().__init__(HOST, bytes_per_step, Budget(1.0, savings=60))  # the job keeps the real budget
        self._copied = 0
        self._shared_after_look: int | None = None

    def _roots(self) -> dict[str, object]:
        worker = get_worker_info()
        return {"dataset": worker.dataset} if worker else {}

    def _is_copying(self, step: int) -> bool:
        return self._is_material(self._copied, step - self._first.step)

    def _needs_wide_census(self, step: int) -> bool:
        return not self._is_copying(step) and super()._needs_wide_census(step)  # it would copy far more

    def _look(self, step: int, final: bool) -> Finding | None:
        # A census copies pages too, so only what was copied between two of them counts.
        if self._shared_after_look is not None:
            self._copied += self._shared_after_look - _shared_bytes()
        finding = super()._look(step, final)
        self._shared_after_look = _shared_bytes()
        return finding

    def _unexplained(self, census: Census, suspects: list[Suspect], step: int) -> Finding | None:
        batches = step - self._first.step
        crowds = [place for place in census.places.values() if place.length >= _LEAST_ITEMS * max(1, place.count)]
        crowd = max(crowds, key=lambda place: (place.path[0].name == "dataset", place.objects), default=None)
        if self._told and self._told["advice"] == _COPY_ADVICE:
            return None  # copying slows down as fewer shared pages are left
        if crowd is None or self._looks < 3 or not self._is_copying(step) or crowd.total < self._copied / 4:
            return super()._unexplained(census, suspects, step)
        source = Source(census.files)
        name = last_name(crowd.path).name
        spots = source.likeliest(source.reads_of(name))[:2] + source.likeliest(source.changes_to(crowd.path))
        cause = (
            f"copy-on-write: reading any of its {crowd.objects:,.0f} Python objects writes a reference count, so "
            f"each forked worker copies that page ({format_bytes(self._copied / batches)} a batch)"
        )
        holder = format_path(crowd.path, census.files)
        return Finding(holder=holder, cause=cause, advice=_COPY_ADVICE, lines=user_lines(spots))


def _shared_bytes() -> int:
    """Anonymous memory that this process still has in common with another."""
    rollup = read_numbers(Path("/proc/self/smaps_rollup"))
    return rollup.get("Shared_Dirty", 0)
