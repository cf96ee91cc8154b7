"""Measures one run of a convolution: its transient memory and, under cuDNN, its engine."""

from collections.abc import Sequence
from typing import NamedTuple

from memwatch.probes.cudnn_log import CudnnLog, Execution, LogUnavailable
from memwatch.probes.host import HostProbe
from memwatch.probes.host_peak import HostPeak
from memwatch.torch_private import allocator


class Workspace(NamedTuple):
    """What one run of one pass took."""

    bytes: int | None
    execution: Execution | None = None


class HostWorkspaceMeter:
    """How far resident memory rose above what it was before and after."""

    def __init__(self) -> None:
        self._peak, self._host = HostPeak(), HostProbe()
        self._before = 0

    def begin(self) -> None:
        self._before = self._host.rss() or 0
        self._peak.begin()

    def end(self, passes: Sequence[str]) -> list[Workspace]:
        rise, kept = self._peak.end(), (self._host.rss() or 0) - self._before
        return [Workspace(None if rise is None else max(0, rise - max(0, kept)))] * len(passes)

    def close(self) -> None:
        self._peak.close()
        self._host.close()


class CudaWorkspaceMeter:
    """What the allocator gets back from one engine's start to the next, or to the end of the call.

    That parts the two gradients, and leaves out the search of `cudnn.benchmark`, which precedes the winner's run.
    """

    def __init__(self) -> None:
        self.unknown_because: str | None = None
        self.interruption: BaseException | None = None
        self.messages = 0
        self._log: CudnnLog | None = None
        self._listening = False

    def begin(self, index: int, cudnn: bool) -> None:
        self._index = index
        self._marks: list[tuple[Execution | None, int]] = [(None, self._requested()["freed"])]
        if cudnn:
            try:
                self._log = self._log or CudnnLog()
                self._log.start(self._mark)
                self._listening = True
            except LogUnavailable as reason:
                self.unknown_because = str(reason)

    def end(self, passes: Sequence[str]) -> list[Workspace]:
        self.messages = 0
        if self._log and self._listening:
            self._listening = False
            self.interruption, self.messages = self._log.stop(), self._log.messages
        requested = self._requested()
        counted = requested["allocated"] > 0  # not so with cudaMallocAsync, or with caching off
        ends = [freed for _, freed in self._marks[1:]] + [requested["freed"]]
        last_runs = {
            # A transposed convolution swaps cuDNN's forward and data operations, so only the filter's name is used.
            execution.operation == "BACKWARD_FILTER": Workspace(end - freed if counted else None, execution)
            for (execution, freed), end in zip(self._marks, ends, strict=True)
            if execution
        }
        whole = Workspace(ends[-1] - self._marks[0][1] if counted else None)
        return [last_runs.get(name == "backward_weights", whole) for name in passes]

    def _mark(self, execution: Execution | None) -> None:
        self._marks.append((execution, self._requested()["freed"]))

    def _requested(self) -> dict[str, int]:
        counters: dict[str, int] = allocator.stats(self._index)["requested_bytes"]["all"]
        return counters
