"""How torch's caching allocator, with its default settings, rounds the requests of a step."""

from bisect import bisect_left, insort

from memwatch.wording import MIB

_GRANULE = 512


def rounded(size: int, granule: int = _GRANULE) -> int:
    return -(-size // granule) * granule


class LargePool:
    """Serves requests over 1 MiB from the smallest free span, and splits off no remainder of 1 MiB or less.

    `memory_allocated()` counts those remainders, which add up to 3% for tensors of a few MiB.
    """

    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}
        self._next_segment = 0

    def take(self, request: int) -> tuple[int, int]:
        """The size and the address of the span given out."""
        if (index := bisect_left(self._free, (request, 0))) < len(self._free):
            size, start = self._free[index]
            self._remove(size, start)
        else:
            size, start = 20 * MIB if request < 10 * MIB else rounded(request, 2 * MIB), self._next_segment
            self._next_segment += size + 1  # The gap keeps segments from merging.
        if size - request <= MIB:
            return size, start
        self.give_back(size - request, start + request)
        return request, start

    def give_back(self, size: int, start: int) -> None:
        if after := self._size_from.get(start + size, 0):
            self._remove(after, start + size)
        if before := self._size_until.get(start, 0):
            self._remove(before, start - before)
        size, start = before + size + after, start - before
        insort(self._free, (size, start))
        self._size_from[start] = self._size_until[start + size] = size

    def _remove(self, size: int, start: int) -> None:
        del self._free[bisect_left(self._free, (size, start))], self._size_from[start], self._size_until[start + size]
