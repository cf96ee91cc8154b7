"""Splits a step's peak into parts that add up to what the driver shows for the process."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch.nn import Module
from torch.optim import Optimizer

from memwatch.memory import HOST, DeviceReading, Memory, Parts
from memwatch.probes.backend import DeviceProbe
from memwatch.rules.bounded import FirstUse
from memwatch.torch_private.modules import living, own_parameters
from memwatch.torch_private.tensors import gradients, storage_bytes

_MOST_OPTIMIZERS = 4096


class Breakdown:
    """Measures the parts in a profiled step, and at a failed allocation."""

    def __init__(self, models: dict[int, weakref.ref[Module]]) -> None:
        self.parts: dict[Memory, Parts] = {}  # of the last profiled step. Replaced, never changed.
        self._first_use: defaultdict[Memory, FirstUse] = defaultdict(FirstUse)
        self._trained = 0  # parameters with a gradient or optimizer state
        self._models = models
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        self._phase_ends: defaultdict[Memory, dict[str, DeviceReading]] = defaultdict(dict)
        self._seen_a_step = False

    def first_use_bytes(self) -> dict[Memory, int]:
        return {memory: first_use.bytes for memory, first_use in self._first_use.items()}

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers[id(optimizer)] = weakref.ref(optimizer, partial(self._optimizers.pop, id(optimizer)))

    def forward_ended(self, probes: Sequence[DeviceProbe]) -> None:
        self._end_phase(probes, "forward")

    def backward_ended(self, probes: Sequence[DeviceProbe]) -> None:
        self._end_phase(probes, "backward")

    def optimizer_ended(self, probes: Sequence[DeviceProbe]) -> None:
        self._end_phase(probes, "optimizer")

    def interval_ended(self, readings: Sequence[DeviceReading], stepped: bool) -> dict[Memory, dict[str, int]]:
        """Renews `parts`, and returns each device's peak by phase."""
        ends, self._phase_ends = self._phase_ends, defaultdict(dict)
        phase_peaks = {memory: {phase: end.peak for phase, end in each.items()} for memory, each in ends.items()}
        if self._seen_a_step and not stepped:
            return phase_peaks
        self._seen_a_step = stepped
        state = self._model_state()
        for memory, sizes in state.items() if stepped else ():
            needed = sizes["gradients"] + sizes["optimizer_state"]
            self._first_use[memory].observe(sizes["parameters"], len(self._optimizers), self._trained, needed)
        parts = {HOST: state[HOST]} if state[HOST]["parameters"] else {}
        for reading in readings:
            transient, forward = reading.peak - reading.allocated, ends[reading.memory].get("forward")
            activations = max(0, min(transient, (forward.allocated if forward else reading.peak) - reading.start))
            parts[reading.memory] = state[reading.memory] | {
                "activations": activations,
                "workspace": transient - activations,
            }
        self.parts = parts
        return phase_peaks

    def at_failure(self, reading: DeviceReading) -> Parts:
        state = self._model_state()[reading.memory]
        earlier_gradients = self.parts.get(reading.memory, {}).get("gradients", 0)
        level = min(reading.allocated, reading.start - earlier_gradients + state["gradients"])
        return state | {"activations": reading.allocated - level, "workspace": 0}

    def _end_phase(self, probes: Sequence[DeviceProbe], phase: str) -> None:
        for probe in probes:
            self._phase_ends[probe.device.memory][phase] = probe.peek()

    def _model_state(self) -> defaultdict[Memory, Parts]:
        optimizers = [vars(optimizer) for optimizer in living(self._optimizers)]
        parameters = [parameter for model in living(self._models) for parameter in own_parameters(model)]
        parameters += [p for optimizer in optimizers for group in optimizer["param_groups"] for p in group["params"]]
        states = [state for optimizer in optimizers for state in optimizer["state"].values() if type(state) is dict]
        found = gradients(parameters)
        self._trained = len({*found, *(id(parameter) for optimizer in optimizers for parameter in optimizer["state"])})
        sizes = {
            "parameters": storage_bytes(parameters),
            "gradients": storage_bytes(found.values()),
            "optimizer_state": storage_bytes(value for state in states for value in state.values()),
        }
        by_memory: defaultdict[Memory, Parts] = defaultdict(lambda: dict.fromkeys(sizes, 0))
        for part, memories in sizes.items():
            for memory, size in memories.items():
                by_memory[memory][part] = size
        return by_memory
