"""A tensor's shape, strides and dtype, and the allocation of tensors from them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..utils.torch_internals import empty_strided_cuda


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        """The product of the leading dimensions."""
        return math.prod(self.shape[:-1])

    def to_contiguous(self) -> "TensorMeta":
        return make_contiguous_meta(self.shape, self.dtype)


def make_contiguous_meta(shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return TensorMeta(tuple(shape), tuple(strides), dtype)


def allocate(metas: Iterable[TensorMeta | None], device: torch.device) -> list[torch.Tensor | None]:
    """Return an uninitialised tensor for each TensorMeta, and None for each None."""
    empty, fp4 = torch.empty_strided, torch.float4_e2m1fn_x2
    tensors: list[torch.Tensor | None] = []
    for meta in metas:
        if meta is None:
            tensors.append(None)
        elif meta.dtype is fp4:
            # Deterministic mode fills new tensors, and cannot fill this dtype.
            tensors.append(empty(meta.shape, meta.strides, dtype=torch.uint8, device=device).view(fp4))
        else:
            tensors.append(empty(meta.shape, meta.strides, dtype=meta.dtype, device=device))
    return tensors


def allocate_untraced(metas: Iterable[TensorMeta | None], device: torch.device) -> list[torch.Tensor | None]:
    """As `allocate`, where no tracer needs to see the allocation. On a GPU it skips the dispatcher."""
    if device.type != "cuda" or empty_strided_cuda is None or device.index != torch.cuda.current_device():
        return allocate(metas, device)
    return [meta and empty_strided_cuda(*meta) for meta in metas]


def make_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` if it is contiguous and starts at a multiple of 16 bytes, and otherwise such a copy.

    PyTorch cannot copy FP4, so a copy of one-byte values is uint8.
    """
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return tensor
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).clone(memory_format=torch.contiguous_format)


def make_aligned_like(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """As `make_aligned`, for a tensor that must have `strides`."""
    if tensor.stride() == strides and not tensor.data_ptr() & 15:
        return tensor
    source = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return source.new_empty_strided(source.shape, strides).copy_(source)
