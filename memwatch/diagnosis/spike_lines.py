"""Finds the modules and lines that raise a step's peak, by reading memory at each line of the user's code."""

import os
import re
import sys
import traceback
from collections import Counter, deque
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from memwatch.diagnosis.frames import keeps_its_locals, running_frames
from memwatch.interruptions import pass_on_interruption
from memwatch.memory import Memory
from memwatch.probes.meters import open_meter
from memwatch.probes.module_names import ModuleNames
from memwatch.torch_private.convolution import MODULE_CALL, called_module
from memwatch.torch_private.modules import hide_from_dynamo
from memwatch.user_code import MOST_LINES, is_user_file

# A trace that reaches either limit ends there, so that a long loop or a compilation is not slowed throughout.
MOST_CALLS = 200_000
MOST_READINGS = 20_000
_CALL_SECONDS = 1e-6
_AUTOGRAD = os.path.join("torch", "autograd", "__init__.py")


class Site(NamedTuple):
    """Where the traced thread is."""

    module: str | None
    module_class: str | None
    places: tuple[tuple[str, int], ...]  # the user's lines, innermost first


class Rise(NamedTuple):
    """How much one line raised the peak. Repeated layers count together, as `blocks.*.attention`."""

    site: Site
    bytes: int


class PeakTracer:
    """Traces the calling thread from its creation to `stop`. The caller checks that nothing else is tracing."""

    def __init__(self, names: ModuleNames, memory: Memory) -> None:
        self.overhead_seconds = 0.0
        self.ran_backward = False
        self._names = names
        self._meter = open_meter(memory)
        try:
            self._highest = self._meter.peak_since_last()
        except BaseException:
            self._meter.close()
            raise
        self._rises: Counter[Site] = Counter()
        self._calls = self._readings = 0
        self._pid = os.getpid()
        self._active = True
        self._stack = [Site(None, None, ())]
        for frame in _user_frames():
            if not _tracing_would_show(frame):
                self._stack.append(_at_line(self._stack[-1], frame))
                frame.f_trace = self._on_event
        sys.settrace(self._on_call)

    def stop(self) -> list[Rise]:
        """The lines that raised the peak most, largest first."""
        try:
            if self._active:
                self._credit()
        finally:
            self._detach()
            self._meter.close()
        if sys.version_info < (3, 11):  # tracing leaves each frame a snapshot of its variables; reading clears it
            deque(running_frames(), maxlen=0)
        self.overhead_seconds += self._calls * _CALL_SECONDS
        totals: Counter[tuple[object, ...]] = Counter()
        sites: dict[tuple[object, ...], Site] = {}
        for site, count in self._rises.most_common():
            pattern = site.module and re.sub(r"(?<![^.])\d+(?![^.])", "*", site.module)
            key = pattern, site.module_class, site.places[:1]
            totals[key] += count
            if sites.setdefault(key, site).module != site.module and count * 10 >= totals[key] - count:
                sites[key] = sites[key]._replace(module=pattern)
        return [Rise(sites[key], count) for key, count in totals.most_common(MOST_LINES)]

    def _detach(self) -> None:
        self._active = False
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in _user_frames():
            if frame.f_trace == self._on_event:
                frame.f_trace = None

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._calls += 1
        code = frame.f_code
        if code is MODULE_CALL or (is_user_file(code.co_filename) and not _tracing_would_show(frame)):
            frame.f_trace_lines = code is not MODULE_CALL
            return self._on_event(frame, event, argument)
        if code.co_name in ("backward", "grad") and code.co_filename.endswith(_AUTOGRAD):
            self.ran_backward = True
        if self._calls > MOST_CALLS or not self._active:
            self._detach()
        return None

    def _on_event(self, frame: FrameType, event: str, _argument: object) -> Any:
        began = perf_counter()
        self._readings += 1
        if not self._active or self._readings > MOST_READINGS or os.getpid() != self._pid:
            self._detach()
            return None
        try:
            self._credit()
            self._follow(frame, event)
        except Exception as error:  # it would otherwise be raised in the job's own line
            self._detach()
            pass_on_interruption(error)
        self.overhead_seconds += perf_counter() - began
        return self._on_event if self._active else None

    def _follow(self, frame: FrameType, event: str) -> None:
        stack = self._stack
        if event == "line":
            stack[-1] = _at_line(stack[-2], frame)
        elif event == "return":
            stack.pop()
        elif event == "call":
            if (module := called_module(frame)) is None:
                stack.append(_at_line(stack[-1], frame))
            else:
                stack.append(Site(self._names.of([module]), type(module).__name__, stack[-1].places))

    def _credit(self) -> None:
        if (top := self._meter.peak_since_last()) > self._highest:
            self._rises[self._stack[-1]] += top - self._highest
            self._highest = top


hide_from_dynamo(PeakTracer._on_call)
hide_from_dynamo(PeakTracer._on_event)


def _tracing_would_show(frame: FrameType) -> bool:
    """Python 3.10 looks at a frame's variables before each call of its trace function."""
    return sys.version_info < (3, 11) and keeps_its_locals(frame.f_code)


def _at_line(caller: Site, frame: FrameType) -> Site:
    place = frame.f_code.co_filename, frame.f_lineno
    return Site(caller.module, caller.module_class, (place, *caller.places[: MOST_LINES - 1]))


def _user_frames() -> list[FrameType]:
    """Outermost first."""
    stack = traceback.walk_stack(sys._getframe(1))
    return [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][::-1]
