"""File descriptors that memwatch keeps open inside a job."""

import os
from pathlib import Path

from memwatch.interruptions import suppress_own


class Descriptor:
    """An open file of ours. A job may close every descriptor, and its next file then gets the same number."""

    def __init__(self, path: str | Path, flags: int) -> None:
        self.number = os.open(path, flags, 0o600)
        self.opened = os.fstat(self.number)

    def is_ours(self) -> bool:
        """Ask before each write to `number`, and before locking it."""
        with suppress_own(OSError):
            return self.number >= 0 and os.path.samestat(os.fstat(self.number), self.opened)
        return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.number)
        self.number = -1
