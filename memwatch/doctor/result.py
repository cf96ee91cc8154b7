"""What a check finds."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Result(NamedTuple):
    """One check's finding."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Failed(Exception):
    """memwatch does not work here. The message says what was seen."""


class Skipped(Exception):
    """The check cannot tell here. The message says why."""


def judge(name: str, check: Callable[[], str]) -> Result:
    """A check returns what it confirmed, or raises."""
    try:
        return Result(name, "passed", check())
    except Skipped as reason:
        return Result(name, "skipped", str(reason))
    except Failed as reason:
        return Result(name, "failed", str(reason))
