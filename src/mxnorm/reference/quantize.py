"""Runs a QuantizeProblem in plain PyTorch, one chunk at a time.

All arithmetic is float32: h = x + residual, y = (h * rstd) * (weight_offset + weight), then quantise y. With
gating, y = activation(x) * up.
"""

from collections.abc import Iterator, Sequence

import torch

from ..core.activations import ACTIVATIONS
from ..core.formats import Format
from ..core.layouts import SWIZZLED_LAYOUTS, TE_LAYOUTS, ceil_div, swizzle
from ..core.problems import GatedTransform, NormTransform, QuantizeInputs, QuantizeOutputs, QuantizeProblem
from . import blocks, elements, norms, scales
from .chunks import Chunk, iterate_chunks


class QuantizedWriter:
    """Fills a row-wise or a column-wise output, one chunk at a time. For the latter, `shape` is the transpose's."""

    def __init__(
        self,
        format: Format,
        layout: str,
        shape: Sequence[int],
        data: torch.Tensor,
        scale: torch.Tensor,
        is_columnwise: bool = False,
    ) -> None:
        self.format, self.is_swizzled = format, layout in SWIZZLED_LAYOUTS
        self.data = data.view(torch.uint8)
        self.scale = scale if format.scale == "fp32" else scale.view(torch.uint8)
        rows, width = shape
        if self.is_swizzled:
            self.compact_scale = self.scale.new_empty(rows, ceil_div(width, format.block))
        elif layout in TE_LAYOUTS:
            self.compact_scale = self.scale.zero_().T if is_columnwise else self.scale.zero_()
        else:
            self.compact_scale = self.scale
        if layout in TE_LAYOUTS and is_columnwise:
            self.data = self.data.view(width, rows).T

    def write_(self, chunk: Chunk, values: torch.Tensor, second_level_scale: torch.Tensor | None) -> None:
        """Overwrites `values`."""
        format = self.format
        codes, block_scale = blocks.quantize_(values, format, second_level_scale)
        packed = elements.pack(codes, format.encoding)
        chunk.scale_columns(format.encoding.per_byte, format.block).write(self.data, packed)
        chunk.scale_columns(format.block, format.block).write(self.compact_scale, block_scale)

    def write_transposed(self, chunk: Chunk, values: torch.Tensor, tensor_scale: torch.Tensor | None) -> None:
        self.write_(chunk.transpose(), values.T.clone(memory_format=torch.contiguous_format), tensor_scale)

    def finish_scales(self) -> None:
        if self.is_swizzled:
            self.scale.view(-1).copy_(swizzle(self.compact_scale))


@torch.no_grad()
def run_quantize(
    problem: QuantizeProblem, inputs: QuantizeInputs[torch.Tensor], outputs: QuantizeOutputs[torch.Tensor]
) -> None:
    x, transform, format = inputs.x, problem.transform, problem.format
    weight = norms.add_weight_offset(inputs.weight, transform.weight_offset if transform else 0.0)
    rows, width = problem.rows, problem.width
    rowwise = columnwise = None
    if format is not None:
        if outputs.data is not None and outputs.scale is not None:
            rowwise = QuantizedWriter(format, problem.layout, (rows, width), outputs.data, outputs.scale)
        if outputs.column_data is not None and outputs.column_scale is not None:
            columnwise = QuantizedWriter(
                format, problem.layout, (width, rows), outputs.column_data, outputs.column_scale, is_columnwise=True
            )
        if outputs.row_scale is not None:
            user_scale = inputs.row_scale
            outputs.row_scale.copy_(_compute_row_scale(problem, format, inputs) if user_scale is None else user_scale)
        elif outputs.tensor_scale is not None:
            outputs.tensor_scale.copy_(_compute_tensor_scale(problem, format, inputs, weight))

    row_multiple = format.block if format and (columnwise or format.square) else 1
    for chunk, y in _iterate_input(problem, inputs, row_multiple):
        if transform is not None:
            _apply_norm_(y, chunk, transform, weight, inputs, outputs)
        elif weight is not None:
            y.mul_(weight[chunk.columns])
        if transform is None and format is not None and outputs.values is not None:
            codes, block_scale = blocks.quantize_(y, format, outputs.tensor_scale)
            chunk.write(outputs.values, blocks.dequantize(codes, block_scale, format, outputs.tensor_scale, x.dtype))
        if columnwise:
            columnwise.write_transposed(chunk, y, outputs.tensor_scale)
        if rowwise:
            row_scale = outputs.row_scale
            rowwise.write_(chunk, y, outputs.tensor_scale if row_scale is None else row_scale[chunk.rows, None])
    for writer in filter(None, (rowwise, columnwise)):
        writer.finish_scales()


def apply_gating(gate: torch.Tensor, up: torch.Tensor, gating: GatedTransform) -> torch.Tensor:
    """Return activation(gate) * up as a new contiguous float32 matrix."""
    if not gating.round_first:
        gate = gate.float()
    return (ACTIVATIONS[gating.activation](gate) * up).float().contiguous()


def _iterate_input(
    problem: QuantizeProblem, inputs: QuantizeInputs[torch.Tensor], row_multiple: int = 1
) -> Iterator[tuple[Chunk, torch.Tensor]]:
    """Yield each chunk with a contiguous float32 copy of its values, after stacking or gating."""
    shape, whole_rows = (problem.rows, problem.width), problem.transform is not None
    for chunk in iterate_chunks(shape, problem.device, whole_rows=whole_rows, row_multiple=row_multiple):
        if problem.gating is not None and inputs.up is not None:
            yield chunk, apply_gating(chunk.read(inputs.x), chunk.read(inputs.up), problem.gating)
        elif inputs.x2 is not None:
            yield chunk, chunk.read_stacked([each for each in (inputs.x, inputs.x2, inputs.x3) if each is not None])
        else:
            yield chunk, chunk.read_float(inputs.x)


def _apply_norm_(
    y: torch.Tensor,
    chunk: Chunk,
    transform: NormTransform,
    weight: torch.Tensor | None,
    inputs: QuantizeInputs[torch.Tensor],
    outputs: QuantizeOutputs[torch.Tensor],
) -> None:
    """Replace whole rows of x with the values to quantise, and write the transform's own outputs."""
    if inputs.residual is not None and outputs.residual is not None:
        chunk.write(outputs.residual, y.add_(chunk.read(inputs.residual)))
    rstd = (
        norms.compute_rstd(y, transform.norm, transform.eps) if inputs.rstd is None else inputs.rstd[chunk.rows, None]
    )
    y.mul_(rstd)
    if outputs.rstd is not None:
        outputs.rstd.view(-1, 1)[chunk.rows] = rstd
    if weight is not None and not transform.fold_norm_weight:
        y.mul_(weight)
    if outputs.values is not None:
        chunk.write(outputs.values, y * weight if weight is not None and transform.fold_norm_weight else y)
    if transform.round_first:
        y.copy_(y.to(inputs.x.dtype))


def _compute_row_scale(problem: QuantizeProblem, format: Format, inputs: QuantizeInputs[torch.Tensor]) -> torch.Tensor:
    row_amax = inputs.x.new_zeros(problem.rows, dtype=torch.float32)
    for chunk, values in _iterate_input(problem, inputs):
        row_amax[chunk.rows].clamp_(min=scales.compute_row_amax(values))
    return scales.compute_row_scale(row_amax, format)


def _compute_tensor_scale(
    problem: QuantizeProblem, format: Format, inputs: QuantizeInputs[torch.Tensor], weight: torch.Tensor | None
) -> torch.Tensor:
    x, transform = inputs.x, problem.transform
    if isinstance(inputs.tensor_scale, torch.Tensor):
        return scales.sanitize_tensor_scale(inputs.tensor_scale)
    if inputs.tensor_scale is not None:
        return x.new_full((), inputs.tensor_scale, dtype=torch.float32)
    if transform is not None:
        amax = x.new_full((), transform.norm.get_output_bound(x.shape[-1]), dtype=torch.float32)
        if weight is not None and not transform.fold_norm_weight:
            amax *= scales.compute_finite_amax(weight)
    else:
        amax = x.new_zeros((), dtype=torch.float32)
        for chunk, values in _iterate_input(problem, inputs):
            if weight is not None:
                values.mul_(weight[chunk.columns])
            amax = torch.maximum(amax, scales.compute_finite_amax(values))
    return scales.compute_tensor_scale(amax, format)
