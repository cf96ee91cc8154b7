"""Copies a model, its inputs and its optimizer to the meta device, so that the originals are never run."""

import copy
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from memwatch.planning.known_values import KnownValues
from memwatch.torch_private.dispatch import Keywords, uncompiled

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_IMMUTABLE = (bool, int, float, str, type(None))


class Twins(TorchFunctionMode):
    """While it is entered, `copy.deepcopy` of a tensor gives a meta tensor."""

    def __init__(self, values: KnownValues) -> None:
        super().__init__()
        self.of_tensors: dict[int, torch.Tensor] = {}
        self._values = values
        self._memo: dict[int, Any] = {}
        self._originals: list[torch.Tensor] = []  # Held so that no other object takes their ids.
        self._inputs: list[torch.Tensor] | None = None
        self._resize: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Keywords | None = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        return self._tensor(args[0]) if self._inputs is None else self._input(args[0], self._inputs)

    def model(self, model: nn.Module) -> nn.Module:
        for parameter in model.parameters():
            if isinstance(parameter, nn.UninitializedParameter):
                twin: torch.Tensor = nn.UninitializedParameter(parameter.requires_grad, "meta", parameter.dtype)
            else:
                twin = nn.Parameter(self._tensor(parameter), parameter.requires_grad)
                if twin.numel() > 1:  # With its weights known, a whole network could be computed for real.
                    self._values.forget(twin)
            vars(twin).update(vars(parameter))
            self._memo[id(parameter)] = self.of_tensors[id(parameter)] = twin
        modules = list(model.modules())
        plain = [module for module in modules if unwrapped(module) is module]
        self._memo |= {id(module): object.__new__(type(module)) for module in plain}
        self._memo |= {id(module): self._memo[id(unwrapped(module))] for module in modules}
        with self:
            for module in plain:
                state = vars(module)
                with suppress(RuntimeError):  # Parametrized modules refuse.
                    state = module.__getstate__()
                vars(self._memo[id(module)]).update({name: self._copy(value) for name, value in state.items()})
        for module in plain:
            if isinstance(module, nn.RNNBase):
                self._memo[id(module)].__setstate__(vars(self._memo[id(module)]))
        made: nn.Module = self._memo[id(model)]
        return made

    def inputs(self, arguments: Any, resize: Any) -> tuple[Any, list[torch.Tensor]]:
        """A copy of the arguments, and the tensors in it, each of which has been through `resize`."""
        self._inputs, self._resize = [], resize
        with self:
            return [self._copy(each) for each in arguments], self._inputs

    def optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """The same settings over the twin's parameters, with no state yet."""
        twin = object.__new__(type(optimizer))
        groups = [
            group | {"params": [self.of_tensors[id(each)] for each in group["params"] if id(each) in self.of_tensors]}
            for group in optimizer.param_groups
        ]
        twin.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": groups})
        return twin

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _IMMUTABLE):
            return value
        if isinstance(value, dict) and not value:  # Most of a module's attributes are empty tables of hooks.
            return copy.copy(value)
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError):  # A lock, an open file or a process group is shared instead.
            return value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.UninitializedBuffer):
            return nn.UninitializedBuffer(device="meta", dtype=tensor.dtype)
        twin = tensor.detach().to("meta", copy=True).requires_grad_(tensor.requires_grad)
        self._originals.append(tensor)
        self.of_tensors[id(tensor)] = twin
        return twin

    def _input(self, tensor: torch.Tensor, made: list[torch.Tensor]) -> torch.Tensor:
        twin: torch.Tensor = self._resize(tensor.detach().to("meta", copy=True))
        if twin.is_floating_point() or twin.is_complex():
            self._values.forget(twin)
        else:
            self._values.mark_as_input(twin)
        made.append(twin)
        return twin.requires_grad_(tensor.requires_grad)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, _WRAPPERS) else uncompiled(module)
    return module if inner is module else unwrapped(inner)
