"""The CUDA caching allocator's statistics, with peaks that memwatch and the job can each reset unnoticed."""

import os
from collections.abc import Callable
from functools import cache
from itertools import chain, zip_longest
from operator import itemgetter, methodcaller
from threading import RLock
from typing import Any

import torch

from memwatch.torch_private.modules import hide_from_dynamo

Stats = dict[str, Any]

_C: Any = torch._C
# Taken before `SharedPeaks` wraps them. A CPU build has neither.
_read: Any = getattr(_C, "_cuda_memoryStats", None)
_reset: Any = getattr(_C, "_cuda_resetPeakMemoryStats", None)
_ACCESSORS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)
_POOLED = itemgetter(
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)
_PEAK, _flatten = itemgetter("peak"), chain.from_iterable
_UNPOOLED = "oversize_allocations", "oversize_segments"
_MOST_QUICK_BLOCKS = 20_000
_GRAPH_POOLS = "reserved_bytes_by_private_pools"


def stats(index: int) -> Stats:
    """The nested statistics, in a sixth of `torch.cuda.memory_stats`'s time. CUDA must be initialised."""
    result: Stats = _read(index)
    return result


def _counters(stats: Stats) -> list[dict[str, int]]:
    return [*_flatten(map(dict.values, _POOLED(stats))), *map(stats.__getitem__, _UNPOOLED)]


def _graph_pool_counters(tree: Stats, path: tuple[object, ...] = ()) -> dict[tuple[object, ...], dict[str, int]]:
    if "peak" in tree:
        return {path: tree}
    return {at: leaf for key, sub in tree.items() for at, leaf in _graph_pool_counters(sub, (*path, key)).items()}


class _Wiped:
    """One device's maxima that resets have wiped: ours since the job's last one, and the job's since our last."""

    def __init__(self, index: int) -> None:
        self.on_device = methodcaller("__call__", index)
        self.unmerged: list[Stats | None] = []  # what `take` read, and its reset returned
        self.by_us: list[int] = []
        self.by_us_in_graph_pools: dict[tuple[object, ...], int] = {}
        self.by_job = 0
        self._last: list[int] = []

    def merge(self) -> None:
        """Can be done again, if a signal handler has cut it short."""
        for stats in filter(None, self.unmerged):
            peaks = [*map(_PEAK, _flatten(map(dict.values, _POOLED(stats))))]
            if stats["max_split_size"] > 0:  # nothing is oversize otherwise
                peaks += (stats[name]["peak"] for name in _UNPOOLED)
            if peaks != self._last:
                self.by_us, self._last = list(map(max, zip_longest(peaks, self.by_us, fillvalue=0))), peaks
            if stats.get(_GRAPH_POOLS):
                for path, counter in _graph_pool_counters(stats[_GRAPH_POOLS]).items():
                    self.by_us_in_graph_pools[path] = max(self.by_us_in_graph_pools.get(path, 0), counter["peak"])
        self.unmerged = []


class SharedPeaks:
    """Keeps the maxima that our resets wipe and merges them into what the job reads, and the other way round."""

    def __init__(self) -> None:
        self._wiped: dict[int, _Wiped] = {}
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)
        for reader, resetter in _ACCESSORS:
            if hasattr(_C, reader):
                setattr(_C, reader, self._merging(getattr(_C, reader)))
                setattr(_C, resetter, self._noting(getattr(_C, resetter)))

    def take(self, index: int) -> tuple[Stats, int]:
        """The statistics, and the highest allocation since the previous call."""
        with self._lock:
            wiped: Any = self._wiped.get(index) or self._wiped.setdefault(index, _Wiped(index))
            unmerged = wiped.unmerged
            # In one C call, so that no other thread's Python and no signal handler comes between the two.
            unmerged += map(wiped.on_device, (_read, _reset))
            stats = unmerged[-2]
            wiped.merge()
            peak = stats["allocated_bytes"]["all"]["peak"]
            if wiped.by_job:
                peak, wiped.by_job = max(peak, wiped.by_job), 0
            return stats, peak

    def _renew_lock(self) -> None:
        self._lock = RLock()

    def _merging(self, read: Callable[[int], Stats]) -> Callable[[int], Stats]:
        def read_merged(index: int) -> Stats:
            with self._lock:
                stats = read(index)
                if wiped := self._wiped.get(index):
                    wiped.merge()
                    for counter, peak in zip(_counters(stats), wiped.by_us, strict=False):
                        counter["peak"] = max(counter["peak"], peak)
                    for path, counter in _graph_pool_counters(stats.get(_GRAPH_POOLS, {})).items():
                        counter["peak"] = max(counter["peak"], wiped.by_us_in_graph_pools.get(path, 0))
                return stats

        hide_from_dynamo(read_merged)
        return read_merged

    def _noting(self, reset: Callable[[int], None]) -> Callable[[int], None]:
        def note_and_reset(index: int) -> None:
            with self._lock:
                if before := self._wiped.get(index):
                    wiped = _Wiped(index)
                    wiped.by_job = max(before.by_job, _read(index)["allocated_bytes"]["all"]["peak"])
                    self._wiped[index] = wiped
                reset(index)

        hide_from_dynamo(note_and_reset)
        return note_and_reset


@cache
def shared_peaks() -> SharedPeaks:
    """One for the process's life: the maxima that we wiped must stay in the job's readings after `stop()` too."""
    return SharedPeaks()


def devices_with_context() -> list[int]:
    """Neither initialises CUDA nor creates a context, and leaves the allocator alone."""
    if not torch.cuda.is_initialized():
        return []
    return list(filter(_C._cuda_hasPrimaryContext, range(_C._cuda_getDeviceCount())))


def devices_in_use() -> list[int]:
    return [index for index in devices_with_context() if _read(index)["reserved_bytes"]["all"]["peak"]]


def memory_fraction(index: int) -> float:
    if torch.cuda.get_allocator_backend() != "native":
        return 1.0
    with torch.cuda.device(index):  # torch 2.7 to 2.9 make it the current device, and leave it so
        return float(_C._cuda_getMemoryFraction(index))


def pinned_bytes() -> int | None:
    if not hasattr(_C, "_cuda_hostMemoryStats"):
        return None
    current: int | None = _C._cuda_hostMemoryStats().get("active_bytes", {}).get("current")
    return current


def records_history() -> bool | None:
    """None if this torch does not say."""
    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return False
    return bool(_C._cuda_isHistoryEnabled()) if hasattr(_C, "_cuda_isHistoryEnabled") else None


def is_snapshot_quick(index: int) -> bool:
    """With allocation history it takes seconds, to put names to the stacks."""
    return records_history() is False and _read(index)["allocation"]["all"]["current"] < _MOST_QUICK_BLOCKS


def snapshot() -> dict[str, Any]:
    """What PyTorch's memory viewer opens."""
    result: dict[str, Any] = torch.cuda.memory._snapshot()
    return result


_observers: list[Callable[[int, int, int], None] | None] = []


def observe_ooms(observer: Callable[[int, int, int], None] | None) -> None:
    """Has `observer(index, requested, free)` called at each failed allocation, in place of the previous one.

    It must not raise: that would make a survivable failure fatal. torch cannot detach an observer, hence the relay.
    """

    def relay(index: int, requested: int, _limit: int, free: int) -> None:
        if _observers[0]:
            _observers[0](index, requested, free)

    hide_from_dynamo(relay)
    if _observers:
        _observers[0] = observer
    elif observer:
        _C._cuda_attach_out_of_memory_observer(relay)
        _observers.append(observer)
