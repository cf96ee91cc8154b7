"""Follows a failed allocation until it is clear whether the job got past it, and raises its alerts."""

import time
from collections.abc import Callable

from memwatch.agent.alerts import AlertBook
from memwatch.agent.close_look import STUDY
from memwatch.agent.faults import Faults
from memwatch.agent.judge import Judge
from memwatch.agent.post_mortem import Examiner, Scene, is_out_of_memory
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.recording.ending import describe_failure
from memwatch.recording.model import Alert, Finding
from memwatch.rules.spike import ShapeCost
from memwatch.wording import format_bytes, format_inputs

_PART = "explaining failed allocations"
# A step that has neither gone on nor ended by then may be hanging in a collective, or about to be killed.
_PATIENCE_SECONDS = 3


class Failures:
    def __init__(self, examiner: Examiner, judge: Judge, study: ShapeStudy, alerts: AlertBook, faults: Faults) -> None:
        self.in_segment = False  # an allocation has failed in the open segment
        self.unsettled = False  # no segment has completed since
        self.open_shape: Callable[[], ShapeCost | None] = lambda: None
        self._examiner, self._judge, self._study, self._alerts, self._faults = examiner, judge, study, alerts, faults
        self._scene: Scene | None = None  # until it is announced
        self._noted_at = 0.0
        self._announced: Alert | None = None
        self._count = 0

    def allocation_failed(self, index: int, requested: int, free: int) -> None:
        """torch's observer. It also reports the failures that cuDNN gets round by itself."""
        self._faults.attempt(_PART, self._note, lambda shape: self._examiner.of_device(index, requested, free, shape))

    def call_ended(self, error: BaseException | None) -> None:
        if error is None:
            self._faults.attempt(_PART, self._announce, recovered=True)
            self.in_segment = False
        else:
            self.raised(error)

    def raised(self, error: BaseException) -> None:
        """The error has left a model call, or the job."""
        if not self.in_segment and (failure := is_out_of_memory(error)):
            self._faults.attempt(_PART, self._note, lambda shape: self._examiner.of_error(failure, shape))
        self.announce()

    def announce(self) -> None:
        self._faults.attempt(_PART, self._announce, recovered=False)

    def announce_if_stuck(self) -> None:
        if self._scene and time.monotonic() - self._noted_at > _PATIENCE_SECONDS:
            self.announce()

    def segment_closed(self, stepped: bool) -> bool:
        """True if the segment ran to its end."""
        completed = stepped or not self.in_segment
        self._faults.attempt(_PART, self._announce, recovered=stepped)
        self.in_segment = False
        if completed:
            self.unsettled = False
            if self._announced and (post_mortem := self._announced["post_mortem"]):
                post_mortem["fatal"] = False
                summary = describe_failure(self._announced["memory"], post_mortem, self._announced["inputs"])
                summary += f" ({self._count} times so far)" * (self._count > 1)
                self._announced["summary"], self._announced = summary, None
        return completed

    def _note(self, examine: Callable[[ShapeCost | None], Scene]) -> None:
        self.in_segment = self.unsettled = True
        self._scene, self._noted_at = examine(self.open_shape()), time.monotonic()

    def _announce(self, recovered: bool) -> None:
        scene, self._scene = self._scene, None
        if scene is None:
            return
        with self._judge.lock:
            self._judge.judge_waiting()
            if recovered:
                self._announce_fallback(scene)
                return
            self._count += 1
            post_mortem, finding, leak = self._examiner.conclude(scene, self._judge.leaks, self._judge.spikes.rule)
            memory, step, inputs = scene.memory, self._judge.steps, scene.inputs
            if leak:
                cause = self._judge.leaks.blame(memory, leak)
                if not cause["holder"] and (found := self._examiner.holder_of(leak, scene)):
                    self._alerts.explain(cause, found, None)
                finding |= Finding(holder=cause["holder"], advice=cause["advice"] or finding["advice"])
                finding["lines"] = cause["lines"] or finding["lines"]
            elif post_mortem["cause"] == "fragmentation":
                summary = f"fragmentation on {memory}: {finding['cause']}"
                self._alerts.fire("fragmentation", memory, "warning", step, summary, advice=finding["advice"])
            elif post_mortem["cause"] == "shape" and scene.shape and not self._judge.spikes.is_told(scene.shape):
                summary = f"input {format_inputs(scene.shape.inputs)} does not fit on {memory}"
                self._alerts.fire("spike", memory, "warning", step, summary, variant="oom", inputs=inputs, **finding)
            summary = describe_failure(memory, post_mortem, inputs)
            self._announced = self._alerts.fire(
                "oom", memory, "warning", step, summary, inputs=inputs, post_mortem=post_mortem, **finding
            )

    def _announce_fallback(self, scene: Scene) -> None:
        if scene.shape:
            self._faults.attempt(STUDY, self._study.look_again, scene.shape.inputs)
        if scene.searching or self._count:  # a search probes the limit on purpose; a real failure says more
            return
        wanted = format_bytes(scene.requested) if scene.requested else "memory"
        summary = f"a request for {wanted} failed on {scene.memory} in step {scene.step:,}, and the step went on"
        cause = "cuDNN fell back to an engine with a smaller workspace" if scene.convolution else None
        fields = {"inputs": scene.inputs, "convolution": scene.convolution}
        self._alerts.fire(
            "oom", scene.memory, "info", self._judge.steps, summary, cause=cause, lines=scene.lines, **fields
        )
