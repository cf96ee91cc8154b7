"""Catches a container in the act of growing, for when a library does the storing and the source cannot tell."""

import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from memwatch.recording.model import Line
from memwatch.torch_private.modules import hide_from_dynamo
from memwatch.user_code import user_lines

_MOST_EVENTS = 500_000
_EVENT_SECONDS = 0.5e-6


class StoreWatch:
    """The calling thread's profile function until the container gains an item. The caller checks that there is none."""

    def __init__(self, container: Any, length_of: Callable[[Any], int]) -> None:
        self.lines: list[Line] = []
        self._container, self._length_of, self._length = container, length_of, length_of(container)
        self._events, self._pid = 0, os.getpid()
        sys.setprofile(self._on_event)

    @property
    def is_over(self) -> bool:
        return self._container is None

    @property
    def seconds(self) -> float:
        return self._events * _EVENT_SECONDS

    def stop(self) -> None:
        self._container = None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, _event: str, _argument: object) -> None:
        self._events += 1
        # With two references, ours and the argument, the job has let go of it.
        if self._container is None or sys.getrefcount(self._container) <= 2 or self._events > _MOST_EVENTS:
            self.stop()
        elif self._length_of(self._container) > self._length or (self._events % 1024 == 0 and os.getpid() != self._pid):
            self.stop()
            self.lines = user_lines((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))


hide_from_dynamo(StoreWatch._on_event)
