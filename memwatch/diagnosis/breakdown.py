"""Splits a step's peak into parts that add up to what the driver shows for the process."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

from torch.nn import Module
from torch.optim import Optimizer

from memwatch.probes.cuda import DeviceProbe, Reading
from memwatch.rules.bounded import FirstUse
from memwatch.torch_private.modules import living, own_parameters
from memwatch.torch_private.tensors import gradients, storage_bytes

Parts = dict[str, int]
_MOST_OPTIMIZERS = 4096


class Breakdown:
    def __init__(self, models: dict[int, weakref.ref[Module]]) -> None:
        self.first_use: defaultdict[str, FirstUse] = defaultdict(FirstUse)
        self._trained = 0  # parameters with a gradient or optimizer state
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._models = models
        self._parts: dict[str, Parts] = {}
        self._after_forward: dict[str, int] = {}
        self._seen_a_step = False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers[id(optimizer)] = optimizer

    def forward_ended(self, devices: Sequence[DeviceProbe]) -> None:
        self._after_forward = {device.name: device.end_phase("forward") for device in devices}

    def backward_ended(self, devices: Sequence[DeviceProbe]) -> None:
        for device in devices:
            device.end_phase("backward")

    def segment_ended(self, devices: Sequence[DeviceProbe], readings: Sequence[Reading], stepped: bool) -> None:
        after_forward, self._after_forward = self._after_forward, {}
        if self._seen_a_step and not stepped:
            return
        self._seen_a_step = stepped
        state = self._model_state()
        for memory, sizes in state.items() if stepped else ():
            needed = sizes["gradients"] + sizes["optimizer_state"]
            self.first_use[memory].observe(sizes["parameters"], len(self._optimizers), self._trained, needed)
        parts = {"host": state["host"]} if state["host"]["parameters"] else {}
        for device, reading in zip(devices, readings, strict=False):
            transient = reading.peak - reading.allocated
            kept_by_forward = after_forward.get(device.name, reading.peak) - reading.start
            activations = max(0, min(transient, kept_by_forward))
            parts[device.name] = state[device.name] | {"activations": activations, "workspace": transient - activations}
        self._parts = parts

    def of_host(self, rss: int | None) -> Parts:
        parts = self._parts.get("host", {})
        return parts | {"other": max(0, rss - sum(parts.values()))} if parts and rss else parts

    def of_device(self, device: DeviceProbe) -> Parts:
        """The last sampled step's parts, around the present level and cache."""
        parts = self._parts.get(device.name)
        return _complete(parts, device.latest.allocated, device.latest.reserved, device) if parts else {}

    def at_failure(self, device: DeviceProbe) -> Parts:
        allocated, reserved = device.current()
        state = self._model_state()[device.name]
        before = self._parts.get(device.name, {}).get("gradients", 0)
        level = min(allocated, device.latest.allocated - before + state["gradients"])
        return _complete(state | {"activations": allocated - level, "workspace": 0}, level, reserved, device)

    def _model_state(self) -> defaultdict[str, Parts]:
        optimizers = [vars(optimizer) for optimizer in list(self._optimizers.values())]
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
        by_memory: defaultdict[str, Parts] = defaultdict(lambda: dict.fromkeys(sizes, 0))
        for part, memories in sizes.items():
            for memory, size in memories.items():
                by_memory[memory][part] = size
        return by_memory


def _complete(parts: Parts, level: int, reserved: int, device: DeviceProbe) -> Parts:
    """Each part gets what it measured, as far as the level, or for transient ones the cache, has room for it."""
    whole: Parts = {}
    for room, names, rest in (
        (level, ("parameters", "optimizer_state", "gradients"), "other_tensors"),
        (reserved - level, ("activations", "workspace"), "cached_free"),
    ):
        for name in names:
            whole[name] = max(0, min(parts[name], room))
            room -= whole[name]
        whole[rest] = max(0, room)
    return whole if device.outside_torch is None else whole | {"outside_torch": device.outside_torch}
