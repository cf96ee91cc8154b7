"""The values of meta tensors that follow from constants, buffers and integer inputs.

Models read such values to build masks and positions. Only recipes are kept: nothing is computed until it is read.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from memwatch.torch_private.dispatch import Arguments, Keywords, Operator, replace_all, tensors_in
from memwatch.wording import MIB

LARGEST_KNOWN_BYTES = 256 * MIB


class _Layout(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class _Operand:
    """A tensor as it was when a kernel read it. It holds no meta tensor, which would then count as alive."""

    source: "_Recipe | torch.Tensor"
    layout: _Layout
    is_written: bool = False

    def compute(self) -> torch.Tensor:
        if isinstance(self.source, torch.Tensor):
            return self.source.detach().cpu()
        return self.layout.over(self.source.storage.clone() if self.is_written else self.source.storage)


@dataclass(eq=False)
class _Call:
    """An operator call that can be run for real if its result is asked for."""

    operator: Operator
    arguments: tuple[Arguments, Keywords]

    @cached_property
    def results(self) -> list[torch.Tensor]:
        args, kwargs = replace_all(_Operand, _Operand.compute, self.arguments)
        result = self.operator.call(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        return self.operator.written(args, kwargs) or tensors_in(result)


@dataclass(eq=False)
class _Recipe:
    """How to compute one storage: from a call's result, or from a tensor that was copied."""

    source: _Call | _Operand
    index: int
    layout: _Layout | None
    size: int
    is_from_input: bool

    @cached_property
    def storage(self) -> torch.UntypedStorage:
        value = self.source.results[self.index] if isinstance(self.source, _Call) else self.source.compute()
        if self.layout is not None and self.layout != _Layout.of(value):  # The CPU may choose other strides.
            value = self.layout.over(torch.UntypedStorage(self.size)).copy_(value)
        return value.untyped_storage()


class KnownValues:
    """Computes a meta tensor's values on demand, where they follow from known ones."""

    def __init__(self) -> None:
        self._recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()

    def knows(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._recipes

    def is_from_input(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta and self._recipes[tensor.untyped_storage()].is_from_input

    def mark_as_input(self, tensor: torch.Tensor) -> None:
        if recipe := self._recipes.get(tensor.untyped_storage()):
            self._recipes[tensor.untyped_storage()] = replace(recipe, is_from_input=True)

    def forget(self, tensor: torch.Tensor) -> None:
        self._recipes.pop(tensor.untyped_storage(), None)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._operand(tensor).compute()

    def follow_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        if self.knows(original):
            self._note(copy, self._operand(original), 0, _Layout.of(copy), False)

    def follow(self, operator: Operator, args: Arguments, kwargs: Keywords, operands: list[Any], result: Any) -> None:
        """Notes how to compute what a kernel made or wrote, if all that it read is known."""
        written = operator.written(args, kwargs)
        if not all(map(self.knows, operands)):
            for tensor in written:
                self.forget(tensor)
            return
        ids = set(map(id, written))
        call = _Call(
            operator, replace_all(torch.Tensor, lambda each: self._operand(each, id(each) in ids), (args, kwargs))
        )
        is_from_input = any(map(self.is_from_input, operands))
        for index, tensor in enumerate(written or tensors_in(result)):
            self._note(tensor, call, index, None if written else _Layout.of(tensor), is_from_input)

    def _operand(self, tensor: torch.Tensor, is_written: bool = False) -> _Operand:
        source = self._recipes[tensor.untyped_storage()] if tensor.is_meta else tensor
        return _Operand(source, _Layout.of(tensor), is_written)

    def _note(self, tensor: torch.Tensor, source: Any, index: int, layout: _Layout | None, is_from_input: bool) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes() <= LARGEST_KNOWN_BYTES:
            self._recipes[storage] = _Recipe(source, index, layout, storage.nbytes(), is_from_input)
