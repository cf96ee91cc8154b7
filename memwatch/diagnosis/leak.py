"""Names the holder, the line and the mechanism of a leak. The interface only, so far: it finds nothing yet."""

from typing import Any

from memwatch.budget import Budget
from memwatch.recording.model import Finding, Holding


class LeakDiagnosis:
    def __init__(self, memory: str, bytes_per_step: float | None, budget: Budget) -> None:
        self.done = True

    def advance(self, step: int) -> Finding | None:
        return None

    def conclude(self, step: int) -> Finding | None:
        return None

    def close(self) -> None:
        self.done = True


def largest_holders(memory: str, most: int = 5) -> list[Holding]:
    return []


def diagnose_now() -> dict[str, Any]:
    return {}
