"""Keeps optional work within a share of the job's time."""

from time import perf_counter


class Budget:
    """Earns `share` of each second that passes. It starts with, and saves up to, `savings` seconds."""

    def __init__(self, share: float, savings: float = 0.0) -> None:
        self._share = share
        self._savings = savings
        self._open_from = perf_counter() - savings / share

    def allows(self) -> bool:
        return perf_counter() >= self._open_from

    def spend(self, seconds: float) -> None:
        fully_saved = perf_counter() - self._savings / self._share
        self._open_from = max(self._open_from, fully_saved) + seconds / self._share
