"""The CUDA caching allocator's statistics, with peaks that memwatch and the job can each reset unnoticed."""

from collections.abc import Callable
from functools import cache
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any

import torch

Stats = dict[str, Any]

_C: Any = torch._C
# Taken before `SharedPeaks` wraps them. A CPU build has neither.
_read: Any = getattr(_C, "_cuda_memoryStats", None)
_reset: Any = getattr(_C, "_cuda_resetPeakMemoryStats", None)
_POOLED = itemgetter(
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)
_PEAK, _flatten = itemgetter("peak"), chain.from_iterable
_UNPOOLED = "oversize_allocations", "oversize_segments"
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


class SharedPeaks:
    """Keeps the maxima that our resets wipe and merges them into what the job reads, and the other way round."""

    def __init__(self) -> None:
        self._wiped_by_us: dict[int, list[int]] = {}
        self._wiped_in_graph_pools: dict[int, dict[tuple[object, ...], int]] = {}
        self._last_wiped: dict[int, list[int]] = {}
        self._wiped_by_job: dict[int, int] = {}
        _C._cuda_memoryStats = self._merging(_read)
        _C._cuda_resetPeakMemoryStats = self._noting(_reset)
        if hasattr(_C, "_accelerator_getDeviceStats"):
            _C._accelerator_getDeviceStats = self._merging(_C._accelerator_getDeviceStats)
            _C._accelerator_resetPeakStats = self._noting(_C._accelerator_resetPeakStats)

    def take(self, index: int) -> tuple[Stats, int]:
        """The statistics, and the highest allocation since the previous call."""
        stats = _read(index)
        peaks = [*map(_PEAK, _flatten(map(dict.values, _POOLED(stats))))]
        if stats["max_split_size"] > 0:  # nothing is oversize otherwise
            peaks += (stats[name]["peak"] for name in _UNPOOLED)
        if peaks != self._last_wiped.get(index):
            self._last_wiped[index] = peaks
            self._wiped_by_us[index] = list(map(max, zip_longest(peaks, self._wiped_by_us.get(index, ()), fillvalue=0)))
        if stats.get(_GRAPH_POOLS):
            wiped = self._wiped_in_graph_pools.setdefault(index, {})
            for path, counter in _graph_pool_counters(stats[_GRAPH_POOLS]).items():
                wiped[path] = max(wiped.get(path, 0), counter["peak"])
        _reset(index)
        peak = stats["allocated_bytes"]["all"]["peak"]
        return stats, max(peak, self._wiped_by_job.pop(index, 0)) if self._wiped_by_job else peak

    def _merging(self, read: Callable[[int], Stats]) -> Callable[[int], Stats]:
        def read_merged(index: int) -> Stats:
            stats = read(index)
            if index in self._wiped_by_us:
                for counter, wiped in zip(_counters(stats), self._wiped_by_us[index], strict=False):
                    counter["peak"] = max(counter["peak"], wiped)
                for path, counter in _graph_pool_counters(stats.get(_GRAPH_POOLS, {})).items():
                    counter["peak"] = max(counter["peak"], self._wiped_in_graph_pools.get(index, {}).get(path, 0))
            return stats

        return read_merged

    def _noting(self, reset: Callable[[int], None]) -> Callable[[int], None]:
        def note_and_reset(index: int) -> None:
            if self._wiped_by_us.pop(index, None):
                peak = _read(index)["allocated_bytes"]["all"]["peak"]
                self._wiped_by_job[index] = max(peak, self._wiped_by_job.get(index, 0))
                self._wiped_in_graph_pools.pop(index, None)
                del self._last_wiped[index]
            reset(index)

        return note_and_reset


@cache
def shared_peaks() -> SharedPeaks:
    """One for the process's life: the maxima that we wiped must stay in the job's readings after `stop()` too."""
    return SharedPeaks()


def devices_in_use() -> list[int]:
    """Neither initialises CUDA nor creates a context."""
    if not torch.cuda.is_initialized():
        return []
    with_context = filter(_C._cuda_hasPrimaryContext, range(_C._cuda_getDeviceCount()))
    return [index for index in with_context if _read(index)["reserved_bytes"]["all"]["peak"]]


def memory_fraction(index: int) -> float:
    return float(_C._cuda_getMemoryFraction(index)) if torch.cuda.get_allocator_backend() == "native" else 1.0


def pinned_bytes() -> int | None:
    if not hasattr(_C, "_cuda_hostMemoryStats"):
        return None
    current: int | None = _C._cuda_hostMemoryStats().get("active_bytes", {}).get("current")
    return current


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

    if _observers:
        _observers[0] = observer
    elif observer:
        _C._cuda_attach_out_of_memory_observer(relay)
        _observers.append(observer)
