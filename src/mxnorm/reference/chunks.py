"""Splits a tensor of any strides into chunks that fit in the cache, so that no temporary is full-size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..core.layouts import ceil_div

_CPU_ELEMENTS = 1 << 20
_GPU_ELEMENTS = 1 << 22


class Chunk(NamedTuple):
    rows: slice  # with the leading dimensions folded
    columns: slice

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the chunk as a matrix, which may be a view."""
        source, index = self._locate(tensor)
        return source[index]

    def read_float(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a contiguous float32 copy."""
        return self.read(tensor).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def read_stacked(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        """As `read_float`, for torch.cat(matrices)."""
        parts, start, stop = [], self.rows.start, self.rows.stop
        for matrix in matrices:
            parts.append(matrix[max(start, 0) : max(stop, 0), self.columns])
            start, stop = start - len(matrix), stop - len(matrix)
        return torch.cat(parts).float().contiguous()

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Drop any columns of `values` past the chunk or the tensor."""
        target, index = self._locate(tensor)
        values = values[:, : min(self.columns.stop, tensor.shape[-1]) - self.columns.start]
        target[index] = values if index is self else values.to(tensor.dtype)

    def scale_columns(self, size: int, block: int) -> "Chunk":
        """Return the chunk in a tensor that has one column for `size` values, padded to whole blocks."""
        return Chunk(self.rows, slice(self.columns.start // size, ceil_div(self.columns.stop, block) * block // size))

    def transpose(self) -> "Chunk":
        return Chunk(self.columns, self.rows)

    def _locate(self, tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[slice | torch.Tensor, ...]]:
        try:
            return tensor.view(-1, tensor.shape[-1]), self
        except RuntimeError:  # the leading dimensions do not fold
            remaining, index = torch.arange(self.rows.start, self.rows.stop, device=tensor.device), []
            for size in reversed(tensor.shape[:-1]):
                index.append(remaining % size)
                remaining = remaining // size
            return tensor, (*reversed(index), self.columns)


def iterate_chunks(
    shape: Sequence[int], device: torch.device, *, whole_rows: bool = False, row_multiple: int = 1
) -> Iterator[Chunk]:
    """Yield chunks that cover `shape`. A chunk that splits a row starts at a multiple of every block size."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    if rows * width == 0:
        return
    budget = (_CPU_ELEMENTS if device.type == "cpu" else _GPU_ELEMENTS) // row_multiple
    span = width if whole_rows else min(width, max(128, budget))
    step = max(1, budget // span) * row_multiple
    for top in range(0, rows, step):
        for left in range(0, width, span):
            yield Chunk(slice(top, min(top + step, rows)), slice(left, min(left + span, width)))
