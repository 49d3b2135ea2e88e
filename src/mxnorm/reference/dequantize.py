"""Converts codes and scales to values, a chunk at a time."""

import math

import torch

from ..core.layouts import ceil_div, unswizzle
from ..core.problems import DequantizeProblem
from . import blocks, elements
from .chunks import iterate_chunks


def run_dequantize(
    problem: DequantizeProblem,
    data: torch.Tensor,
    scale: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    format, layout = problem.format, problem.layout
    scale = scale if format.scale == "fp32" else scale.view(torch.uint8)
    if layout == "swizzled":
        scale = unswizzle(scale, math.prod(out.shape[:-1]), ceil_div(out.shape[-1], format.block))
    for chunk in iterate_chunks(out.shape, out.device):
        block_scale = chunk.scale_columns(format.block, format.block).read(scale)
        packed = chunk.scale_columns(format.encoding.per_byte, format.block).read(data.view(torch.uint8))
        codes = elements.unpack(packed, format.encoding)
        chunk.write(out, blocks.dequantize(codes, block_scale, format, tensor_scale, out.dtype))
