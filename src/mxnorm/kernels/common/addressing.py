"""What a launch derives on the host from its tensors' shapes, strides and addresses."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ...core.tensor_meta import TensorMeta
from .config import VECTOR_SIZE


class RowAddressing(NamedTuple):
    """How a kernel addresses several tensors of one shape as rows. See `memory.locate_strided_rows`."""

    row_sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # for each tensor
    weight_stride: int
    can_vectorize: bool  # whether tensors that start on a multiple of 16 bytes can be accessed 16 bytes at a time


def compute_row_addressing(tensors: Sequence[TensorMeta], weight: TensorMeta | None = None) -> RowAddressing:
    """Merge the leading dimensions that are contiguous in all of `tensors`."""
    shape = tensors[0].shape
    sizes: list[int] = []
    row_strides: list[list[int]] = [[] for _ in tensors]
    pairs = list(zip(tensors, row_strides, strict=True))
    for dim in reversed(range(len(shape) - 1)):
        if shape[dim] == 1:
            continue
        if sizes and all(tensor.strides[dim] == merged[-1] * sizes[-1] for tensor, merged in pairs):
            sizes[-1] *= shape[dim]
            continue
        sizes.append(shape[dim])
        for tensor, merged in pairs:
            merged.append(tensor.strides[dim])
    weight_stride = weight.strides[0] if weight else 1
    is_contiguous = weight_stride == 1 and all(tensor.strides[-1] == 1 for tensor in tensors)
    counts = shape[-1], *(stride for merged in row_strides for stride in merged)
    return RowAddressing(
        row_sizes=tuple(sizes[:-1]),
        strides=tuple((tensor.strides[-1], *(merged or [0])) for tensor, merged in pairs),
        weight_stride=weight_stride,
        can_vectorize=is_contiguous and not any(count % VECTOR_SIZE for count in counts),
    )


def is_column_major(x: TensorMeta) -> bool:
    """Return whether values that are adjacent in memory are in adjacent rows, as in a transpose."""
    ((column_stride, row_stride, *_),) = compute_row_addressing([x]).strides
    return column_stride > 1 and (row_stride == 1 or (x.rows == 1 and x.strides[-2:-1] == (1,)))


def are_aligned(*tensors: torch.Tensor | None) -> bool:
    """Return whether all of `tensors` start on a multiple of 16 bytes, which is known only at the time of a call."""
    addresses = 0
    for tensor in tensors:
        if tensor is not None:
            addresses |= tensor.data_ptr()
    return not addresses & 15


def get_dtypes(metas: Iterable[TensorMeta | None]) -> list[torch.dtype | None]:
    return [meta.dtype if meta else None for meta in metas]
