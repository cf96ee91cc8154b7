"""A fault of ours turns off one part, is logged once, and leaves the job running."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from memwatch.interruptions import pass_on_interruption, suppress_own
from memwatch.privacy import describe_error

P = ParamSpec("P")
T = TypeVar("T")


def log(message: str, level: int = logging.WARNING) -> None:
    """Warning is the lowest level that shows with no logging set up.

    The logger is looked up late, because `dictConfig` disables those that exist when the job configures logging.
    """
    with suppress_own(Exception):  # the job's own handlers
        logging.getLogger("memwatch").log(level, "memwatch: %s", message)


class Faults:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def attempt(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Does the work unless the part is off, and turns the part off if it fails."""
        if part in self.reasons:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            pass_on_interruption(error)
            self.turn_off(part, error)
            return None

    def turn_off(self, part: str, reason: object) -> None:
        if part not in self.reasons:
            self.reasons[part] = describe_error(reason) if isinstance(reason, Exception) else str(reason)
            log(f"{part} is off, and the job goes on ({self.reasons[part]})")

    def describe(self) -> list[str]:
        return [f"{part} is off ({reason})" for part, reason in list(self.reasons.items())]
