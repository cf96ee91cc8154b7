"""Stands between torch's dispatcher and its convolution kernels, and finds the modules that are being called."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from memwatch.torch_private.modules import hide_from_dynamo

# The frame of this code has the module being called as its `self`.
MODULE_CALL = nn.Module._call_impl.__code__

# Is given whether this is the backward operator, its arguments, and a function that runs it.
Interceptor = Callable[[bool, Sequence[Any], Callable[[], Any]], Any]

# A thread that has looked a kernel up may still be waiting for the GIL when the kernel is removed.
_retired_kernels: deque[object] = deque(maxlen=64)


def intercept_convolutions(interceptor: Interceptor) -> Callable[[], None]:
    """Routes every convolution, on any thread, through `interceptor`. Returns the function that undoes it.

    BackendSelect is the last dispatch key before the device's own, so autocast, autograd and tensor subclasses have
    had their turn. Redispatching from there releases the GIL, which `get_kernel(...).call_boxed` does not.
    """
    devices_only = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    library = torch.library.Library("aten", "IMPL")

    def register(operator: Any, backward: bool) -> None:
        def kernel(keys: Any, *arguments: Any) -> Any:
            with torch._C.DisableTorchFunction():
                return interceptor(backward, arguments, partial(operator.redispatch, keys & devices_only, *arguments))

        hide_from_dynamo(kernel)
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        if hasattr(torch.library, "get_kernel"):
            _retired_kernels.append(torch.library.get_kernel(operator, "BackendSelect"))

    register(torch.ops.aten.convolution.default, backward=False)
    register(torch.ops.aten.convolution_backward.default, backward=True)
    return library._destroy


def backend_name(input: torch.Tensor, weight: torch.Tensor, geometry: Sequence[Any]) -> str | None:
    """`geometry` is stride, padding, dilation, transposed, output padding and groups."""
    if not hasattr(torch._C, "_select_conv_backend"):
        return None
    name = torch._C._select_conv_backend(input, weight, None, *geometry).name.lower()
    return "cudnn" if name.startswith("cudnn") else name


def called_module(frame: FrameType) -> nn.Module | None:
    return frame.f_locals["self"] if frame.f_code is MODULE_CALL else None


def submodules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, which a user's class may override. The wrapper of torch.compile adds nothing to a path."""
    yield path, module
    for name, child in list(vars(module).get("_modules", {}).items()):
        if child is not None:
            yield from submodules(child, path if name == "_orig_mod" else f"{path}.{name}".lstrip("."))


def own_weight(module: nn.Module) -> torch.Tensor | None:
    weight: torch.Tensor | None = vars(module).get("_parameters", {}).get("weight")
    return weight
