"""The evaluator's only source of time."""

import time


class Clock:
    """The real one. Tests give the evaluator their own."""

    def monotonic(self) -> float:
        return time.monotonic()

    def wall(self) -> float:
        return time.time()
