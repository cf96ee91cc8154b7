"""Gathers the facts of a failed allocation, on the thread where it failed, while its memory is still held."""

import pickle
import re
import resource
import sys
import threading
import traceback
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from memwatch.agent.devices import Devices
from memwatch.alerting.events import AllocationFailed
from memwatch.diagnosis.breakdown import Breakdown
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.faults import Faults
from memwatch.memory import HOST, DeviceMemory, Memory
from memwatch.phases import IN_A_STEP, PHASE_NAMES, InputShape
from memwatch.recording import layout
from memwatch.recording.ring import PHASE, Ring
from memwatch.schedule import Budget
from memwatch.user_code import user_lines

if TYPE_CHECKING:
    from memwatch.diagnosis.holders import Inventory

_LARGEST_SNAPSHOT = 16 << 20
_LONGEST_CHAIN = 20


def find_oom(error: BaseException | None) -> BaseException | None:
    """The failed allocation in an error's chain: frameworks re-raise it as errors of their own."""
    for _ in range(_LONGEST_CHAIN):
        if error is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return error
        if isinstance(error, RuntimeError) and re.search(
            "can't allocate memory|CUDA error: out of memory", _text(error)
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


class OomInspector:
    """Makes `AllocationFailed` events. It names no cause: that is the OOM detector's arithmetic."""

    def __init__(
        self,
        devices: Devices,
        ring: Ring,
        breakdown: Breakdown,
        study: ShapeStudy,
        budget: Budget | None,
        faults: Faults,
    ) -> None:
        self.files: dict[str, bytes] = {}  # waiting to be written
        self.inventory: Inventory | None = None  # as of the last failure
        self.training_thread = threading.get_ident()
        self._devices, self._ring, self._breakdown, self._study, self._budget = devices, ring, breakdown, study, budget
        self._holders_guard = faults.guard("finding the largest holders")
        self._snapshot_guard = faults.guard("the allocator snapshot")
        self._snapshot_file: str | None = None
        self._owes_snapshot = False

    def inspect_device(
        self, memory: DeviceMemory, requested: int | None, free: int | None, shape: InputShape | None
    ) -> AllocationFailed:
        reading = self._devices.refresh().get(memory)
        # In backward this runs on autograd's thread, which has no frames of the script.
        facts = self._inspect(memory, shape, requested, _places_on(self.training_thread))
        if reading is None:
            return facts
        return facts._replace(
            free=free,
            reading=reading,
            parts=self._breakdown.at_failure(reading),
            convolution=self._study.in_flight,
            is_search=self._devices.backend.searches_algorithms() and not (shape and shape.readings),
        )

    def inspect_error(self, error: BaseException, shape: InputShape | None) -> AllocationFailed:
        """For failures that no observer reports: the host's, those of other allocators, and those before any step."""
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        text = _text(error)
        if "CUDA" in text or isinstance(error, torch.OutOfMemoryError):
            named = re.search(r"(?:GPU|device) (\d+)", text)
            facts = self.inspect_device(
                self._devices.backend.device(int(named[1]) if named else None), None, None, shape
            )
            return facts._replace(lines=user_lines(places), was_observed=False)
        size = re.search(r"allocate (\d+) bytes", text)
        is_limit_known = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
        facts = self._inspect(HOST, shape, int(size[1]) if size else None, places)
        return facts._replace(parts=self._breakdown.parts.get(HOST), is_limit_known=is_limit_known)

    def take_last_snapshot(self) -> str | None:
        """The one that would have stalled a job that goes on. A dying job's traceback still holds its memory."""
        if self._owes_snapshot:
            self._snapshot_guard.run_anyway(self._take_snapshot)
        return self._snapshot_file

    def _inspect(
        self, memory: Memory, shape: InputShape | None, requested: int | None, places: list[tuple[str, int]]
    ) -> AllocationFailed:
        progress, phase = self._ring.progress(), self._ring.words[PHASE]
        self.inventory, holders = None, None
        if self._budget and self._budget.allows():
            began = perf_counter()
            self.inventory = self._holders_guard.run(_take_inventory, memory)
            holders = self.inventory and self._holders_guard.run(self.inventory.largest)
            if isinstance(memory, DeviceMemory):
                self._snapshot_guard.run(self._take_snapshot_if_quick, memory)
            self._budget.spend(perf_counter() - began)
        return AllocationFailed(
            memory,
            step=progress.in_flight["step"] if progress.in_flight else progress.steps + 1,
            phase=PHASE_NAMES[phase],
            shape=shape if phase in IN_A_STEP else None,
            requested=requested,
            lines=user_lines(places),
            holders=holders or (),
            recent_steps=progress.recent_steps,
            snapshot_file=self._snapshot_file,
        )

    def _take_snapshot_if_quick(self, memory: DeviceMemory) -> None:
        self._owes_snapshot = True
        if self._devices.backend.is_snapshot_quick(memory):
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._owes_snapshot = False
        if (snapshot := self._devices.backend.snapshot()) is None:
            return
        content = pickle.dumps(snapshot)
        if len(content) > _LARGEST_SNAPSHOT:  # the job's own allocation history
            content = pickle.dumps(snapshot | {"device_traces": [[] for _ in snapshot["device_traces"]]})
        if len(content) <= _LARGEST_SNAPSHOT:
            self.files[layout.SNAPSHOT_FILE], self._snapshot_file = content, layout.SNAPSHOT_FILE


def _places_on(thread: int) -> list[tuple[str, int]]:
    """No frame is put in a variable: our own would make a cycle that keeps the failed step's tensors alive."""
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._current_frames().get(thread))]


def _take_inventory(memory: Memory) -> "Inventory":
    from memwatch.diagnosis.holders import Inventory  # most jobs never need it

    return Inventory(memory)


def _text(error: BaseException) -> str:
    """Without `str`, which may be the user's code."""
    return error.args[0] if error.args and type(error.args[0]) is str else ""
