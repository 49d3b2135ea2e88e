"""Keeps a write to residual_out from changing input values that are still to be read."""

import math

import torch

from ..core.tensor_meta import TensorMeta


def get_byte_extent(meta: TensorMeta) -> int:
    """Return the number of bytes from the tensor's first element to the end of its last."""
    last_index = sum((size - 1) * stride for size, stride in zip(meta.shape, meta.strides, strict=True))
    return (last_index + 1) * meta.dtype.itemsize


def check_writable(name: str, meta: TensorMeta) -> None:
    if 0 in meta.shape:
        return
    extent = 1
    for stride, size in sorted(zip(meta.strides, meta.shape, strict=True)):
        if size > 1 and stride < extent:
            raise ValueError(f"{name} cannot be written: with strides {meta.strides}, its elements may overlap")
        extent += (size - 1) * stride


def copy_if_overwritten(source: torch.Tensor, extent: int, out: torch.Tensor, out_extent: int) -> torch.Tensor:
    """Return `source`, or a copy with the same strides if writing `out` could change it. Extents are in bytes."""
    if source is out or not -extent < source.data_ptr() - out.data_ptr() < out_extent or not _has_hazard(source, out):
        return source
    return source.as_strided((extent // source.itemsize,), (1,)).clone().as_strided(source.shape, source.stride())


def _has_hazard(source: torch.Tensor, out: torch.Tensor) -> bool:
    """For tensors whose extents overlap, return whether writing an element of `out` can change another of `source`."""
    if source.shape != out.shape or source.stride() != out.stride() or source.dtype != out.dtype:
        return True
    offset = (source.data_ptr() - out.data_ptr()) // out.itemsize
    if offset == 0:
        return False
    # Disjoint column ranges of one wider tensor interleave without overlapping.
    *row_strides, column_stride = out.stride()
    pitch, width = math.gcd(*row_strides), out.shape[-1]
    return not (column_stride == 1 and pitch and width <= offset % pitch <= pitch - width)
