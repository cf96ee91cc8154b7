"""Turns the spike rule's verdicts into alerts, one for each kind of cause, and has them explained."""

from collections import defaultdict

from memwatch.agent.alerts import AlertBook
from memwatch.agent.close_look import STUDY
from memwatch.agent.faults import Faults
from memwatch.agent.memories import Memories
from memwatch.diagnosis.shape_study import ShapeStudy
from memwatch.recording.model import MOST_SHAPES, Alert, Finding, Severity, Shape
from memwatch.rules.pressure import CLEAR_SHARE
from memwatch.rules.spike import LEAST_EXCESS, ShapeCost, Spike, SpikeRule
from memwatch.wording import format_bytes, format_inputs

LARGE_INPUT_ADVICE = "cap, split or drop inputs of this size"
_Group = tuple[str, str]  # memory and variant


class Spikes:
    def __init__(self, memories: Memories, study: ShapeStudy, alerts: AlertBook, faults: Faults) -> None:
        self.rule = SpikeRule()
        self.unexplained: dict[_Group, Spike] = {}
        self._memories, self._study, self._alerts, self._faults = memories, study, alerts, faults
        self._groups: dict[ShapeCost, _Group] = {}
        self._told: dict[_Group, tuple[ShapeCost, int]] = {}

    @property
    def convolution_passes(self) -> int:
        return self._study.convolution_passes

    def note_jump(self, shape: ShapeCost, cost: int) -> None:
        """A known shape took far more than last time: cuDNN may have chosen anew."""
        if cost - (shape.latest or 0) >= LEAST_EXCESS:
            self._faults.attempt(STUDY, self._study.look_again, shape.inputs)

    def finish(self, step: int) -> None:
        self.rule.review(final=True)
        self.update(step)

    def update(self, step: int) -> None:
        # A shape stays in its first group, or learning of a neighbour would raise a second alert for it.
        self._groups = {shape: self._groups.get(shape) or _group(spike) for shape, spike in self.rule.spikes.items()}
        members: defaultdict[_Group, list[Spike]] = defaultdict(list)
        for shape, spike in self.rule.spikes.items():
            members[self._groups[shape]].append(spike)
        for memory, variant in self._told.keys() - members.keys():
            del self._told[memory, variant]
            self.unexplained.pop((memory, variant), None)
            self._alerts.resolve("spike", memory, step, variant)
        for group, spikes in members.items():
            worst = max(spikes, key=lambda spike: spike.cost)
            if self._told.get(group) != (worst.shape, len(spikes)):
                self._told[group] = worst.shape, len(spikes)
                self._fire(group, worst, len(spikes) - 1, step)
            elif group in self.unexplained and (finding := self._explain(group, worst)):
                alert = self._alerts.alerts["spike", group[0], group[1]]
                self._alerts.explain(alert, finding, f"why {format_inputs(worst.shape.inputs)} needs so much:")

    def is_told(self, shape: ShapeCost) -> bool:
        return shape in self._groups

    def describe(self) -> list[Shape]:
        """The dearest half, and the most frequent of the rest."""
        shapes = [shape for shape in self.rule.shapes.values() if shape.steps]
        shapes.sort(key=lambda shape: shape.cost or 0, reverse=True)
        half = MOST_SHAPES // 2
        kept = {*shapes[:half], *sorted(shapes[half:], key=lambda shape: shape.steps, reverse=True)[:half]}
        return [
            Shape(
                inputs=shape.as_lists(),
                evaluation=shape.evaluation,
                memory=shape.memory,
                steps=shape.steps,
                peak_bytes=shape.cost,
                spike=shape in self.rule.spikes,
                cliff=shape in self.rule.spikes and self.rule.spikes[shape].cliff,
            )
            for shape in shapes
            if shape in kept
        ]

    def _fire(self, group: _Group, spike: Spike, others: int, step: int) -> Alert:
        memory, variant = group
        summary = (
            f"{'evaluation ' * (variant == 'evaluation')}input {format_inputs(spike.shape.inputs)} needs "
            f"{format_bytes(spike.cost)} on {memory}; the usual step needs {format_bytes(spike.usual)}"
        )
        if spike.neighbour:
            summary += f", and {format_inputs(spike.neighbour.inputs)} needs {format_bytes(spike.neighbour.cost or 0)}"
        if others:
            summary += f" ({others} more {'shape spikes' if others == 1 else 'shapes spike'} too)"
        unknown = Finding(cause=None, advice=_advice(spike), lines=[], convolution=None)
        finding = unknown | (self._explain(group, spike) or Finding())
        fields = {"variant": variant, "inputs": spike.shape.as_lists(), **finding}
        return self._alerts.fire("spike", memory, self._severity(spike), step, summary, **fields)

    def _explain(self, group: _Group, spike: Spike) -> Finding | None:
        finding = self._faults.attempt(
            STUDY, self._study.explain, spike.shape.inputs, group[0], spike.cost - spike.usual
        )
        if finding:
            self.unexplained.pop(group, None)
        else:
            self.unexplained[group] = spike
        return finding

    def _severity(self, spike: Spike) -> Severity:
        device, usage = self._memories.device(spike.shape.memory), self._memories.host_usage
        level, limit = (device.latest.allocated, device.limit) if device else usage or (0, None)
        return "warning" if limit and level + spike.cost >= CLEAR_SHARE * limit else "info"


def _group(spike: Spike) -> _Group:
    apart = spike.shape.evaluation and spike.beside_training
    return spike.shape.memory, "evaluation" if apart else "cliff" if spike.cliff else "large_input"


def _advice(spike: Spike) -> str:
    if spike.cliff and spike.neighbour:
        return f"avoid this shape: {format_inputs(spike.neighbour.inputs)} was seen to be cheap"
    return LARGE_INPUT_ADVICE
