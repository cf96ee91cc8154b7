"""Follows one memory of this process through censuses, ever further apart, until the leak has an answer."""

from contextlib import closing
from time import perf_counter

from memwatch.budget import Budget
from memwatch.diagnosis.census import Census, Request, take_census
from memwatch.diagnosis.findings import finding_for, lines_for
from memwatch.diagnosis.growth import LEAST_SHARE, Growth, Suspect, likeliest
from memwatch.diagnosis.mechanisms import holder_of, without_holder
from memwatch.probes.host import HostProbe
from memwatch.recording.model import Finding, Line
from memwatch.torch_private import allocator

# An answer that has held for this many steps is final. Until then, a list that an epoch's end clears may mislead.
SETTLED_STEPS = 500
# A leak that comes in stairs may stand still for long, though hardly for longer than it took to be noticed.
_LEAST_PATIENCE = 2_000
_SHORTEST_GAP = 2
_FIRST_WIDE_CENSUSES = 2
_LEAST_TRUST = 0.35


class Inquiry:
    unit = "step"

    def __init__(self, memory: str, bytes_per_step: float | None, budget: Budget) -> None:
        self.done = False
        self._memory, self._rate, self._budget = memory, bytes_per_step, budget
        self._growth = Growth()
        self._due = self._first_step = self._last_step = self._looks = self._wide_looks = 0
        self._first_level = self._wide_level = self._wide_step = self._answered_step = 0
        self._anchor: int | None = None
        self._suspect: Suspect | None = None
        self._lines: dict[str, list[Line]] = {}
        self._told: Finding | None = None

    def advance(self, step: int) -> Finding | None:
        return self._look(step, final=False) if self.is_due(step) else None

    def is_due(self, step: int) -> bool:
        return step >= self._due and not self.done and self._budget.allows()

    def conclude(self, step: int) -> Finding | None:
        # At the end, containers have been emptied and frames have returned: a late look would only spoil an answer.
        if not self.done and not (self._told and self._told["holder"]) and self._looks:
            self._look(max(step, self._last_step + 1), final=True)
        self.done = True
        return self._told

    def close(self) -> None:
        self.done = True
        self._growth = Growth()

    def _roots(self) -> dict[str, object]:
        return {}

    def _look(self, step: int, final: bool) -> Finding | None:
        began = perf_counter()
        level = level_of(self._memory)
        if not self._looks:
            self._first_step, self._first_level = step, level
        wide = not final and self._needs_wide_census(step, level)
        census = take_census(Request(self._memory, wide, self._roots(), self._growth.heads, self._anchor))
        self._growth.add(census, step, wide)
        self._looks, self._last_step = self._looks + 1, step
        if wide:
            self._wide_looks, self._anchor = self._wide_looks + 1, census.anchor
            self._wide_step, self._wide_level = step, level_of(self._memory)
        elapsed = step - self._first_step
        self._due = step + max(_SHORTEST_GAP, elapsed // 3)
        self.done = final or elapsed >= max(_LEAST_PATIENCE, self._first_step)
        finding = self._judge(census, step, level)
        self._budget.spend(perf_counter() - began)
        if finding is None or (self._told and _gist(finding) == _gist(self._told)):
            return None
        self._told, self._answered_step = finding, step
        return finding

    def _has_grown(self, gain: float, steps: int) -> bool:
        return gain > max(0.0, 2 * LEAST_SHARE * (self._rate or 0) * steps)

    def _needs_wide_census(self, step: int, level: int) -> bool:
        """Libraries and the heap cost ten times as much, so they are searched only while the variables explain nothing."""
        if self._looks < 2 or (
            self._suspect and not self._suspect.place.is_remote and self._is_convincing(self._suspect)
        ):
            return False
        if self._wide_looks < _FIRST_WIDE_CENSUSES:
            return True
        is_time = step - self._first_step >= 3 * (self._wide_step - self._first_step)
        return is_time and self._has_grown(level - self._wide_level, step - self._wide_step)

    def _is_convincing(self, suspect: Suspect) -> bool:
        return suspect.trust >= 0.5 and suspect.bytes >= 2 * LEAST_SHARE * (self._rate or 0)

    def _judge(self, census: Census, step: int, level: int) -> Finding | None:
        suspects = self._growth.suspects()
        suspect = self._suspect = likeliest(suspects, self._rate, _LEAST_TRUST)
        if suspect and (self._looks > 2 or self.done):
            holder = holder_of(suspect)
            if holder not in self._lines:
                self._lines[holder] = lines_for(suspect, census.files)
            is_same = self._told is not None and self._told["holder"] == holder
            self.done |= is_same and step - self._answered_step >= SETTLED_STEPS
            return finding_for(suspect, self._lines[holder], self.unit)
        return self._unexplained(census, suspects, step, level)

    def _unexplained(self, census: Census, suspects: list[Suspect], step: int, level: int) -> Finding | None:
        elapsed = step - self._first_step
        has_grown = self._has_grown(level - self._first_level, elapsed)
        is_withdrawn = self._told is not None and self._told["holder"] is not None
        if not (self.done or is_withdrawn or (has_grown and self._wide_looks > _FIRST_WIDE_CENSUSES)):
            return None
        # Handles to native memory, and small tensors that pin a fragmented heap, cost more than can be counted.
        opaque = (
            suspect for suspect in suspects if suspect.way == "items" and suspect.trust == 1 and suspect.is_opaque
        )
        suspect = next(opaque, None) if self._memory == "host" and has_grown else None
        lines = lines_for(suspect, census.files) if suspect else []
        return without_holder(self._memory, elapsed, self.unit, has_grown, suspect, lines)


def _gist(finding: Finding) -> object:
    """All but the cause, whose figures move a little each time."""
    return finding["holder"], finding["advice"], finding["lines"]


def level_of(memory: str) -> int:
    if memory != "host":
        return int(allocator.stats(int(memory.partition(":")[2]))["allocated_bytes"]["all"]["current"])
    with closing(HostProbe()) as probe:
        return max(probe.read() or [0])
