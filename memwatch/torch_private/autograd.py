"""Measures autograd graphs without unpacking what they saved, which would run hooks and recompute checkpoints."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from types import GetSetDescriptorType
from typing import Any, NamedTuple

import torch

# Without it (older torch) a graph is measured by its nodes alone.
SAVED_TENSORS_VISIBLE = hasattr(torch._C._autograd.SavedTensor, "data")
# Heap per node, with its edges and emptied saved variables: measured on chains of Linear, GRUCell and Conv2d steps.
NODE_BYTES = 700

Node = Any


class Walk(NamedTuple):
    nodes: int
    complete: bool
    stopped_at: set[int]


def node_number(node: Node) -> int:
    """Tells a node from others at a later step, without keeping it alive."""
    return int(node._sequence_nr())


def walk_graph(
    heads: Iterable[Node], seen: dict[int, Node], keep: Callable[[object], None], most: int, stop: Container[int] = ()
) -> Walk:
    """Visits up to `most` unseen nodes, nearest first, and passes all that they hold to `keep`."""
    waiting, nodes, stopped_at = deque(heads), 0, set()
    fields: dict[type, list[GetSetDescriptorType]] = {}
    while waiting and nodes < most:
        node = waiting.popleft()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        if stop and (number := node._sequence_nr()) in stop:
            stopped_at.add(number)
            continue
        nodes += 1
        waiting.extend([edge[0] for edge in node.next_functions])
        if (kind := type(node)) not in fields:
            fields[kind] = _holding_fields(kind)
        for field in fields[kind]:
            with suppress(RuntimeError):  # a custom function's, once backward has freed them
                _pass_on(field.__get__(node), keep)
    return Walk(nodes, not waiting, stopped_at)


def _pass_on(held: Any, keep: Callable[[object], None]) -> None:
    kind = type(held)
    if kind is torch._C._autograd.SavedTensor:
        if SAVED_TENSORS_VISIBLE:
            _pass_on(held.data, keep)
    elif kind is tuple or kind is list or kind is dict:
        for part in held.values() if kind is dict else held:
            if type(part) is not dict and type(part) is not list:  # these may contain themselves
                _pass_on(part, keep)
    elif held is not None:
        keep(held)


def _holding_fields(kind: type) -> list[GetSetDescriptorType]:
    """Saved variables, the leaf of an AccumulateGrad, and what a custom function put on its context."""
    return [
        field
        for base in kind.__mro__
        for name, field in vars(base).items()
        if type(field) is GetSetDescriptorType and (name.startswith("_raw_saved_") or name in ("variable", "__dict__"))
    ]
