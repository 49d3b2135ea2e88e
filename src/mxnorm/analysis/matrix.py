"""A tensor viewed as a matrix and read in chunks, with non-finite values replaced by zero."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from ..core.layouts import ceil_div
from ..core.validation import INPUT_DTYPES
from ..reference.chunks import Chunk, iterate_chunks
from .schemes import Scheme

_MAP_SIZE = 256


class UnsupportedTensorError(Exception):
    """The message says what the tensor is, such as "integers (int64)"."""


def convert_to_tensor(value: torch.Tensor | np.ndarray | np.generic) -> torch.Tensor:
    """Convert `value` to a dense floating-point tensor. Raise `UnsupportedTensorError` for other dtypes or layouts."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "V":
            raise UnsupportedTensorError("raw bytes or records (NumPy cannot store bfloat16 or FP8: use safetensors)")
        if value.dtype.kind != "f":
            raise UnsupportedTensorError(
                f"{'integers' if value.dtype.kind in 'iu' else 'not real numbers'} ({value.dtype.name})"
            )
        # PyTorch supports no other byte order, negative strides or long double.
        value = np.asarray(value, f"f{min(8, value.itemsize)}")
        value = torch.from_numpy(value if value.flags.forc and value.flags.writeable else value.copy())
    dtype = str(value.dtype).removeprefix("torch.")
    if value.is_quantized or (value.is_floating_point() and value.itemsize == 1):
        raise UnsupportedTensorError(f"already quantised ({dtype})")
    if value.dtype not in (*INPUT_DTYPES, torch.float64):
        raise UnsupportedTensorError(f"{'integers' if 'int' in dtype else 'not real numbers'} ({dtype})")
    if value.layout != torch.strided or value.is_nested:
        raise UnsupportedTensorError("sparse or nested")
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedTensorError(f"a {type(value).__name__}, and not a plain tensor")
    if value.is_meta or value.numel() == 0:
        raise UnsupportedTensorError("on the meta device" if value.is_meta else "empty")
    # The statistics accumulate in float64, which MPS does not have.
    return value.detach().cpu() if value.is_mps else value.detach()


class Matrix:
    """The constructor reads the tensor once, for the absolute maxima that the scales need.

    Args:
        has_row_scale: give each row a second-level scale in place of the tensor scale, as a layer does for its input.
    """

    def __init__(self, tensor: torch.Tensor, has_row_scale: bool = False) -> None:
        self._tensor, self.has_row_scale = torch.atleast_1d(tensor), has_row_scale
        self.rows, self.width = math.prod(self._tensor.shape[:-1]), self._tensor.shape[-1]
        self.dtype, self.device = torch.promote_types(tensor.dtype, torch.float32), tensor.device
        self._column_amax = tensor.new_zeros(self.width, dtype=self.dtype)
        self._row_amax = tensor.new_zeros(self.rows, dtype=self.dtype) if has_row_scale else None
        finite_count = tensor.new_zeros((), dtype=torch.int64)
        for chunk, chunk_values in self.read_chunks():
            magnitudes = chunk_values.abs_()
            self._column_amax[chunk.columns].clamp_(min=magnitudes.amax(0))
            if self._row_amax is not None:
                self._row_amax[chunk.rows].clamp_(min=magnitudes.amax(1))
            finite_count += chunk.read(self._tensor).isfinite().count_nonzero()
        self.amax, self.finite_count = self._column_amax.max(), int(finite_count)

    def read_chunks(self, *schemes: Scheme) -> Iterator[tuple[Chunk, torch.Tensor]]:
        """Yield chunks that consist of whole blocks in each of `schemes`."""
        height = max((scheme.format.block for scheme in schemes if scheme.format.square), default=1)
        for chunk in iterate_chunks(self._tensor.shape, self.device, row_multiple=height):
            chunk_values = chunk.read(self._tensor).to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            yield chunk, chunk_values.nan_to_num_(0.0, 0.0, 0.0)

    def fake_quantize(
        self, scheme: Scheme, chunk: Chunk, chunk_values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        row_amax = None if self._row_amax is None else self._row_amax[chunk.rows]
        return scheme.fake_quantize(chunk_values, self.amax, self._column_amax[chunk.columns], row_amax)

    def read_values(self, scheme: Scheme | None = None) -> torch.Tensor:
        """Return the whole matrix, quantized and dequantized with `scheme` unless it is None."""
        result = self.amax.new_empty(self.rows, self.width)
        for chunk, chunk_values in self.read_chunks(scheme) if scheme else self.read_chunks():
            if scheme:
                chunk_values, _ = self.fake_quantize(scheme, chunk, chunk_values)
            result[chunk] = chunk_values
        return result

    def compute_scale_map(self, scheme: Scheme) -> np.ndarray:
        """Return log2 of the block scales, max-pooled to at most `_MAP_SIZE` in each dimension."""
        block = scheme.format.block
        scales = self.amax.new_empty(self.rows, ceil_div(self.width, block))
        for chunk, chunk_values in self.read_chunks(scheme):
            _, element_scales = self.fake_quantize(scheme, chunk, chunk_values)
            scales[chunk.scale_columns(block, block)] = element_scales[:, ::block]
        size = min(_MAP_SIZE, scales.shape[0]), min(_MAP_SIZE, scales.shape[1])
        return F.adaptive_max_pool2d(scales[None], size)[0].log2().cpu().numpy()
