"""Memory that CUDA kernels take from torch's allocator and give back before they return."""

import torch

from memwatch.planning.meta_device import convolution_layout
from memwatch.torch_private.dispatch import Arguments


def _copies(*tensors: torch.Tensor, layout: torch.memory_format = torch.contiguous_format) -> int:
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous(memory_format=layout))


def _matrix_copies(*matrices: torch.Tensor) -> int:
    """cuBLAS reads rows or columns in place, but not a broadcast."""
    return sum(each.nbytes for each in matrices if 1 not in each.stride()[-2:] or 0 in each.stride()[-2:])


def scratch_bytes(operator: str, args: Arguments) -> int:
    match operator:
        case "convolution":
            return _copies(*args[:2], layout=convolution_layout(*args[:2]))
        case "convolution_backward":
            return _copies(*args[:3], layout=convolution_layout(*args[1:3]))
        case "mm" | "bmm" | "addmm" | "baddbmm":
            return _matrix_copies(*args[-2:])
        case "native_layer_norm" | "_softmax" | "_log_softmax" | "_log_softmax_backward_data":
            return _copies(args[0])
        case "native_layer_norm_backward":
            return _copies(*args[:2])
        case "_softmax_backward_data":
            return int(args[0].nbytes)
        case "_scaled_dot_product_flash_attention_backward":
            return int(args[1].numel() * 4)  # The query's gradient is summed in float32.
        case "_scaled_dot_product_efficient_attention_backward":
            return int(args[1].numel() * 4)
    return 0
