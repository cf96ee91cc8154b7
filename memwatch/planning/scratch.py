"""Memory that CUDA kernels take from torch's allocator and give back before they return, as seen on cudasim."""

import torch

from memwatch.planning.allocator import rounded
from memwatch.torch_private.cuda_operators import convolution_layout
from memwatch.torch_private.dispatch import Arguments
from memwatch.wording import MIB


def _copies(*tensors: torch.Tensor, layout: torch.memory_format = torch.contiguous_format) -> int:
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous(memory_format=layout))


def _matrix_copies(*matrices: torch.Tensor) -> int:
    """cuBLAS reads rows or columns in place, but not a broadcast."""
    return sum(each.nbytes for each in matrices if 1 not in each.stride()[-2:] or 0 in each.stride()[-2:])


def _attention_backward(gradient: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> int:
    """The query's gradient is summed in float32 tiles, and shared key and value heads are expanded."""
    batch, heads, length, width = query.shape
    expanded = 2 * key.nbytes * heads // key.size(1) if heads != key.size(1) else 0
    return 4 * batch * heads * rounded(length, 64) * width + _copies(gradient.transpose(1, 2)) + expanded


def _column_sum(tensor: torch.Tensor, columns: int) -> int:
    """A sum over many rows, such as a bias's gradient, stages partial sums for as many blocks as an A100 runs."""
    return min(8 * tensor.numel(), 108 * MIB) if tensor.numel() >= 1024 * columns else 0


def scratch_bytes(operator: str, args: Arguments) -> int:
    match operator:
        case "convolution":
            return _copies(*args[:2], layout=convolution_layout(*args[:2]))
        case "convolution_backward":
            layout = convolution_layout(*args[1:3])
            sums_columns = layout != torch.contiguous_format and args[-1][2]
            return _copies(*args[:3], layout=layout) + (_column_sum(args[0], args[0].size(1)) if sums_columns else 0)
        case "sum" if len(args) > 1 and args[1] and list(args[1]) == list(range(args[0].dim() - 1)):
            return _column_sum(args[0], args[0].size(-1)) if args[0].stride(-1) == 1 else 0
        case "mm" | "bmm" | "addmm" | "baddbmm":
            return _matrix_copies(*args[-2:])
        case "native_layer_norm" | "_softmax" | "_log_softmax" | "_log_softmax_backward_data":
            return _copies(args[0])
        case "upsample_bilinear2d_backward" | "upsample_nearest2d_backward":
            return _copies(args[0], layout=convolution_layout(args[0]))
        case "native_layer_norm_backward":
            return _copies(*args[:2])
        case "_softmax_backward_data" | "embedding_dense_backward":
            return int(args[0].nbytes)
        case "roll":
            return int(args[0].nbytes) if len(args[1]) > 1 else 0
        case "_scaled_dot_product_flash_attention_backward" | "_scaled_dot_product_efficient_attention_backward":
            return _attention_backward(*args[:3])
    return 0
