"""Gathers the facts of a failed allocation while its memory is still live, and names the cause."""

import pickle
import re
import resource
import sys
import threading
import traceback
from math import prod
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import torch

from memwatch.agent.faults import Faults
from memwatch.agent.leaks import Leaks
from memwatch.agent.memories import Memories
from memwatch.agent.pressure import FRAGMENTATION_ADVICE, SMALLER_STEP_ADVICE
from memwatch.agent.spikes import LARGE_INPUT_ADVICE
from memwatch.budget import Budget
from memwatch.diagnosis.breakdown import Breakdown
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.recording import layout
from memwatch.recording.model import Convolution, Finding, Line, PostMortem
from memwatch.recording.ring import Ring
from memwatch.rules.leak import Leak
from memwatch.rules.oom_cause import Cause, Failure, find_cause, sudden_leak
from memwatch.rules.spike import ShapeCost, SpikeRule
from memwatch.torch_private import allocator
from memwatch.user_code import user_lines
from memwatch.wording import GIB, format_bytes, format_inputs

if TYPE_CHECKING:
    from memwatch.diagnosis.holders import Inventory

_HOLDERS = "finding the largest holders"
_LARGEST_SNAPSHOT = 16 << 20
# Without NVML, this much of what is not torch's is taken to be our own context.
_LARGEST_CONTEXT = 2 * GIB


class Scene(NamedTuple):
    memory: str
    step: int
    phase: str | None
    shape: ShapeCost | None
    requested: int | None
    lines: list[Line]
    breakdown: dict[str, int]
    inventory: "Inventory | None"
    free: int | None = None
    limit: int | None = None
    start: int = 0
    allocated: int | None = None
    cached: int = 0
    others: int = 0
    convolution: Convolution | None = None
    searching: bool = False  # cudnn.benchmark is trying a new shape's engines

    @property
    def inputs(self) -> list[list[int]] | None:
        return self.shape.as_lists() if self.shape else None


def is_out_of_memory(error: BaseException | None) -> BaseException | None:
    """The failed allocation in an error's chain: frameworks re-raise it as errors of their own."""
    for _ in range(20):
        if error is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return error
        if isinstance(error, RuntimeError) and re.search(
            "can't allocate memory|CUDA error: out of memory", _text(error)
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


class Examiner:
    def __init__(
        self,
        memories: Memories,
        ring: Ring,
        breakdown: Breakdown,
        study: ShapeStudy,
        budget: Budget | None,
        faults: Faults,
    ) -> None:
        self.files: dict[str, bytes] = {}  # waiting to be written
        self._memories, self._ring, self._breakdown, self._study = memories, ring, breakdown, study
        self._budget, self._faults = budget, faults
        self._has_snapshot = False
        self.training_thread = threading.get_ident()

    def of_device(self, index: int, requested: int | None, free: int | None, shape: ShapeCost | None) -> Scene:
        self._memories.find_devices()
        device = self._memories.device(f"cuda:{index}")
        if device is None:
            return self._scene(f"cuda:{index}", shape, requested, _places_on(self.training_thread), {})
        device.count_failures()
        allocated, reserved = device.current()
        limit, others = device.limit, 0
        if free is not None:
            limit = min(device.ceiling(), reserved + free)
            ours = _LARGEST_CONTEXT if device.outside_torch is None else device.outside_torch
            others = max(0, device.total - free - reserved - ours)
        # In backward this runs on autograd's thread, which has no frames of the script.
        places = _places_on(self.training_thread)
        scene = self._scene(device.name, shape, requested, places, self._breakdown.at_failure(device))
        return scene._replace(
            free=limit - reserved,
            limit=limit,
            start=device.latest.allocated,
            allocated=allocated,
            cached=reserved - allocated,
            others=others,
            convolution=self._study.in_flight,
            searching=torch.backends.cudnn.benchmark and not (shape and shape.readings),
        )

    def of_error(self, error: BaseException, shape: ShapeCost | None) -> Scene:
        """For failures that no observer reports: the host's, and those of other allocator backends."""
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        text = _text(error)
        if "CUDA" in text or isinstance(error, torch.OutOfMemoryError):
            named = re.search(r"(?:GPU|device) (\d+)", text)
            index = int(named[1]) if named else torch.cuda.current_device()
            return self.of_device(index, None, None, shape)._replace(lines=user_lines(places), allocated=None)
        size = re.search(r"allocate (\d+) bytes", text)
        breakdown = self._breakdown.of_host(self._memories.host.rss())
        scene = self._scene("host", shape, int(size[1]) if size else None, places, breakdown)
        usage, address_space = self._memories.host_usage, resource.getrlimit(resource.RLIMIT_AS)[0]
        if usage is None or address_space != resource.RLIM_INFINITY:
            return scene
        return scene._replace(free=usage.limit - usage.used, limit=usage.limit, start=usage.used)

    def conclude(self, scene: Scene, leaks: Leaks, rule: SpikeRule) -> tuple[PostMortem, Finding, Leak | None]:
        """Also gives the leak to blame, if there is one."""
        recent = self._ring.progress().recent_steps
        verdict = leaks.verdict(scene.memory)
        leak = verdict and verdict[1]
        if not leak:
            if scene.memory == (self._memories.devices[0].name if self._memories.devices else "host"):
                leak = sudden_leak([(step["step"], step["level_bytes"] or 0) for step in recent])
            leak = leak or leaks.in_hindsight(scene.memory)
            leak = leak if scene.limit or (leak and leak.grown_bytes > GIB / 16) else None
        convolution = scene.convolution
        is_workspace = bool(convolution and (scene.requested or 0) > 64 * 4 * prod(convolution["input"]))
        leaked = leak.grown_bytes if leak else 0
        failure = Failure(
            scene.limit, scene.requested, scene.allocated, scene.start, scene.others, leaked, scene.shape, is_workspace
        )
        cause = find_cause(failure, rule.shapes.values())
        post_mortem = PostMortem(
            fatal=None,
            cause=cause,
            step=scene.step,
            phase=scene.phase,
            requested_bytes=scene.requested,
            free_bytes=scene.free,
            breakdown=scene.breakdown,
            holders=(scene.inventory and self._faults.attempt(_HOLDERS, scene.inventory.largest)) or [],
            last_steps=recent[-10:],
            snapshot_file=layout.SNAPSHOT_FILE if self._has_snapshot else None,
        )
        words, advice = _explain(cause, scene, leaked, rule)
        finding = Finding(cause=words, advice=advice, holder=None, lines=scene.lines, convolution=convolution)
        return post_mortem, finding, leak if cause == "leak" else None

    def holder_of(self, leak: Leak, scene: Scene) -> Finding | None:
        """For a leak too fast to be diagnosed. A container that outweighs all but the leak must hold some of it."""
        if scene.inventory is None or scene.allocated is None:
            return None
        return self._faults.attempt(_HOLDERS, scene.inventory.container_over, scene.allocated - 0.75 * leak.grown_bytes)

    def _scene(
        self,
        memory: str,
        shape: ShapeCost | None,
        requested: int | None,
        places: list[tuple[str, int]],
        parts: dict[str, int],
    ) -> Scene:
        progress = self._ring.progress()
        flight = progress.in_flight
        inventory = None
        if self._budget and self._budget.allows():
            began = perf_counter()
            inventory = self._faults.attempt(_HOLDERS, _take_inventory, memory)
            if (
                memory != "host"
                and torch.cuda.get_allocator_backend() == "native"
                and allocator.is_snapshot_quick(int(memory[5:]))
            ):
                self._faults.attempt("the allocator snapshot", self._take_snapshot)
            self._budget.spend(perf_counter() - began)
        step, phase = (flight["step"], flight["phase"]) if flight else (progress.steps + 1, None)
        return Scene(memory, step, phase, shape if flight else None, requested, user_lines(places), parts, inventory)

    def _take_snapshot(self) -> None:
        snapshot = allocator.snapshot()
        content = pickle.dumps(snapshot)
        if len(content) > _LARGEST_SNAPSHOT:  # the job's own allocation history
            content = pickle.dumps(snapshot | {"device_traces": [[] for _ in snapshot["device_traces"]]})
        if len(content) <= _LARGEST_SNAPSHOT:
            self.files[layout.SNAPSHOT_FILE], self._has_snapshot = content, True


def _places_on(thread: int) -> list[tuple[str, int]]:
    """No frame is put in a variable: our own would make a cycle that keeps the failed step's tensors alive."""
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._current_frames().get(thread))]


def _take_inventory(memory: str) -> "Inventory":
    from memwatch.diagnosis.holders import Inventory  # most jobs never need it

    return Inventory(memory)


def _text(error: BaseException) -> str:
    """Without `str`, which may be the user's code."""
    return error.args[0] if error.args and type(error.args[0]) is str else ""


def _explain(cause: Cause, scene: Scene, leaked: int, rule: SpikeRule) -> tuple[str, str]:
    if cause == "leak":
        return f"a leak had taken {format_bytes(leaked)}", "stop keeping tensors from each step"
    if cause == "other_process":
        return f"other processes hold {format_bytes(scene.others)} of this GPU", "stop them, or use another GPU"
    if cause == "fragmentation":
        words = f"{format_bytes(scene.cached)} was cached and unused, but in no piece that was large enough"
        return words, FRAGMENTATION_ADVICE
    if cause == "shape" and scene.shape:
        words = f"input {format_inputs(scene.shape.inputs)} needs more than any that completed"
        if fitted := rule.cheap_neighbour(scene.shape, float("inf")):
            words += f"; {format_inputs(fitted.inputs)} needs {format_bytes(fitted.cost or 0)}"
        return words, LARGE_INPUT_ADVICE
    if cause == "too_big":
        return "the step is too big: none has fitted yet", SMALLER_STEP_ADVICE
    return "not known", "compare the largest holders with what the job should keep"
