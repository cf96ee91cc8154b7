"""Decides whether the memory held between steps keeps growing, and how soon that will hurt."""

from itertools import pairwise
from typing import NamedTuple

from memwatch.recording.model import Severity

MIB = 1 << 20
LEAST_GROWTH = 16 * MIB
WORKERS_LEAST_GROWTH = 32 * MIB


class Leak(NamedTuple):
    onset_step: int
    bytes_per_step: int
    grown_bytes: int


class Forecast(NamedTuple):
    severity: Severity
    steps_to_oom: int | None
    seconds_to_oom: float | None


class LeakRule:
    def __init__(self, least_growth: int = LEAST_GROWTH) -> None:
        self.leak: Leak | None = None
        self._least_growth = least_growth
        self._floors: list[tuple[int, int]] = []
        self._width = 8
        self._lowest: tuple[int, int] | None = None
        self._due = 0

    def observe(self, step: int, level: int, size: int = 0, blocks: int = 0) -> bool:
        if self._lowest is None or level < self._lowest[0]:
            self._lowest = level, step
        if step < self._due:
            return False
        self._floors.append(self._lowest)
        self._lowest = None
        if len(self._floors) == 32:
            self._floors = list(map(min, self._floors[::2], self._floors[1::2]))
            self._width *= 2
        self._due = step + self._width
        before, self.leak = self.leak, None
        recent = self._floors[-12:]
        grown = recent[-1][0] - recent[0][0]
        if (
            len(recent) == 12
            and grown >= self._least_growth
            and all(b[0] - a[0] > grown / 50 for a, b in pairwise(recent))
        ):
            self.leak = Leak(recent[0][1], grown // (recent[-1][1] - recent[0][1]), grown)
        return bool(before or self.leak)


def forecast(
    leak: Leak, headroom: int | None, limit: int | None, step_seconds: float, seconds_left: float | None
) -> Forecast:
    if headroom is None or limit is None:
        return Forecast("info", None, None)
    steps = max(headroom, 0) // leak.bytes_per_step
    seconds = steps * step_seconds
    if leak.grown_bytes < 0.03 * limit or seconds > 86400 or (seconds_left is not None and seconds > seconds_left):
        return Forecast("info", steps, seconds)
    return Forecast("critical" if seconds < 3600 else "warning", steps, seconds)
