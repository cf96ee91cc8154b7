"""Looks inside DataLoader workers that are already running. The interface only, so far."""

from collections.abc import Callable


def install() -> Callable[[], None]:
    return lambda: None
