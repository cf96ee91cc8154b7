"""The values of meta tensors that follow from constants, buffers and integer inputs.

Models read such values to build masks and positions. Only recipes are kept: nothing is computed until it is read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from memwatch.torch_private.dispatch import Arguments, Keywords, Operator, replace_all, tensors_in
from memwatch.wording import MIB

LARGEST_KNOWN_BYTES = 256 * MIB


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.stride)


@dataclass(frozen=True)
class _Recipe:
    compute: Callable[[], torch.UntypedStorage]
    from_input: bool


@dataclass(frozen=True, eq=False)
class _Operand:
    recipe: _Recipe
    layout: _Layout
    written: bool


class KnownValues:
    def __init__(self) -> None:
        self._recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()

    def knows(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._recipes

    def is_from_input(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta and self._recipes[tensor.untyped_storage()].from_input

    def mark_as_input(self, tensor: torch.Tensor) -> None:
        if recipe := self._recipes.get(tensor.untyped_storage()):
            self._recipes[tensor.untyped_storage()] = _Recipe(recipe.compute, from_input=True)

    def forget(self, tensor: torch.Tensor) -> None:
        self._recipes.pop(tensor.untyped_storage(), None)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        return _Layout.of(tensor).over(self._recipes[tensor.untyped_storage()].compute())

    def follow(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Notes how to compute what a kernel made or wrote, if all that it read is known."""
        operands, written = tensors_in([*args, *kwargs.values()]), operator.written(args, kwargs)
        if not all(map(self.knows, operands)):
            for tensor in written:
                self.forget(tensor)
            return

        def describe(tensor: torch.Tensor) -> Any:
            if not tensor.is_meta:
                return tensor
            is_written = any(tensor is each for each in written)
            return _Operand(self._recipes[tensor.untyped_storage()], _Layout.of(tensor), is_written)

        call, from_input = replace_all(torch.Tensor, describe, (args, kwargs)), any(map(self.is_from_input, operands))
        run = cache(lambda: _run_on_cpu(operator, call))
        for index, tensor in enumerate(written or tensors_in(result)):
            storage = tensor.untyped_storage()
            if storage.nbytes() <= LARGEST_KNOWN_BYTES:
                layout = None if written else _Layout.of(tensor)
                self._recipes[storage] = _Recipe(_storage_of(run, index, layout, storage.nbytes()), from_input)


def _run_on_cpu(operator: Operator, call: Any) -> list[torch.Tensor]:
    def compute(operand: _Operand) -> torch.Tensor:
        storage = operand.recipe.compute()
        return operand.layout.over(storage.clone() if operand.written else storage)

    args, kwargs = replace_all(_Operand, compute, replace_all(torch.Tensor, torch.Tensor.cpu, call))
    result = operator.call(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    return operator.written(args, kwargs) or tensors_in(result)


def _storage_of(
    run: Callable[[], list[torch.Tensor]], index: int, layout: _Layout | None, size: int
) -> Callable[[], torch.UntypedStorage]:
    @cache
    def compute() -> torch.UntypedStorage:
        value = run()[index]
        if layout is not None and layout != _Layout.of(value):  # The CPU's kernel may choose other strides.
            value = layout.over(torch.UntypedStorage(size)).copy_(value)
        return value.untyped_storage()

    return compute
