"""Names the holder, the line and the mechanism of a leak."""

from memwatch.budget import Budget
from memwatch.diagnosis.inquiry import Inquiry
from memwatch.diagnosis.workers import WorkersInquiry
from memwatch.recording.model import Finding


class LeakDiagnosis:
    """Called on the training thread, with the user's frames on the stack. `memory` is "cuda:N", "host" or "workers"."""

    def __init__(self, memory: str, bytes_per_step: float | None, budget: Budget) -> None:
        self._inquiry = (
            WorkersInquiry(bytes_per_step, budget) if memory == "workers" else Inquiry(memory, bytes_per_step, budget)
        )

    @property
    def done(self) -> bool:
        return self._inquiry.done

    def advance(self, step: int) -> Finding | None:
        """Call after every step until `done`. Returns a finding when there is a new or better one."""
        return self._inquiry.advance(step)

    def conclude(self, step: int) -> Finding | None:
        """The best answer there is, whatever the budget says, because the job is ending."""
        return self._inquiry.conclude(step)

    def close(self) -> None:
        self._inquiry.close()
