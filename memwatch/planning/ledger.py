"""Records when each block of device memory is made and freed, and by which layer."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from memwatch.errors import MemwatchError
from memwatch.planning.allocator import LargePool, rounded
from memwatch.planning.scratch import scratch_bytes
from memwatch.torch_private import dispatch
from memwatch.torch_private.dispatch import Arguments, Operator, tensors_in
from memwatch.wording import MIB

MOST_OPERATIONS = 500_000
CATEGORIES = ("parameters", "buffers", "optimizer_state", "inputs", "activations", "gradients", "temporaries")
_RESIDENT = ("parameters", "buffers", "optimizer_state", "inputs")
_NEVER = MOST_OPERATIONS * 2


class Moment(NamedTuple):
    """Where a step is when one operator runs."""

    phase: str
    layer: str
    operator: str


@dataclass(eq=False)
class Block:
    """One storage. It is held from moment `born` to moment `died`, both included.

    It belongs to the first layer that saves it for backward, else to the one that made it.
    """

    size: int
    layer: str
    category: str
    born: int
    died: int = _NEVER
    rounding: int = 0
    readers: list[tuple[int, str]] = field(default_factory=list)
    is_saved: bool = False


class Saved(NamedTuple):
    """A tensor that autograd keeps for backward."""

    block: Block
    shape: list[int]
    dtype: torch.dtype


@dataclass
class Layer:
    """What one module returned and saved over a step."""

    type: str
    outputs: list[list[int]] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    calls: int = 0


class Ledger:
    """Records when each storage of a step is allocated and freed."""

    def __init__(self) -> None:
        self.phase = "setup"
        self.moments = [Moment("setup", "", "")]
        self.blocks: list[Block] = []
        self.layers: dict[str, Layer] = {}
        self._live: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._stack: list[str] = []
        self._layer_of_node: dict[int | None, str] = {}
        self._accumulated: Block | None = None

    @property
    def now(self) -> int:
        return len(self.moments) - 1

    @property
    def layer(self) -> str:
        if self._stack or self.phase != "backward":
            return self._stack[-1] if self._stack else ""
        return self._layer_of_node.get(dispatch.running_autograd_node(), self.moments[-1].layer)

    def returned(self, outputs: list[torch.Tensor]) -> int:
        """Notes the moment after forward, at which the caller reads the outputs."""
        self.moments.append(Moment(self.phase, "", "return"))
        self._read(outputs)
        return self.now

    def watch(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            self.layers[name] = Layer(type(module).__name__)
            module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._stack.append(name)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._stack.pop()
        if self.phase == "forward":
            self.layers[name].calls += 1
            self.layers[name].outputs = [list(tensor.shape) for tensor in tensors_in(output)]

    def observe(self, operator: Operator, args: Arguments, operands: list[torch.Tensor], result: Any) -> None:
        layer = self.layer
        if self.phase == "forward":
            self._layer_of_node.setdefault(dispatch.newest_autograd_node(), layer)
        if operator.is_view:
            return
        if self.now >= MOST_OPERATIONS:
            raise MemwatchError(f"the step runs more than {MOST_OPERATIONS:,} operators, which is explain's limit")
        self.moments.append(Moment(self.phase, layer, operator.name))
        operands = [tensor for tensor in operands if tensor.is_meta]
        if self.phase == "forward":
            self._read(operands)
        # Autograd adds a gradient into an earlier one that nothing else holds, but not into a meta tensor.
        adds = self.phase == "backward" and operator.name == "add" and len(operands) == 2
        self._accumulated = self.block(operands[0]) if adds and not dispatch.is_view(operands[0]) else None
        for tensor in tensors_in(result):
            if tensor.is_meta:
                self.block(tensor)
        if operands and (scratch := scratch_bytes(operator.name, args)):
            self.blocks.append(Block(scratch, layer, "temporaries", self.now, self.now))

    def _read(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta:
                self.block(tensor).readers.append((self.now, self.moments[-1].operator))

    def block(self, tensor: torch.Tensor) -> Block:
        storage = tensor.untyped_storage()
        key, size = id(storage), rounded(storage.nbytes())
        if key not in self._live:
            category = {"setup": "buffers", "forward": "activations"}.get(self.phase, "temporaries")
            self.blocks.append(Block(size, self.moments[-1].layer, category, self.now))
            self._live[key] = self.blocks[-1], weakref.ref(storage, partial(self._free, key))
        block = self._live[key][0]
        block.size = max(block.size, size)
        return block

    def _free(self, key: int, _: Any) -> None:
        block = self._live.pop(key)[0]
        block.died = self.now - (block is self._accumulated)

    def label(self, tensors: Iterable[torch.Tensor | None], category: str, layer: str | None = None) -> None:
        for tensor in tensors:
            if tensor is not None and tensor.is_meta:
                block = self.block(tensor)
                block.category, block.layer = category, block.layer if layer is None else layer
                if category in _RESIDENT:  # From the second step on, even what the first one made is there.
                    block.born = 0

    def pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        if tensor.is_meta and self.phase == "forward" and not (block := self.block(tensor)).is_saved:
            block.is_saved, block.layer = True, self.layer
            self.layers[self.layer].saved.append(Saved(block, list(tensor.shape), tensor.dtype))
        return tensor.detach(), dispatch.version(tensor)

    @staticmethod
    def unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
        tensor, version = packed
        if dispatch.version(tensor) != version:  # Autograd skips its own check when there are hooks.
            raise RuntimeError("a tensor that backward needs was modified by an in-place operation")
        return tensor

    def close(self) -> None:
        """Stops recording, and works out how the allocator would have rounded each block."""
        self._live.clear()
        large = [block for block in self.blocks if block.size > MIB and block.born <= block.died]
        events = [(block.born, False, block) for block in large] + [(block.died, True, block) for block in large]
        pool, spans = LargePool(), dict[Block, tuple[int, int]]()
        for _, is_freed, block in sorted(events, key=lambda event: event[:2]):
            if is_freed:
                pool.give_back(*spans[block])
            else:
                spans[block] = pool.take(block.size)
                block.rounding = spans[block][0] - block.size

    def levels(self, with_rounding: bool) -> list[int]:
        """The bytes held at each moment."""
        changes = [0] * (len(self.moments) + 1)
        for block in self.blocks:
            size = block.size + block.rounding * with_rounding
            changes[block.born] += size
            changes[min(block.died, self.now) + 1] -= size
        return list(accumulate(changes[:-1]))

    def peaks(self, levels: list[int]) -> dict[str, int]:
        """The highest moment of each phase that ran."""
        peaks: dict[str, int] = {}
        for index, moment in enumerate(self.moments):
            if moment.phase != "setup" and levels[index] > levels[peaks.setdefault(moment.phase, index)]:
                peaks[moment.phase] = index
        return peaks

    def held(self, moment: int, by: str, category: str | None = None) -> Counter[str]:
        """The bytes held at a moment, by `category` or by `layer`."""
        totals: Counter[str] = Counter()
        for block in self.blocks:
            if block.born <= moment <= block.died and category in (None, block.category):
                totals[getattr(block, by)] += block.size
        return totals
